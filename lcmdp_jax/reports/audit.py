"""How often an algorithm is unsafe, on one problem or on families written to break it."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from lcmdp_jax.envs.hard import FAMILIES
from lcmdp_jax.reports.statistics import run_dims, summary
from lcmdp_jax.sweeps.sweep import SweepWarning, sweep


def audit(
    algorithm: Any,
    cmdp: Any = None,
    *,
    seeds: int | Sequence[int] = 1024,
    episodes: int = 10_000,
    progress: bool = True,
) -> pd.DataFrame:
    """Return a row for each family, with the share of unsafe runs and its exact 95% upper bound.

    `worst_shortfall` is the most by which any episode missed its limit, so it is negative if all were
    safe. `sweep(algorithm, family, seeds=[worst_seed], episodes=episodes)` replays that run. `idle_runs` never left the
    safe policy, and so say nothing about the certificate.

    Args:
        cmdp: Whatever `sweep` takes, or a dict of such by name. By default, `envs.hard.FAMILIES`.
        seeds: For each family, a count or a list.
    """
    if isinstance(algorithm, Mapping):
        raise ValueError("audit takes one algorithm; call it once for each")
    families = FAMILIES if cmdp is None else cmdp if isinstance(cmdp, Mapping) else {"problem": cmdp}
    rows = {}
    for name, family in families.items():
        with warnings.catch_warnings(action="ignore", category=SweepWarning):  # the table has the same counts
            data = sweep(algorithm, family, seeds=seeds, episodes=episodes, record=[], progress=progress)
        final = data.isel(episode=-1)
        shortfalls = final.worst_shortfall.fillna(-float("inf"))
        worst = shortfalls.isel(shortfalls.argmax(...))
        kept = ["runs", "failed", "unsafe_runs", "unsafe_share", "unsafe_upper_bound", "regret"]
        rows[name] = summary(data)[kept].assign(
            idle_runs=int((final.safe_deployments == episodes).sum()),
            worst_shortfall=float(worst),
            **{f"worst_{dim}": int(worst[dim]) for dim in run_dims(data)},
        )
    return pd.concat(rows, names=["family"]).droplevel(1)
