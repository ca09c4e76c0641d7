"""Ridge regression on one-hot features, where the Gram matrix is a table of counts."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from lcmdp_jax.core.horizon import Step, as_step
from lcmdp_jax.core.numerics import Compensated, indicator
from lcmdp_jax.core.products import inner
from lcmdp_jax.estimators.stage import Stage, known_payoffs, observed_payoffs, split_payoffs
from lcmdp_jax.problems.records import Trajectory
from lcmdp_jax.problems.task import Task


class CountStage(Stage):
    arrivals: Any  # [S, A, S]; None at the last step

    def fit(self, values: Array) -> Array:
        if self.arrivals is None:
            return jnp.zeros((*values.shape[:-1], 1, 1))
        total = inner(values, self.arrivals)
        return total * jnp.broadcast_to(self.leverage, total.shape)

    def predict(self, fit: Array) -> Array:
        return fit

    def noise(self, variance: Array) -> Array:
        return variance

    def variance_growth(self, mean: Array, variance: Array, span: Array) -> Array:
        # The worst truth moves mass to the least value.
        return mean - variance / jnp.maximum(mean, 1e-12)


class Counts(NamedTuple):
    """The counts are integers, because float32 stops counting at 2^24. Most learners need no last arrival."""

    visits: Int[Array, "H S A"]
    arrivals: Int[Array, "H-1 S A S"]
    episodes: Array
    payoff_sums: Compensated | None = None  # [1 + M, H, S, A], if payoffs are being learned

    @classmethod
    def empty(cls, task: Task, learn_payoffs: bool = False, last_arrival: bool = False) -> Self:
        visits = jnp.zeros(task.safe_policy.shape, jnp.int32)
        arrivals = jnp.zeros((task.horizon - 1 + last_arrival, *visits.shape[1:], task.states), jnp.int32)
        sums = Compensated.starting_at(jnp.zeros((1 + task.constraint.count, *visits.shape))) if learn_payoffs else None
        return cls(visits, arrivals, jnp.int32(0), sums)

    def update(self, task: Task, trajectory: Trajectory) -> Self:
        # Adding masks costs no more than a backward pass, and vectorises across runs; a scatter would not.
        pairs = trajectory.states[:-1] * task.actions + trajectory.actions
        visited = indicator(pairs, self.visits.shape[1:])
        arrived = indicator(
            (pairs * task.states + trajectory.states[1:])[: len(self.arrivals)], self.arrivals.shape[1:]
        )
        sums = self.payoff_sums
        if sums is not None:
            sums = sums.add(jnp.where(visited[None], observed_payoffs(trajectory).T[:, :, None, None], 0))
        return type(self)(self.visits + visited, self.arrivals + arrived, self.episodes + 1, sums)

    def at(self, task: Task, step: Step | int) -> CountStage:
        step = as_step(step, task.horizon)
        leverage = 1 / (step.take_step_and_states(self.visits).astype(float) + task.ridge)
        bonus = jnp.sqrt(leverage)
        if self.payoff_sums is None:
            reward, safety = known_payoffs(task, step)
        else:
            reward, safety = split_payoffs(task, step.take_step_and_states(self.payoff_sums.value) * leverage[None])
        arrivals = None if step.is_last else step.take_states(step.take_step(self.arrivals)).astype(float)
        payoffs: dict[str, Any] = {"reward": reward, "safety": safety, "constraint": task.constraint}
        return CountStage(step=step, bonus=bonus, leverage=leverage, arrivals=arrivals, **payoffs)
