"""Problems from a table with a row for each state, action and next state."""

import os
import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from lcmdp_jax.construct.listed import InfeasibleError, tabular_cmdp, why_unsafe
from lcmdp_jax.construct.transitions import by_step
from lcmdp_jax.core import checks, rounding
from lcmdp_jax.files import sheets
from lcmdp_jax.files.paths import located
from lcmdp_jax.problems import tables
from lcmdp_jax.problems.cmdp import CMDP
from lcmdp_jax.problems.labels import NO_ACTION, Label, Labels

_NAMES = ("state", "action", "next_state")
_REQUIRED = (*_NAMES, "probability", "reward")
_WHOLE_NUMBER = re.compile(r"(0|-?[1-9]\d{0,17})(\.0+)?")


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
        named = [name for name in rows.index.names if sheets.column_name(name) in (*_NAMES, "step")]
        return _build(rows.reset_index(named) if named else rows, ",", **settings)
    if not isinstance(rows, str | os.PathLike):
        raise ValueError(f"rows is {type(rows).__name__}; pass a pandas DataFrame, or the path of a CSV file")
    try:
        return _build(*sheets.read_sheet(located(rows), _REQUIRED), **settings)
    except ValueError as error:
        raise ValueError(f"{rows}: {error}") from error


class _Axis(NamedTuple):
    """The states or the actions, found by their labels."""

    kind: str
    indices: dict[str, int]

    @classmethod
    def read(cls, kind: str, cells: pd.DataFrame) -> tuple[Self, np.ndarray]:
        """Return the labels in some columns, and each cell's index. Numbers are sorted; text keeps its order."""
        codes, found = pd.factorize(cells.to_numpy(object).ravel("F"), use_na_sentinel=False)
        texts = [*map(_text, found)]
        if "" in texts:
            column, row = np.divmod(np.argmax(codes == texts.index("")), len(cells))
            raise ValueError(f"{cells.columns[column]} in {sheets.place(cells, row)} is empty; fill in every label")
        order = sorted(set(texts), key=int) if all(map(_WHOLE_NUMBER.fullmatch, texts)) else dict.fromkeys(texts)
        axis = cls(kind, {text: index for index, text in enumerate(order)})
        return axis, np.array([axis.indices[text] for text in texts])[codes].reshape(-1, len(cells))

    @property
    def labels(self) -> tuple[Label, ...]:
        are_numbers = all(_WHOLE_NUMBER.fullmatch(text) for text in self.indices if text != NO_ACTION)
        return tuple(int(text) if are_numbers and text != NO_ACTION else text for text in self.indices)

    def find(self, label: Any, argument: str) -> int:
        if (text := _text(label)) not in self.indices:
            checks.known_name(f"{self.kind} in {argument},", text, self.indices)
        return self.indices[text]

    def spread(self, argument: str, values: Any, axes: tuple[int, ...] = ()) -> np.ndarray:
        """Turn a dict from labels to numbers into an array `[*axes, S]`."""
        if not hasattr(values, "items"):
            raise ValueError(f"{argument} is {type(values).__name__}; give a dict from states to numbers")
        array = np.zeros((len(self.indices), *axes))
        for label, value in values.items():
            number = checks.real_array(f"{argument}[{label!r}]", value)
            if number.size != array[0].size:
                raise ValueError(f"{argument}[{label!r}] has {number.size} numbers, but needs {array[0].size}")
            array[self.find(label, argument)] = number.reshape(axes)
        return array.T


def _text(label: Any) -> str:
    """Spell a label in one way, whether it came as text, an integer or a float."""
    text = "" if pd.isna(label) is True else " ".join(unicodedata.normalize("NFC", str(label)).split())
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(text)) else text


