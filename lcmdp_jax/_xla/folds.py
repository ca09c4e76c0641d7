"""Reductions written as combinations of slices.

XLA:CPU vectorises these along the last axis, which in a tile holds the runs. Its own reductions often stay scalar.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from lcmdp_jax._xla.compiler import store
from lcmdp_jax._xla.switch import on_cpu, plain

UNROLL = 16  # the most slices in one kernel; longer axes take several levels

Piece = Callable[[int, int], Any]  # an array, or a tuple of them


def fold(combine: Callable[[Any, Any], Any], size: int, piece: Piece, axis: int) -> Any:
    """Reduce an axis of `size` terms to length 1. `piece(start, stop)` gives a range of the terms."""
    count = size if size <= UNROLL else next((n for n in range(UNROLL, UNROLL // 2, -1) if size % n == 0), UNROLL)
    length, rest = divmod(size, count)
    result = functools.reduce(combine, [piece(i * length, (i + 1) * length) for i in range(count)])
    if length > 1:
        result = fold(combine, length, slicer(jax.tree.map(store, result), axis), axis)
    if rest:
        result = combine(result, fold(combine, rest, slicer(piece(size - rest, size), axis), axis))
    return result


def slicer(array: Any, axis: int) -> Piece:
    if isinstance(array, tuple):
        return lambda *span: tuple(slicer(part, axis)(*span) for part in array)
    return functools.partial(lax.slice_in_dim, array, axis=axis)


def reduced(combine: Callable[[Array, Array], Array], array: Array, axis: int) -> Array:
    """Reduce an axis to length 1."""
    axis %= array.ndim
    return fold(combine, array.shape[axis], slicer(array, axis), axis)


def contract(left: Array, right: Array, axis: int) -> Array:
    """Sum products over the last axis of `left` and one axis of `right`, at full precision."""
    long_vector = min(left.ndim, right.ndim) == 1 and left.shape[-1] > UNROLL
    if not long_vector or plain.value or not on_cpu():
        return lax.dot_general(left, right, (((left.ndim - 1,), (axis,)), ((), ())), lax.Precision.HIGHEST)
    # XLA:CPU would sum this one number at a time.
    vector, matrix, axis = (left, right, axis) if left.ndim == 1 else (right, left, left.ndim - 1)
    vector, matrix = (part.astype(jnp.result_type(left, right)) for part in (vector, matrix))
    vector = jnp.expand_dims(store(vector), [other for other in range(matrix.ndim) if other != axis])
    terms, weights = slicer(matrix, axis), slicer(vector, axis)
    total = fold(lax.add, vector.size, lambda *span: lax.mul(terms(*span), weights(*span)), axis)
    return store(total.squeeze(axis))


def choose(entries: Array, index: Array, axis: int) -> Array:
    """Take entry `index` of a short axis with masks, which is faster than a gather."""
    entry = slicer(entries, axis)
    chosen = entry(0, 1)
    for position in range(1, entries.shape[axis]):
        chosen = lax.select(index >= position, entry(position, position + 1), chosen)
    return chosen


def first_largest(entries: Array, axis: int, dtype: object) -> Array:
    """`argmax` over a short axis."""
    entry = slicer(entries, axis)
    best = entry(0, 1)
    index = lax.full(best.shape, 0, dtype)  # type: ignore[arg-type]
    for position in range(1, entries.shape[axis]):
        candidate = entry(position, position + 1)
        wins = ~(candidate <= best) & (best == best)  # the first NaN beats everything, as in `argmax`
        index, best = lax.select(wins, lax.full_like(index, position), index), lax.max(candidate, best)
    return lax.squeeze(index, [axis])
