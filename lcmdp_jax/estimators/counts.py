"""Ridge regression on one-hot features, where the Gram matrix is a table of counts."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from lcmdp_jax.core.horizon import Step, as_step
from lcmdp_jax.core.numerics import Compensated, indicator
from lcmdp_jax.core.products import inner
from lcmdp_jax.estimators.stage import Stage, known_of, observed_payoffs, split_payoffs
from lcmdp_jax.problems.records import Trajectory
from lcmdp_jax.problems.task import Task

_LARGEST_MASK = 2**18  # entries; a larger table is too large for a tile of runs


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
    """The counts are integers, because float32 stops counting at 2^24. Most learners need no last arrival.

    Where the steps are pooled, both tables have one step, which serves for all.
    """

    visits: Int[Array, "H S A"]
    arrivals: Int[Array, "H-1 S A S"]
    episodes: Array
    payoff_sums: Compensated | None = None  # [1 + M, H, S, A], if payoffs are being learned

    @classmethod
    def empty(
        cls, task: Task, learn_payoffs: bool = False, last_arrival: bool = False, pool_steps: bool = False
    ) -> Self:
        steps = (1, 1) if pool_steps else (task.horizon, task.horizon if last_arrival else task.depth - 1)
        visits = jnp.zeros((steps[0], task.states, task.actions), jnp.int32)
        arrivals = jnp.zeros((steps[1], *visits.shape[1:], task.states), jnp.int32)
        sums = Compensated.starting_at(jnp.zeros((1 + task.constraint.count, *visits.shape))) if learn_payoffs else None
        return cls(visits, arrivals, jnp.int32(0), sums)

    def update(self, task: Task, trajectory: Trajectory) -> Self:
        pairs = trajectory.states[:-1] * task.actions + trajectory.actions
        moves = pairs * task.states + trajectory.states[1:]
        is_pooled, sums = len(self.visits) < task.horizon, self.payoff_sums
        if sums is not None:
            visited = indicator(pairs, self.visits.shape[1:])
            sums = sums.add(jnp.where(visited[None], observed_payoffs(task, trajectory).T[:, :, None, None], 0))
        arrivals = _counted(self.arrivals, moves if is_pooled else moves[: len(self.arrivals)])
        return type(self)(_counted(self.visits, pairs), arrivals, self.episodes + 1, sums)

    def at(self, task: Task, step: Step | int) -> CountStage:
        step = as_step(step, task.horizon, task.depth)
        leverage = 1 / (step.take_step_and_states(self.visits).astype(float) + task.ridge)
        if self.payoff_sums is None:
            reward, safety = task.known_payoffs(step)
        else:
            means = step.take_step_and_states(self.payoff_sums.value) * leverage[None]
            reward, safety = split_payoffs(task, means, step)
        arrivals = None if step.is_last else step.take_states(step.take_step(self.arrivals)).astype(float)
        estimates: dict[str, Any] = {"bonus": jnp.sqrt(leverage), "leverage": leverage, "arrivals": arrivals}
        return CountStage(reward=reward, safety=safety, **estimates, **known_of(task, step))


def _counted(table: Array, places: Int[Array, " H"]) -> Array:
    """Add 1 at each step's flat place in a table `[H or 1, ...]`."""
    if table.size > _LARGEST_MASK:
        flat = table.reshape(len(table), -1)
        return flat.at[jnp.arange(len(places)) % len(table), places].add(1).reshape(table.shape)
    # Adding small masks costs no more than a backward pass, and vectorises across runs; a scatter would not.
    masks = indicator(places, table.shape[1:])
    return table + (masks if len(places) == len(table) else masks.sum(0, table.dtype, keepdims=True))
