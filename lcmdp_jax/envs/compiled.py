"""Checking and compiling the functions that build environments."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from lcmdp_jax.core import checks
from lcmdp_jax.core.pytree import is_concrete

Builder = TypeVar("Builder", bound=Callable[..., Any])

_SHARES = ("fraction", "density", "risk")
_MOST_CONSTRAINTS = 1024


def compiled(build: Builder) -> Builder:
    """Compile a builder. Its `int` arguments are sizes, which recompile; its `float` arguments may be traced."""
    parameters = inspect.signature(build).parameters
    sizes = [name for name, parameter in parameters.items() if parameter.annotation is int]
    jitted = jax.jit(build, static_argnames=sizes)

    @functools.wraps(build)
    def checked(*keys: Any, **settings: Any) -> Any:
        if keys and isinstance(keys[0], int | np.integer):
            raise ValueError(f"key is the number {keys[0]}; pass jax.random.key({keys[0]})")
        for name, value in settings.items():
            checks.known_name(f"setting of {build.__name__}", name, parameters)
            if name in sizes:
                settings[name] = checks.count(
                    name, value, most=_MOST_CONSTRAINTS if name == "constraints" else 2**31 - 1
                )
            elif name != "key":
                settings[name] = checks.setting(name, value, positive=name == "concentration")
            if name in _SHARES and is_concrete(value):
                checks.refuse_where(np.asarray(value) > 1, name, value, "it must be at most 1")
        problem = jitted(*keys, **settings)
        if is_concrete(problem):
            checks.refuse_where(~(np.asarray(problem.slack) >= 0), "slack", problem.slack, "loosen the constraint")
        return problem

    return checked  # type: ignore[return-value]
