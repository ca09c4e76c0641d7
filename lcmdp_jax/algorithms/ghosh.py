"""The softmax primal-dual algorithms of Ghosh, Zhou and Shroff, in Kitamura's form for known reward and utility.

Both values are optimistic and there is no safe policy, so single episodes can be unsafe.
"""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from lcmdp_jax.algorithms.scales import Scales
from lcmdp_jax.algorithms.softmax import SoftmaxLearner, Values
from lcmdp_jax.core.numerics import softmax_policy
from lcmdp_jax.core.products import mean_under, weighted_sum
from lcmdp_jax.core.pytree import static
from lcmdp_jax.estimators import Stage
from lcmdp_jax.planning.search import Evaluate, Goal, Search, Trial
from lcmdp_jax.problems.constraint import leading


class Ghosh2024(SoftmaxLearner):
    """Play the least multiplier whose optimistic utility meets the threshold, or `lambda_max` if there is none.

    Attributes:
        c: The bonus on both values, in units of beta. For safety it is multiplied by the constraint's `unit`.
        clip_slack: As in `OPSE`.
    """

    c: Any = None
    clip_slack: Any = 0.0

    def backup(self, stage: Stage, fits: Values, multiplier: Array) -> tuple[Array, Values]:
        steps, bonus = stage.step.remaining + self.clip_slack, self.c * stage.bonus
        q_reward = stage.reward + jnp.clip(stage.predict(fits.reward) + bonus, 0, steps)
        unit = leading(stage.constraint.unit, stage.safety)
        height = stage.predict(fits.safety) + unit * jnp.broadcast_to(bonus, stage.safety.shape)
        q_safety = stage.safety + stage.least_to_come(stage.safety) + jnp.clip(height, 0, steps * unit)
        policy, _ = softmax_policy(q_reward + weighted_sum(multiplier, q_safety), self.kappa)
        return policy, Values(mean_under(policy, q_reward), mean_under(policy, q_safety))

    def resolve(self, task: Any) -> Self:
        scales = Scales.from_task(task)
        return self.derive(
            c=task.horizon / 4, kappa=0.05 * scales.reward_spread, lambda_max=scales.lambda_max(task.horizon)
        )


class DualState(NamedTuple):
    multiplier: Array
    optimizer: Any


class _OneStep(Search):
    """No search: play the current multiplier, and take one projected step on it."""

    optimizer: Any = static()
    step_size: Any
    tightening: Any

    several = True

    def init(self, threshold: Array) -> DualState:
        zero = jnp.zeros(threshold.shape)
        return DualState(zero, None if self.optimizer is None else self.optimizer.init(zero))

    def attempt(self, evaluate: Evaluate, goal: Goal, state: DualState) -> tuple[Trial, DualState, Array]:
        trial = evaluate(state.multiplier)
        gradient = trial.utility - (goal.threshold + self.tightening)
        if self.optimizer is None:
            change, memory = -self.step_size * gradient, None
        else:
            change, memory = self.optimizer.update(gradient, state.optimizer, state.multiplier)
        return trial, DualState(jnp.clip(state.multiplier + change, 0, goal.lambda_max), memory), jnp.bool(True)


class Ghosh2022(Ghosh2024):
    """One backward pass an episode, and then one step of projected dual ascent.

    Attributes:
        optimizer: Any optax optimiser, for the multiplier. Each new one compiles anew. By default, plain steps.
        step_size: The size of those plain steps: `lambda_max / (H sqrt(K))` by default.
        tightening: Added to the threshold in the dual step, to cancel the signed violation.
        lambda_max: `2 H / slack` by default.
    """

    optimizer: Any = static(default=None)
    step_size: Any = None
    tightening: Any = 0.0
    planned_episodes: int | None = None

    needs_listed_states = True

    def searcher(self, task: Any) -> Search:
        unit = task.constraint.unit  # searches see safety in this unit
        step_size = None if self.step_size is None else self.step_size * jnp.square(unit.max())
        return _OneStep(optimizer=self.optimizer, step_size=step_size, tightening=self.tightening / unit)

    def resolve(self, task: Any) -> Self:
        scales = Scales.from_task(task)
        resolved = self.derive(lambda_max=2 * task.horizon / scales.slack)
        if self.optimizer is None and self.step_size is None:
            longest = task.horizon * scales.unit
            resolved = resolved.derive(step_size=resolved.lambda_max / (longest * jnp.sqrt(self.planned)))
        return Ghosh2024.resolve(resolved, task)

    def needs_planned_episodes(self, task: Any) -> bool:
        return self.optimizer is None and self.step_size is None

    def check(self, task: Any) -> None:
        self.require(self.search is None, "no search: it takes one dual step an episode")
        self.require(self.optimizer is None or hasattr(self.optimizer, "update"), "an optax optimiser as optimizer")
        super().check(task)
