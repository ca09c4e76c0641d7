"""How a sweep's runs are cut into tiles."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from lcmdp_jax._xla.tiles import size_in_bytes, tile_width
from lcmdp_jax.simulation.footprint import run_bytes
from lcmdp_jax.sweeps.request import Request
from lcmdp_jax.sweeps.sources import Instance, Listed, check_drawn

_WORTHWHILE_PADDING = 1.4  # sharing a problem is faster by about this much


class Batch(NamedTuple):
    """Seeds that were asked for together. An extended study gains a batch, and its old tiles stay as they are."""

    seeds: Sequence[int]
    width: int
    shared: bool  # whether all the runs of a tile have one problem, held once


class Tile(NamedTuple):
    """Runs that advance together. A short tile repeats its last run."""

    name: str
    shared: bool
    cells: np.ndarray
    problems: np.ndarray
    seeds: np.ndarray
    rows: np.ndarray  # each run's place in the flattened result; -1 if it is padding, or was not asked for

    @property
    def size(self) -> int:
        """How many of its runs were asked for."""
        return int((self.rows >= 0).sum())


def plan_batch(request: Request, seeds: Sequence[int], workers: int) -> Batch:
    """Choose the width of the tiles for some seeds, and whether each tile shares a problem."""
    problem = request.source.samples[0]
    own = max(run_bytes(run, problem) for run in request.outlines.values())
    groups = _groups(request)
    members, count = len(groups[0]) * len(seeds), len(groups) * request.source.count
    width = tile_width(members * count, own + size_in_bytes(problem), workers)
    if request.source.per_seed or (count > 1 and jax.default_backend() != "cpu"):
        return Batch(seeds, width, shared=False)
    narrow = tile_width(members, own, math.ceil(workers / count))
    padding = math.ceil(members / narrow) * narrow / members
    if count == 1 or width == 1 or (narrow > 1 and padding <= _WORTHWHILE_PADDING):
        return Batch(seeds, narrow, shared=True)
    return Batch(seeds, width, shared=False)


def _groups(request: Request) -> list[list[int]]:
    """Group the grid's cells by the settings of the problem."""
    groups: dict[tuple[float, ...], list[int]] = {}
    for index, cell in enumerate(request.cells):
        groups.setdefault(tuple(request.problem_settings(cell).values()), []).append(index)
    return list(groups.values())


def instances_of(request: Request, tile: Tile) -> Instance:
    """Return the problem that a tile's runs share, or a stack of their own."""
    source = request.source
    if tile.shared and isinstance(source, Listed):
        return source.shared(int(tile.problems[0]), request.problem_settings(request.cells[tile.cells[0]]))
    settings = [request.problem_settings(request.cells[cell]) for cell in tile.cells]
    instances = source.stacked(tile.problems.tolist(), settings, tile.seeds)
    if source.per_seed:
        check_drawn(instances.problem, tile.seeds, request.algorithms.values())
    return instances


def tiles_of(request: Request, batch: Batch, label: str) -> Iterator[Tile]:
    """Yield the tiles of a batch that hold a requested run."""
    place = {seed: index for index, seed in enumerate(request.seeds)}
    places = np.array([place.get(seed, -1) for seed in batch.seeds])
    groups, count, seeds = np.array(_groups(request)), request.source.count, np.array(batch.seeds, np.int32)
    shape = (len(groups), count, groups.shape[1], len(seeds))
    span = math.prod(shape[2:] if batch.shared else shape)
    for origin in range(0, math.prod(shape), span):
        for first in range(origin, origin + span, batch.width):
            lanes = first + np.arange(batch.width)
            group, problem, member, seed = np.unravel_index(np.minimum(lanes, origin + span - 1), shape)
            cells, wanted = groups[group, member], (lanes < origin + span) & (places[seed] >= 0)
            rows = np.where(wanted, (cells * count + problem) * len(place) + places[seed], -1)
            if wanted.any():
                yield Tile(f"{label}-{first}", batch.shared, cells, problem, seeds[seed], rows)
