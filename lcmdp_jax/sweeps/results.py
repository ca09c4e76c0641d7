"""Gathering the records of tiles into an `xarray.Dataset`."""

import json
import math
import threading
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import jax
import numpy as np
import xarray as xr
from jax.experimental import multihost_utils

from lcmdp_jax.contract.preparation import numeric_settings
from lcmdp_jax.files.describe import describe
from lcmdp_jax.files.results import FORMAT_VERSION
from lcmdp_jax.simulation.history import METRICS, PROBLEM_FACTS, RESERVED_NAMES, History
from lcmdp_jax.simulation.loop import Setup
from lcmdp_jax.sweeps.layout import Tile
from lcmdp_jax.sweeps.request import Request

_POLICY_DIMS = ("step", "state", "action")


class Results:
    """Arrays `[algorithm, run, ...]` that are filled in tile by tile, from any thread."""

    def __init__(self, request: Request, episodes: np.ndarray) -> None:
        self.request, self.episodes = request, episodes
        self._arrays: dict[str, np.ndarray] = {}
        self._dims: dict[str, tuple[str, ...]] = {}
        self._lock = threading.Lock()
        self._derived = _derived_settings(request)
        for name, kind in _diagnostics(request).items():
            dims = ("episode", *(f"{name}_axis_{axis}" for axis in range(kind.ndim)))
            self._array(name, dims, np.empty((0, len(episodes), *kind.shape), kind.dtype))

    def add(self, name: str, tile: Tile, records: dict[str, Any], setup: Setup, failed: Any, policies: Any) -> None:
        width, problem = len(tile.rows), setup.problem
        limits = ("constraint",) * self.request.source.samples[0].slack.ndim
        columns = {key: (("episode", *limits)[: value.ndim - 1], value) for key, value in records.items()}
        facts = {"threshold": np.asarray(problem.threshold), "budget": problem.budget, "slack": problem.slack}
        for key, value in (facts | {"optimal_value": setup.optimal_value}).items():
            if value is not None and key not in self.request.grid:
                value = np.broadcast_to(value, (width, *value.shape)) if tile.shared else value
                columns[key] = (limits[: value.ndim - 1], value)
        infeasible = (columns["slack"][1] < 0).reshape(width, -1).any(1)
        columns |= {"infeasible": ((), infeasible), "failed": ((), failed)}
        if policies is not None:
            columns["final_policy"] = (_POLICY_DIMS, policies)
        for key, value in numeric_settings(setup.algorithm).items():
            if key in self._derived and hasattr(value, "ndim") and value.ndim <= 2:
                columns[key] = (("step",)[: value.ndim - 1], value.astype(setup.optimal_value.dtype))
        keep, index = tile.rows >= 0, list(self.request.algorithms).index(name)
        with self._lock:
            for key, (dims, value) in columns.items():
                array = self._array(key, dims, value)
                array[index, tile.rows[keep]] = value[keep].reshape(
                    -1, *value.shape[1:], *[1] * (array.ndim - value.ndim - 1)
                )

    def _array(self, key: str, dims: tuple[str, ...], value: np.ndarray) -> np.ndarray:
        if key not in self._arrays:
            shape = (len(self.request.algorithms), math.prod(self.request.shape), *value.shape[1:])
            self._arrays[key], self._dims[key] = (
                np.full(shape, np.nan if value.dtype.kind == "f" else 0, value.dtype),
                dims,
            )
        elif len(dims) > len(self._dims[key]):  # one algorithm gives this constant for each step, and another once
            self._arrays[key], self._dims[key] = np.repeat(self._arrays[key][..., None], value.shape[-1], -1), dims
        return self._arrays[key]

    def share_between_hosts(self, owned: Sequence[Sequence[Tile]]) -> None:
        """Give every process the rows of every other. `owned` lists each process's tiles."""
        rows = [np.concatenate([tile.rows[tile.rows >= 0] for tile in tiles]) for tiles in owned]
        mine = np.resize(rows[jax.process_index()], max(map(len, rows)))
        for key in sorted(self._arrays):
            for part, theirs in zip(multihost_utils.process_allgather(self._arrays[key][:, mine]), rows, strict=True):
                self._arrays[key][:, theirs] = part[:, : len(theirs)]

    def dataset(self, widths: Sequence[int]) -> xr.Dataset:
        request, source = self.request, self.request.source
        names = ("algorithm", *request.grid, "problem", "seed")
        shape = (len(request.algorithms), *request.shape)
        labels = [list(request.algorithms), *request.grid.values(), np.arange(source.count), np.array(request.seeds)]
        kept = [request.named, *[True] * len(request.grid), source.has_dimension, True]
        variables = {}
        for key in sorted(self._arrays, key=_position):
            array = self._arrays[key].reshape(*shape, *self._arrays[key].shape[2:])
            per_problem = key in {*self._derived, *PROBLEM_FACTS} and not source.per_seed
            present = [*kept[:-1], not per_problem]
            dims = [dim for dim, here in zip(names, present, strict=True) if here]
            variables[key] = ((*dims, *self._dims[key]), array[tuple(slice(None) if here else 0 for here in present)])
        coords = {dim: values for dim, values, here in zip(names, labels, kept, strict=True) if here}
        data = xr.Dataset(variables, coords | {"episode": self.episodes}, self._attributes(widths))
        if "constraint" in data.dims:
            data = data.assign_coords(constraint=np.arange(data.sizes["constraint"]))
        if source.labels is not None:
            named = zip((*_POLICY_DIMS, "constraint"), source.labels, strict=True)
            data = data.assign_coords({dim: np.array(names) for dim, names in named if dim in data.dims})
        return data

    def _attributes(self, widths: Sequence[int]) -> dict[str, Any]:
        request, problem = self.request, self.request.source.samples[0]
        return {
            "format_version": FORMAT_VERSION,
            "settings": json.dumps({name: describe(each) for name, each in request.algorithms.items()}),
            "promises_safety": json.dumps([name for name, each in request.algorithms.items() if each.promises_safety]),
            "episodes": request.episodes,
            "horizon": problem.horizon,
            "evaluation": "Monte Carlo" if problem.sampling_bytes else "exact",
            "tile_width": ", ".join(map(str, widths)),
            "precision": str(jax.numpy.zeros(()).dtype),
            "device": jax.local_devices()[0].device_kind,
            "lcmdp_jax_version": version("lcmdp_jax"),
            "jax_version": jax.__version__,
        }


