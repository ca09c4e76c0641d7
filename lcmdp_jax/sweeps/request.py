"""The arguments of a sweep, checked and put into one form."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from lcmdp_jax.contract.adapter import as_algorithm
from lcmdp_jax.contract.algorithm import Algorithm
from lcmdp_jax.contract.preparation import check_task, for_episodes, numeric_settings
from lcmdp_jax.core import checks
from lcmdp_jax.simulation.footprint import outline
from lcmdp_jax.simulation.loop import Run
from lcmdp_jax.sweeps.grid import read_grid, refuse_repeats, settings_of
from lcmdp_jax.sweeps.sources import Source, source_of

_LARGEST_SEED = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Request:
    """A run is a choice of algorithm, grid cell, problem and seed."""

    algorithms: dict[str, Algorithm]
    named: bool  # whether the result has an `algorithm` dimension
    source: Source
    seeds: Sequence[int]
    episodes: int
    grid: dict[str, list[float]]
    policies: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """The runs of one algorithm."""
        return (*map(len, self.grid.values()), self.source.count, len(self.seeds))

    def with_seeds(self, seeds: Sequence[int]) -> Self:
        return dataclasses.replace(self, seeds=seeds)

    def with_source(self, source: Source) -> Self:
        return dataclasses.replace(self, source=source)

    def for_episodes(self, planned: int) -> Self:
        """Fill in each algorithm's `planned_episodes`, and refuse to go past it."""
        task = self.source.samples[0].task
        algorithms = {
            name: for_episodes(for_episodes(algorithm, task, planned), task, self.episodes)
            for name, algorithm in self.algorithms.items()
        }
        return dataclasses.replace(self, algorithms=algorithms)

    def check(self) -> None:
        """Raise unless every algorithm accepts every value of the grid, and every problem."""
        for setting, values in self.grid.items():
            for name, value in itertools.product(self.algorithms, values):
                self.algorithm_at(name, {setting: value})
        for algorithm, problem in itertools.product(self.algorithms.values(), self.source.samples):
            check_task(algorithm, problem.task)
            for check in algorithm.assumptions():
                check(problem)

    @functools.cached_property
    def outlines(self) -> dict[str, Run]:
        """The shapes of a run of each algorithm, once its episodes are planned."""
        return {name: outline(each, self.source.samples[0]) for name, each in self.algorithms.items()}

    @functools.cached_property
    def cells(self) -> list[dict[str, float]]:
        return [dict(zip(self.grid, values, strict=True)) for values in itertools.product(*self.grid.values())]

    def problem_settings(self, cell: Mapping[str, Any]) -> dict[str, Any]:
        return settings_of("problem", cell, self.source.settings)

    def algorithm_at(self, name: str, cell: dict[str, float]) -> Algorithm:
        """Return an algorithm with those of the cell's settings that it has."""
        algorithm = self.algorithms[name]
        changes = settings_of("algorithm", cell, numeric_settings(algorithm))
        return dataclasses.replace(algorithm, **changes) if changes else algorithm


def read_request(algorithm: Any, cmdp: Any, seeds: Sequence[int], episodes: Any, grid: Any, policies: bool) -> Request:
    named = isinstance(algorithm, Mapping)
    if isinstance(algorithm, list) or (named and not algorithm):
        raise ValueError("algorithm must be one algorithm, or a dict that names each of several")
    given = algorithm if named else {type(algorithm).__name__: algorithm}
    algorithms = {str(name): as_algorithm(candidate) for name, candidate in given.items()}
    if len(algorithms) < len(given):
        label = next(name for name in given if not isinstance(name, str) and [*map(str, given)].count(str(name)) > 1)
        raise ValueError(f"two algorithms are labelled {str(label)!r} once written as text; rename one")
    source = source_of(cmdp)
    valid = dict.fromkeys(name for each in algorithms.values() for name in numeric_settings(each))
    return Request(
        algorithms=algorithms,
        named=named,
        source=source,
        seeds=seeds,
        episodes=checks.count("episodes", episodes),
        grid=read_grid(grid or {}, valid, source.settings),
        policies=policies,
    )


def read_seeds(seeds: Any) -> Sequence[int]:
    if isinstance(seeds, range) and seeds:  # which may be far too long to list
        for end in (seeds[0], seeds[-1]):
            checks.count("a seed", end, least=0)
        return seeds
    if np.ndim(seeds) == 0:
        return range(checks.count("seeds", seeds))
    array = checks.real_array("seeds", seeds)
    if array.ndim != 1 or not array.size:
        raise ValueError(f"seeds has shape {array.shape}; give a count, or a list of at least one seed")
    checks.indices("seeds", array, _LARGEST_SEED + 1)
    refuse_repeats("seeds", array)
    return array.astype(int).tolist()
