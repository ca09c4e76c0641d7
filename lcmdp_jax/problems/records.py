"""The small records that pass between problems, learners and the simulator."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from lcmdp_jax.core import checks
from lcmdp_jax.core.products import weighted_sum
from lcmdp_jax.core.random import normals
from lcmdp_jax.problems.constraint import Constraint

Policy = Any  # probabilities [H, S, A], or a function (step, state) -> [A] that is a pytree


class Trajectory(NamedTuple):
    """One episode. Its payoffs are as observed, in the user's units, with no discount and no terminal part.

    Only learners that estimate payoffs read them. Give `costs` or `utilities`, whichever the problem is stated with.
    A learner's `update` is given costs in both forms.
    """

    states: Any  # [H + 1] indices, or a pytree of states with that leading axis
    actions: Any  # [H]
    rewards: Any = None  # [H]
    utilities: Any = None  # [H], or [M, H]
    costs: Any = None  # likewise

    def observed(self, noise: Array, key: Array, episode: Array) -> Self:
        """Add an episode's Gaussian noise to the payoffs."""
        name, sign = ("utilities", 1) if self.costs is None else ("costs", -1)
        paid = getattr(self, name) + sign * noise * normals(key, episode, getattr(self, name).shape, stream=3)
        rewards = self.rewards + noise * normals(key, episode, self.rewards.shape, stream=2)
        return self._replace(rewards=rewards, **{name: paid})

    def completed(self, constraint: Constraint) -> Self:
        """Derive the utilities from the costs, or the costs from the utilities."""
        if self.costs is not None:
            return self._replace(utilities=constraint.as_utility(-self.costs))
        if self.utilities is not None and constraint.is_cost:
            return self._replace(costs=-constraint.from_share(self.utilities))
        return self


class Mixture(NamedTuple):
    """Policies of which one is drawn for a whole episode. That is not the same as averaging their tables."""

    weights: Any  # [J]
    policies: Policy  # stacked on a leading axis of length J

    def mean(self, measure: Callable[[Policy], Any]) -> Any:
        """Return the expectation of a function of the policy drawn. It is NaN if the weights are no distribution."""
        weights = self.checked_weights()
        return jax.tree.map(lambda stacked: weighted_sum(weights, stacked), jax.vmap(measure)(self.policies))

    def checked_weights(self) -> Array:
        weights = jnp.asarray(self.weights, float)
        if weights.ndim != 1 or any(jnp.shape(leaf)[:1] != weights.shape for leaf in jax.tree.leaves(self.policies)):
            raise ValueError(f"the mixture's weights have shape {weights.shape}; give one for each stacked policy")
        return jnp.where(checks.rows_are_distributions(weights), weights, jnp.nan)


class Decision(NamedTuple):
    """What a learner plays in the next episode.

    Attributes:
        multiplier: A scalar, or `[M]`.
        certified_utility: The learner's own figure for the utility of what it plays.
        certified_cost: The same for the cost, under a budget.
        info: Diagnostics by name. Each becomes a variable of the results.
        mixture: `(weights, policies)`, if `policy` was drawn from them. The episode is then judged by the mixture.
        holds: A promise that this many episodes, counting this one, have the same policy or the same mixture.
    """

    policy: Policy
    multiplier: ArrayLike = math.nan
    used_safe_policy: ArrayLike = False
    certified_utility: ArrayLike = math.nan
    certified_cost: ArrayLike = math.nan
    info: dict[str, ArrayLike] | None = None
    mixture: tuple[Any, Policy] | None = None
    holds: ArrayLike | None = None

    @property
    def judged(self) -> Policy | Mixture:
        """What the episode's value and safety rest on."""
        return self.policy if self.mixture is None else Mixture(*self.mixture)


class Value(NamedTuple):
    """The expected totals of a policy, from the start."""

    reward: Array
    utility: Array  # a scalar, or [M]
    cost: Array | None = None  # for a problem stated with costs, in their units
    reward_error: Array | None = None  # standard errors, where the values are Monte Carlo estimates
    utility_error: Array | None = None
    budget: Array | None = None


class Score(NamedTuple):
    """A policy's value, and the verdict on its safety."""

    value: Value
    shortfall: Array  # by how much it misses each limit, in the limit's units
    unsafe: Array  # for each limit, whether that is more than rounding or sampling explains
