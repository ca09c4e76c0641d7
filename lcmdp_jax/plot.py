"""Plots of the results of `sweep`. Each draws on the Axes that it is given, or on a new one, and returns it."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from lcmdp_jax.core import checks
from lcmdp_jax.reports.statistics import (
    CONFIDENCE,
    mean_interval,
    replicates,
    run_dims,
    total_over_constraints,
    with_episodes,
)

__all__ = ["budget_curve", "curves", "heatmap", "overview", "paper_figure", "policy", "tradeoff"]

# Okabe and Ito's colours, with dashes, so that curves stay apart for colour-blind readers and in print.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)))
_LABELS = {"strong_regret": "Regret (positive parts)", "safe_deployments": "Safe-policy deployments"}
_NEVER_NEGATIVE = ("strong_regret", "violation", "safe_deployments", "unsafe_episodes", "step_violations")
_PAPER_NAMES = {
    "opse": "OPSE-LCMDP",
    "ghosh2024": "Ghosh et al. (2024)",
    "uniform": "Uniform policy",
    "dope": "DOPE",
    "bernstein": "BernsteinOPSE",
}


def curves(data: xr.Dataset, quantity: str = "regret", ax: Axes | None = None, *, log: bool = False) -> Axes:
    """Draw the mean of a quantity against the episode, with its confidence band, for each algorithm and grid point."""
    ax = _axes(ax)
    values = _quantity(data, quantity)
    _legend(ax, [*_draw_curves(ax, values, log), *_band_key(values)])
    ax.set_ylabel(_label(data, quantity))
    return ax


def heatmap(data: xr.Dataset, quantity: str = "regret", ax: Axes | None = None) -> Axes:
    """Draw the mean final value of a quantity over a grid of two settings. Cells without a result are left empty."""
    data = with_episodes(data)
    mean = mean_interval(total_over_constraints(_quantity(data, quantity).isel(episode=-1)))[0]
    mean = mean.squeeze() if mean.ndim > 2 else mean
    if mean.ndim != 2:
        raise ValueError(f"a heat map needs two dimensions, but the data has {list(mean.dims)}; choose with data.sel")
    ax = _axes(ax)
    image = ax.imshow(mean, origin="lower", aspect="auto")
    for axis, dim in zip((ax.yaxis, ax.xaxis), mean.dims, strict=True):
        axis.set_ticks(range(mean.sizes[dim]), [_text(value) for value in mean[dim].values], parse_math=False)
        axis.set_label_text(str(dim))
    ax.figure.colorbar(image, ax=ax, label=f"{_label(data, quantity)}, mean at episode {float(data.episode[-1]):,.0f}")
    return ax


def tradeoff(data: xr.Dataset, ax: Axes | None = None) -> Axes:
    """Draw final regret against final violation, with confidence intervals, for each algorithm and grid point."""
    ax, final = _axes(ax), with_episodes(data).isel(episode=-1)
    pairs = zip(_groups(total_over_constraints(final.violation)), _groups(final.regret), strict=True)
    handles = []
    for ((label, violation), (_, regret)), colour, marker in zip(
        pairs, itertools.cycle(_COLOURS), itertools.cycle("osD^v")
    ):
        (x, x_error), (y, y_error) = mean_interval(violation), mean_interval(regret)
        reach = [[float(np.minimum(x_error, x))], [float(x_error)]]  # a violation is never negative
        bars = ax.errorbar(float(x), float(y), float(y_error), reach, fmt=marker, color=colour, capsize=3)
        handles.append((bars, label))
    _legend(ax, handles, title=f"Bars: {_confidence(final.regret)}")
    ax.set(xlabel=_label(data, "violation"), ylabel=_label(data, "regret"))
    return ax


def policy(data: Any, ax: Axes | None = None) -> Axes:
    """Draw a policy `[H, S, A]`, or the mean `final_policy` over the runs of a sweep made with `policies=True`."""
    if isinstance(data, xr.Dataset):
        if "final_policy" not in data:
            raise ValueError("the data holds no policy; run sweep with policies=True")
        data = data.final_policy
    table = np.asarray(data.mean(run_dims(data)) if isinstance(data, xr.DataArray) else data)
    if table.ndim != 3:
        raise ValueError(f"the policy has shape {table.shape}, but needs (H, S, A); choose one with data.sel")
    ax, (horizon, states, actions) = _axes(ax), table.shape
    columns = table.transpose(1, 0, 2).reshape(states, -1)
    image = ax.imshow(
        columns, cmap="Blues", vmin=0, vmax=1, aspect="auto", extent=(0.5, horizon + 0.5, states - 0.5, -0.5)
    )
    ax.vlines(np.arange(1.5, horizon), -0.5, states - 0.5, "0.2", linewidth=0.8)
    ax.set(xlabel=f"Step (within each, actions 0 to {actions - 1} from left to right)", ylabel="State")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.figure.colorbar(image, ax=ax, label="Probability")
    return ax


def budget_curve(curve: pd.DataFrame) -> Figure:
    """Draw what `lc.budget_curve` returns: the best reward against the budget, and beneath it the price."""
    if not isinstance(curve, pd.DataFrame) or list(curve.columns[1:3]) != ["reward", "price"]:
        raise ValueError("the curve must be what budget_curve returned")
    limit, figure = curve.columns[0], plt.figure(figsize=(5.5, 4.8), layout="constrained")
    curve, (above, below) = curve.sort_values(limit), figure.subplots(2, sharex=True, height_ratios=(3, 2))
    above.plot(curve[limit], curve.reward, ".-", color=_COLOURS[0])
    below.plot(curve[limit], curve.price, ".-", color=_COLOURS[1], drawstyle="steps-mid", clip_on=False)
    above.set(ylabel="Best reward")
    below.set(xlabel=limit.capitalize(), ylabel=f"Price (reward per\nunit of {limit})", ylim=(0, None))
    for ax in (above, below):
        _tidy(ax, [ax.xaxis, ax.yaxis])
    figure.align_ylabels()
    return figure


def overview(data: xr.Dataset) -> Figure:
    """Draw regret, its positive parts, violation and safe-policy deployments side by side."""
    return _panels({"": data}, ("regret", "strong_regret"), {})


def paper_figure(results: Mapping[str, xr.Dataset]) -> Figure:
    """Draw the paper's figure, with a row for each named sweep."""
    return _panels(results, ("strong_regret",), _PAPER_NAMES)


