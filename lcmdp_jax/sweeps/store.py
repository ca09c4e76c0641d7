"""A study's folder: `study.json`, its problems, a file for each tile, and `results.nc` once it has finished."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np
import xarray as xr

from lcmdp_jax.files import manifests, paths
from lcmdp_jax.files.arrays import filled
from lcmdp_jax.files.describe import describe, difference
from lcmdp_jax.files.results import write_results
from lcmdp_jax.sweeps import identity, migration
from lcmdp_jax.sweeps.checkpoints import ELSEWHERE, Checkpoint
from lcmdp_jax.sweeps.layout import Batch, Tile, instances_of, tiles_of
from lcmdp_jax.sweeps.request import Request
from lcmdp_jax.sweeps.saved_problems import SavedProblems
from lcmdp_jax.sweeps.scope import Scope
from lcmdp_jax.sweeps.sources import Drawn, Instance, Listed

_LISTED = "listed"  # the name of the file for problems that all the seeds share
_NOTHING = {"seeds": 0, "episodes": 0}


class Store:
    """A folder that this process may write to. Open one with `open_store`, and `admit` a request before using it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest: dict[str, Any] = {"batches": [], "episodes": 0}
        self.saved: Scope | None = None  # what `results.nc` holds
        self.code: dict[str, dict[str, str]] = {}  # of this call's algorithms
        self._listed = ""  # the digest of the problems that all the seeds share
        self._unsaved: SavedProblems | None = None  # written once the request has been admitted
        if paths.is_study(folder):
            self.manifest = manifests.read_manifest(folder)
            self.saved = Scope.from_file(folder / paths.RESULTS_NAME)
        elif any((folder / name).exists() for name in (paths.TILES_NAME, paths.RESULTS_NAME)):
            raise ValueError(f"{folder} holds results but no study.json, so their settings are unknown; {ELSEWHERE}")

    @property
    def batches(self) -> list[Batch]:
        return [Batch(*(batch[name] for name in Batch._fields)) for batch in self.manifest["batches"]]

    @property
    def planned_episodes(self) -> int | None:
        """The episodes of the first call, which filled in the algorithms' `planned_episodes`."""
        return self.manifest.get("planned_episodes")

    def admit(self, request: Request) -> Request:
        """Raise unless a request continues this study. Return it, with the saved problems in place of its own."""
        source, settings, stored = request.source, _settings(request), self.manifest
        codes = {name: identity.code_of(each, source.samples[0]) for name, each in request.algorithms.items()}
        self.code = {name: code for name, code in codes.items() if code}
        draw = source.version(request.problem_settings(request.grid)) if isinstance(source, Drawn) else ""
        self.manifest = {"settings": settings, "code": self.code, "draw": draw, "unfinished": _NOTHING} | stored
        if stored.get("format_version") == 1:
            self.manifest["settings"] = migration.upgraded_settings(stored["settings"], request)
        if changed := difference("", self.manifest["settings"], settings):
            self._refuse(changed, _how_to_match(self.manifest["settings"]["algorithms"], settings["algorithms"]))
        if stored.get("format_version") == 1:
            self._refuse(migration.obstacle(stored["settings"], request))
        for name, code in codes.items():
            if not identity.is_same_code(self.manifest["code"].get(name), code):
                self._refuse(f"the code of {name}, or of the problem's functions, has changed")
        if isinstance(source, Listed):
            return request.with_source(self._saved_list(request, source))
        # The same traced program draws the same problems, on any machine.
        if not draw or draw != stored.get("draw"):
            for tile in self._saved_tiles(request):
                self._check_drawn(request, tile)
        return request

    def _saved_tiles(self, request: Request, only_asked: bool = False) -> Iterator[Tile]:
        for index, batch in enumerate(self.batches):
            yield from tiles_of(request if only_asked else request.with_seeds(batch.seeds), batch, str(index))

    def _saved_list(self, request: Request, source: Listed) -> Listed:
        path, given = self._problem_path(_LISTED), SavedProblems.from_problems(source.named)
        saved = SavedProblems.load(path) if self.batches else None
        self._listed = (saved or given).digest()
        if saved is None:
            for tile in self._saved_tiles(request):
                self._progress_of_all(request, tile, self._listed)
            self._unsaved = given
            return source
        self._refuse(saved.difference(given))
        return source if self._listed == given.digest() else source.with_problems(filled(source.named, saved.arrays))

    def _check_drawn(self, request: Request, tile: Tile) -> None:
        saved = SavedProblems.load(self._problem_path(tile.name))
        if saved is None and not any(self._tile_path(request, name, tile).exists() for name in request.algorithms):
            return
        instances = instances_of(request, tile)
        drawn = SavedProblems.from_problems(instances)
        if saved is not None:
            self._refuse(saved.difference(drawn))
            return
        for progress in self._progress_of_all(request, tile, drawn.digest()):
            if progress.reached and migration.first_episode_differs(*progress.joined(), instances):
                self._refuse("its problem is not this call's for some of the seeds")

    def _progress_of_all(self, request: Request, tile: Tile, problems: str) -> list[Checkpoint]:
        """Load a tile of every algorithm, which raises if it was run on other problems."""
        return [self.load(request, name, tile, problems) for name in request.algorithms]

    def _refuse(self, reason: str | None, fix: str = "") -> None:
        if reason:
            raise ValueError(f"{self.folder} holds a different study: {reason}; {fix}{ELSEWHERE}")

    def commit(self, request: Request, batches: list[Batch], recorded: np.ndarray) -> None:
        """Record a request before any of it is run."""
        manifest = self.manifest
        reached = self.saved.episodes if self.saved else manifest["episodes"]
        if len(batches) > len(self.batches) or request.episodes > reached:
            # The runner would refuse the same records, but only after the study had been marked.
            horizon = request.source.samples[0].horizon
            for name, tile in itertools.product(request.algorithms, self._saved_tiles(request, only_asked=True)):
                progress = Checkpoint.load(self._tile_path(request, name, tile), None, horizon)
                progress.check_covers(recorded, request.policies)
            manifest["unfinished"] = _extent(request)
        manifest.setdefault("planned_episodes", request.episodes)
        manifest["format_version"] = manifests.FORMAT_VERSION
        manifest["episodes"] = max(manifest["episodes"], request.episodes)
        manifest["batches"] = [batch._replace(seeds=list(batch.seeds))._asdict() for batch in batches]
        if jax.process_index() == 0:
            if self._unsaved is not None:
                self._unsaved.save(self._problem_path(_LISTED))
            manifests.write_manifest(self.folder, manifest)

    def finish(self, request: Request, scope: Scope, data: xr.Dataset) -> None:
        """Write `results.nc` if a finished request adds to it and takes nothing away."""
        whole = {"seeds": sum(len(batch.seeds) for batch in self.batches), "episodes": self.manifest["episodes"]}
        saved = self.saved
        current = scope.covers(saved) if saved else _extent(request) == whole
        if current and not (saved and saved.covers(scope)):
            write_results(data, self.folder / paths.RESULTS_NAME)
        aim = self.manifest["unfinished"]
        if aim != _NOTHING and (current or all(size >= aim[name] for name, size in _extent(request).items())):
            self.manifest["unfinished"] = _NOTHING
            manifests.write_manifest(self.folder, self.manifest)

    def instances(self, request: Request, tile: Tile) -> tuple[Instance, str]:
        """Return the problems of a tile's runs, and their digest. Drawn ones are saved the first time."""
        if isinstance(request.source, Listed):
            return instances_of(request, tile), self._listed
        path = self._problem_path(tile.name)
        if (saved := SavedProblems.load(path)) is None:
            saved = SavedProblems.from_problems(instances_of(request, tile))
            self._progress_of_all(request, tile, saved.digest())
            saved.save(path)
        return filled(Instance(request.source.samples[0], 0.0), saved.arrays), saved.digest()

    def load(self, request: Request, name: str, tile: Tile, problems: str) -> Checkpoint:
        horizon = request.source.samples[0].horizon
        return Checkpoint.load(self._tile_path(request, name, tile), _stamp(tile, problems), horizon)

    def save(self, request: Request, name: str, tile: Tile, problems: str, progress: Checkpoint, state: Any) -> None:
        progress.save(self._tile_path(request, name, tile), _stamp(tile, problems), state)

    def _tile_path(self, request: Request, name: str, tile: Tile) -> Path:
        return self.folder / paths.TILES_NAME / f"{list(request.algorithms).index(name)}-{tile.name}.npz"

    def _problem_path(self, name: str) -> Path:
        return self.folder / paths.PROBLEMS_NAME / f"{name}.npz"