def check_names(request: Request) -> None:
    """Raise if the learners' diagnostics cannot share one Dataset with each other and with the settings."""
    for name in _diagnostics(request).keys() & {*request.grid, *_derived_settings(request)}:
        raise ValueError(f"info has the name {name!r}, which the results already use for a setting; choose another")


def _derived_settings(request: Request) -> set[str]:
    left_out = {name for each in request.algorithms.values() for name, x in numeric_settings(each).items() if x is None}
    return left_out - {*request.grid, *RESERVED_NAMES}


def _diagnostics(request: Request) -> dict[str, jax.ShapeDtypeStruct]:
    """Return the shape and type in which each entry of the learners' `info` is held."""
    records = [run.record for run in request.outlines.values()]
    result = {}
    for name in {name for record in records for name in record} - METRICS.keys():
        kinds = [record[name] for record in records if name in record]
        if len(shapes := {kind.shape for kind in kinds}) > 1:
            raise ValueError(f"info[{name!r}] has the shapes {sorted(shapes)} in different algorithms; rename one")
        gaps = [np.float32] * (len(kinds) < len(records))  # an algorithm that lacks it gets NaN
        result[name] = jax.ShapeDtypeStruct(shapes.pop(), np.result_type(*(kind.dtype for kind in kinds), *gaps))
    return result


def _position(key: str) -> tuple[int, str]:
    fields = History._fields
    return fields.index(key) if key in fields else len(fields), key
