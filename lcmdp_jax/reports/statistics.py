"""Summaries over runs. Failed runs are left out of means, and counted."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from lcmdp_jax.simulation.history import History

CONFIDENCE = 0.95
_ONCE_A_RUN = ("optimal_value", "failed", "final_policy")


def run_dims(data: xr.Dataset | xr.DataArray) -> list[str]:
    return [dim for dim in ("problem", "seed") if dim in data.dims]


def replicates(data: xr.Dataset | xr.DataArray) -> tuple[int, str]:
    """Return how many independent units an interval rests on, and their name.

    The seeds of one problem say nothing about another, so with several problems each one's mean is a unit.
    """
    problems = data.sizes.get("problem", 1)
    return (problems, "problems") if problems > 1 else (data.sizes.get("seed", 1), "seeds")


def mean_interval(values: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray]:
    """Return the mean over the `replicates`, and the half-width of its Student t interval, which one leaves NaN."""
    values = values.astype(float)
    if replicates(values)[1] == "problems" and "seed" in values.dims:
        values = _mean(values, ["seed"])
    units = run_dims(values)
    mean, count = _mean(values, units), values.notnull().sum(units)
    freedom = (count - 1).where(count > 1)
    error = (((values - mean) ** 2).sum(units) / freedom / count) ** 0.5
    return mean, error * special.stdtrit(freedom, (1 + CONFIDENCE) / 2)


def _mean(values: xr.DataArray, dims: list[str]) -> xr.DataArray:
    count = values.notnull().sum(dims)
    return values.sum(dims) / count.where(count > 0)


def with_episodes(data: xr.Dataset) -> xr.Dataset:
    """Return a slice of some results with its episodes on an axis and in order, even if it has only one."""
    if empty := [dim for dim, size in data.sizes.items() if not size]:
        raise ValueError(f"the data has no {empty[0]} left; select at least one")
    if "episode" in data.dims:
        return data if data.indexes["episode"].is_monotonic_increasing else data.sortby("episode")
    over_time = [name for name in data if name in History._fields and name not in _ONCE_A_RUN]
    episode = [data.episode.item() if "episode" in data.coords else np.nan]
    data = data.drop_vars("episode", errors="ignore")
    return data.assign({name: data[name].expand_dims(episode=episode, axis=-1) for name in over_time})


def share_upper_bound(events: Any, trials: Any) -> Any:
    """Return the exact (Clopper-Pearson) one-sided 95% upper bound on a probability."""
    return xr.where(events < trials, special.betaincinv(events + 1, np.maximum(trials - events, 1), CONFIDENCE), 1.0)


def growth_exponent(curve: xr.DataArray, since: float | None = None) -> xr.DataArray:
    """Fit `curve ~ episode^exponent` from episode `since` on, by default over the last decade. NaN unless positive."""
    tail = curve.isel(episode=~(curve.episode < (float(curve.episode[-1]) / 10 if since is None else since)))
    x = np.log(tail.episode.astype(float))
    x -= x.mean()
    return (x * np.log(tail.where(tail > 0))).sum("episode", skipna=False) / ((x * x).sum() or np.nan)


def summary(data: xr.Dataset) -> pd.DataFrame:
    """Return a row for each algorithm and grid point.

    It gives the mean regret, strong regret and violation at the last episode, each with its 95% confidence interval.
    With several problems, each problem's mean is one observation, and `interval_over` says so. It also gives the
    exponent of the regret's growth over the last decade, and the share of runs with an unsafe episode, with its exact
    95% upper bound for these problems. `data` may be any slice of a sweep's results.
    """
    data = with_episodes(data)
    runs, final = run_dims(data), data.isel(episode=-1, drop=True)
    # Masking with `where` turns the flags into numbers, and leaves NaN for the runs that it drops.
    kept, failed, unsafe = final.failed.notnull(), final.failed == 1, final.unsafe_episodes > 0

    def count(flags: xr.DataArray) -> xr.DataArray:
        return flags.astype(int).sum(runs)

    judged, unsafe_runs = count(unsafe | (kept & ~failed)), count(unsafe)
    columns: dict[str, Any] = {"runs": count(kept), "failed": count(failed)}
    for name in ("regret", "strong_regret", "violation"):
        mean, half_width = mean_interval(total_over_constraints(final[name]))
        low = mean - half_width if name == "regret" else (mean - half_width).clip(0)
        columns |= {name: mean, f"{name}_low": low, f"{name}_high": mean + half_width}
    columns |= {
        "interval_over": replicates(data)[1],
        "exponent": growth_exponent(mean_interval(data.regret)[0]),
        "safe_deployments": mean_interval(final.safe_deployments.where(~failed))[0],
        "unsafe_runs": unsafe_runs,
        "unsafe_share": unsafe_runs / judged.where(judged > 0),
        "unsafe_upper_bound": share_upper_bound(unsafe_runs, judged),
    }
    table = xr.Dataset(columns).reset_coords(drop=True)
    return table.to_dataframe() if table.dims else pd.DataFrame([{name: table[name].item() for name in columns}])


def total_over_constraints(values: xr.DataArray) -> xr.DataArray:
    return values.sum("constraint", skipna=False) if "constraint" in values.dims else values


def unsafe_runs(data: xr.Dataset) -> pd.DataFrame:
    """Return a row for each run with an unsafe episode: how many, the worst shortfall, and when they had begun."""
    final = data.isel(episode=-1, drop=True)
    worst = final.worst_shortfall.max("constraint") if "constraint" in data.dims else final.worst_shortfall
    first = data.episode.isel(episode=(data.unsafe_episodes > 0).argmax("episode"), drop=True)
    columns = {"unsafe_episodes": final.unsafe_episodes, "worst_shortfall": worst, "first_by_episode": first}
    table = xr.Dataset(columns).reset_coords(drop=True).to_dataframe()
    return table[table.unsafe_episodes > 0]
