"""Problems from a table with a row for each state, action and next state."""

import math
import os
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lcmdp_jax.construct.layouts import by_step
from lcmdp_jax.construct.listed import InfeasibleError, tabular_cmdp, why_unsafe
from lcmdp_jax.core import checks, rounding
from lcmdp_jax.files import sheets
from lcmdp_jax.files.columns import LABELLED, REQUIRED, Axis, known_columns, read_budgets, read_steps
from lcmdp_jax.files.paths import located
from lcmdp_jax.problems import tables
from lcmdp_jax.problems.cmdp import CMDP
from lcmdp_jax.problems.labels import NO_ACTION, Labels


def from_table(
    rows: Any,
    *,
    horizon: int | None = None,
    budget: Any = None,
    initial_state: Any = None,
    absorbing: Collection[Any] = (),
    terminal_reward: Mapping[Any, float] | None = None,
    terminal_cost: Mapping[Any, Any] | None = None,
    discount: Any = None,
    safe_policy: Any = None,
    noise: Any = 0.0,
) -> CMDP:
    """Build a problem from a DataFrame or a CSV file. Its `labels` say which index each state and action has.

    The columns are `state`, `action`, `next_state`, `probability` and `reward`, and optionally `step`, and `cost` or
    several `cost_NAME`. A pair with no row is an unavailable action. Repeated rows are separate outcomes.

    Args:
        horizon: Needed unless there is a `step` column.
        budget: A number. For several costs, a dict by their names, or a list in the order of their columns.
        initial_state: A label, or a dict from labels to probabilities. By default, the state of the first row.
        absorbing: The states that have no rows because nothing more happens in them.
        terminal_reward: A dict from labels to numbers; other states get 0. Likewise `terminal_cost`.
        safe_policy: A dict from states to actions, or an array. By default, the safest policy.
    """
    settings = {name: value for name, value in locals().items() if name != "rows"}
    if isinstance(rows, pd.DataFrame):
        named = [name for name in rows.index.names if sheets.column_name(name) in (*LABELLED, "step")]
        return _build(rows.reset_index(named) if named else rows, ",", **settings)
    if not isinstance(rows, str | os.PathLike):
        raise ValueError(f"rows is {type(rows).__name__}; pass a pandas DataFrame, or the path of a CSV file")
    try:
        return _build(*sheets.read_sheet(located(rows), REQUIRED), **settings)
    except ValueError as error:
        raise ValueError(f"{rows}: {error}") from error


class _Outcomes(NamedTuple):
    """The rows of a table, with indices for their labels."""

    step: np.ndarray  # 0 throughout, if the table has no such column
    state: np.ndarray
    action: np.ndarray
    arrived: np.ndarray
    numbers: pd.DataFrame
    steps: tuple[int, ...]
    states: Axis
    actions: Axis

    @property
    def has_steps(self) -> bool:
        return "step" in self.numbers

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.steps) if self.has_steps else 1, len(self.states.indices), len(self.actions.indices)

    @property
    def pair(self) -> np.ndarray:
        return np.ravel_multi_index((self.step, self.state, self.action), self.shape)

    def spell(self, step: int, state: int) -> str:
        return f"state {self.states.labels[state]!r}" + f" at step {self.steps[step]}" * self.has_steps


def _build(cells: pd.DataFrame, separator: str, *, horizon: Any, budget: Any, absorbing: Any, **settings: Any) -> CMDP:
    cells, costs = known_columns(cells)
    names, budget = read_budgets(costs, budget)
    numbers = sheets.as_numbers(cells.drop(columns=list(LABELLED)), separator)
    states, (state, arrived) = Axis.read("state", cells[["state", "next_state"]])
    actions, (action,) = Axis.read("action", cells[["action"]])
    steps, step = read_steps(numbers, horizon)
    rows = _Outcomes(step, state, action, arrived, numbers, steps, states, actions)
    tables.refuse_if_too_large((len(steps), *rows.shape[1:]), len(costs), rows.shape[0])
    start = _start(states, settings["initial_state"], state[0])
    rows = _with_idle_states(rows._replace(numbers=numbers.assign(probability=_chances(rows))), start, absorbing)
    settings |= _arrays(rows, costs) | {"initial_state": start.argmax() if start.max() == start.sum() == 1 else start}
    for name, axes in (("terminal_reward", ()), ("terminal_cost", np.shape(budget))):
        settings[name] = None if settings[name] is None else states.spread(name, settings[name], axes)
    if hasattr(settings["safe_policy"], "items"):
        settings["safe_policy"] = _policy(settings["safe_policy"], rows, settings["available"])
    if settings["available"].all():
        del settings["available"]
    labels = Labels(steps, states.labels, rows.actions.labels, names)
    try:
        return tabular_cmdp(budget=budget, horizon=len(steps), **settings).replace_unchecked(labels=labels)
    except InfeasibleError as error:
        cmdp: Any = error.cmdp and error.cmdp.replace_unchecked(labels=labels)
        raise InfeasibleError(why_unsafe(cmdp, settings["safe_policy"] is not None), cmdp) from None


