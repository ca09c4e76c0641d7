"""How much memory this process may still take, and the refusal of what needs more."""

from collections.abc import Iterator
from pathlib import Path

import psutil

_SHARE = 0.8
_NEGLIGIBLE = 2**24  # not worth asking the system about
_GROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def room() -> float:
    """Return the bytes that one request may take: a share of what the machine and every limit on the process leave."""
    return _SHARE * max(0, min(psutil.virtual_memory().available, *_left_by_ulimit(), *_left_by_groups(), 2**63))


def require(size: float, what: str, fix: str) -> None:
    """Raise if `size` bytes do not fit."""
    if size > _NEGLIGIBLE and size > (limit := room()):
        raise ValueError(
            f"{what} would take {size / 1e9:,.2f} GB of memory, but the limit here is {limit / 1e9:,.2f} GB; {fix}"
        )


def _left_by_ulimit() -> Iterator[int]:
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - taken


def _left_by_groups() -> Iterator[int]:
    """Containers and batch schedulers limit memory through control groups, which the machine's figure ignores."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, name = line.split(":", 2)
        if file := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
            for group in (Path(name), *Path(name).parents):
                path = _GROUPS / controller / group.relative_to("/") / file
                if path.exists() and (text := path.read_text().strip()).isdigit():
                    yield int(text) - psutil.Process().memory_info().rss
