"""DOPE+ (Yu, Lee, Overman and Lee, arXiv 2410.10158)."""

import math
from typing import Self

import jax.numpy as jnp
from jax import Array

from lcmdp_jax.algorithms.boxes import BoxLearner, by_step
from lcmdp_jax.algorithms.scales import Scales, relative_noise, steps_to_come
from lcmdp_jax.core.settings import Setting, episode_count, flag, setting
from lcmdp_jax.estimators import Counts
from lcmdp_jax.estimators.stage import split_payoffs
from lcmdp_jax.planning.extended import Box
from lcmdp_jax.problems.task import Task

_STANDARD_ERRORS = 5.0
_UNSEEN_WAITS = 13.0


class DOPEPlus(BoxLearner):
    """DOPE with a penalty U that uses the law of total variance, and so depends on the planned episodes K.

    The published terms would need about 1e12 episodes, so each has a scale; `published=True` leaves them unscaled.

    Attributes:
        box_scale: On the radius of the box.
        deviation_scale: On U's term in `1 / sqrt(n)`. It may give one number for each step, as may `count_scale`.
        constant_scale: On U's term in `1 / sqrt(K)`.
        count_scale: On U's term in `1 / n`.
        reward_scale: On the reward's bonus, `(H / slack) U`.
        learn_payoffs: Estimate reward and utility from noisy observations.
        payoff_scale: On their confidence radius, `sqrt(L / n)`.
    """

    box_scale: Setting = setting(at_least=0)
    deviation_scale: Setting = setting(at_least=0, per_step=True)
    constant_scale: Setting = setting(at_least=0)
    count_scale: Setting = setting(at_least=0, per_step=True)
    reward_scale: Setting = setting(at_least=0)
    learn_payoffs: bool = flag()
    payoff_scale: Setting = setting(at_least=0)
    published: bool = flag()
    delta: Setting = setting(0.01, above=0, below=1)
    planned_episodes: Setting = episode_count()

    def box(self, task: Task, counts: Counts) -> Box:
        scales = Scales.from_task(task, self.learn_payoffs)
        log, constant, per_count = self._published_terms(task)
        visits = counts.visits.astype(float)
        n, seen = jnp.maximum(visits - 1, 1), jnp.maximum(visits, 1)
        centre = counts.arrivals / seen[..., None]
        radius = 2 * jnp.sqrt(centre * log / n[..., None]) + 14 * log / (3 * n[..., None])
        radius = jnp.where(visits[..., None] > 0, self.box_scale * radius, 1)
        epsilon = 2 * jnp.sqrt(task.states * log / n) + 14 * task.states * log / (3 * n)
        penalty = by_step(self.deviation_scale) * 8 * math.sqrt(task.horizon) * epsilon
        penalty = penalty + by_step(self.count_scale) * per_count / n
        # No error exceeds the utility still to come. Without this cap, a pair seen once would never be tried again.
        to_come = scales.unit * steps_to_come(task)
        penalty = jnp.minimum(penalty, by_step(to_come)) + self.constant_scale * constant
        if counts.payoff_sums is None:
            reward, safety = task.known_payoffs()
        else:
            reward, safety = split_payoffs(task, counts.payoff_sums.value / seen[None], None)
        # Even without noise, an observed utility is rounded, by more than a small budget can spare.
        width = self.payoff_scale * jnp.sqrt(log / seen) + jnp.finfo(seen.dtype).eps
        doubt = scales.unit * width if self.learn_payoffs else 0.0
        bonus = self.reward_scale * task.horizon / scales.slack * (penalty + 3 * doubt)
        reward = jnp.minimum(1 + jnp.sqrt(log), reward + bonus)
        return Box(centre, radius, reward, safety.reshape(reward.shape) - penalty - doubt)

    def _published_terms(self, task: Task) -> tuple[Array, Array, Array]:
        """Return L, the constant term of U, and the numerator of its term in `1 / n`."""
        horizon, states, actions = map(float, task.safe_policy.shape)
        episodes = jnp.asarray(self.planned_episodes, float)
        log = jnp.log(horizon * states * actions * episodes / self.delta)
        eta = (19 * horizon * states + 2 * horizon**1.5 * states + 1e4 * horizon**2 * states**2) * log**2
        constant = 4 * states * jnp.sqrt(horizon * actions / episodes)
        return log, constant, 2 * jnp.sqrt(horizon * episodes / actions) * log + eta

    def resolve(self, task: Task) -> Self:
        scales, (log, constant, per_count) = Scales.from_task(task, self.learn_payoffs), self._published_terms(task)
        if self.published:
            penalties = dict.fromkeys(("deviation_scale", "constant_scale", "count_scale"), scales.unit)
            return self.with_defaults(**penalties, box_scale=1.0, reward_scale=1.0, payoff_scale=1.0)
        spread, horizon = scales.safety_spread, task.horizon
        # A policy's error is within z sqrt(x), where x is the expected total of spread^2 / 4n. That is at most
        # allowance + z^2 x / (4 allowance), and this allowance makes the two equal when K visits are spread evenly.
        pairs = task.states * task.actions
        allowance = _STANDARD_ERRORS * jnp.sqrt(pairs * jnp.square(spread).sum() / self.planned_episodes) / 4
        on_count = (
            jnp.square(_STANDARD_ERRORS * spread) / (16 * jnp.maximum(allowance, 1e-9 * scales.unit))
            + _UNSEEN_WAITS * spread
        )
        resolved = self.with_defaults(
            box_scale=0.01,
            constant_scale=allowance / horizon / constant,
            count_scale=on_count / per_count,
            reward_scale=2 * scales.reward * scales.slack / (horizon * scales.unit),
            payoff_scale=_STANDARD_ERRORS * relative_noise(task) / jnp.sqrt(log),
        )
        # This term repays what the optimistic kernel gains.
        return resolved.with_defaults(deviation_scale=resolved.box_scale * spread / (16 * math.sqrt(horizon)))
