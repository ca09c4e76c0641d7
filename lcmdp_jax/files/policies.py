"""Policies as `.npz` files: a table, or the weights of a policy over unlisted states."""

import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lcmdp_jax.algorithms.catalogue import build_algorithm
from lcmdp_jax.algorithms.softmax import WeightPolicy
from lcmdp_jax.contract.preparation import for_episodes, numeric_settings
from lcmdp_jax.files.arrays import by_name, filled, read_arrays, write_arrays
from lcmdp_jax.files.paths import Location, destination, located
from lcmdp_jax.files.versions import check_version
from lcmdp_jax.problems.function_task import Fallback, FunctionTask

TABLE_VERSION = 1
WEIGHTS_VERSION = 2


def save_policy(policy: Any, path: Location) -> None:
    """Write the `policy` of a `Decision`, or the `final_policy` of a run."""
    if not callable(policy):
        write_arrays(destination(path), {"format_version": TABLE_VERSION, "table": policy})
        return
    weights = policy.otherwise if isinstance(policy, Fallback) else policy
    if not isinstance(weights, WeightPolicy):
        raise ValueError("policy is a plain function, which has no weights to save")
    learner = weights.learner
    kind = {"name": type(learner).__name__} | ({"learn_payoffs": True} if learner.learn_payoffs else {})
    header = {"format_version": WEIGHTS_VERSION, "algorithm": json.dumps(kind)}
    write_arrays(destination(path), header | by_name(_numbers(policy)))


def save_solution(policy: Any, path: Location) -> None:
    """Write an exact solution's policy, marked as one that can be found again."""
    write_arrays(destination(path), {"format_version": TABLE_VERSION, "table": policy, "solved": True})


def load_policy(path: Location, task: FunctionTask | None = None) -> Any:
    """Read a policy. One over unlisted states needs its `task`, whose functions no file can hold."""
    path = located(path)
    arrays = read_arrays(path)
    supported = TABLE_VERSION if "table" in arrays else WEIGHTS_VERSION
    version = check_version(path, arrays.get("format_version"), supported)
    if "table" in arrays:
        return jnp.asarray(arrays["table"])
    if "algorithm" not in arrays:
        raise ValueError(f"{path} holds no policy; write one with save_policy")
    if not isinstance(task, FunctionTask):
        raise ValueError(f"{path} holds the weights of a policy over unlisted states; pass their task=")
    if version == 1:  # it had another name for the constraint's values, and made no allowance for the prior's bias
        arrays = {name.replace("fits.utility", "fits.safety"): array for name, array in arrays.items()}
        arrays["settings.c_prior"] = np.zeros((), arrays["settings.kappa"].dtype)
    learner: Any = for_episodes(build_algorithm(json.loads(str(arrays["algorithm"]))), task, 1)
    template = jax.eval_shape(lambda: learner.plan(task, learner.init(task))[0].policy)
    expected = _numbers(template)
    for name, leaf in by_name(expected).items():
        if not name.startswith("settings") and (name not in arrays or arrays[name].shape != leaf.shape):
            raise ValueError(f"{path} was not learned on this task: its {name} does not have shape {leaf.shape}")
    numbers = jax.tree.map(jnp.asarray, filled(expected, arrays))
    weights = WeightPolicy(learner=learner.replace_unchecked(**numbers["settings"]), task=task, **numbers["weights"])
    return task.fall_back(numbers["used_safe_policy"], weights) if isinstance(template, Fallback) else weights


def _numbers(policy: Any) -> dict[str, Any]:
    weights = policy.otherwise if isinstance(policy, Fallback) else policy
    return {
        "used_safe_policy": policy.condition if isinstance(policy, Fallback) else None,
        "settings": numeric_settings(weights.learner),
        "weights": {"ridge": weights.ridge, "fits": weights.fits, "multiplier": weights.multiplier},
    }
