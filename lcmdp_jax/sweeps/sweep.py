"""`sweep`: algorithms crossed with grid points, problems and seeds."""

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import xarray as xr
from jax.experimental import multihost_utils
from tqdm import tqdm

from lcmdp_jax.algorithms.baselines import FixedPolicy
from lcmdp_jax.files.paths import Location, located
from lcmdp_jax.simulation.schedule import record_count, recorded_episodes
from lcmdp_jax.sweeps import limits
from lcmdp_jax.sweeps.layout import plan_batch, tiles_of
from lcmdp_jax.sweeps.request import Request, read_request, read_seeds
from lcmdp_jax.sweeps.results import Results, check_names
from lcmdp_jax.sweeps.runner import Runner, local_devices, thread_count
from lcmdp_jax.sweeps.scope import Scope
from lcmdp_jax.sweeps.seeds import refuse_too_many_seeds
from lcmdp_jax.sweeps.store import Store, open_store


class SweepWarning(UserWarning):
    """Some runs failed, were infeasible, or never left the safe policy."""


def sweep(
    algorithm: Any,
    cmdp: Any,
    *,
    seeds: int | Sequence[int],
    episodes: int,
    grid: Mapping[str, Sequence[float]] | None = None,
    out: Location | None = None,
    record: str | Sequence[int] | None = None,
    policies: bool = False,
    progress: bool = True,
) -> xr.Dataset:
    """Run many learners, on every CPU core or every device, and return their records.

    Args:
        algorithm: One algorithm, or a dict of them (dimension `algorithm`).
        cmdp: One problem, a list of problems of one shape (dimension `problem`), or a function from a key to a
            problem, which draws a fresh one for each seed.
        seeds: A count, or a list.
        episodes: How many each run plays.
        grid: Values to cross, by the name of a numeric setting of an algorithm or the problem. Each adds a dimension.
            If both have the name, write `"algorithm.NAME"` or `"problem.NAME"`.
        out: A folder to save to as the sweep goes. The same call resumes it; more seeds or episodes extend it.
        record: The episodes to record: "all", a list, or by default a thinned sequence. The last always is.
        policies: Also return `final_policy`, what each run would play next.
        progress: Show a progress bar.
    """
    seeds = read_seeds(seeds)
    refuse_too_many_seeds(len(seeds))
    request = read_request(algorithm, cmdp, seeds, episodes, grid, policies)
    request.check()
    planned = request.for_episodes(request.episodes)
    limits.tiles_that_fit(planned, width=1)
    # Saving takes a second copy of the results.
    limits.refuse_large_results(planned, record_count(request.episodes, record), copies=1 if out is None else 2)
    check_names(planned)
    recorded = recorded_episodes(request.episodes, record)
    if out is None:
        data = _run(planned, recorded, None, progress)
    else:
        with open_store(located(out)) as store:
            data = _run_study(request, recorded, store, progress)
    _warn(data, request)
    return data


def _run_study(request: Request, recorded: np.ndarray, store: Store, progress: bool) -> xr.Dataset:
    """Run a request in a study's folder, and bring its `results.nc` up to date."""
    request = store.admit(request.for_episodes(store.planned_episodes or request.episodes))
    asked = Scope(list(request.seeds), recorded, request.policies)
    scope = asked if store.saved is None or store.saved.covers(asked) else asked.widened(store.saved)
    whole = dataclasses.replace(request, seeds=scope.seeds, policies=scope.policies)
    limits.refuse_large_results(whole, len(scope.recorded), copies=2)
    data = _run(whole, scope.recorded, store, progress)
    if jax.process_index() == 0:
        store.finish(whole, scope, data)
    if scope.seeds != asked.seeds:
        data = data.sel(seed=asked.seeds)
    if len(scope.recorded) > len(recorded):
        data = data.sel(episode=recorded)
    return data.drop_vars("final_policy") if scope.policies > asked.policies else data


def _run(request: Request, recorded: np.ndarray, store: Store | None, progress: bool) -> xr.Dataset:
    algorithms, batches = request.algorithms, store.batches if store else []
    hosts, workers = jax.process_count(), thread_count() * len(local_devices())
    if hosts > 1:  # every host must cut the same tiles, and have read the folder before any writes to it
        workers = int(multihost_utils.process_allgather(np.int32(workers)).sum())
    stored = {seed for batch in batches for seed in batch.seeds}
    if new := [seed for seed in request.seeds if seed not in stored]:
        batches.append(
            plan_batch(request, new, math.ceil(workers / len(algorithms)) if thread_count() > 1 else workers)
        )
    threads = min(thread_count(), limits.tiles_that_fit(request, max(batch.width for batch in batches)))
    if store:
        store.commit(request, batches, recorded)

    tiles = [list(tiles_of(request, batch, str(index))) for index, batch in enumerate(batches)]
    # A host with no tile of its own repeats one, so that it knows the shapes of the results.
    owned = [[part[host::hosts] or part[:1] for part in tiles] for host in range(hosts)]
    mine, results = owned[jax.process_index()], Results(request, recorded)
    total = sum(tile.size for part in mine for tile in part) * len(algorithms) * request.episodes
    with tqdm(total=total, unit=" episodes", unit_scale=True, disable=not progress or jax.process_index() > 0) as bar:
        Runner(request, results, store, threads).run(mine, bar.update)
    if hosts > 1:
        results.share_between_hosts([[tile for part in parts for tile in part] for parts in owned])
    return results.dataset([batch.width for batch in batches])


def _warn(data: xr.Dataset, request: Request) -> None:
    learners = xr.DataArray(
        [not isinstance(each, FixedPolicy) for each in request.algorithms.values()], dims="algorithm"
    )
    stayed = (data.safe_deployments.isel(episode=-1) == request.episodes) & (learners if request.named else learners[0])
    infeasible = data.infeasible.broadcast_like(data.failed)
    for runs, what in (
        (infeasible, "were skipped, because the safe policy does not meet their limit; see `infeasible`"),
        (
            data.failed & ~infeasible,
            "failed on a NaN, or on a policy that is no distribution over the available actions; see `failed`",
        ),
        (stayed, "never left the safe policy; they need more episodes, or a problem with more slack"),
    ):
        if count := int(runs.sum()):
            warnings.warn(f"{count:,} of {runs.size:,} runs {what}", SweepWarning, stacklevel=3)
