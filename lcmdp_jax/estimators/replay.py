"""Ridge regression over a state space too large to list: the episodes seen so far stand in for the states."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from lcmdp_jax.core.horizon import Step, as_step
from lcmdp_jax.core.numerics import indicator, pick
from lcmdp_jax.core.pytree import select
from lcmdp_jax.estimators.ridge import Ridge, RidgeStage
from lcmdp_jax.problems.function_task import FunctionTask, Rows
from lcmdp_jax.problems.records import Trajectory


class ReplayStage(RidgeStage):
    def extremes(self, values: Array, ceiling: ArrayLike) -> tuple[Array, Array]:
        # A state that has not been seen may have any value.
        low = jnp.zeros_like(values[..., :1])
        return low, low + ceiling


class Replay(NamedTuple):
    """Column k of the ridge estimate belongs to the states of episode k, so values are needed only at those."""

    ridge: Ridge
    starts: Rows
    seen: Rows  # steps 1 to H - 1 on the leading axis, then a row for each planned episode

    @classmethod
    def empty(cls, task: FunctionTask, episodes: int, learn_payoffs: bool = False) -> Self:
        starts = task.rows(jnp.int32(0), task.start_states())
        table = (episodes, task.actions)
        shapes = ((*table, task.dim), table, (*task.threshold.shape, *table))
        seen = Rows(*(jnp.zeros((task.horizon - 1, *shape)) for shape in shapes))
        return cls(Ridge.empty(task, episodes, learn_payoffs), starts, seen)

    @property
    def episodes(self) -> Array:
        """How many are stored."""
        return self.ridge.episodes

    @property
    def capacity(self) -> int:
        return self.seen.reward.shape[-2]

    def update(self, task: FunctionTask, trajectory: Trajectory) -> Self:
        """Add an episode. Once the store is full nothing more is learned, which keeps the certificate true."""
        visited = jax.tree.map(lambda leaf: leaf[:-1, None], trajectory.states)
        rows = jax.vmap(task.rows)(jnp.arange(task.horizon, dtype=jnp.int32), visited)
        features = jax.vmap(pick)(rows.features[:, 0], trajectory.actions)
        ridge = self.ridge.add(task, features, jnp.full(task.horizon - 1, self.episodes), trajectory)
        slot = indicator(self.episodes, (self.capacity, 1))
        masks = Rows(slot[..., None], slot, slot)

        def write(mask: Array, new: Array, old: Array) -> Array:
            return jnp.where(jnp.broadcast_to(mask, old.shape), new[1:], old)

        grown = self._replace(ridge=ridge, seen=jax.tree.map(write, masks, rows, self.seen))
        return select(self.episodes < self.capacity, grown, self)

    def at(self, task: FunctionTask, step: Step | int) -> ReplayStage:
        step = as_step(step, task.horizon, task.depth)
        rows = self.starts if step.is_first else jax.tree.map(lambda table: pick(table, step.number - 1), self.seen)
        return ReplayStage(**self.ridge.stage_fields(task, step, *rows))