def _with_idle_states(rows: _Outcomes, start: np.ndarray, absorbing: Any) -> _Outcomes:
    """Give each state that has no rows one action, which stays there. It must be absorbing, or out of reach."""
    layers, size, _ = rows.shape
    idle, reached = np.ones((layers, size), bool), np.zeros((layers + 1, size), bool)
    idle[rows.step, rows.state] = False
    possible = rows.numbers["probability"].to_numpy() > 0
    reached[rows.step[possible] + rows.has_steps, rows.arrived[possible]] = len(rows.steps) > 1
    reached[0] |= start > 0
    for label in [absorbing] if np.isscalar(absorbing) else absorbing:
        reached[:, rows.states.find(label, "absorbing")] = False
    for place in np.argwhere(idle & reached[:-1])[:1]:
        raise ValueError(
            f"{rows.spell(*place)} can be reached, but has no rows; "
            "check its spelling, add them, or if nothing more happens there, list it as absorbing"
        )
    if not idle.any():
        return rows
    actions = rows.actions._replace(indices={**rows.actions.indices})
    step, state = idle.nonzero()
    staying = step, state, np.full(len(step), actions.indices.setdefault(NO_ACTION, len(actions.indices))), state
    numbers = pd.DataFrame(0.0, range(len(step)), rows.numbers.columns).assign(probability=1.0)
    joined = map(np.append, rows[:4], staying)
    return _Outcomes._make([*joined, pd.concat([rows.numbers, numbers]), rows.steps, rows.states, actions])


def _arrays(rows: _Outcomes, costs: list[str]) -> dict[str, Any]:
    """Return the transitions, payoffs and available actions, as `tabular_cmdp` takes them."""
    from scipy.sparse import csr_array

    pair, chances, count = rows.pair, rows.numbers["probability"].to_numpy(), math.prod(rows.shape)

    def total(terms: Any) -> np.ndarray:
        return np.bincount(pair, terms, count).reshape(rows.shape if rows.has_steps else rows.shape[1:])

    reward, *spent = (total(chances * rows.numbers[column].to_numpy()) for column in ("reward", *costs))
    return {
        "transitions": by_step(csr_array((chances, (pair, rows.arrived)), (count, rows.shape[1])), rows.shape[0]),
        "reward": reward,
        "cost": np.stack(spent) if len(spent) > 1 else next(iter(spent), None),
        "available": total(None) > 0,
    }


def _start(states: Axis, given: Any, first: int) -> np.ndarray:
    if hasattr(given, "items"):
        return states.spread("initial_state", given)
    return np.eye(1, len(states.indices), first if given is None else states.find(given, "initial_state"))[0]


def _chances(rows: _Outcomes) -> np.ndarray:
    """Check that the rows of each pair are a distribution, and remove its rounding."""
    numbers, pair, chances = rows.numbers, rows.pair, rows.numbers["probability"].to_numpy()
    for row in np.flatnonzero(chances < -checks.RANGE_TOLERANCE)[:1]:
        raise ValueError(f"probability in {sheets.place(numbers, row)} is {chances[row]:.7g}; it cannot be negative")
    chances = chances.clip(0)
    sums, listed = np.bincount(pair, chances)[pair], chances > 0
    is_wrong = abs(sums - 1) > checks.ROW_SUM_TOLERANCE
    if is_wrong.any():
        is_wrong &= ~rounding.explains_sums(chances[listed], pair[listed], np.bincount(pair, ~listed))[pair]
    for row in np.flatnonzero(is_wrong)[:1]:
        spelt = f"{rows.spell(rows.step[row], rows.state[row])} and action {rows.actions.labels[rows.action[row]]!r}"
        raise ValueError(
            f"the probabilities of {spelt}, from {sheets.place(numbers, row)} on, sum to {sums[row]:.7g}; "
            "they must sum to 1, so look for a row that is missing, repeated or misspelt"
        )
    return chances / sums


def _policy(chosen: Any, rows: _Outcomes, available: np.ndarray) -> np.ndarray:
    """Turn a dict from states to actions into a table. A state with only one action may be left out."""
    states, actions, policy = rows.states, rows.actions, np.zeros(available.shape[-2:], bool)
    for state, action in chosen.items():
        policy[states.find(state, "safe_policy"), actions.find(action, "safe_policy")] = True
    is_forced = available.sum(-1, keepdims=True) == 1
    policy = available & (policy | is_forced)
    for *_, state in np.argwhere(~policy.any(-1))[:1]:
        raise ValueError(f"safe_policy gives state {states.labels[state]!r} no action that is available there")
    return policy
