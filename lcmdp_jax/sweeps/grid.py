"""Reading a grid, and deciding whose setting each of its names is."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from lcmdp_jax.core import checks
from lcmdp_jax.simulation.history import RESERVED_NAMES

_LIMITS = ("threshold", "budget")  # varying one replaces the variable of that name in the results


def read_grid(grid: Any, of_algorithms: Collection[str], of_problem: Collection[str]) -> dict[str, list[float]]:
    """Check a grid against the settings that there are. A name may begin with "algorithm." or "problem."."""
    if not isinstance(grid, Mapping):
        raise ValueError(f"grid is {type(grid).__name__}; give a dict from settings to lists of values")
    owners = {"algorithm": of_algorithms, "problem": of_problem}
    in_full = [f"{owner}.{name}" for owner, names in owners.items() for name in names]
    result = {}
    varied: dict[str, str] = {}
    for name, values in grid.items():
        checks.known_name(
            "grid setting", name, in_full if "." in str(name) else dict.fromkeys([*of_algorithms, *of_problem])
        )
        meanings = [each for each in in_full if name in (each, each.partition(".")[2])]
        if len(meanings) > 1:
            raise ValueError(
                f"grid[{name!r}] is a setting of both an algorithm and the problem; "
                f"write {' or '.join(map(repr, meanings))}"
            )
        if name in RESERVED_NAMES and not (name in _LIMITS and name in of_problem):
            raise ValueError(f"grid[{name!r}] has a name that the results already use; write {meanings[0]!r}")
        if varied.setdefault(meanings[0], name) != name:
            raise ValueError(f"grid[{name!r}] and grid[{varied[meanings[0]]!r}] are one setting; give it once")
        array = checks.real_array(f"grid[{name!r}]", values)
        if array.ndim != 1 or not array.size:
            raise ValueError(f"grid[{name!r}] has shape {array.shape}; give a list of at least one number")
        refuse_repeats(f"grid[{name!r}]", array)
        if meanings[0] == "problem.noise":
            checks.setting(f"grid[{name!r}]", array)
        result[name] = array.tolist()
    return result


def settings_of(owner: str, cell: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Return those of a cell's values that belong to the "algorithm" or the "problem", by their plain names."""
    plain = {name.removeprefix(f"{owner}."): value for name, value in cell.items()}
    return {name: value for name, value in plain.items() if name in known}


def refuse_repeats(name: str, array: np.ndarray) -> None:
    repeated = np.ones(len(array), bool)
    repeated[np.unique(array, return_index=True)[1]] = False
    checks.refuse_where(repeated, name, array, "list each value once", "repeats")
