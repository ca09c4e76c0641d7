"""Transition kernels. A step axis of length 1 serves every step."""

from typing import NamedTuple, Protocol

from jax import Array
from jaxtyping import Float

from lcmdp_jax.core import random
from lcmdp_jax.core.horizon import Step
from lcmdp_jax.core.numerics import entry
from lcmdp_jax.core.products import apply_weights, inner, weighted_sum


class Kernel(Protocol):
    """`P(s'|s, a) = features[s, a] . mu[:, s']`."""

    @property
    def features(self) -> Float[Array, "S A d"] | None:
        """None if they are one-hot."""

    @property
    def mu(self) -> Float[Array, "H d S"]: ...

    @property
    def steps(self) -> int:
        """The length of the step axis."""

    def expect(self, step: Step, values: Float[Array, "*M S"]) -> Float[Array, "*M S A"]:
        """Return `P V`, the mean next value."""

    def draw(self, step: Step, state: Array, action: Array, uniform: Array) -> Array:
        """Return the next state, at which its distribution function reaches `uniform`."""

    def push(self, step: Step, occupancy: Float[Array, "S A"]) -> Float[Array, " S"]:
        """Return the distribution of the next state, given that of the state and action."""


class TableKernel(NamedTuple):
    """A probability for every step, state, action and next state."""

    probabilities: Float[Array, "H S A S"]

    @property
    def features(self) -> None:
        return None

    @property
    def mu(self) -> Float[Array, "H d S"]:
        return self.probabilities.reshape(*self.probabilities.shape[:-3], -1, self.probabilities.shape[-1])

    @property
    def steps(self) -> int:
        return self.probabilities.shape[-4]

    def expect(self, step: Step, values: Float[Array, "*M S"]) -> Float[Array, "*M S A"]:
        return inner(values, step.take_states(step.take_step(self.probabilities)))

    def draw(self, step: Step, state: Array, action: Array, uniform: Array) -> Array:
        return random.categorical(step.entry(self.probabilities, state, action), uniform)

    def push(self, step: Step, occupancy: Float[Array, "S A"]) -> Float[Array, " S"]:
        return weighted_sum(occupancy, step.take_step(self.probabilities))


class LinearKernel(NamedTuple):
    """The product of `features` and `mu` is never formed."""

    features: Float[Array, "S A d"]
    mu: Float[Array, "H d S"]

    @property
    def steps(self) -> int:
        return self.mu.shape[-3]

    def expect(self, step: Step, values: Float[Array, "*M S"]) -> Float[Array, "*M S A"]:
        return apply_weights(inner(values, step.take_step(self.mu)), step.take_states(self.features))

    def draw(self, step: Step, state: Array, action: Array, uniform: Array) -> Array:
        return random.categorical(weighted_sum(entry(self.features, state, action), step.take_step(self.mu)), uniform)

    def push(self, step: Step, occupancy: Float[Array, "S A"]) -> Float[Array, " S"]:
        return weighted_sum(weighted_sum(occupancy, self.features), step.take_step(self.mu))
