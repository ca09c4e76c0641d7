"""Averaging payoffs that fall on transitions."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from lcmdp_jax.construct.layouts import Rows, is_sparse, read_rows
from lcmdp_jax.core.pytree import is_concrete
from lcmdp_jax.problems import tables


def with_mean_payoffs(
    given: dict[str, Any], moves: Callable[[], Rows], mask: Any, by_action: bool = False
) -> dict[str, Any]:
    """Return the reward and the cost, with the means of those on transitions added."""
    if given["reward"] is None and given["transition_reward"] is None:
        raise ValueError("the problem has no reward; pass reward=, as [S, A], or transition_reward=")
    if given["transition_cost"] is not None and given["budget"] is None:
        raise ValueError("transition_cost counts against a budget; pass budget= too")
    names = [name for name in ("reward", "cost") if given[f"transition_{name}"] is not None]
    return {name: _whole_payoff(name, given, moves(), mask, by_action) for name in names}


def _whole_payoff(name: str, given: dict[str, Any], moves: Rows, mask: Any, by_action: bool) -> Any:
    argument, pair, horizon = f"transition_{name}", moves.shape[-2:], given["horizon"]
    value, axes = given[argument], np.shape(given["budget"]) if name == "cost" else ()
    if axes and (is_sparse(value) or not hasattr(value, "__len__") or len(value) != axes[0]):
        raise ValueError(f"budget has {axes[0]} limits, so {argument} must be a list of as many")
    named = {f"{argument}[{index}]": part for index, part in enumerate(value)} if axes else {argument: value}
    parts = [read_rows(label, part, by_action, like=moves) for label, part in named.items()]
    base = np.zeros((*axes, *pair)) if given[name] is None else tables.shaped(name, given[name], pair, axes, horizon)
    lengths = {part.name: part.steps for part in (moves, *parts)}
    lengths[name] = base.shape[-3] if base.ndim > len(axes) + 2 else None
    has_steps = any(lengths.values())
    lengths["available"] = len(mask) if mask is not None and len(mask) > 1 else None
    if has_steps:
        tables.find_horizon(horizon, lengths)
    means = [_mean(moves, part, mask).reshape(-1, *pair) for part in parts]
    library: Any = np if is_concrete(base, means) else jnp
    total = library.stack(library.broadcast_arrays(*means)) + base.reshape(len(parts), -1, *pair)
    return total.reshape(*axes, *total.shape[1 if has_steps else 2 :])


def _mean(moves: Rows, payoff: Rows, available: Any) -> Any:
    """Average a payoff over the next state. It need not be finite where a transition cannot happen."""
    shape = max(moves.shape, payoff.shape, key=len)
    if not is_sparse(moves.table) and not is_sparse(payoff.table):
        library: Any = np if is_concrete(moves.table, payoff.table) else jnp
        chances, paid = library.broadcast_arrays(moves.table, payoff.table)
        means = (chances * library.where(chances > 0, paid, 0)).sum(-1)
    else:
        entries, count = moves.sparse().table.tocoo(), np.prod(shape)
        repeats = np.arange(0, count, entries.shape[0])
        row, column = (repeats[:, None] + entries.row).ravel(), np.tile(entries.col, len(repeats))
        table = payoff.table if is_sparse(payoff.table) else payoff.table.reshape(-1, entries.shape[1])
        paid = np.asarray(table[row % table.shape[0], column]).ravel()
        means = np.bincount(row, np.tile(entries.data, len(repeats)) * paid, count).reshape(shape)
    if is_concrete(means, available):
        used = True if available is None else tables.ever_available(available, len(shape) == 3)
        fix = "it must be finite wherever a transition can happen"
        payoff._replace(shape=shape).refuse_where(~np.isfinite(means) & used, means, fix, "has the mean")
    return means
