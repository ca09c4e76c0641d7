"""What the commands do."""

import contextlib
import json
import tomllib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import lcmdp_jax as lc
from lcmdp_jax.algorithms.catalogue import build_algorithm
from lcmdp_jax.cli import outputs
from lcmdp_jax.cli.study import read_study
from lcmdp_jax.core import checks
from lcmdp_jax.files.paths import destination
from lcmdp_jax.reports.statistics import mean_interval, unsafe_runs

_PLOTS = ("overview", "curves", "heatmap", "tradeoff", "policy")


def reproduce(tasks: list[str] | None, seeds: int, episodes: int, out: Path, bernstein: bool) -> None:
    families = lc.presets.PAPER_TASKS
    names = [checks.known_name("task", name, families) for name in dict.fromkeys(tasks or families)]
    seeds = checks.count("seeds", seeds)
    algorithms = {
        name: lc.presets.paper(name) | ({"bernstein": lc.BernsteinOPSE()} if bernstein else {}) for name in names
    }
    others = [name for name in families if name not in names]
    folder = outputs.folder_for_figure(
        out, algorithms, others, seeds=seeds, episodes=checks.count("episodes", episodes)
    )
    if folder != out:
        print(f"{out} holds results that this run would not make again, so it writes to {folder}")
    destination(folder / "figure.png").parent.mkdir(parents=True, exist_ok=True)
    results, rows = {}, {}
    for name in names:
        results[name] = data = lc.sweep(algorithms[name], families[name], seeds=seeds, episodes=episodes)
        lc.save_results(data, folder / f"{name}.nc")
        final = data.isel(episode=-1, drop=True)
        columns = {
            "regret": final.strong_regret,
            "violation": final.violation,
            "safe deployments": final.safe_deployments,
        }
        rows[name] = pd.DataFrame({title: _with_interval(values) for title, values in columns.items()})
        rows[name]["unsafe runs"] = (final.unsafe_episodes > 0).sum("seed")
    figure = lc.plot.paper_figure(results)
    for suffix in ("png", "pdf"):
        outputs.save_figure(figure, destination(folder / f"figure.{suffix}"))
    print(f"Means of {seeds:,} runs after {episodes:,} episodes, +/- 95% confidence. Regret sums positive parts.")
    print(pd.concat(rows, names=["task"]).to_string())
    for name, data in results.items():
        _report_broken_promises(data, f" on the {name} task")
    print(f"Wrote figure.png, figure.pdf and the data to {folder}")


def run(study: Path, out: Path | None, seeds: int | None, episodes: int | None) -> None:
    arguments = read_study(study, {"out": out, "seeds": seeds, "episodes": episodes})
    try:
        data = lc.sweep(**arguments)
    except KeyboardInterrupt:
        print(f"Stopped. The same command resumes from {arguments['out']}")
        raise
    _print_table(lc.summary(data))
    _report_broken_promises(data)
    print(f"The results are in {arguments['out']}")


def plot(results: Path, kind: str, quantity: str, selections: list[str], out: Path | None) -> None:
    draw = getattr(lc.plot, checks.known_name("kind of plot", kind, _PLOTS))
    data, out = lc.load_results(results), out or outputs.beside(results, f"{kind}.png")
    file = outputs.output(out, results, outputs.is_picture)
    for dim, text in map(_assignment, selections):
        labels = data[checks.known_name("dimension", dim, map(str, data.indexes))].to_numpy()
        names = [label if isinstance(label, str) else f"{label:.10g}" for label in labels]
        wanted = (
            f"{value:.10g}" if labels.dtype.kind in "iuf" and isinstance(value := _value(text), int | float) else text
        )
        data = data.isel({dim: names.index(checks.known_name(dim, wanted, names))})
    outputs.save_figure((draw(data, quantity) if kind in ("curves", "heatmap") else draw(data)).figure, file)
    print(f"Wrote {out}")


def export(results: Path, out: Path | None) -> None:
    data, out = lc.load_results(results), out or outputs.beside(results, "table.csv")
    lc.export_csv(data, outputs.output(out, results, outputs.is_export))
    print(f"Wrote {out}")


def audit(
    problem: Path | None,
    name: str,
    settings: list[str],
    families: list[str] | None,
    first: int,
    seeds: int,
    episodes: int,
) -> bool:
    """Print the audit, and return whether every run finished safely."""
    seeds = checks.count("seeds", seeds)
    algorithm = build_algorithm({key: _value(text) for key, text in map(_assignment, settings)} | {"name": name})
    if problem is not None and families:
        raise ValueError("both a problem and --family were given; choose one")
    hard = lc.envs.hard.FAMILIES
    cases: dict[str, Any] = {key: hard[checks.known_name("family", key, hard)] for key in families or hard}
    cases = cases if problem is None else {problem.name: lc.load_problem(problem)}
    table = lc.audit(algorithm, cases, seeds=range(first, first + seeds), episodes=episodes)
    _print_table(table)
    print(f"{table.unsafe_runs.sum():,} of {table.runs.sum():,} runs were unsafe.")
    for family, row in table[table.unsafe_runs > 0].iterrows():
        where = f"--family {family} " * (problem is None)
        print(f"To replay the worst, use {where}--first-seed {row.worst_seed:.0f} --seeds 1")
    return not (table.unsafe_runs.any() or table.failed.any())


def _report_broken_promises(data: xr.Dataset, where: str = "") -> None:
    for name in json.loads(data.attrs["promises_safety"]):
        if len(table := unsafe_runs(data.sel(algorithm=name))):
            print(f"UNSAFE: {name} promises safety, but played {table.unsafe_episodes.sum():,} unsafe episodes{where}:")
            _print_table(table)


def _print_table(table: pd.DataFrame) -> None:
    print(table.to_string(float_format=lambda value: f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"))


def _with_interval(values: xr.DataArray) -> pd.Series:
    mean, half_width = (part.to_series() for part in mean_interval(values))
    return mean.map("{:,.1f}".format) + half_width.map(lambda width: "" if np.isnan(width) else f" +/- {width:,.1f}")


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"{text!r} has no '='; write it as name=value")
    return name.strip(), value.strip()


def _value(text: str) -> Any:
    """Read a number, a list or a truth value as TOML does. Anything else is a name."""
    try:
        return float(text)
    except ValueError:
        with contextlib.suppress(tomllib.TOMLDecodeError):
            if text.lower().startswith(("[", "true", "false")):
                return tomllib.loads(f"value = {text.lower()}")["value"]
        return text
