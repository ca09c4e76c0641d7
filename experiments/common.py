"""What the experiments share. Each script prints Markdown tables, and saves its figure under docs/figures."""

import multiprocessing
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

import lcmdp_jax as lc

warnings.simplefilter("ignore", lc.SweepWarning)


def sweep(*arguments: Any, **options: Any) -> xr.Dataset:
    return lc.sweep(*arguments, progress=False, **options)


def timed_sweep(*arguments: Any, episodes: int, **options: Any) -> tuple[xr.Dataset, float]:
    """Return a sweep, and its wall time in microseconds per episode of one run, after compilation."""
    sweep(*arguments, episodes=1, **options)
    begun = time.perf_counter()
    data = sweep(*arguments, episodes=episodes, **options)
    return data, (time.perf_counter() - begun) * 1e6 / (data.failed.size * episodes)


def isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a fresh process, so that its compilation and its peak memory are its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_megabytes() -> float:
    """Unlike `ru_maxrss`, this does not count what a parent process held."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def show(title: str, rows: list[dict[str, Any]]) -> None:
    def cell(value: Any) -> str:
        if isinstance(value, str) or pd.isna(value):
            return value if isinstance(value, str) else ""
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

    table = pd.DataFrame(rows)
    lines = [list(table.columns), ["---"] * table.shape[1], *(list(map(cell, row)) for row in table.to_numpy(object))]
    print(f"\n{title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def save(figure: Figure, name: str) -> None:
    figure.savefig(Path(__file__).parents[1] / "docs" / "figures" / f"{name}.png", dpi=120)