def _panels(results: Mapping[str, xr.Dataset], regrets: tuple[str, ...], names: Mapping[str, str]) -> Figure:
    quantities = (*regrets, "violation", "safe_deployments")
    figure = plt.figure(figsize=(3.5 * len(quantities), 2.7 * len(results) + 0.6), layout="constrained")
    handles: dict[str, Any] = {}
    order = [label for data in results.values() for label, _ in _groups(data.violation)]
    for row, (title, data) in zip(
        figure.subplots(len(results), len(quantities), squeeze=False), results.items(), strict=True
    ):
        for ax, quantity in zip(row, quantities, strict=True):
            values, deployments = _quantity(data, quantity), quantity == "safe_deployments"
            if deployments and "algorithm" in values.dims and values.any():
                values = values.sel(algorithm=(values > 0).any([dim for dim in values.dims if dim != "algorithm"]))
            drawn = _draw_curves(ax, values, deployments, order + [label for label, _ in _groups(data.regret)])
            handles |= {names.get(label, label): line for line, label in drawn}
            ax.set_ylabel(_label(data, quantity))
        row[0].set_title(title.capitalize(), loc="left", fontweight="bold", parse_math=False)
    figure.align_ylabels()
    entries = [*((line, label) for label, line in handles.items()), *_band_key(data.regret)]
    _legend(figure, entries, loc="outside lower center", ncols=min(len(entries), 5 if names else 3))
    return figure


