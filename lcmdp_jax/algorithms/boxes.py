"""What DOPE and DOPE+ share: they count, draw a box around the estimated kernel, and plan exactly within it."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from lcmdp_jax.algorithms import needs
from lcmdp_jax.algorithms.decisions import feasible_or_safe
from lcmdp_jax.contract.algorithm import Algorithm
from lcmdp_jax.core.settings import choice
from lcmdp_jax.estimators import Counts
from lcmdp_jax.estimators.stage import check_pooling
from lcmdp_jax.planning.extended import Box, solve_extended
from lcmdp_jax.problems.protocols import AnyTask
from lcmdp_jax.problems.records import Decision, Trajectory
from lcmdp_jax.problems.task import Task


class BoxLearner(Algorithm[Task, Counts]):
    """A subclass says how the counts give a `Box`.

    Attributes:
        pool_steps: Share the counts of all steps, which needs a stationary task.
    """

    pool_steps: bool | None = choice()

    promises_safety = True
    learn_payoffs = False  # a subclass whose box allows for their error makes this a setting

    def init(self, task: Task) -> Counts:
        if self.pool_steps:
            check_pooling(task, self.learn_payoffs)
        return Counts.empty(task, self.learn_payoffs, last_arrival=True, pool_steps=bool(self.pool_steps))

    def plan(self, task: Task, state: Counts) -> tuple[Decision, Counts]:
        return feasible_or_safe(task, *solve_extended(task, self.box(task, state))), state

    def update(self, task: Task, state: Counts, trajectory: Trajectory) -> Counts:
        return state.update(task, trajectory)

    def box(self, task: Task, counts: Counts) -> Box:
        raise NotImplementedError(f"{type(self).__name__} must define box(task, counts)")

    def check(self, task: AnyTask) -> None:
        needs.require(self, task, needs.LISTED_STATES, needs.LIMIT_ON_TOTAL, needs.TABLE, needs.ONE_CONSTRAINT)
        if not self.learn_payoffs:
            needs.require(self, task, needs.KNOWN_PAYOFFS)


def by_step(constant: Any) -> Array:
    """Shape a number, or one number for each step, to multiply a table `[H, S, A]`."""
    return jnp.reshape(constant, (-1, 1, 1))