def _build(cells: pd.DataFrame, separator: str, *, horizon: Any, budget: Any, absorbing: Any, **settings: Any) -> CMDP:
    from scipy.sparse import csr_array

    cells, costs = _known_columns(cells)
    names, budget = _budgets(costs, budget)
    numbers = sheets.as_numbers(cells.drop(columns=list(_NAMES)), separator)
    states, (state, arrived) = _Axis.read("state", cells[["state", "next_state"]])
    actions, (action,) = _Axis.read("action", cells[["action"]])
    steps, step = _steps(numbers, horizon)
    size, layers = len(states.indices), len(steps) if "step" in numbers else 1
    tables.refuse_if_too_large((len(steps), size, len(actions.indices)), len(costs), layers)
    start = _start(states, settings.pop("initial_state"), state[0])

    def spell(step: int, state: int) -> str:
        return f"state {states.labels[state]!r}" + f" at step {steps[step]}" * ("step" in numbers)

    # A state with no rows gets one action, which stays there. It must be absorbing, or out of reach.
    idle, reached = np.ones((layers, size), bool), np.zeros((layers + 1, size), bool)
    idle[step, state] = False
    possible = numbers["probability"].to_numpy() > 0
    reached[step[possible] + ("step" in numbers), arrived[possible]] = len(steps) > 1
    reached[0] |= start > 0
    reached[:, [states.find(x, "absorbing") for x in ([absorbing] if np.isscalar(absorbing) else absorbing)]] = False
    for place in np.argwhere(idle & reached[:-1])[:1]:
        raise ValueError(
            f"{spell(*place)} can be reached, but has no rows; "
            "check its spelling, add them, or if nothing more happens there, list it as absorbing"
        )
    if idle.any():
        actions.indices.setdefault(NO_ACTION, len(actions.indices))
    shape = (layers, size, len(actions.indices))
    pair = np.ravel_multi_index((step, state, action), shape)
    chances = _chances(
        numbers, pair, lambda row: f"{spell(step[row], state[row])} and action {actions.labels[action[row]]!r}"
    )
    stays = np.ravel_multi_index((*idle.nonzero(), actions.indices.get(NO_ACTION, 0)), shape)
    places = np.append(pair, stays), np.append(arrived, idle.nonzero()[1])
    moves = csr_array((np.append(chances, np.ones(len(stays))), places), (np.prod(shape), size))
    kept = shape if "step" in numbers else shape[1:]
    available = np.bincount(places[0], minlength=np.prod(shape)).reshape(kept) > 0

    def mean(column: str) -> np.ndarray:
        return np.bincount(pair, chances * numbers[column].to_numpy(), available.size).reshape(kept)

    for name, axes in (("terminal_reward", ()), ("terminal_cost", np.shape(budget))):
        settings[name] = None if settings[name] is None else states.spread(name, settings[name], axes)
    if hasattr(settings["safe_policy"], "items"):
        settings["safe_policy"] = _policy(settings["safe_policy"], states, actions, available)
    labels = Labels(steps, states.labels, actions.labels, names)
    try:
        return tabular_cmdp(
            transitions=by_step(moves, layers),
            reward=mean("reward"),
            cost=np.reshape([*map(mean, costs)], (*np.shape(budget), *kept)) if costs else None,
            budget=budget,
            available=None if available.all() else available,
            initial_state=start.argmax() if start.max() == start.sum() == 1 else start,
            horizon=len(steps),
            **settings,
        ).replace_unchecked(labels=labels)
    except InfeasibleError as error:
        cmdp = error.cmdp and error.cmdp.replace_unchecked(labels=labels)
        raise InfeasibleError(why_unsafe(cmdp, settings["safe_policy"] is not None), cmdp) from None  # type: ignore[arg-type]


