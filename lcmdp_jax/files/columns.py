"""The columns of a model's table: its labels, steps and costs."""

import re
import unicodedata
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from lcmdp_jax.core import checks
from lcmdp_jax.files import sheets
from lcmdp_jax.problems import tables
from lcmdp_jax.problems.labels import NO_ACTION, Label

LABELLED = ("state", "action", "next_state")
REQUIRED = (*LABELLED, "probability", "reward")
_WHOLE_NUMBER = re.compile(r"(0|-?[1-9]\d{0,17})(\.0+)?")


class Axis(NamedTuple):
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


def known_columns(cells: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Return the columns that mean something, by their plain names and without empty rows, and those of the costs."""
    names = [*map(sheets.column_name, cells.columns)]
    costs = [name for name in names if name == "cost" or name.startswith("cost_")]
    known = [*REQUIRED, *costs, *["step"] * ("step" in names)]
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
    return cells[~is_empty], costs


def read_budgets(costs: list[str], budget: Any) -> tuple[tuple[str, ...], Any]:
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


def read_steps(numbers: pd.DataFrame, horizon: Any) -> tuple[tuple[int, ...], np.ndarray]:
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
