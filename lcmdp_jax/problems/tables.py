"""Reading the tables that tasks and problems share, in any of the forms that users give."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from lcmdp_jax.core import checks, memory
from lcmdp_jax.core.pytree import is_concrete

_BYTES_PER_ENTRY = 32  # of each table, with the copies that building and solving a problem make
_LARGEST_PAYOFF = 1e15  # the squares of its totals must fit in float32


def refuse_if_too_large(
    shape: tuple[int, ...], constraints: int = 1, stored_steps: int | None = None, other_entries: int = 0
) -> None:
    """Raise if a problem's tables, its kernel's `other_entries` and one policy `[H, S, A]` cannot be held."""
    horizon, pairs = shape[0], math.prod(shape[1:])
    size = pairs * (_BYTES_PER_ENTRY * (2 + constraints) * (stored_steps or horizon) + 6 * horizon) + 8 * other_entries
    what = "a problem with horizon {:,}, {:,} states and {:,} actions".format(*shape)
    memory.require(size, what, "use a shorter horizon or fewer states")


def find_horizon(horizon: Any, lengths: Mapping[str, int | None]) -> int:
    """Return the horizon on which `horizon` and the lengths of the arrays' step axes agree."""
    found = {} if horizon is None else {"horizon": checks.count("horizon", horizon)}
    found |= {name: length for name, length in lengths.items() if length is not None}
    if not found:
        raise ValueError("no array has a step axis, so the number of steps is unknown; pass horizon=")
    (first, steps), *others = found.items()
    for name, other in others:
        if other != steps:
            raise ValueError(f"{name} has {other} steps, but {first} has {steps}; give every array the same horizon")
    return checks.count("horizon", steps)


def shaped(name: str, value: Any, pair: tuple[int, ...], constraints: tuple[int, ...], horizon: Any) -> Any:
    """Read a table `[*constraints, H, S, A]`, which may lack its step axis."""
    table, (states, actions) = checks.numbers_in(name, value), pair
    own = table.shape[len(constraints) :]
    fits = table.shape[: len(constraints)] == constraints and own[-2:] == pair and len(own) <= 3
    by_next_state = own[-3:] in ((states, actions, states), (actions, states, states)) and name in ("reward", "cost")
    if fits and (len(own) == 2 or horizon is None or own[0] == horizon or not by_next_state):
        return table
    hint = ""
    if by_next_state:
        hint = f"; if it depends on the next state, pass it as transition_{name}="
    elif len(own) > 3:
        hint = "; with M constraints, give M limits" * (name in ("cost", "utility"))
    elif own[-2:] == (actions, states):
        hint = "; it looks like [A, S], so transpose it"
    elif own == (states,):
        hint = f"; if it depends on the state alone, repeat it: numpy.tile({name}[:, None], {actions})"
    full = ", ".join(map(str, (*constraints, horizon or "H", *pair)))
    raise ValueError(
        f"{name} has shape {table.shape}, but needs ({full}), or {(*constraints, *pair)} if stationary{hint}"
    )


def availability(table: Any) -> Any:
    """Check a mask of the actions, and give it a step axis."""
    if table is None:
        return None
    if is_concrete(table):
        checks.refuse_where((table != 0) & (table != 1), "available", table, "each entry must be True or False")
        counts = table.sum(-1)
        checks.refuse_where(
            counts == 0, "available", counts, "every state needs an action, if only one that stays", "counts"
        )
    return table.reshape(-1, *table.shape[-2:]) != 0


def ever_available(available: Any, has_steps: bool) -> Any:
    """Return the entries that matter in a table with, or without, a step axis."""
    return available if has_steps else available.any(0)


def with_stand_ins(table: Any, available: Any, has_steps: bool = False, trailing: int = 1) -> Any:
    """Give each unavailable action the entries of its state's first available one, so that it changes no range.

    The table has `trailing` axes after that of the actions.
    """
    if available is None:
        return table
    library: Any = np if is_concrete(table, available) else jnp
    used = ever_available(available, has_steps)
    choice = library.where(used, np.arange(used.shape[-1]), used.argmax(-1, keepdims=True))
    choice = choice.reshape(*[1] * (table.ndim - trailing - used.ndim), *used.shape, *[1] * trailing)
    return library.take_along_axis(table, choice, -1 - trailing)


def payoff(name: str, table: Any, available: Any, constraints: tuple[int, ...] = ()) -> Any:
    """Check a `shaped` reward, utility or cost, and give it a step axis."""
    has_steps = table.ndim == len(constraints) + 3
    checks.finite(name, table, True if available is None else ever_available(available, has_steps))
    table = within_precision(name, with_stand_ins(table, available, has_steps, trailing=0))
    return table.reshape(*constraints, -1, *table.shape[-2:])


def within_precision(name: str, payoffs: Any) -> Any:
    if is_concrete(payoffs):
        fix = f"keep payoffs within {_LARGEST_PAYOFF:g}, and rule an action out with available="
        checks.refuse_where(abs(payoffs) > _LARGEST_PAYOFF, name, payoffs, fix)
    return payoffs


def policy(name: str, table: Any, available: Any) -> Any:
    """Check a `shaped` policy, and give it a step axis."""
    checks.finite(name, table)
    if available is not None and is_concrete(table, available):
        barred = ~(available if table.ndim == 3 else available.all(0))
        checks.refuse_where((table > 0) & barred, name, table, "that action is not available")
    return checks.distributions(name, table).reshape(-1, *table.shape[-2:])


def limit(name: str, value: Any) -> Any:
    """Check a threshold, budget or slack: a number, or one for each constraint."""
    array = checks.real_array(name, value)
    if name == "step_limit" and array.ndim:
        raise ValueError(f"step_limit has shape {array.shape}; give one number")
    if array.ndim > 1 or array.size == 0:
        raise ValueError(f"{name} has shape {array.shape}; give a number, or one number for each constraint")
    return array


def new_limit(value: Any, shape: tuple[int, ...]) -> Any:
    """Check a limit that replaces one of this shape."""
    array = limit("limit", value)
    if array.shape not in ((), shape):
        raise ValueError(f"limit has shape {array.shape}, but needs {shape}, or one number")
    return array


def for_each_constraint(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    """Check a slack or the like, which is never negative, and give it the shape of the limit."""
    array = limit(name, value)
    if array.shape not in ((), shape):
        raise ValueError(f"{name} has shape {array.shape}, but the limit has {shape}; make them agree")
    return checks.setting(name, array) + np.zeros(shape)


def start(value: Any, states: int) -> Any:
    """Return the initial state as an index, or as a distribution over the states."""
    array = checks.real_array("initial_state", value)
    if array.shape == (states,):
        return checks.distributions("initial_state", array)
    if array.shape:
        raise ValueError(
            f"initial_state has shape {array.shape}; give an index, or a distribution of shape ({states},)"
        )
    if not is_concrete(array):
        return jnp.asarray(value, jnp.int32)
    checks.indices("initial_state", array, states)
    return array.astype(np.int32)


def is_one_hot(features: Any) -> bool:
    """Whether the features are known to be the standard basis, in the order of the states and actions."""
    states, actions, dim = features.shape
    if dim != states * actions or not is_concrete(features):
        return False
    flat = features.reshape(dim, dim)
    return bool((np.diagonal(flat) == 1).all() and np.count_nonzero(flat) == dim)
