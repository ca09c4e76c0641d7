"""Fields that declare what they accept."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lcmdp_jax.core import checks
from lcmdp_jax.core.pytree import is_concrete

Setting = Any  # a number, which may be traced; None until it has been derived


def setting(
    default: Any = None,
    *,
    above: float = -math.inf,
    at_least: float = -math.inf,
    below: float = math.inf,
    at_most: float = math.inf,
    per_step: bool = False,
) -> Any:
    """Declare a number and its range. A default of None leaves it for `resolve` to derive.

    With `per_step`, it may also be one number for each step.
    """
    check = functools.partial(checks.in_range, above=above, at_least=at_least, below=below, at_most=at_most)
    return dataclasses.field(default=default, metadata={"check": check, "per_step": per_step})


def size(default: int, *, at_least: int = 1, at_most: int) -> Any:
    """Declare a whole number that shapes arrays, so that a new value recompiles."""
    check = functools.partial(checks.count, least=at_least, most=at_most)
    return dataclasses.field(default=default, metadata={"check": check, "static": True})


def flag() -> Any:
    """Declare a choice that is off by default. Changing it recompiles."""
    return part("True or False", lambda value: isinstance(value, bool | np.bool_), default=False, static=True)


def choice() -> Any:
    """Declare a `flag` whose default, None, leaves the choice to the learner."""
    return part("True or False", lambda value: isinstance(value, bool | np.bool_), static=True)


def part(expected: str, accepts: Callable[[Any], bool], *, default: Any = None, static: bool = False) -> Any:
    """Declare a field that is no number, such as a search, and so cannot be in a grid."""

    def check(name: str, value: Any) -> Any:
        if not accepts(value):
            raise ValueError(f"{name} is {value!r}; it must be {expected}")
        return value

    return dataclasses.field(default=default, metadata={"check": check, "static": static, "numeric": False})


def episode_count(needed: Callable[[Any, Any], bool] = lambda algorithm, task: True, *, static: bool = False) -> Any:
    """Declare `planned_episodes`, which a simulation fills in if `needed(algorithm, task)`."""

    def check(name: str, value: Any) -> Any:
        return checks.count(name, value) if is_concrete(value) else value

    return dataclasses.field(default=None, metadata={"check": check, "static": static, "needed": needed})
