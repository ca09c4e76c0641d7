"""DOPE (Bura et al., arXiv 2112.00885)."""

from typing import Self

import jax.numpy as jnp

from lcmdp_jax.algorithms.boxes import BoxLearner, by_step
from lcmdp_jax.algorithms.scales import Scales
from lcmdp_jax.core.settings import Setting, episode_count, flag, setting
from lcmdp_jax.estimators import Counts
from lcmdp_jax.planning.extended import Box
from lcmdp_jax.problems.task import Task


class DOPE(BoxLearner):
    """Optimistic about the kernel and the reward, and pessimistic about the utility.

    The box has radius `e = c_variance sqrt(P (1 - P) / n) + c_range / n`. With B its sum over the next states, the
    reward is `r + c_r B` and the utility `u - c_u B`. `c_r` and `c_u` may give one number for each step.

    Attributes:
        published: Use the constants of Bura et al., from `delta` and `planned_episodes`, instead of our smaller ones.
    """

    c_variance: Setting = setting(at_least=0)
    c_range: Setting = setting(at_least=0)
    c_r: Setting = setting(at_least=0, per_step=True)
    c_u: Setting = setting(at_least=0, per_step=True)
    published: bool = flag()
    delta: Setting = setting(0.01, above=0, below=1)
    planned_episodes: Setting = episode_count(lambda self, _: self.published)

    def box(self, task: Task, counts: Counts) -> Box:
        visits = counts.visits[..., None].astype(float)
        n = jnp.maximum(visits, 1)
        centre = jnp.where(visits > 0, counts.arrivals / n, 1 / task.states)
        radius = self.c_variance * jnp.sqrt(jnp.maximum(centre * (1 - centre), 0) / n) + self.c_range / n
        total, (reward, safety) = radius.sum(-1), task.known_payoffs()
        safety = safety.reshape(reward.shape)
        return Box(centre, radius, reward + by_step(self.c_r) * total, safety - by_step(self.c_u) * total)

    def resolve(self, task: Task) -> Self:
        scales = Scales.from_task(task)
        if self.published:
            log = jnp.log(2.0 * task.safe_policy.size * self.planned_episodes / self.delta)
            constants = {"c_r": task.horizon**2 * scales.unit / scales.slack, "c_u": task.horizon * scales.unit}
            return self.with_defaults(c_variance=2 * jnp.sqrt(log), c_range=14 * log / 3, **constants)
        # The optimistic kernel gains up to B / 2 times the spread. What is left of the penalty covers 5 standard
        # errors, and an outcome that stays unseen for 13 times its expected wait.
        resolved = self.with_defaults(c_variance=0.25, c_range=1.3 / task.states, c_u=10.5 * scales.safety_spread)
        return resolved.with_defaults(c_r=scales.reward * resolved.c_u / scales.unit)
