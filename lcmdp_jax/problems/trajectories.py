"""Checking the episodes that users hand to a learner."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from lcmdp_jax.core import checks
from lcmdp_jax.core.pytree import is_concrete
from lcmdp_jax.problems.protocols import AnyTask
from lcmdp_jax.problems.records import Trajectory


def checked_trajectory(task: AnyTask, trajectory: Trajectory) -> Trajectory:
    """Check an episode's actions and payoffs, and return them as arrays. Under tracing, only shapes are checked."""
    checked = {"actions": checked_indices("trajectory.actions", trajectory.actions, task.horizon, task.actions)}
    for name, axes in (("rewards", ()), ("utilities", task.constraint.shape), ("costs", task.constraint.shape)):
        if (payoffs := getattr(trajectory, name)) is not None:
            checked[name] = checks.real_array(f"trajectory.{name}", payoffs)
            check_shape(f"trajectory.{name}", checked[name], (*axes, task.horizon))
    if "costs" in checked and not task.constraint.is_cost:
        raise ValueError("the trajectory has costs, but the task is not stated with them; give it utilities=")
    return trajectory._replace(**checked)


def checked_indices(name: str, values: Any, length: int, size: int) -> Any:
    if not isinstance(values, np.ndarray) and not is_concrete(values):
        check_shape(name, jnp.asarray(values), (length,))
        return jnp.asarray(values, jnp.int32)
    array = np.asarray(values)
    check_shape(name, array, (length,))
    # This runs in every episode of a manual loop, and Python reads a few numbers faster than NumPy does.
    if array.dtype.kind not in "iu" or min(listed := array.tolist()) < 0 or max(listed) >= size:
        checks.indices(name, checks.real_array(name, array), size)
    return array.astype(np.int32, copy=False)


def check_shape(name: str, array: Any, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but needs {shape}; H steps visit H + 1 states")