def _known_columns(cells: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Return the columns that mean something, by their plain names and without empty rows, and those of the costs."""
    names = [*map(sheets.column_name, cells.columns)]
    costs = [name for name in names if name == "cost" or name.startswith("cost_")]
    known = [*_REQUIRED, *costs, *["step"] * ("step" in names)]
    for name in known:
        if (count := names.count(name)) != 1:
            found = f"its columns are {', '.join(map(str, cells.columns))}"
            raise ValueError(
                f"the table has {f'{count} columns' if count else 'no column'} named {name!r}, but needs one; {found}"
            )
    cells = cells.set_axis(names, axis=1)[known]
    is_empty = np.ones(len(cells), bool)
    for _, column in cells.items():  # each looks only at the rows that are empty so far
        is_empty[is_empty.copy()] = column[is_empty].isna() | (column[is_empty].astype(str).str.strip() == "")
    if is_empty.all():
        raise ValueError("the table has no rows under its headings")
    cells = cells[~is_empty]
    return cells, costs


def _budgets(costs: list[str], budget: Any) -> tuple[tuple[str, ...], Any]:
    """Return the names of several costs, and their budgets in that order."""
    if not costs:
        if budget is not None:
            raise ValueError("a budget was given, but the table has no column named 'cost' or 'cost_NAME'")
        return (), None
    if budget is None:
        raise ValueError(f"the table has the column {costs[0]!r}; give a budget, or drop the costs for a plain MDP")
    names = [name.removeprefix("cost_") for name in costs]
    if hasattr(budget, "items"):
        by_name = {sheets.column_name(name).removeprefix("cost_"): limit for name, limit in budget.items()}
        for name in by_name:
            checks.known_name("cost in budget,", name, names)
        budget = [by_name[name] for name in names if name in by_name]
    budget = tables.limit("budget", budget)
    if budget.size != len(costs):
        raise ValueError(f"budget has {budget.size} numbers, but needs one for each of {', '.join(costs)}")
    return (tuple(names), budget) if len(costs) > 1 else ((), budget.reshape(()))


def _steps(numbers: pd.DataFrame, horizon: Any) -> tuple[tuple[int, ...], np.ndarray]:
    """Return the steps' own numbers, which may start anywhere, and each row's step counted from 0."""
    if "step" not in numbers:
        if horizon is None:
            raise ValueError("the table has no column named 'step', so the number of steps is unknown; give a horizon")
        tables.refuse_if_too_large((horizon := checks.count("horizon", horizon), 8, 1))
        return tuple(range(horizon)), np.zeros(len(numbers), int)
    steps, step = np.unique(numbers["step"], return_inverse=True)
    for gap in np.flatnonzero(steps != np.floor(steps[0]) + np.arange(len(steps)))[:1]:
        place = sheets.place(numbers, np.argmax(step == gap))
        raise ValueError(f"step in {place} is {steps[gap]:g}; the steps must be whole numbers, with none left out")
    if horizon is not None and checks.count("horizon", horizon) != len(steps):
        raise ValueError(f"horizon is {horizon}, but the table has {len(steps)} steps, {steps[0]:g} to {steps[-1]:g}")
    return tuple(map(int, steps)), step


def _start(states: _Axis, given: Any, first: int) -> np.ndarray:
    if hasattr(given, "items"):
        return states.spread("initial_state", given)
    return np.eye(1, len(states.indices), first if given is None else states.find(given, "initial_state"))[0]


def _chances(numbers: pd.DataFrame, pair: np.ndarray, spell: Any) -> np.ndarray:
    """Check that the rows of each pair are a distribution, and remove its rounding."""
    chances = numbers["probability"].to_numpy()
    for row in np.flatnonzero(chances < -checks.RANGE_TOLERANCE)[:1]:
        raise ValueError(f"probability in {sheets.place(numbers, row)} is {chances[row]:.7g}; it cannot be negative")
    chances = chances.clip(0)
    sums, listed = np.bincount(pair, chances)[pair], chances > 0
    is_wrong = abs(sums - 1) > checks.ROW_SUM_TOLERANCE
    if is_wrong.any():
        is_wrong &= ~rounding.explains_sums(chances[listed], pair[listed], np.bincount(pair, ~listed))[pair]
    for row in np.flatnonzero(is_wrong)[:1]:
        raise ValueError(
            f"the probabilities of {spell(row)}, from {sheets.place(numbers, row)} on, sum to {sums[row]:.7g}; "
            "they must sum to 1, so look for a row that is missing, repeated or misspelt"
        )
    return chances / sums


def _policy(chosen: Any, states: _Axis, actions: _Axis, available: np.ndarray) -> np.ndarray:
    """Turn a dict from states to actions into a table. A state with only one action may be left out."""
    policy = np.zeros(available.shape[-2:], bool)
    for state, action in chosen.items():
        policy[states.find(state, "safe_policy"), actions.find(action, "safe_policy")] = True
    is_forced = available.sum(-1, keepdims=True) == 1
    policy = available & (policy | is_forced)
    for *_, state in np.argwhere(~policy.any(-1))[:1]:
        raise ValueError(f"safe_policy gives state {states.labels[state]!r} no action that is available there")
    return policy
