"""How each operation acts on arrays whose last axis holds the runs."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from lcmdp_jax._xla import folds
from lcmdp_jax._xla.lane_values import Shape, Value

_ELEMENTWISE = frozenset(
    "abs add and ceil clamp convert_element_type copy div eq erf_inv exp exp2 expm1 floor ge gt integer_pow is_finite "  # noqa: SIM905
    "le log log1p logistic lt max min mul ne neg not or pow rem round rsqrt select_n shift_left shift_right_logical "
    "reduce_precision sign sqrt square stop_gradient sub tanh xor".split()
)
_REDUCERS = {
    "reduce_sum": lax.add,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}
_MOST_CHOICES = 24  # among more entries, a gather beats masks
_LARGE_PRODUCT = 100_000  # multiplications per run, from which a matrix library beats slices


def by_rule(width: int, equation: Any, inputs: list[Value], bind: Callable[..., list[Array]]) -> list[Array] | None:
    """Return the results of an operation with the run axis kept last, or None if there is no rule for it."""
    name, params, first = equation.primitive.name, equation.params, inputs[0]
    shape = equation.outvars[0].aval.shape if equation.outvars else ()
    match name:
        case _ if name in _ELEMENTWISE:
            return bind(*(value.widened(width, shape) for value in inputs))
        case "bitcast_convert_type" if first.shape == shape:
            return bind(first.array)
        case _ if name in _REDUCERS and 0 not in first.shape and not _is_narrow(first.array.dtype):
            array = first.read_as(shape, in_slices=True)
            for axis in params["axes"]:
                array = folds.fold(_REDUCERS[name], array.shape[axis], folds.slicer(array, axis), axis)
            return [lax.squeeze(array, params["axes"])]
        case "argmax" if first.shape[params["axes"][0]] <= 2 * folds.UNROLL:
            return [folds.first_largest(first.read_as(shape, in_slices=True), params["axes"][0], params["index_dtype"])]
        case "concatenate" | "stack":
            return bind(*(value.widened(width) for value in inputs))
        case "squeeze" | "rev" | "unstack" | "split":
            return bind(first.array)
        case "slice":
            strides = params["strides"] and (*params["strides"], 1)
            limits = (*params["limit_indices"], width)
            return [lax.slice(first.read_as(shape, in_slices=True), (*params["start_indices"], 0), limits, strides)]
        case "pad" if not inputs[1].per_run:
            return [lax.pad(first.array, inputs[1].array, (*params["padding_config"], (0, 0, 0)))]
        case "broadcast_in_dim":
            places = (*params["broadcast_dimensions"], len(shape))
            return [lax.broadcast_in_dim(first.read_as(shape), (*shape, width), places)]
        case "reshape" if params["dimensions"] is None:
            return [lax.reshape(first.array, (*shape, width))]
        case "transpose":
            return [lax.transpose(first.array, (*params["permutation"], len(shape)))]
        case "dynamic_slice":
            return _dynamic_slice(width, first, inputs[1:], shape)
        case "dot_general":
            return _product(width, inputs, params["dimension_numbers"], shape, equation.outvars[0].aval.dtype)
    return None


def _is_narrow(dtype: Any) -> bool:
    """Whether XLA would sum this type in a wider one."""
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def _dynamic_slice(width: int, table: Value, starts: list[Value], sizes: Shape) -> list[Array] | None:
    """Take the window that all runs share, and then each run's own entry of the short axes."""
    moving = [axis for axis, size in enumerate(table.shape) if sizes[axis] < size]
    own = [axis for axis in moving if starts[axis].per_run]
    if any(sizes[axis] > 1 for axis in own) or math.prod(table.shape[axis] for axis in own) > _MOST_CHOICES:
        return None
    for axis in sorted({*moving} - {*own}):
        window = lax.dynamic_slice_in_dim(
            table.array, starts[axis].array, sizes[axis], axis, allow_negative_indices=False
        )
        table = Value(window, table.per_run, pending=True, windowed=True)
    for axis in own:
        table.read_as((), in_slices=True)
        shape = (*table.shape[:axis], 1, *table.shape[axis + 1 :])
        table = Value(folds.choose(table.widened(width), starts[axis].widened(width, shape), axis), True)
    return [table.widened(width)]


def _product(width: int, inputs: list[Value], dimensions: Any, shape: Shape, dtype: Any) -> list[Array] | None:
    """Multiply and fold, unless a large shared operand makes this a true matrix product."""
    summed, paired = dimensions
    if len(summed[0]) != 1 or dtype == jnp.bool or _is_narrow(dtype):
        return None
    size = inputs[0].shape[summed[0][0]]
    work = size * math.prod(shape)
    if work == 0 or (work >= _LARGE_PRODUCT and not all(value.per_run for value in inputs)):
        return None

    def factor(side: int, start: int, stop: int) -> Array:
        value, common = inputs[side], len(paired[side])
        free = [axis for axis in range(len(value.shape)) if axis not in (*summed[side], *paired[side])]
        offset = len(shape) - len(free) if side else common
        order = [*paired[side], *free, *summed[side], *[len(value.shape)] * value.per_run]
        places = [*range(common), *range(offset, offset + len(free)), len(shape), len(shape) + 1][: len(order)]
        terms = lax.slice_in_dim(value.read_as((*shape, size), in_slices=True), start, stop, axis=summed[side][0])
        terms = lax.transpose(lax.convert_element_type(terms, dtype), order)
        return lax.broadcast_in_dim(terms, (*shape, stop - start, width), places)

    total = folds.fold(lax.add, size, lambda *span: lax.mul(factor(0, *span), factor(1, *span)), len(shape))
    return [lax.squeeze(total, [len(shape)])]