@contextlib.contextmanager
def open_store(folder: Path) -> Iterator[Store]:
    """Hold a study's folder against other writers. The operating system lets go if the process is killed."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"out is {folder}, which is a file; give a folder")
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        if jax.process_index() == 0:
            try:
                held.enter_context(filelock.FileLock(folder / paths.LOCK_NAME, timeout=0))
            except filelock.Timeout as error:
                raise ValueError(f"another sweep is writing to {folder}; wait for it, or {ELSEWHERE}") from error
            for name in (paths.TILES_NAME, paths.PROBLEMS_NAME):
                for remnant in folder.glob(f"{name}/.*.partial"):  # from a writer that was killed
                    remnant.unlink()
        yield Store(folder)


def _settings(request: Request) -> dict[str, Any]:
    """Return the plain values that must stay the same for saved tiles to be continued."""
    settings = {
        "algorithms": {name: describe(algorithm) for name, algorithm in request.algorithms.items()},
        "order of the algorithms": list(request.algorithms),
        "grid": [[name, values] for name, values in request.grid.items()],
        "problem for each seed": request.source.per_seed,
        "precision": str(jax.numpy.zeros(()).dtype),
    }
    return json.loads(json.dumps(settings))


def _how_to_match(stored: dict[str, Any], asked: dict[str, Any]) -> str:
    """Name the plain settings that a study has, and that this call left to their defaults."""
    wanted = [
        f"{setting}={value!r} to {name}"
        for name in filter(asked.__contains__, stored)
        for setting, value in stored[name].items()
        if isinstance(value, int | float) and asked[name].get(setting, value) is None
    ]
    return f"pass {' and '.join(wanted)}, or " if wanted else ""


def _extent(request: Request) -> dict[str, int]:
    return {"seeds": len(request.seeds), "episodes": request.episodes}


def _stamp(tile: Tile, problems: str) -> str:
    """Return what ties a tile's file to its runs."""
    return identity.digest([problems, *(part.astype("int64") for part in (tile.cells, tile.problems, tile.seeds))])
