"""Exact answers as tables, by the problem's labels and in its units."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from lcmdp_jax.core import checks, memory
from lcmdp_jax.files.paths import Location, destination
from lcmdp_jax.files.sheets import write_sheet
from lcmdp_jax.planning import exact
from lcmdp_jax.planning.induction import EVERY_PAYOFF, induction
from lcmdp_jax.problems.cmdp import CMDP
from lcmdp_jax.problems.labels import NO_ACTION, Labels

FORMAT_VERSION = 1
_POINTS = 41
_BYTES_PER_ROW = 200


def policy_table(cmdp: CMDP, policy: Any) -> pd.DataFrame:
    """Return a row for each step, state and action that a policy may take.

    Besides its `probability`, each has the chance that the state is `reached` at that step, and the `value_function`
    there: `reward_to_go`, and `cost_to_go` or `utility_to_go`, whose names end in that of the constraint if there are
    several.
    """
    exact.need_listed_states(cmdp, "policy_table")
    size = cmdp.horizon * cmdp.states
    memory.require(size * _BYTES_PER_ROW, f"a table of {size:,} steps and states", "read the policy as an array")
    labels, own = _labels(cmdp), cmdp.constraint
    table = np.broadcast_to(exact.checked_policy(cmdp, policy), cmdp.shape)
    step, state, action = np.nonzero(table * np.array([label != NO_ACTION for label in labels.actions]))
    value, reached = exact.value_function(cmdp, policy), np.asarray(exact.occupancy(cmdp, policy)).sum(-1)
    axes = {"step": (labels.steps, step), "state": (labels.states, state), "action": (labels.actions, action)}
    columns: dict[str, Any] = {name: pd.Index(names)[places] for name, (names, places) in axes.items()}
    columns["probability"] = table[step, state, action]
    by_state = {"reached": reached, "reward_to_go": value.reward}
    if own.kind in ("budget", "threshold"):
        totals = np.reshape(getattr(value, own.payoff_name), (own.count, -1, cmdp.states))
        endings = [f"_{name}" for name in labels.constraints] or [""]
        by_state |= {f"{own.payoff_name}_to_go{end}": x for end, x in zip(endings, totals, strict=True)}
    return pd.DataFrame(columns | {name: np.asarray(x)[step, state] for name, x in by_state.items()})


def budget_curve(cmdp: CMDP, budgets: Sequence[float] | None = None, *, constraint: Any = None) -> pd.DataFrame:
    """Return the best `reward` at each `budget`, and its `price`: the reward that one more unit of budget buys.

    At a corner of the curve, the price lies between the slopes on its two sides. A budget that no policy meets has NaN.
    For a utility, the first column is the `threshold`, and the price is what one more unit of it loses.

    Args:
        budgets: By default, 41 that run evenly from the least possible cost to the least at which the price is 0.
        constraint: The name or index of the one to vary, if there are several. The others keep their limits.
    """
    exact.need_listed_states(cmdp, "budget_curve")
    own, names = cmdp.constraint, [*map(str, _labels(cmdp).constraints)]
    if own.kind not in ("budget", "threshold"):
        raise ValueError("budget_curve needs a problem with a budget or a threshold")
    if own.count > 1 and constraint is None:
        raise ValueError(f"the problem has several constraints; say which to vary, from {', '.join(names)}")
    indices = {str(index): index for index in range(own.count)} | {name: index for index, name in enumerate(names)}
    index = indices[checks.known_name("constraint", str(constraint or 0), indices)]
    cmdp = cmdp.unlabelled()
    limits = _whole_range(cmdp, index) if budgets is None else checks.real_array("budgets", budgets)
    if limits.ndim != 1 or not limits.size:
        raise ValueError(f"budgets has shape {limits.shape}; give a list of at least one number")
    best = [_best_at(cmdp, index, limit) for limit in limits.tolist()]
    reward, price = np.array([(each.reward, each.multiplier.ravel()[index]) for each in jax.device_get(best)]).T
    curve = pd.DataFrame({own.kind: limits, "reward": reward, "price": price})
    return curve.dropna(ignore_index=True) if budgets is None else curve


def export_table(table: pd.DataFrame, path: Location) -> None:
    """Write a `policy_table` or a `budget_curve` as CSV."""
    if not isinstance(table, pd.DataFrame):
        raise ValueError(f"table is {type(table).__name__}; pass what policy_table or budget_curve returned")
    write_sheet(table, destination(path), FORMAT_VERSION)


def _labels(cmdp: CMDP) -> Labels:
    numbered = tuple(map(str, range(cmdp.constraint.count))) if cmdp.constraint.count > 1 else ()
    return cmdp.labels or Labels._make([*(tuple(range(size)) for size in cmdp.shape), numbered])


def _best_at(cmdp: CMDP, index: int, limit: float) -> exact.Solution:
    limits = np.array(cmdp.constraint.limit)
    limits.flat[index] = limit
    return exact.optimal_values(cmdp.replace_unchecked(constraint=cmdp.constraint.at_limit(limits)))


def _whole_range(cmdp: CMDP, index: int) -> np.ndarray:
    own = cmdp.constraint
    weights = np.eye(1 + own.count)[1 + index]
    safest, riskiest = (np.ravel(_totals(cmdp, sign * weights))[index] for sign in (1, -1))
    free = _best_at(cmdp, index, riskiest)
    loosest = np.ravel(getattr(free, own.payoff_name))[index]
    return np.unique(np.linspace(float(safest), float(loosest), _POINTS))


@jax.jit
def _totals(cmdp: CMDP, weights: jax.Array) -> Any:
    """Return the costs, or the utilities, of the plan that is best for some weights."""
    safety = induction(cmdp, EVERY_PAYOFF)(weights)[0][1:]
    utility, cost = cmdp.constraint.totals(jnp.reshape(safety, cmdp.constraint.shape))
    return utility if cost is None else cost
