"""Transition kernels. A step axis of length 1 serves every step."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from lcmdp_jax._xla.compiler import store_in_order
from lcmdp_jax.core.horizon import Step
from lcmdp_jax.core.numerics import entry
from lcmdp_jax.core.products import apply_weights, inner, weighted_sum


class TableKernel(NamedTuple):
    """A probability for every step, state, action and next state."""

    probabilities: Float[Array, "H S A S"]

    def expect(self, step: Step, values: Float[Array, "*M S"]) -> Float[Array, "*M S A"]:
        """Return `P V`, the mean next value."""
        return inner(values, step.take_states(step.take_step(self.probabilities)))

    def row(self, step: Step, state: Array, action: Array) -> Float[Array, " S"]:
        """Return the distribution of the next state."""
        return step.entry(self.probabilities, state, action)

    def push(self, step: Step, occupancy: Float[Array, "S A"]) -> Float[Array, " S"]:
        """Return the distribution of the next state, given that of the state and action."""
        return weighted_sum(occupancy, step.take_step(self.probabilities))


class LinearKernel(NamedTuple):
    """`P(s'|s, a) = features[s, a] . mu[:, s']`, with the methods of `TableKernel`. The product is never formed."""

    features: Float[Array, "S A d"]
    mu: Float[Array, "H d S"]

    def expect(self, step: Step, values: Float[Array, "*M S"]) -> Float[Array, "*M S A"]:
        return apply_weights(inner(values, step.take_step(self.mu)), step.take_states(self.features))

    def row(self, step: Step, state: Array, action: Array) -> Float[Array, " S"]:
        return weighted_sum(entry(self.features, state, action), step.take_step(self.mu))

    def push(self, step: Step, occupancy: Float[Array, "S A"]) -> Float[Array, " S"]:
        return weighted_sum(weighted_sum(occupancy, self.features), step.take_step(self.mu))


class ColumnKernel(LinearKernel):
    """A `LinearKernel` that holds its features as `[d, S, A]`.

    A product with one run's vector is fast only in that order, and XLA would transpose them in every turn of a loop.
    """

    @classmethod
    def from_kernel(cls, kernel: LinearKernel) -> Self:
        return cls(store_in_order(jnp.moveaxis(kernel.features, -1, 0)), kernel.mu)

    @property
    def features(self) -> Float[Array, "S A d"]:
        return jnp.moveaxis(self[0], 0, -1)


Kernel = TableKernel | LinearKernel
