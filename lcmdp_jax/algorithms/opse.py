"""OPSE-LCMDP (Kitamura et al., arXiv 2502.10138, Algorithm 2)."""

import math
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from lcmdp_jax.algorithms.scales import Scales, in_proportion, prior_pull
from lcmdp_jax.algorithms.softmax import SoftmaxLearner, Values
from lcmdp_jax.core.numerics import softmax_policy
from lcmdp_jax.core.products import mean_under, weighted_sum
from lcmdp_jax.core.pytree import static
from lcmdp_jax.estimators import Stage
from lcmdp_jax.problems.assumptions import check_linear_payoffs
from lcmdp_jax.problems.constraint import leading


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

    c_r: Any = None
    c_u: Any = None
    c_prior: Any = None
    c_dagger: Any = None
    b_dagger: Any = None
    clip_slack: Any = 0.0
    learn_payoffs: bool = static(default=False)
    c_payoff: Any = None

    promises_safety = True
    per_step = ("c_r", "c_u", "c_dagger")

    def backup(self, stage: Stage, fits: Values, multiplier: Array) -> tuple[Array, Values]:
        beta, reward, safety, constraint = stage.bonus, stage.reward, stage.safety, stage.constraint
        if self.learn_payoffs:
            reward = jnp.clip(reward + self.c_payoff * beta, 0, 1)
            utility = stage.utility - self.c_payoff * jnp.broadcast_to(beta, safety.shape)
            safety = constraint.from_utility(jnp.clip(utility, 0, 1))
        c_r, c_u, c_dagger = (stage.step.take_step(jnp.atleast_1d(c)) for c in (self.c_r, self.c_u, self.c_dagger))
        steps = stage.step.remaining + self.clip_slack
        most_reward = steps * (1 + self.kappa * math.log(beta.shape[-1]))

        q_reward = reward + jnp.clip(stage.predict(fits.reward) + c_r * beta, 0, most_reward)
        q_dagger = self.b_dagger * beta + jnp.clip(
            stage.predict(fits.dagger) + c_dagger * beta, 0, steps * self.b_dagger
        )
        height = stage.predict(fits.safety) - c_u * in_proportion(constraint, beta, self.learn_payoffs)
        q_safety = safety + stage.least_to_come(safety) + jnp.clip(height, 0, leading(steps * constraint.unit, safety))
        policy, entropy = softmax_policy(q_dagger + q_reward + weighted_sum(multiplier, q_safety), self.kappa)
        v_reward = mean_under(policy, q_reward) + self.kappa * entropy
        return policy, Values(v_reward, mean_under(policy, q_safety), mean_under(policy, q_dagger))

    def resolve(self, task: Any) -> Self:
        scales = Scales.from_task(task, hidden=self.learn_payoffs)
        optimism = scales.reward * task.horizon / 2
        resolved, spread = self.derive(c_prior=prior_pull(task)), scales.safety_spread
        resolved = resolved.derive(
            c_u=(2 + resolved.c_prior) * spread + 0.75 * jnp.minimum(spread, scales.safety_step),
            c_r=optimism,
            c_dagger=optimism,
            b_dagger=scales.reward,
            kappa=0.1 * scales.reward_spread,
        )
        if self.learn_payoffs:
            resolved = resolved.derive(c_payoff=5.5 * task.noise + max(prior_pull(task), 1))
        return resolved.derive(lambda_max=scales.lambda_max(task.horizon, resolved.b_dagger))

    def check_assumptions(self, cmdp: Any) -> None:
        if self.learn_payoffs:
            check_linear_payoffs(cmdp)

    def kept(self, values: Values) -> Values:
        return values

    @property
    def learns_payoffs(self) -> bool:
        return self.learn_payoffs
