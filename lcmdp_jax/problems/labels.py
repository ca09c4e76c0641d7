"""The user's names for the parts of a problem."""

from typing import NamedTuple

Label = str | int


class Labels(NamedTuple):
    """Each lists the names in the order of its axis."""

    steps: tuple[int, ...]
    states: tuple[Label, ...]
    actions: tuple[Label, ...]
    constraints: tuple[str, ...] = ()  # empty unless the costs are named


NO_ACTION = "(none)"  # the only action of a state in which nothing is decided
