"""OPSE with a certificate that scales with the variance of the next value. docs/bernstein.md derives it."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from lcmdp_jax.algorithms.scales import Scales, prior_pull
from lcmdp_jax.algorithms.softmax import LearnerState, SoftmaxLearner, Values, if_certified
from lcmdp_jax.core.numerics import root, softmax_policy
from lcmdp_jax.core.products import mean_under, weighted_sum
from lcmdp_jax.core.settings import Setting, setting
from lcmdp_jax.estimators import Stage
from lcmdp_jax.problems.protocols import AnyTask
from lcmdp_jax.problems.records import Decision

_EPISODES_BEFORE_DOUBT = 3000


class Moments(NamedTuple):
    """The regression of a next value's height above its least."""

    fit: Array
    variance: Array  # of the samples behind each estimate
    low: Array
    span: Array


class BernsteinOPSE(SoftmaxLearner):
    """OPSE's policy, search and fallback, with a tighter certificate and one default for every problem.

    Attributes:
        delta: The target probability that a run is ever unsafe. It sets `z` and `c`.
        z: How many standard errors are taken off an estimate of the next utility.
        c: For how many times its expected wait a catastrophe may have stayed unseen.
        c_prior: The most that the prior can bias an estimate, in units of one sample's greatest effect.
        optimism: Both constants, for the bonus on reward, at first. It grows with the logarithm of the episode.
        compensation: The share of the utility's penalty, priced by a multiplier of up to 1, added to the reward.
        cooling: `kappa` is the first temperature. After k episodes it has fallen by `sqrt(1 + k / cooling)`.
    """

    delta: Setting = setting(1e-5, above=0, below=1)
    z: Setting = setting(at_least=0)
    c: Setting = setting(at_least=0)
    c_prior: Setting = setting(at_least=0)
    optimism: Setting = setting(0.57, at_least=0)
    compensation: Setting = setting(0.45, at_least=0)
    cooling: Setting = setting(200.0, above=0)

    promises_safety = True
    pools_by_default = True

    def regress(self, stage: Stage, following: Values) -> Values:
        steps = stage.step.remaining
        low, high = stage.extremes(following.reward, steps * 1.0)
        # An upper bound on the reward is a lower bound on its negative.
        reward = _moments(stage, -following.reward, -high, -low)
        return Values(reward, _moments(stage, following.safety, *stage.extremes(following.safety, steps * 1.0)))

    def backup(self, stage: Stage, fits: Values, multiplier: Array) -> tuple[Array, Values]:
        # The heights that are regressed can dwarf a small budget, so their rounding counts as bias too.
        bias = self.c_prior * stage.leverage + 4 * jnp.finfo(stage.leverage.dtype).eps
        next_safety, penalty = _lower_bound(stage, fits.safety, self.z, self.c, bias)
        next_loss, _ = _lower_bound(stage, fits.reward, self.optimism, self.optimism)
        # The multiplier makes a penalised action look worse, and only trying it lowers the penalty.
        unit = stage.constraint.unit
        repaid = self.compensation * (jnp.minimum(multiplier * unit, 1) + 0.2) / (multiplier.size * unit)
        q_safety = stage.safety + next_safety
        q_reward = stage.reward - next_loss + weighted_sum(repaid, penalty)
        policy, entropy = softmax_policy(q_reward + weighted_sum(multiplier, q_safety), self.kappa, stage.available)
        return policy, Values(mean_under(policy, q_reward) + self.kappa * entropy, mean_under(policy, q_safety))

    def attempt(self, task: AnyTask, state: LearnerState) -> tuple[Decision, LearnerState, Array]:
        """Search for the least multiplier whose pessimistic utility meets the limit. If none does, stay safe."""
        found, state, done = self.try_multiplier(task, state)
        return if_certified(task, found), state, done

    def after_episodes(self, played: Array) -> Self:
        # With a fixed optimism, an action that was unlucky at first might never be tried again.
        optimism = self.optimism * (1 + jnp.log1p(played / _EPISODES_BEFORE_DOUBT) / 2)
        return self.replace_unchecked(
            kappa=self.kappa * jnp.sqrt(self.cooling / (self.cooling + played)), optimism=optimism
        )

    def resolve(self, task: AnyTask) -> Self:
        # Pooling gives data to every action, not only to those that a step favours, and the luckiest is then played.
        contenders = max((task.actions - 1) / 2, 1) if self.pools(task) else 1
        scales, log = Scales.from_task(task), jnp.log(3 * contenders / self.delta)
        return self.with_defaults(
            z=jnp.sqrt(2 * log),
            c=log,
            c_prior=prior_pull(task),
            kappa=(0.025 if task.constraint.count == 1 else 0.08) * scales.reward_spread,
            lambda_max=scales.lambda_max(task.horizon),
        )


def _for_each_constraint(table: Array, other: Array) -> Array:
    """Give a table the leading constraint axis of another, if that has one."""
    return jnp.expand_dims(table, range(other.ndim - table.ndim))


def _moments(stage: Stage, values: Array, low: Array, high: Array) -> Moments:
    height, span = values - low, (high - low)[..., None]
    fit = stage.fit(height)
    variance = stage.predict(stage.fit(height * height)) - jnp.square(stage.predict(fit))
    return Moments(fit, stage.noise(jnp.clip(variance, 0, span * span / 4)), low[..., None], span)


def _lower_bound(stage: Stage, moments: Moments, z: Any, c: Any, bias: Array | None = None) -> tuple[Array, Array]:
    """Return a lower confidence bound on `P V`, and the penalty in it. `bias` is a share of the span."""
    if stage.step.is_last:
        return (jnp.zeros_like(moments.span),) * 2
    mean = jnp.clip(stage.predict(moments.fit), 0, moments.span)
    # The truth lies p below the estimate at most, where p^2 = z^2 beta^2 variance + c leverage p (growth - p / 2).
    weight = c / 2 * _for_each_constraint(stage.leverage, mean)
    linear = weight * stage.variance_growth(mean, moments.variance, moments.span)
    constant = moments.variance * _for_each_constraint(jnp.square(z * stage.bonus), mean)
    penalty = (linear + root(linear * linear + (1 + weight) * constant)) / (1 + weight)
    if bias is not None:
        penalty += _for_each_constraint(bias, mean) * moments.span
    return moments.low + jnp.maximum(mean - penalty, 0), jnp.minimum(penalty, moments.span)
