"""Where a command may write. It replaces only what it could make again."""

import codecs
import itertools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lcmdp_jax.files.arrays import read_arrays
from lcmdp_jax.files.atomic import replacing
from lcmdp_jax.files.describe import describe, difference
from lcmdp_jax.files.paths import destination
from lcmdp_jax.files.results import open_results
from lcmdp_jax.simulation.schedule import recorded_episodes


def output(out: Path, source: Path, can_make_again: Callable[[Path], bool]) -> Path:
    """Return the file to write, unless that would destroy the command's input or a file from elsewhere."""
    file = destination(out)
    if file.exists() and file.samefile(source):
        raise ValueError(f"--out is {out}, which would overwrite the input; choose another file")
    if file.exists() and file.stat().st_size and not can_make_again(file):
        raise ValueError(f"{out} exists, and this command did not write it; choose another --out, or delete it")
    return file


def beside(results: Path, name: str) -> Path:
    """Return the default place for something that is made from some results."""
    return results / name if results.is_dir() else results.with_name(f"{results.stem}-{name}")


def is_export(path: Path, first_columns: bytes = b"") -> bool:
    with path.open("rb") as file:
        header = file.readline(2**16).removeprefix(codecs.BOM_UTF8).rstrip()
    return header.startswith(first_columns) and header.endswith(b",format_version")


def save_figure(figure: Any, path: Path) -> None:
    import matplotlib  # `solve` and `run` should not wait for it

    # Journals refuse the Type 3 fonts that Matplotlib embeds by default.
    with replacing(path) as temporary, matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(temporary, format=path.suffix[1:] or "png", dpi=170)


def is_picture(path: Path) -> bool:
    """Whether a file is named as an image, and does not begin as the library's own data does."""
    with path.open("rb") as file:
        return bool(path.suffix) and not file.read(4).startswith((b"\x89HDF", b"PK"))


def is_solved_policy(path: Path, policy: Any) -> bool:
    """Whether a file holds an exact solution, as opposed to a policy that was learned."""
    try:
        arrays = read_arrays(path)
    except ValueError:
        return False
    return "solved" in arrays or np.array_equal(arrays.get("table", ()), policy)


def folder_for_figure(out: Path, algorithms: Mapping[str, dict[str, Any]], others: list[str], **size: int) -> Path:
    """Return `out`, or if it holds results that this run would not make again, the first subfolder that does not.

    Args:
        algorithms: Those to run, for each task.
        others: The tasks that are not being run, whose rows a new figure would drop.
        size: The `seeds` and `episodes`.
    """

    def is_free(folder: Path) -> bool:
        files = {name: path for name in (*algorithms, *others) if (path := folder / f"{name}.nc").exists()}
        return all(name in algorithms and _is_part(path, algorithms[name], **size) for name, path in files.items())

    return next(filter(is_free, itertools.chain([out], (out / f"run-{n}" for n in itertools.count(2)))))


def _is_part(path: Path, algorithms: dict[str, Any], seeds: int, episodes: int) -> bool:
    try:
        with open_results(path) as data:
            stored = json.loads(data.attrs["settings"])
            same = all(name in algorithms and _is_same(each, algorithms[name]) for name, each in stored.items())
            smaller = data.seed.max() < seeds and data.episode.max() <= episodes
            plain = data.regret.dims == ("algorithm", "seed", "episode") and "final_policy" not in data
            return bool(same and smaller and plain and np.isin(data.episode[:-1], recorded_episodes(episodes)).all())
    except (ValueError, KeyError, AttributeError):
        return False


def _is_same(settings: dict[str, Any], algorithm: Any) -> bool:
    return difference("", settings, describe(algorithm)) is None
