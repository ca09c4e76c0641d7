"""What `lcmdp solve` does."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

import lcmdp_jax as lc
from lcmdp_jax.cli import outputs
from lcmdp_jax.cli.study import read_problem
from lcmdp_jax.files.policies import save_solution


def solve(problem: Path, settings: dict[str, Any], out: Path | None, curve: Path | None, vary: str | None) -> None:
    for name in settings.keys() & {"budget", "terminal_reward", "terminal_cost"}:
        settings[name] = _numbers(name, settings[name])
    cmdp = read_problem(problem, settings)
    best = lc.solve(cmdp)
    if np.isnan(np.asarray(best.reward)):
        raise ValueError(f"{problem}: no policy meets its {cmdp.constraint.kind}; loosen it")
    if out and curve and out.resolve() == curve.resolve():
        raise ValueError(f"--out and --curve are both {out}; choose two files")
    is_policy = functools.partial(outputs.is_export, first_columns=b"step,state,action,")
    is_curve = functools.partial(outputs.is_export, first_columns=f"{cmdp.constraint.kind},reward,price,".encode())
    is_solution = functools.partial(outputs.is_solved_policy, policy=best.policy)
    policy_file = out and outputs.output(out, problem, is_policy if _is_csv(out) else is_solution)
    curve_file = curve and outputs.output(curve, problem, is_curve if _is_csv(curve) else outputs.is_picture)
    points = lc.budget_curve(cmdp, constraint=vary) if curve else None
    _print_summary(cmdp, best)
    if policy_file:
        if _is_csv(policy_file):
            lc.export_table(lc.policy_table(cmdp, best.policy), policy_file)
        else:
            save_solution(best.policy, policy_file)
        print(f"Wrote the policy to {out}")
    if curve_file:
        if _is_csv(curve_file):
            lc.export_table(points, curve_file)
        else:
            outputs.save_figure(lc.plot.budget_curve(points), curve_file)
        print(f"Wrote the curve to {curve}")


def _print_summary(cmdp: lc.CMDP, best: lc.Solution) -> None:
    print(f"{cmdp.states:,} states, {cmdp.actions} actions, horizon {cmdp.horizon}")
    lines: dict[str, Any] = {}
    if cmdp.labels:
        lines["start"] = cmdp.labels.states[cmdp.initial_state] if cmdp.initial_state.ndim == 0 else None
        lines["costs"] = cmdp.labels.constraints or None
    lines["optimal reward"] = best.reward
    if cmdp.constraint.kind != "none":
        is_cost = best.cost is not None
        lines |= (
            {"cost": best.cost, "budget": best.budget}
            if is_cost
            else {"utility": best.utility, "threshold": cmdp.threshold}
        )
        lines["multiplier"] = best.multiplier
        lines |= {"safe policy's reward": cmdp.totals(cmdp.stored_safe_policy)[0], "safe policy's slack": cmdp.slack}
    for name, values in lines.items():
        if values is not None:
            print(f"{name:22}", *(f"{x:.6g}" if x.dtype.kind == "f" else x for x in np.ravel(values)))


def _is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


def _numbers(name: str, texts: list[str]) -> Any:
    """Read repeated options as a list of numbers, or if they are written NAME=NUMBER, as a dict."""
    parts = [text.rpartition("=") for text in texts]
    try:
        numbers = [float(number) for _, _, number in parts]
    except ValueError as error:
        raise ValueError(f"--{name.replace('_', '-')} is {' '.join(texts)!r}; write a number such as 1500.5") from error
    names = [label for label, _, _ in parts]
    if name == "budget" and not any(names):
        return numbers
    if not all(names) or len(set(names)) < len(names):
        raise ValueError(f"--{name.replace('_', '-')} is {' '.join(texts)!r}; write NAME=NUMBER once for each name")
    return dict(zip(names, numbers, strict=True))
