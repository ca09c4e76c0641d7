"""Advancing tiles in short compiled chunks, so that the host can show progress, save, and stop on Ctrl-C."""

import collections
import dataclasses
import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

import jax
import numpy as np

from lcmdp_jax._xla.switch import plain
from lcmdp_jax.contract.algorithm import Algorithm
from lcmdp_jax.core.pytree import in_float64, stack, unstacked
from lcmdp_jax.simulation.loop import Setup
from lcmdp_jax.sweeps.checkpoints import Checkpoint
from lcmdp_jax.sweeps.layout import Tile, instances_of
from lcmdp_jax.sweeps.programs import programs
from lcmdp_jax.sweeps.request import Request
from lcmdp_jax.sweeps.results import Results
from lcmdp_jax.sweeps.sources import Instance
from lcmdp_jax.sweeps.store import Store

_STOPS_PER_CHUNK = 32
_CHUNK_SECONDS = 0.5
_FIRST_CHUNK_EPISODES = 4
_REPORT_SECONDS = 0.25
_SAVE_SECONDS = 2.0
_SAVE_SHARE = 0.04  # of the running time


def local_devices() -> tuple[Any, ...]:
    return tuple(jax.local_devices())


def thread_count() -> int:
    """A lone CPU device is fed by a thread for each core. Otherwise one thread feeds all the devices."""
    if jax.default_backend() != "cpu" or len(local_devices()) > 1:
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclasses.dataclass
class _Pace:
    """What the jobs of one algorithm learn from each other."""

    episodes: float = _FIRST_CHUNK_EPISODES  # how many fit in a chunk
    compiled: bool = False
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


@dataclasses.dataclass
class _Job:
    """One tile for each local device. Its problems are drawn and solved once, for all the algorithms."""

    tiles: Sequence[Tile]
    instances: Instance | None = None
    digests: Sequence[str] = ()  # of each tile's problems, in a saved study
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


