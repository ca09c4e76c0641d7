"""Estimates of `P V` with their bonus: `Counts` for tables, `Ridge` for features, `Replay` for unlisted states."""

from typing import Any

from lcmdp_jax.estimators.counts import Counts
from lcmdp_jax.estimators.gram import Gram
from lcmdp_jax.estimators.replay import Replay
from lcmdp_jax.estimators.ridge import Ridge
from lcmdp_jax.estimators.stage import Estimator, Stage, check_pooling
from lcmdp_jax.problems.function_task import FunctionTask
from lcmdp_jax.problems.protocols import AnyTask
from lcmdp_jax.problems.task import Task

__all__ = ["Counts", "Estimator", "Gram", "Replay", "Ridge", "Stage", "empty_estimator"]


def empty_estimator(
    task: AnyTask, learn_payoffs: bool = False, episodes: int | None = None, pool_steps: bool = False
) -> Estimator[Any]:
    """Return the estimator that suits the task, before any data. A `Replay` has room for `episodes`.

    With `pool_steps`, which a stationary task allows, every step's data inform every other.
    """
    if pool_steps:
        check_pooling(task, learn_payoffs)
    if isinstance(task, Task) and task.is_table:
        return Counts.empty(task, learn_payoffs, pool_steps=pool_steps)
    if isinstance(task, Task):
        return Ridge.empty(task, task.states, learn_payoffs, pool_steps)
    if not isinstance(task, FunctionTask):
        raise ValueError(f"task is {type(task).__name__}; pass a Task or a FunctionTask, such as cmdp.task")
    if episodes is None:
        raise ValueError("the estimator of a FunctionTask stores every episode; pass episodes=")
    return Replay.empty(task, episodes, learn_payoffs)
