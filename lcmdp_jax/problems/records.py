"""The small records that pass between problems, learners and the simulator."""

import math
from typing import Any, NamedTuple, Self

from jax import Array
from jax.typing import ArrayLike

from lcmdp_jax.core.random import normals


class Trajectory(NamedTuple):
    """One episode. `rewards` and `utilities` are what was observed; only learners that estimate them read them."""

    states: Any  # [H + 1] indices, or a pytree of states with that leading axis
    actions: Any  # [H]
    rewards: Any = None  # [H]
    utilities: Any = None  # [H], or [M, H]; for costs, 1 - cost / constraint.utility_unit

    def observed(self, noise: Array, key: Array, episode: Array) -> Self:
        """Add an episode's Gaussian noise to the rewards and utilities."""
        return self._replace(
            rewards=self.rewards + noise * normals(key, episode, self.rewards.shape, stream=2),
            utilities=self.utilities + noise * normals(key, episode, self.utilities.shape, stream=3),
        )


class Decision(NamedTuple):
    """What a learner plays in the next episode."""

    policy: Any  # [H, S, A], or a function (step, state) -> [A]
    multiplier: ArrayLike = math.nan  # a scalar, or [M]
    used_safe_policy: ArrayLike = False
    certified_utility: ArrayLike = math.nan  # the learner's own figure for the utility of `policy`
    certified_cost: ArrayLike = math.nan  # the same for its cost, under a budget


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
