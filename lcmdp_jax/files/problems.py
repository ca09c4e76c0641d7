"""Problems as `.npz` files that hold the arguments of their constructor."""

import inspect
import json
from typing import Any

import jax.numpy as jnp
import numpy as np

from lcmdp_jax.construct.layouts import by_step
from lcmdp_jax.construct.listed import InfeasibleError, linear_cmdp, tabular_cmdp
from lcmdp_jax.core import checks
from lcmdp_jax.files.arrays import read_arrays, write_arrays
from lcmdp_jax.files.paths import Location, destination, located
from lcmdp_jax.files.versions import check_version
from lcmdp_jax.problems.cmdp import CMDP
from lcmdp_jax.problems.labels import Labels
from lcmdp_jax.problems.policies import Plan
from lcmdp_jax.problems.sparse import SparseKernel
from lcmdp_jax.problems.tabulated import without_lone_step

FORMAT_VERSION = 2
_SPARSE = ("sparse_shape", "sparse_rows", "sparse_columns", "sparse_probabilities")


def save_problem(cmdp: CMDP, path: Location) -> None:
    """Write a problem whose states are listed."""
    if not isinstance(cmdp, CMDP):
        raise ValueError(f"cmdp is {type(cmdp).__name__}; only a tabular or linear problem can be saved")
    kernel, safe, arrays = cmdp.kernel, cmdp.stored_safe_policy, cmdp.arguments()
    if isinstance(kernel, SparseKernel):
        arrays |= dict(zip(_SPARSE, [(kernel.steps, *cmdp.shape[1:]), *kernel.entries()], strict=True))
    elif kernel.features is None:
        arrays["transitions"] = without_lone_step(kernel.mu.reshape(-1, *cmdp.shape[1:], cmdp.states), 0)
    else:
        arrays |= {"features": kernel.features, "mu": without_lone_step(kernel.mu)}
    arrays |= {"safe_actions": safe.actions} if isinstance(safe, Plan) else {"safe_policy": without_lone_step(safe)}
    arrays |= {"labels": cmdp.labels and json.dumps(cmdp.labels._asdict()), "slack": cmdp.slack}
    present = {name: array for name, array in arrays.items() if array is not None}
    write_arrays(destination(path), {"format_version": FORMAT_VERSION, **present})


def load_problem(path: Location) -> CMDP:
    """Read a file from `save_problem`, or a plain `numpy.savez` of the arguments of `tabular_cmdp` or `linear_cmdp`."""
    path = located(path)
    arrays: dict[str, Any] = read_arrays(path)
    version = check_version(path, arrays.pop("format_version", 1), FORMAT_VERSION)
    # `with_limit` can make a problem whose safe policy is not safe, and what was saved must open.
    was_saved = ("reward_scale" if version == 1 else "slack") in arrays
    try:
        arrays = _in_own_units(arrays) if version == 1 else {n: x for n, x in arrays.items() if n != "slack"}
        actions, labels = arrays.pop("safe_actions", None), arrays.pop("labels", None)
        cmdp = _built(arrays, was_saved)
        cmdp = cmdp if actions is None else _with_safe_actions(cmdp, actions)
        return cmdp if labels is None else _with_labels(cmdp, labels)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _in_own_units(arrays: dict[str, Any]) -> dict[str, Any]:
    """Format 1 held rewards and costs in [0, 1], with the factors that had brought them there."""
    scale, offset, cost_scale = (
        checks.real_array(name, arrays.pop(name, plain))
        for name, plain in (("reward_scale", 1), ("reward_offset", 0), ("cost_scale", 1))
    )
    for name, factor, shift in (("reward", scale, offset), ("cost", cost_scale, 0), ("budget", cost_scale, 0)):
        if name in arrays:
            arrays[name] = factor * checks.numbers_in(name, arrays[name]) + shift
    return arrays


def _built(arrays: dict[str, Any], may_be_unsafe: bool) -> CMDP:
    if "arr_0" in arrays:
        raise ValueError("its arrays have no names; save them as numpy.savez(path, transitions=..., reward=..., ...)")
    if arrays.keys() >= set(_SPARSE):
        arrays["transitions"] = _sparse_transitions(*map(arrays.pop, _SPARSE))
    build: Any = linear_cmdp if arrays.keys() & {"features", "mu"} else tabular_cmdp
    parameters = inspect.signature(build).parameters
    for name in arrays:
        checks.known_name("array", name, parameters)
    needed = [["features"], ["mu"]] if build is linear_cmdp else [["transitions", "transitions_by_action"]]
    for names in (*needed, ["reward", "transition_reward"]):
        if not arrays.keys() & names:
            raise ValueError(f"it has no array named {names[0]!r}; add one")
    # Other programs save a number as an array of one entry. With one state, that is a start distribution.
    one_state = np.shape(arrays.get("reward", ()))[-2:-1] == (1,)
    for name in ("horizon", "noise", "step_limit", "discount", *["initial_state"] * (not one_state)):
        if name in arrays and arrays[name].size == 1:
            arrays[name] = arrays[name].reshape(())
    try:
        return build(**arrays)
    except InfeasibleError as error:
        if may_be_unsafe and error.cmdp is not None:
            return error.cmdp
        raise


def _sparse_transitions(shape: np.ndarray, rows: np.ndarray, columns: np.ndarray, chances: np.ndarray) -> Any:
    from scipy.sparse import csr_array

    steps, states, actions = (checks.count("sparse_shape", size) for size in shape.ravel())
    matrix = csr_array((chances, (rows, columns)), (steps * states * actions, states))
    return by_step(matrix, steps)


def _with_safe_actions(cmdp: CMDP, actions: np.ndarray) -> CMDP:
    if actions.shape != cmdp.shape[:2]:
        raise ValueError(f"safe_actions has shape {actions.shape}, but needs {cmdp.shape[:2]}")
    checks.indices("safe_actions", actions, cmdp.actions)
    plan = Plan(jnp.asarray(actions, Plan.index_type(cmdp.actions)))
    return cmdp.replace_unchecked(stored_safe_policy=plan).with_slack()


def _with_labels(cmdp: CMDP, text: np.ndarray) -> CMDP:
    found = json.loads(str(text))
    labels = Labels(*(tuple(found.get(name, ())) for name in Labels._fields)) if isinstance(found, dict) else ()
    if tuple(map(len, labels[:3])) != cmdp.shape:
        raise ValueError("its labels do not name each step, state and action once")
    return cmdp.replace_unchecked(labels=labels)
