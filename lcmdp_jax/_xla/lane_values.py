"""The arrays of the interpreter in `lanes.py`, and when to store them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from lcmdp_jax._xla.compiler import store, tuned

Shape = tuple[int, ...]

# Repeating one of these in every kernel that reads it costs nothing.
_VIEWS = {"slice", "squeeze", "reshape", "broadcast_in_dim", "unstack", "split", "transpose", "convert_element_type"}
# Repeating one of these costs more than storing it.
_COSTLY = {"dot_general", "reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or", "argmax"}


@dataclasses.dataclass
class Value:
    """An array, with what is needed to decide whether to store it. XLA:CPU would rather recompute almost anything."""

    array: Any
    per_run: bool  # whether the array has the trailing run axis
    pending: bool = False  # whether each kernel that reads it would compute it again
    costly: bool = False  # whether that would repeat a product, a reduction, or a choice among entries
    windowed: bool = False  # whether that would read at a traced offset

    @classmethod
    def made_by(cls, operation: str, inputs: Sequence["Value"], array: Array) -> "Value":
        windowed = operation == "dynamic_slice" or any(value.windowed for value in inputs)
        if not any(value.per_run for value in inputs):
            return cls(array, False, pending=windowed, windowed=windowed)
        chooses = operation == "dynamic_slice" and any(start.per_run for start in inputs[1:])
        costly = operation in _COSTLY or chooses or any(value.costly for value in inputs)
        return cls(array, True, inputs[0].pending or operation not in _VIEWS, costly, windowed)

    @property
    def shape(self) -> Shape:
        """The shape in one run."""
        return jnp.shape(self.array)[:-1] if self.per_run else jnp.shape(self.array)

    def stored(self) -> Any:
        if self.pending and not holds_keys(self.array):
            self.array, self.pending, self.costly, self.windowed = store(self.array), False, False, False
        return self.array

    def read_as(self, shape: Shape, in_slices: bool = False) -> Any:
        """Return the array for a kernel of this shape.

        It is stored if the kernel reads each entry more than once, or reads a window in slices, which LLVM does not
        vectorise under the default options.
        """
        repeats = math.prod(shape) > math.prod(self.shape)
        return self.stored() if repeats or (in_slices and self.windowed and not tuned.value) else self.array

    def widened(self, width: int, shape: Shape | None = None) -> Array:
        """Return the array with a run axis, broadcast to `shape` if that is given."""
        shape = self.shape if shape is None else shape
        if self.per_run and self.shape == shape:
            return self.array
        places = [*range(len(self.shape)), *[len(shape)] * self.per_run]
        return lax.broadcast_in_dim(self.read_as(shape), (*shape, width), places)


def holds_keys(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.extended)
