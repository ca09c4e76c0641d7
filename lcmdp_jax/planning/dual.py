"""The search for a vector of multipliers, one for each constraint."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from lcmdp_jax.core.products import inner, weighted_sum
from lcmdp_jax.core.settings import Setting, setting
from lcmdp_jax.planning.search import Evaluate, Goal, Search, Trial

_FIRST_STEP = 0.1
_ADAPTATION = 0.08  # how fast the steps stretch and shrink
_SHARE_OF_LAMBDA_MAX = 0.1  # a longer way back, once a policy can be certified, costs hundreds of episodes


class DualState(NamedTuple):
    multipliers: Float[Array, " M"]
    metric: Float[Array, "M M"]  # a step is this matrix times a unit vector
    last_errors: Float[Array, " M"]
    credit: Array  # how many more attempts may fail before the safe policy is played


class DualSteps(Search):
    """Warm-started, projected dual steps that aim for a margin on every constraint, and end when all are certified.

    The utilities are steep in some directions and flat in others, so no one step size serves. Steps stretch along
    directions in which successive errors agree, and shrink along those in which they alternate.

    Attributes:
        margin: The margin aimed for in episode k is this over `sqrt(k)`.
        attempts: The most backward passes in one episode.
    """

    margin: Setting = setting(0.3, at_least=0)
    attempts: Setting = setting(16.0, above=0, below=128)

    handles_several_constraints = True

    def init(self, threshold: Array) -> DualState:
        zero = jnp.zeros(threshold.size)
        return DualState(zero, _FIRST_STEP * jnp.eye(threshold.size), zero, jnp.zeros(()))

    def attempt(self, evaluate: Evaluate, goal: Goal, state: DualState) -> tuple[Trial, DualState, Array]:
        trial = evaluate(state.multipliers.reshape(goal.threshold.shape))
        margins = ((trial.utility - goal.threshold) / goal.grain).ravel()
        errors = margins - self.margin * jax.lax.rsqrt(goal.episode.astype(float) + 1)

        # The multipliers are non-negative and their sum is capped; only the errors along those walls count.
        size, cap = state.multipliers.sum(), _SHARE_OF_LAMBDA_MAX * goal.lambda_max
        errors -= jnp.where(size >= 0.999 * cap, jnp.minimum(inner(errors, state.multipliers) / cap, 0), 0)
        free = (state.multipliers > 0) | (errors < 0)
        errors = jnp.where(free, errors, 0)

        now, before = (_unit(weighted_sum(each, state.metric)) for each in (errors, state.last_errors))
        agreement = jnp.outer(inner(before, state.metric), now) + jnp.outer(inner(now, state.metric), before)
        metric = state.metric + _ADAPTATION * agreement
        metric *= jnp.minimum(1, (size + _FIRST_STEP) / jnp.linalg.norm(metric))
        step = jnp.where(free, inner(_unit(weighted_sum(errors, metric)), metric), 0)
        multipliers = jnp.maximum(state.multipliers - step, 0)
        multipliers *= cap / jnp.maximum(multipliers.sum(), cap)

        # While nothing can be certified, one step an episode is enough to notice when that changes.
        certified = (margins >= 0).all()
        credit = jnp.where(certified, self.attempts - 1, jnp.maximum(state.credit - 1, 0))
        return trial, DualState(multipliers, _floored(metric), errors, credit), certified | (state.credit < 1)


def _floored(metric: Array) -> Array:
    """Keep every direction alive: one that has shrunk to nothing could never be used again."""
    return metric + 1e-6 * jnp.eye(len(metric))


def _unit(vector: Array) -> Array:
    return vector * jax.lax.rsqrt(inner(vector, vector) + 1e-36)
