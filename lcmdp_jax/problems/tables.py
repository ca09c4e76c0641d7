"""Reading the tables that tasks and problems share, in any of the forms that users give."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from lcmdp_jax.core import checks, memory
from lcmdp_jax.core.pytree import is_concrete
from lcmdp_jax.problems.constraint import Kind

_BYTES_PER_ENTRY = 32  # of each table, with the copies that building and solving a problem make


def stated_constraint(
    utility: Any, cost: Any, threshold: Any, budget: Any, step_limit: Any, may_be_unknown: bool = False
) -> tuple[Kind, str, Any, Any]:
    """Return the kind of constraint that a constructor was given, the name of its payoff, the payoff and the limit."""
    limits: dict[Kind, Any] = {"threshold": threshold, "budget": budget, "step_limit": step_limit}
    payoffs = [name for name, table in (("utility", utility), ("cost", cost)) if table is not None]
    kinds = [kind for kind, limit in limits.items() if limit is not None]
    matching = ["utility" if kinds == ["threshold"] else "cost"]
    if len(kinds) != 1 or (payoffs != matching and (payoffs or not may_be_unknown)):
        raise ValueError(
            f"the constraint was given as {' and '.join([*payoffs, *kinds]) or 'nothing'}; "
            "pass utility= with threshold=, cost= with budget=, or cost= with step_limit="
        )
    kind = kinds[0]
    name, table = ("utility", utility) if kind == "threshold" else ("cost", cost)
    return kind, name, None if table is None else checks.real_array(name, table), limit(kind, limits[kind])


def refuse_if_too_large(shape: tuple[int, ...], constraints: int = 1, other_entries: int = 0) -> None:
    """Raise if a problem's tables `[H, S, A]`, and those of its kernel, cannot be held."""
    size = _BYTES_PER_ENTRY * (2 + constraints) * math.prod(shape) + 8 * other_entries
    what = "a problem with horizon {:,}, {:,} states and {:,} actions".format(*shape)
    memory.require(size, what, "use a shorter horizon or fewer states")


def find_horizon(horizon: Any, **tables: tuple[Any, int]) -> int:
    """Return the horizon on which `horizon` and the tables agree. Each table comes with the place of its step axis."""
    found = {name: x.shape[axis] for name, (x, axis) in tables.items() if x is not None and x.ndim >= -axis}
    if horizon is not None:
        found = {"horizon": checks.count("horizon", horizon)} | found
    if not found:
        raise ValueError("no array has a step axis, so the number of steps is unknown; pass horizon=")
    (first, steps), *others = found.items()
    for name, other in others:
        if other != steps:
            raise ValueError(f"{name} has {other} steps, but {first} has {steps}; give every array the same horizon")
    return checks.count("horizon", steps)


def per_step(name: str, table: Any, shape: tuple[int, ...], constraints: tuple[int, ...] = ()) -> Any:
    """Check a table `[*constraints, H, S, A]`, and add the step axis if it has none."""
    full, stationary = (*constraints, *shape), (*constraints, *shape[1:])
    if table.shape not in (full, stationary):
        hint = "; with M constraints, give M limits" if table.ndim > len(full) else ""
        raise ValueError(f"{name} has shape {table.shape}, but needs {full}, or {stationary} if stationary{hint}")
    library: Any = np if is_concrete(table) else jnp
    return table if table.shape == full else library.broadcast_to(table[..., None, :, :], full)


def payoff(name: str, table: Any, shape: tuple[int, ...], constraints: tuple[int, ...] = ()) -> Any:
    per_step(name, table, shape, constraints)  # shapes first, and then indices as the user knows them
    return per_step(name, checks.within_unit_interval(name, table), shape, constraints)


def constrained_payoff(kind: Kind, table: Any, shape: tuple[int, ...], constraints: tuple[int, ...]) -> Any:
    """Check a utility or a cost. A cost with a budget keeps its own units."""
    if kind != "budget":
        return payoff("utility" if kind == "threshold" else "cost", table, shape, constraints)
    per_step("cost", table, shape, constraints)
    return per_step("cost", checks.non_negative("cost", table), shape, constraints)


def policy(name: str, table: Any, shape: tuple[int, ...]) -> Any:
    per_step(name, table, shape)
    return per_step(name, checks.distributions(name, table), shape)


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


def slack(value: Any, shape: tuple[int, ...]) -> Any:
    """Check a slack, and give it the shape of the limit."""
    array = limit("slack", value)
    if array.shape not in ((), shape):
        raise ValueError(f"slack has shape {array.shape}, but the limit has {shape}; make them agree")
    return checks.setting("slack", array) + np.zeros(shape)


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