def _draw_curves(ax: Axes, values: xr.DataArray, log: bool, order: list[str] | None = None) -> list[tuple[Any, str]]:
    """Draw each group's mean and band. `order` keeps a label's style the same from one panel to the next."""
    groups, handles = list(_groups(values)), []
    styles = list(dict.fromkeys(order or [label for label, _ in groups]))
    for label, group in groups:
        mean, half_width = mean_interval(group)
        colour, dashes = (choices[styles.index(label) % len(choices)] for choices in (_COLOURS, _DASHES))
        style: dict[str, Any] = {"linestyle": dashes, "linewidth": 1.8, "marker": "o" if mean.size == 1 else ""}
        handles.append((ax.plot(mean.episode, mean, color=colour, **style)[0], label))
        low = (mean - half_width).clip(0 if values.name in _NEVER_NEGATIVE else -np.inf)
        ax.fill_between(mean.episode, low, mean + half_width, color=colour, alpha=0.16, linewidth=0)
    ax.set(xlabel="Episode", xscale="log" if log else "linear")
    ax.margins(x=0)
    _tidy(ax, [ax.yaxis] if log else [ax.xaxis, ax.yaxis])
    return handles


def _tidy(ax: Axes, linear: list[Any]) -> None:
    for axis in linear:
        axis.set_major_locator(MaxNLocator(4 if axis is ax.xaxis else 5, steps=[1, 2, 2.5, 5, 10]))
        axis.set_major_formatter(StrMethodFormatter("{x:,.8g}"))
    ax.grid(alpha=0.25, linewidth=0.6)
    ax.spines[["top", "right"]].set_visible(False)


def _groups(values: xr.DataArray) -> Iterator[tuple[str, xr.DataArray]]:
    """Yield the runs of each algorithm, grid point and constraint, with a label."""
    dims = [dim for dim in values.dims if dim not in ("problem", "seed", "episode")]
    for place in np.ndindex(*(values.sizes[dim] for dim in dims)):
        group = values.isel(dict(zip(dims, place, strict=True)))
        parts = [("" if dim == "algorithm" else f"{dim} = ") + _text(group[dim].item()) for dim in dims]
        yield ", ".join(parts) or "Mean", group


def _band_key(values: xr.DataArray) -> list[tuple[Any, str]]:
    return [(Patch(color="0.4", alpha=0.25, linewidth=0), _confidence(values))] if replicates(values)[0] > 1 else []


def _confidence(values: xr.DataArray) -> str:
    count, units = replicates(values)
    behind = f" {count:,} runs" if units == "seeds" else f"\nmeans of {count:,} problems"
    return f"{CONFIDENCE:.0%} confidence,{behind}"


def _legend(parent: Any, entries: list[tuple[Any, str]], **options: Any) -> None:
    # Setting the texts afterwards keeps a name literal: Matplotlib would hide "_a" and typeset "$a$".
    legend = parent.legend(
        [handle for handle, _ in entries], ["-"] * len(entries), frameon=False, fontsize=9, **options
    )
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=label, parse_math=False)


def _quantity(data: xr.Dataset, name: str) -> xr.DataArray:
    data = with_episodes(data)
    over_time = [str(key) for key, values in data.items() if "episode" in values.dims]
    return data[checks.known_name("quantity", name, over_time)].where(data.failed == 0)


def _label(data: xr.Dataset, quantity: str) -> str:
    estimated = data.attrs.get("evaluation") == "Monte Carlo" and quantity not in ("safe_deployments", "multiplier")
    return _LABELS.get(quantity, quantity.replace("_", " ").capitalize()) + " (Monte Carlo)" * estimated


def _text(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _axes(ax: Axes | None) -> Axes:
    return ax or plt.figure(layout="constrained").add_subplot()
