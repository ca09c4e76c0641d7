"""Checks of user input on the host. Each error names the argument, the place and the fix."""

import difflib
import math
import numbers
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from lcmdp_jax.core import memory, rounding
from lcmdp_jax.core.pytree import is_concrete

RANGE_TOLERANCE = 1e-6
ROW_SUM_TOLERANCE = 2e-5
_MOST_LISTED = 40
_CHECKING_BYTES = 24  # for each entry: the float64 copies that checking an array makes


def real_array(name: str, value: Any) -> Any:
    """Return finite numbers as a float64 NumPy array. Traced values pass through unread."""
    return finite(name, numbers_in(name, value))


def finite(name: str, array: Any, where: Any = True) -> Any:
    if is_concrete(array, where):
        refuse_where(~np.isfinite(array) & where, name, array, "every entry must be a finite number")
    return array


def numbers_in(name: str, value: Any) -> Any:
    """`real_array`, for a table in which some entries will be ignored, and so need not be finite."""
    if not is_concrete(value):
        return jax.numpy.asarray(value, float)
    entries = len(value) if isinstance(value, range) else getattr(value, "size", 0)
    memory.require(entries * _CHECKING_BYTES, f"the {entries:,} entries of {name}", "make it smaller")
    # NumPy would read the number hidden under a mask.
    if any(map(np.ma.is_masked, jax.tree.leaves(value))):
        raise ValueError(f"{name} has a masked entry; fill in every number")
    try:
        array = np.arange(value.start, value.stop, value.step) if isinstance(value, range) else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} has rows of different lengths; make it a rectangular array") from error
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, but holds {type(array.flat[0]).__name__}; convert it first")
    return array.astype(np.float64, copy=False)


def refuse_where(wrong: Any, name: str, values: Any, fix: str, verb: str = "is") -> None:
    """Raise for the first place at which `wrong` is true."""
    if np.any(wrong):
        index = np.unravel_index(np.argmax(wrong), np.shape(wrong))
        place = f"[{', '.join(map(str, index))}]" if index else ""
        raise ValueError(f"{name}{place} {verb} {np.asarray(values)[index]:.7g}; {fix}")


def within_unit_interval(name: str, array: Any) -> Any:
    """Check that payoffs lie in [0, 1], and remove rounding past the ends."""
    if not is_concrete(array):
        return array
    outside = (array < -RANGE_TOLERANCE * min(array.max(), 1)) | (array > 1 + RANGE_TOLERANCE)
    refuse_where(outside, name, array, f"rescale {name} to lie in [0, 1]")
    return np.clip(array, 0, 1)


def distributions(name: str, array: Any) -> Any:
    """Check that the last axis holds probability distributions, and remove their rounding."""
    if not is_concrete(array):
        return array
    non_negative(name, array)
    array = np.maximum(array, 0)
    sums_to_one(name, np.where(is_rounded_distribution(array), 1, array.sum(-1)))
    return array / array.sum(-1, keepdims=True)


def is_rounded_distribution(array: np.ndarray) -> np.ndarray:
    """Say for each row whether it misses a sum of 1, but by no more than its visible rounding explains."""
    found = np.array(abs(array.sum(-1) - 1) > ROW_SUM_TOLERANCE)
    if found.any():
        rows = array[found]
        found[found.copy()] = rounding.explains_sums(rows[rows != 0], rows.nonzero()[0], (rows == 0).sum(-1))
    return found


def is_distribution(name: str, array: np.ndarray) -> None:
    """Check rows that will be used as they are."""
    non_negative(name, array)
    sums_to_one(name, array.sum(-1))


def non_negative(name: str, probabilities: np.ndarray) -> None:
    if probabilities.min(initial=0) < -RANGE_TOLERANCE:
        refuse_where(probabilities < -RANGE_TOLERANCE, name, probabilities, "a probability cannot be negative")


def rows_are_distributions(probabilities: Any) -> jax.Array:
    """The same check for traced code, which cannot raise. It says for each row whether it passes."""
    totals = jax.numpy.where(probabilities >= -RANGE_TOLERANCE, probabilities, np.nan).sum(-1, float)
    of_the_sum = probabilities.shape[-1] * jax.numpy.finfo(totals.dtype).eps
    return abs(totals - 1) <= ROW_SUM_TOLERANCE + of_the_sum


def sums_to_one(name: str, totals: Any) -> None:
    refuse_where(abs(totals - 1) > ROW_SUM_TOLERANCE, name, totals, "normalise each row to sum to 1", "sums to")


def indices(name: str, array: Any, size: int) -> None:
    """Check whole numbers in [0, size). JAX would clamp them silently."""
    if array.dtype.kind not in "iu":
        refuse_where(array != np.round(array), name, array, "an index must be a whole number")
    refuse_where((array < 0) | (array >= size), name, array, f"it must be between 0 and {size - 1}")


def count(name: str, value: Any, least: int = 1, most: int = 2**31 - 1) -> int:
    """Return a whole number that is known before tracing. A float such as 1e4 is accepted."""
    if not is_concrete(value):
        raise ValueError(f"{name} sets the size of arrays, so it cannot be traced; mark it as static in jax.jit")
    whole = np.ma.filled(value, least - 1) if np.ma.is_masked(value) else np.asarray(value)
    if whole.shape or whole.dtype.kind not in "iuf" or not least <= whole <= most or whole != int(whole):
        raise ValueError(f"{name} is {value!r}; it must be a whole number from {least} to {most:,}")
    return int(whole)


def in_range(
    name: str,
    value: Any,
    *,
    above: float = -math.inf,
    at_least: float = -math.inf,
    below: float = math.inf,
    at_most: float = math.inf,
) -> Any:
    """Check some numbers. Scalars become Python floats, so that `1` and `1.0` compile once."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real | np.ndarray | jax.Array | list | tuple):
        raise ValueError(f"{name} is {value!r}; it must be a number")
    array = real_array(name, value)
    if not is_concrete(array):
        return array
    refuse_where(array <= above, name, array, f"it must be above {above:g}")
    refuse_where(array < at_least, name, array, f"it must be at least {at_least:g}")
    refuse_where(array >= below, name, array, f"it must be below {below:g}")
    refuse_where(array > at_most, name, array, f"it must be at most {at_most:g}")
    return array if array.ndim else float(array)


def setting(name: str, value: Any, positive: bool = False) -> Any:
    """Check non-negative numbers."""
    return in_range(name, value, above=0 if positive else -math.inf, at_least=0)


def number(name: str, value: Any, positive: bool = False) -> Any:
    """Check a `setting` that is one number."""
    checked = setting(name, value, positive)
    if np.ndim(checked):
        raise ValueError(f"{name} has shape {np.shape(checked)}; give one number")
    return checked


def known_name(kind: str, name: Any, valid: Iterable[str]) -> str:
    """Return `name` if it is valid, and otherwise raise with the nearest valid one."""
    names = list(valid)
    if name in names:
        return str(name)
    by_lower_case = {option.lower(): option for option in names}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0.4)
    hint = f"did you mean {by_lower_case[nearest[0]]!r}? " if nearest else ""
    listed = ", ".join(names[:_MOST_LISTED]) + ", ..." * (len(names) > _MOST_LISTED)
    raise ValueError(f"unknown {kind} {name!r}; {hint}Choose from {listed or 'nothing here'}")
