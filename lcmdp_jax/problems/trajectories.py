"""Checking the episodes that users hand to a learner."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from lcmdp_jax.core import checks
from lcmdp_jax.core.pytree import is_concrete
from lcmdp_jax.problems.protocols import AnyTask
from lcmdp_jax.problems.records import Trajectory


def checked_trajectory(task: AnyTask, trajectory: Trajectory) -> Trajectory:
    """Check an episode against a task, and return it as arrays. Under tracing, only shapes are checked."""
    states, actions, rewards, utilities = trajectory
    states = task.checked_states(states)
    actions = checked_indices("trajectory.actions", actions, task.horizon, task.actions)
    if rewards is not None:
        rewards = checks.real_array("trajectory.rewards", rewards)
        check_shape("trajectory.rewards", rewards, (task.horizon,))
    if utilities is not None:
        utilities = checks.real_array("trajectory.utilities", utilities)
        check_shape("trajectory.utilities", utilities, (*task.constraint.shape, task.horizon))
    return Trajectory(states, actions, rewards, utilities)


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
