"""The softmax primal-dual algorithms of Ghosh, Zhou and Shroff, in Kitamura's form for known reward and utility.

Both values are optimistic and there is no safe policy, so single episodes can be unsafe.
"""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from lcmdp_jax.algorithms import needs
from lcmdp_jax.algorithms.decisions import claiming
from lcmdp_jax.algorithms.scales import Scales
from lcmdp_jax.algorithms.softmax import LearnerState, SoftmaxLearner, Values
from lcmdp_jax.core.numerics import clip, softmax_policy
from lcmdp_jax.core.products import mean_under, weighted_sum
from lcmdp_jax.core.settings import Setting, episode_count, part, setting
from lcmdp_jax.estimators import Stage
from lcmdp_jax.planning.ascent import DualAscent
from lcmdp_jax.planning.search import Search
from lcmdp_jax.problems.constraint import leading
from lcmdp_jax.problems.protocols import AnyTask
from lcmdp_jax.problems.records import Decision


class Ghosh2024(SoftmaxLearner):
    """Play the least multiplier whose optimistic utility meets the threshold, or `lambda_max` if there is none.

    Attributes:
        c: The bonus on both values, in units of beta. For safety it is multiplied by the constraint's `unit`.
        clip_slack: As in `OPSE`.
    """

    c: Setting = setting(at_least=0)
    clip_slack: Setting = setting(0.0, at_least=0)

    def backup(self, stage: Stage, fits: Values, multiplier: Array) -> tuple[Array, Values]:
        steps, bonus = stage.step.remaining + self.clip_slack, self.c * stage.bonus
        q_reward = stage.reward + clip(stage.predict(fits.reward) + bonus, 0, steps)
        unit = leading(stage.constraint.unit, stage.safety)
        height = stage.predict(fits.safety) + unit * jnp.broadcast_to(bonus, stage.safety.shape)
        q_safety = stage.safety + stage.least_to_come(stage.safety) + clip(height, 0, steps * unit)
        policy, _ = softmax_policy(q_reward + weighted_sum(multiplier, q_safety), self.kappa, stage.available)
        return policy, Values(mean_under(policy, q_reward), mean_under(policy, q_safety))

    def attempt(self, task: AnyTask, state: LearnerState) -> tuple[Decision, LearnerState, Array]:
        found, state, done = self.try_multiplier(task, state)
        return claiming(task, found.safety, Decision(found.policy, found.multiplier)), state, done

    def resolve(self, task: AnyTask) -> Self:
        scales = Scales.from_task(task)
        return self.with_defaults(
            c=task.horizon / 4, kappa=0.05 * scales.reward_spread, lambda_max=scales.lambda_max(task.horizon)
        )


class Ghosh2022(Ghosh2024):
    """One backward pass an episode, and then one step of projected dual ascent.

    Attributes:
        optimizer: Any optax optimiser, for the multiplier. Each new one compiles anew. By default, `optax.sgd`.
        step_size: The rate of that default: `lambda_max / (H sqrt(K))` by default.
        tightening: Added to the threshold in the dual step, to cancel the signed violation.
        lambda_max: `2 H / slack` by default.
    """

    optimizer: Any = part("an optax optimiser", lambda optimizer: hasattr(optimizer, "update"), static=True)
    step_size: Setting = setting(at_least=0)
    tightening: Setting = setting(0.0, at_least=0)
    planned_episodes: Setting = episode_count(lambda self, _: self.optimizer is None and self.step_size is None)

    def resolve(self, task: AnyTask) -> Self:
        scales = Scales.from_task(task)
        resolved = self.with_defaults(lambda_max=2 * task.horizon / scales.slack)
        if self.optimizer is None and self.step_size is None:
            longest = task.horizon * scales.unit
            resolved = resolved.with_defaults(
                step_size=resolved.lambda_max / (longest * jnp.sqrt(1.0 * self.planned_episodes))
            )
        return Ghosh2024.resolve(resolved, task)

    def check(self, task: AnyTask) -> None:
        if self.search is not None:
            raise ValueError("Ghosh2022 needs no search: it takes one dual step an episode")
        needs.require(self, task, needs.LISTED_STATES)
        super().check(task)

    def _search(self, task: AnyTask) -> Search:
        unit = task.constraint.unit  # searches see safety in this unit
        step_size = None if self.step_size is None else self.step_size * jnp.square(unit.max())
        return DualAscent(optimizer=self.optimizer, step_size=step_size, tightening=self.tightening / unit)
