"""Differentiating the plain form of a function, whatever tuned form computes it."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero


def differentiated_as(plain: Callable[..., Any], tuned: Callable[..., Any]) -> Callable[..., Any]:
    """Return `tuned`, with the derivatives of `plain`. Both take the same arrays."""
    wrapped = jax.custom_jvp(tuned)

    def rule(arrays: tuple[Array, ...], tangents: tuple[Any, ...]) -> Any:
        # A tangent of zeros is not the same as none: times an infinite slope, it gives NaN.
        moving = {index: each for index, each in enumerate(tangents) if not isinstance(each, SymbolicZero)}

        def of_moving(moved: dict[int, Array]) -> Any:
            return plain(*(moved.get(index, array) for index, array in enumerate(arrays)))

        # The values must be those of `tuned`. An outer `vmap` has already chosen its axes by them.
        return wrapped(*arrays), jax.jvp(of_moving, [{index: arrays[index] for index in moving}], [moving])[1]

    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped
