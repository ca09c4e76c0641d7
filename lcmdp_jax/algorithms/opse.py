"""OPSE-LCMDP (Kitamura et al., arXiv 2502.10138, Algorithm 2).

In each episode:

1. For a multiplier, `backup` goes from the last step to the first, giving a softmax policy and its pessimistic utility.
2. `attempt` searches for the least multiplier at which that utility meets the threshold, and plays its policy. If even
   `lambda_max` fails, it plays the safe policy.
3. The episode joins the ridge regression behind `stage.predict` and the bonus beta.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from lcmdp_jax.algorithms.scales import Scales, in_proportion, prior_pull, relative_noise
from lcmdp_jax.algorithms.softmax import LearnerState, SoftmaxLearner, Values, if_certified
from lcmdp_jax.core.numerics import clip, softmax_policy
from lcmdp_jax.core.products import mean_under, weighted_sum
from lcmdp_jax.core.settings import Setting, flag, setting
from lcmdp_jax.estimators import Stage
from lcmdp_jax.problems.assumptions import check_linear_payoffs
from lcmdp_jax.problems.constraint import leading
from lcmdp_jax.problems.protocols import AnyTask
from lcmdp_jax.problems.records import Decision


class OPSE(SoftmaxLearner):
    """Optimistic about reward, pessimistic about utility, and safe in every episode.

    A constant left out is derived from the task. `c_r`, `c_u` and `c_dagger` may also give one number for each step.

    Attributes:
        c_r: The bonus on reward, in units of beta.
        c_u: The penalty on utility. Safety rests on this one.
        c_prior: What the default `c_u` allows for the prior's bias, in units of the spread of the next values.
        c_dagger: The bonus inside the dagger values, which pay for exploring where the penalty is large.
        b_dagger: The dagger values' own reward, in units of beta.
        clip_slack: How many steps above their range the values are clipped: 0 in the paper, 1 in its code.
        learn_payoffs: Estimate reward and utility from noisy observations, instead of reading them from the task.
        c_payoff: The width of the confidence interval on a learned payoff, in units of beta.
    """

    c_r: Setting = setting(at_least=0, per_step=True)
    c_u: Setting = setting(at_least=0, per_step=True)
    c_prior: Setting = setting(at_least=0)
    c_dagger: Setting = setting(at_least=0, per_step=True)
    b_dagger: Setting = setting(at_least=0)
    clip_slack: Setting = setting(0.0, at_least=0)
    learn_payoffs: bool = flag()
    c_payoff: Setting = setting(at_least=0)

    promises_safety = True

    def backup(self, stage: Stage, fits: Values, multiplier: Array) -> tuple[Array, Values]:
        beta, constraint = stage.bonus, stage.constraint
        reward, safety = self._bounds_on_payoffs(stage) if self.learn_payoffs else (stage.reward, stage.safety)
        c_r, c_u, c_dagger = (stage.step.take_step(jnp.atleast_1d(c)) for c in (self.c_r, self.c_u, self.c_dagger))
        steps = stage.step.remaining + self.clip_slack
        most_reward = steps * (1 + self.kappa * math.log(beta.shape[-1]))
        penalty = c_u * in_proportion(constraint, beta, self.learn_payoffs)
        least_safety, most_above = stage.least_to_come(safety), leading(steps * constraint.unit, safety)

        q_reward = reward + clip(stage.predict(fits.reward) + c_r * beta, 0, most_reward)
        q_dagger = self.b_dagger * beta + clip(stage.predict(fits.dagger) + c_dagger * beta, 0, steps * self.b_dagger)
        q_safety = safety + least_safety + clip(stage.predict(fits.safety) - penalty, 0, most_above)
        scores = q_dagger + q_reward + weighted_sum(multiplier, q_safety)
        policy, entropy = softmax_policy(scores, self.kappa, stage.available)
        v_reward = mean_under(policy, q_reward) + self.kappa * entropy
        return policy, Values(v_reward, mean_under(policy, q_safety), mean_under(policy, q_dagger))

    def attempt(self, task: AnyTask, state: LearnerState) -> tuple[Decision, LearnerState, Array]:
        """Search for the least multiplier whose pessimistic utility meets the limit. If none does, stay safe."""
        found, state, done = self.try_multiplier(task, state)
        return if_certified(task, found), state, done

    def resolve(self, task: AnyTask) -> Self:
        scales = Scales.from_task(task, hidden=self.learn_payoffs)
        optimism = scales.reward * task.horizon / 2
        resolved, spread = self.with_defaults(c_prior=prior_pull(task)), scales.safety_spread
        resolved = resolved.with_defaults(
            c_u=(2 + resolved.c_prior) * spread + 0.75 * jnp.minimum(spread, scales.safety_step),
            c_r=optimism,
            c_dagger=optimism,
            b_dagger=scales.reward,
            kappa=0.1 * scales.reward_spread,
        )
        if self.learn_payoffs:
            resolved = resolved.with_defaults(c_payoff=5.5 * relative_noise(task) + max(prior_pull(task), 1))
        return resolved.with_defaults(lambda_max=scales.lambda_max(task.horizon, resolved.b_dagger))

    def assumptions(self) -> Sequence[Callable[[Any], None]]:
        return [check_linear_payoffs] if self.learn_payoffs else []

    def _bounds_on_payoffs(self, stage: Stage) -> tuple[Array, Array]:
        """Return an optimistic reward and a pessimistic safety, from their estimates."""
        width = self.c_payoff * stage.bonus
        share = stage.constraint.as_share(stage.utility) - jnp.broadcast_to(width, stage.safety.shape)
        return clip(stage.reward + width, 0, 1), stage.constraint.from_share(clip(share, 0, 1))
