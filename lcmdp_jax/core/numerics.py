"""Indexing that vectorises across runs, and arithmetic that stays right in float32."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from lcmdp_jax._xla.compiler import store
from lcmdp_jax._xla.exponential import exp_of_non_positive


def indicator(index: Array, shape: tuple[int, ...]) -> Array:
    """Return a mask `[*index.shape, *shape]` that is true at each flat position `index`."""
    positions = jnp.arange(math.prod(shape), dtype=index.dtype).reshape((1,) * index.ndim + shape)
    return positions == index.reshape(index.shape + (1,) * len(shape))


def pick(table: Array, index: ArrayLike, axis: int = 0) -> Array:
    """Take one entry along an axis, at an index that may be traced."""
    if isinstance(index, int):
        return lax.index_in_dim(table, index, axis, keepdims=False)
    return lax.dynamic_index_in_dim(table, index, axis % table.ndim, keepdims=False, allow_negative_indices=False)


def entry(table: Array, *indices: Array) -> Array:
    """Return `table[indices]` in one read, for indices that are traced and within range."""
    rest = table.shape[len(indices) :]
    starts = [*(jnp.asarray(index, jnp.int32) for index in indices), *[jnp.int32(0)] * len(rest)]
    return lax.dynamic_slice(table, starts, (*[1] * len(indices), *rest), allow_negative_indices=False).reshape(rest)


class Compensated(NamedTuple):
    """A running sum with Kahan's correction. A plain float32 sum stalls after about a million terms."""

    value: Array
    residue: Array

    @classmethod
    def starting_at(cls, value: Array) -> Self:
        return cls(value, jnp.zeros_like(value))

    def add(self, term: Array) -> Self:
        corrected = term + self.residue
        value = self.value + corrected
        return type(self)(value, corrected - (value - self.value))


def clip(values: Array, least: ArrayLike, most: ArrayLike) -> Array:
    """`jnp.clip`, without its halved gradient where a value is on a bound, or the two bounds meet."""
    values = jnp.where(values > most, most, values)
    return jnp.where(values < least, least, values)


@jax.custom_jvp
def root(values: Array) -> Array:
    """A square root whose gradient at 0 is 0. That is right for a value that is 0 all around, such as no variance."""
    return jnp.sqrt(values)


root.defjvps(lambda tangent, result, values: tangent * jnp.where(values > 0, 0.5 / result, 0))


def softmax_policy(scores: Array, temperature: ArrayLike, available: Array | None = None) -> tuple[Array, Array]:
    """Return the softmax of `scores / temperature` over the available entries of the last axis, and its entropy."""
    if available is not None:
        scores = jnp.where(available, scores, scores.min(-1, keepdims=True))
    scores = store(scores)  # two copies could round differently, and a low temperature would magnify the gap
    logits = (scores - lax.stop_gradient(scores.max(-1, keepdims=True))) * jnp.reciprocal(temperature)
    weights = exp_of_non_positive(logits)
    if available is not None:
        weights = jnp.where(available, weights, 0)
    total = weights.sum(-1)
    share = lax.reciprocal(total)
    return weights * share[..., None], jnp.log(total) - (weights * logits).sum(-1) * share
