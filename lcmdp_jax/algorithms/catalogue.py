"""Algorithms by name, for files and the command line."""

import dataclasses
from typing import Any

from lcmdp_jax.algorithms.baselines import AlwaysSafe, Uniform
from lcmdp_jax.algorithms.bernstein import BernsteinOPSE
from lcmdp_jax.algorithms.dope import DOPE
from lcmdp_jax.algorithms.dope_plus import DOPEPlus
from lcmdp_jax.algorithms.ghosh import Ghosh2022, Ghosh2024
from lcmdp_jax.algorithms.ncs_lsvi import NCSLSVI
from lcmdp_jax.algorithms.oplb_sp import OPLBSP
from lcmdp_jax.algorithms.opse import OPSE
from lcmdp_jax.contract.algorithm import Algorithm
from lcmdp_jax.core import checks
from lcmdp_jax.planning.dual import DualSteps
from lcmdp_jax.planning.search import Bisection, ParallelBisection, WarmStart

ALGORITHMS = (BernsteinOPSE, OPSE, Ghosh2024, Ghosh2022, DOPE, DOPEPlus, NCSLSVI, OPLBSP, Uniform, AlwaysSafe)
SEARCHES = (WarmStart, Bisection, ParallelBisection, DualSteps)


def build_algorithm(settings: dict[str, Any]) -> Algorithm:
    """Build an algorithm from its "name" and its settings. A search is a name, or such a dict itself."""
    if (search := settings.get("search")) is not None:
        settings = settings | {
            "search": _build("search", search if isinstance(search, dict) else {"name": search}, SEARCHES)
        }
    return _build("algorithm", settings, ALGORITHMS)


def _build(kind: str, settings: dict[str, Any], choices: tuple[Any, ...]) -> Any:
    named = {choice.__name__: choice for choice in choices}
    chosen = named[checks.known_name(kind, settings.get("name"), named)]
    valid = [field.name for field in dataclasses.fields(chosen)]
    arguments = {name: value for name, value in settings.items() if name != "name"}
    for name in arguments:
        checks.known_name(f"setting of {chosen.__name__}", name, valid)
    return chosen(**arguments)
