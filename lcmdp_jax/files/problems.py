"""Problems as `.npz` files that hold the arguments of their constructor."""

import inspect
from typing import Any

import numpy as np

from lcmdp_jax.construct.listed import InfeasibleError, in_units, linear_cmdp, tabular_cmdp
from lcmdp_jax.core import checks
from lcmdp_jax.files.arrays import read_arrays, write_arrays
from lcmdp_jax.files.paths import Location, destination, located
from lcmdp_jax.files.versions import check_version
from lcmdp_jax.problems.cmdp import CMDP, Units

FORMAT_VERSION = 1


def save_problem(cmdp: CMDP, path: Location) -> None:
    """Write a problem whose states are listed."""
    if not isinstance(cmdp, CMDP):
        raise ValueError(f"cmdp is {type(cmdp).__name__}; only a tabular or linear problem can be saved")
    kernel, constraint = cmdp.kernel, cmdp.constraint
    mu = kernel.mu if len(kernel.mu) > 1 else kernel.mu[0]
    arrays: dict[str, Any] = {"features": kernel.features, "mu": mu}
    if kernel.features is None:
        arrays = {"transitions": mu.reshape(*mu.shape[:-2], cmdp.states, cmdp.actions, cmdp.states)}
    arrays |= {constraint.payoff_name: constraint.payoff, constraint.kind: constraint.limit}
    arrays |= {name: getattr(cmdp, name) for name in ("reward", "initial_state", "safe_policy", "noise")}
    write_arrays(destination(path), {"format_version": FORMAT_VERSION, **arrays, **cmdp.units._asdict()})


def load_problem(path: Location) -> CMDP:
    """Read a file from `save_problem`, or a plain `numpy.savez` of the arguments of `tabular_cmdp` or `linear_cmdp`."""
    path = located(path)
    arrays: dict[str, Any] = read_arrays(path)
    saved_whole = "format_version" in arrays and "reward_scale" in arrays
    check_version(path, arrays.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
    units = Units(**{name: arrays.pop(name) for name in Units._fields if name in arrays})
    cost_scale = arrays.pop("cost_scale", 1.0)
    build: Any = linear_cmdp if arrays.keys() & {"features", "mu"} else tabular_cmdp
    parameters = inspect.signature(build).parameters
    try:
        if "arr_0" in arrays:
            raise ValueError(
                "its arrays have no names; save them as numpy.savez(path, transitions=..., reward=..., ...)"
            )
        for name in arrays:
            checks.known_name("array", name, parameters)
        for name, parameter in parameters.items():
            if parameter.default is parameter.empty and name not in arrays:
                raise ValueError(f"it has no array named {name!r}; add one")
        # Other programs save a number as an array of one entry. With one state, that is a start distribution.
        one_state = np.shape(arrays["reward"])[-2:-1] == (1,)
        for name in ("horizon", "noise", "step_limit", *["initial_state"] * (not one_state)):
            if name in arrays and arrays[name].size == 1:
                arrays[name] = arrays[name].reshape(())
        arrays |= {
            name: checks.real_array(name, arrays[name]) * cost_scale for name in arrays.keys() & {"cost", "budget"}
        }
        return in_units(build(**arrays), units)
    except InfeasibleError as error:
        # `with_limit` can make such a problem, and what was saved must open. Its negative slack marks it.
        if saved_whole and error.cmdp is not None:
            return in_units(error.cmdp, units)
        raise ValueError(f"{path}: {error}") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
