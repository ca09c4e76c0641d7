"""The sizes of a task's values, from which constants are derived."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from lcmdp_jax.problems.constraint import Constraint, leading
from lcmdp_jax.problems.priors import noise_unit
from lcmdp_jax.problems.protocols import AnyTask
from lcmdp_jax.problems.task import Task


def units_of(constraint: Constraint, hidden: bool = False) -> Float[Array, "*M"]:
    """Return the size of each constraint's payoffs. If they are `hidden`, they may fill [0, 1]."""
    return constraint.utility_unit if hidden else constraint.unit


def in_proportion(constraint: Constraint, table: Array, hidden: bool = False) -> Array:
    """Repeat a table `[S, A]` for each constraint. Constants refer to the largest, so it shrinks for the others."""
    if constraint.count == 1:
        return table.reshape(*constraint.shape, *table.shape)
    units = units_of(constraint, hidden)
    return (units / units.max())[:, None, None] * table[None]


class Scales(NamedTuple):
    """With several constraints, each is first scaled to the unit of the largest."""

    reward: Array  # the greatest reward of any step
    reward_spread: Array  # the widest gap between two rewards of one step
    safety_spread: Float[Array, " H"]  # by how much two states' safeties-to-go can differ after each step
    safety_step: Array  # the most that one step adds to that
    unit: Array
    slack: Array  # the least over the constraints, and never zero

    @classmethod
    def from_task(cls, task: AnyTask, hidden: bool = False) -> "Scales":
        """Read the scales from the task's tables. Without tables, or if they are `hidden`, assume the whole range."""
        constraint, one = task.constraint, jnp.ones(())
        units = units_of(constraint, hidden)
        unit, factors = units.max(), units.max() / units
        size = jnp.where(constraint.bound == 0, task.horizon * units, abs(constraint.bound))
        slack = (factors * jnp.maximum(task.slack, 1e-3 * size)).min()
        if hidden or not isinstance(task, Task):
            return cls(one, one, unit * steps_to_come(task), unit, unit, slack)
        # With general features the prior can pull an estimate either way, by an amount that grows with its height.
        (reward, safety), (last_reward, last_safety) = task.known_payoffs(), task.terminal_values()
        lows = jnp.append(safety.min((-2, -1)), last_safety.min(-1, keepdims=True), -1)
        highs = jnp.append(safety.max((-2, -1)), last_safety.max(-1, keepdims=True), -1)
        spreads = (highs - (lows if task.is_table else constraint.floor[..., None]))[..., : task.depth]
        spreads = (leading(factors, spreads) * spreads).reshape(-1, task.depth).max(0)
        later = jnp.append(jnp.cumsum(spreads[:0:-1])[::-1], 0)[: task.horizon]
        # The floor keeps the temperature positive when no action earns more than another.
        most = jnp.maximum(reward.max(), last_reward.max())
        most = jnp.where(most > 0, most, 1e-4)
        reward_spread = jnp.maximum(jnp.ptp(reward, (1, 2)).max(), jnp.maximum(last_reward.max(), 1e-4 * most))
        return cls(most, reward_spread, later, spreads.max(), unit, slack)

    def lambda_max(self, horizon: int, b_dagger: Any = 1.0) -> Array:
        """The bound of the paper's theory, without its entropy term."""
        return 8 * horizon**2 * (b_dagger + 1) / self.slack


def steps_to_come(task: AnyTask) -> Float[Array, " H"]:
    """Count the payoffs after each step."""
    return task.depth - 1 - jnp.arange(task.horizon, dtype=float)


def relative_noise(task: AnyTask) -> Array:
    """Bound the noise on the observed payoffs, once they have been brought into [0, 1]."""
    return task.noise / noise_unit(task.objective, task.constraint)


def prior_pull(task: AnyTask) -> float:
    """Bound how far the prior moves an estimate of `P V` upwards, in units of beta and of V's greatest height.

    That is `sqrt(ridge) |mu V|`, at most `sqrt(d)`. On a table the prior only ever moves it down.
    """
    return 0.0 if task.is_table else math.sqrt(task.dim)