@dataclasses.dataclass
class Runner:
    request: Request
    results: Results
    store: Store | None
    threads: int
    finished: collections.deque[int] = dataclasses.field(default_factory=collections.deque)  # episodes not yet reported
    halt: threading.Event = dataclasses.field(default_factory=threading.Event)

    def run(self, batches: Sequence[Sequence[Tile]], report: Callable[[int], Any]) -> None:
        """Run every algorithm on every tile.

        `report` is told how many more episodes are finished. Only the calling thread uses it, as notebooks require.
        """
        size, wide, is_plain = len(local_devices()), in_float64(), plain.value
        paces = {name: _Pace() for name in self.request.algorithms}
        jobs = (_Job(tiles[first : first + size]) for tiles in batches for first in range(0, len(tiles), size))

        def work(job: _Job, name: str) -> None:
            with jax.enable_x64(wide), plain(is_plain):  # the caller's choices are thread-local
                if not self.halt.is_set():
                    self._finish(name, job, paces[name])

        with ThreadPoolExecutor(self.threads) as pool:
            try:
                # Algorithms alternate, so that different ones compile at the same time.
                pending = {pool.submit(work, job, name) for job in jobs for name in paces}
                while pending:
                    done, pending = wait(pending, _REPORT_SECONDS, FIRST_EXCEPTION)
                    for future in done:
                        future.result()
                    report(sum(self.finished.popleft() for _ in range(len(self.finished))))
            finally:
                self.halt.set()

    def _finish(self, name: str, job: _Job, pace: _Pace) -> None:
        """Take one job from where it was saved to the last episode."""
        devices, tiles = local_devices(), job.tiles
        filled = [*tiles, *[tiles[-1]] * (len(devices) - len(tiles))]
        request, store = self.request, self.store
        version = store.code.get(name, {}).get("program") if store else None
        program = programs(tiles[0].shared, devices, version, plain.value)
        with job.lock:
            if job.instances is None:
                instances, job.digests = zip(*map(self._instances, filled), strict=True)
                job.instances = stack(instances)
        setup = Setup(stack([self._algorithms(name, tile) for tile in filled]), *job.instances)
        algorithm, keys, run = program.begin(setup, *stack([(tile.seeds, tile.problems) for tile in filled]))
        setup = setup._replace(algorithm=algorithm)
        if len(devices) == 1:
            setup = jax.device_put(setup)

        saved = list(zip(filled, job.digests, strict=True))
        progress = [store.load(request, name, *each) if store else Checkpoint() for each in saved]
        if any(each.reached for each in progress):
            run = stack([each.restored_state(unstacked(run, index)) for index, each in enumerate(progress)])
        for tile, each in zip(tiles, progress, strict=False):
            each.check_covers(self.results.episodes, self.request.policies)
            self.finished.append(tile.size * min(each.reached, self.request.episodes))

        def unfinished() -> bool:
            return any(each.reached < self.request.episodes for each in progress)

        due, going = time.monotonic() + _SAVE_SECONDS, unfinished()
        while going:
            run = self._chunk(functools.partial(program.advance, setup, keys, run), tiles, progress, pace)
            going = unfinished() and not self.halt.is_set()
            if store and ((begun := time.monotonic()) >= due or not going):
                for index in range(len(tiles)):
                    store.save(request, name, *saved[index], progress[index], unstacked(run, index))
                due = time.monotonic() + max(_SAVE_SECONDS, (time.monotonic() - begun) / _SAVE_SHARE)

        if not unfinished():
            outcome = setup, run.failed, program.next_policy(setup, keys, run) if self.request.policies else None
            for index, tile in enumerate(tiles):
                self.results.add(name, tile, progress[index].at(self.results.episodes), *unstacked(outcome, index))

    def _chunk(
        self, advance: Callable[..., Any], tiles: Sequence[Tile], progress: list[Checkpoint], pace: _Pace
    ) -> Any:
        """Advance a job by about `_CHUNK_SECONDS`, and return its state. Where chunks end does not affect a run."""
        if not pace.compiled:
            with pace.lock:  # or every thread would compile the same program
                if not pace.compiled:
                    advance(np.zeros((len(progress), _STOPS_PER_CHUNK), np.int32))
                    pace.compiled = True
        wanted, episodes = self.results.episodes, int(pace.episodes)
        stops = np.stack([_next_stops(wanted, each.reached, episodes) for each in progress])
        begun = time.perf_counter()
        run, records = advance(stops)
        records = jax.device_get(records)
        played = [int(row[-1]) - each.reached for row, each in zip(stops, progress, strict=True)]
        pace.episodes = min(max(1, max(played) * _CHUNK_SECONDS / (time.perf_counter() - begun)), 2**30)
        for index, each in enumerate(progress):
            each.extend(stops[index], unstacked(records, index), wanted)
        self.finished.append(sum(tile.size * count for tile, count in zip(tiles, played, strict=False)))
        return run

    def _algorithms(self, name: str, tile: Tile) -> Algorithm:
        distinct, lanes = np.unique(tile.cells, return_inverse=True)
        algorithms = stack([self.request.algorithm_at(name, self.request.cells[cell]) for cell in distinct])
        return unstacked(algorithms, lanes)

    def _instances(self, tile: Tile) -> tuple[Instance, str]:
        return self.store.instances(self.request, tile) if self.store else (instances_of(self.request, tile), "")


def _next_stops(wanted: np.ndarray, reached: int, episodes: int) -> np.ndarray:
    """Return the next episodes to record, cut off `episodes` from now, and padded by repeating the last."""
    upcoming = wanted[np.searchsorted(wanted, reached, "right") :][:_STOPS_PER_CHUNK]
    stops = np.minimum(upcoming, min(reached + episodes, wanted[-1])) if len(upcoming) else np.array([reached])
    return np.pad(stops, (0, _STOPS_PER_CHUNK - len(stops)), "edge").astype(np.int32)
