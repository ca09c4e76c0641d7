"""Fingerprints by which a saved study recognises code, numbers and the machine."""

import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from lcmdp_jax._xla.switch import plain
from lcmdp_jax.contract.algorithm import Algorithm
from lcmdp_jax.core.pytree import as_numbers
from lcmdp_jax.problems.protocols import Problem
from lcmdp_jax.simulation.loop import first_attempt

_LIBRARIES = {*sys.stdlib_module_names, "chex", "jax", "jaxlib", "lcmdp_jax", "numpy", "optax", "pandas", "scipy"}
_PLAIN = str | bytes | int | float | complex | np.dtype | None


def digest(parts: Iterable[Any]) -> str:
    """Return a fingerprint of some arrays and plain values."""
    running = hashlib.sha256()
    for part in map(as_numbers, parts):
        running.update(repr(part if isinstance(part, _PLAIN) else np.shape(part)).encode())
        if not isinstance(part, _PLAIN):
            running.update(np.asarray(part).tobytes())
    return running.hexdigest()[:32]


@functools.cache
def platform() -> str:
    """Fingerprint what can change a traced program or its rounding: JAX, this library, and the arithmetic."""
    numbers = np.linspace(0.1, 3, 1024, dtype=np.float32).reshape(32, 32)
    rounded = jax.jit(lambda x: (jnp.exp(x) * x - jnp.log(x), (x * x.T).sum(1), x @ x))(numbers)
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return digest([jax.__version__, jax.local_devices()[0].device_kind, *rounded, np.exp(numbers), *sources])


def program_digest(function: Callable[..., Any], *arguments: Any) -> str:
    """Fingerprint what a function computes now, with every constant that it reads. Comments and names do not count."""
    with plain(True):  # so that the switch does not count either
        return digest(_program_parts(jax.make_jaxpr(lambda *own: function(*own))(*arguments)))


def _program_parts(node: Any) -> Iterator[Any]:
    if hasattr(node, "eqns"):
        jaxpr = getattr(node, "jaxpr", node)
        yield from getattr(node, "consts", ())
        numbers = {variable: number for number, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}

        def read(atoms: Any) -> list[Any]:
            return [np.asarray(atom.val) if isinstance(atom, Literal) else numbers[atom] for atom in atoms]

        for equation in jaxpr.eqns:
            yield from (equation.primitive.name, *read(equation.invars))
            yield from _source_parts(equation.params.get("callback"))  # Python that the trace does not enter
            yield from _program_parts([equation.params[key] for key in sorted(equation.params.keys() - {"name"})])
            for variable in equation.outvars:
                numbers[variable] = len(numbers)
        yield from read(jaxpr.outvars)
    elif isinstance(node, tuple | list):
        yield len(node)
        for part in node:
            yield from _program_parts(part)
    else:
        yield node if isinstance(node, _PLAIN | np.generic) else getattr(node, "name", type(node).__name__)


def code_of(algorithm: Algorithm, problem: Problem) -> dict[str, str] | None:
    """Fingerprint the user's code that a run executes, or return None if it has none.

    The traced program shows every edit, but also changes with the platform. The source stands in for it there.
    """
    parts = list(_source_parts(jax.tree.map(lambda _: None, (algorithm, problem))))
    if not any(isinstance(part, bytes) for part in parts):
        return None
    program = program_digest(first_attempt, algorithm, problem, np.zeros(2, np.uint32))
    return {"program": program, "source": digest(parts), "platform": platform()}


def is_same_code(stored: dict[str, str] | None, now: dict[str, str] | None) -> bool:
    if stored is None or now is None:
        return stored is now
    moved = stored["platform"] != now["platform"]
    return stored["program"] == now["program"] or (moved and stored["source"] == now["source"])


def _source_parts(root: Any) -> Iterator[Any]:
    """Yield the bytecode and the values that can be reached from an object, outside the libraries."""
    waiting, seen = [root], {}
    while waiting:
        value = waiting.pop()
        if isinstance(value, _PLAIN | np.ndarray | np.generic | jax.Array):
            yield value
        elif id(value) not in seen:
            seen[id(value)] = value  # held, so that no other object takes its id
            waiting += _referents(value)


def _referents(value: Any) -> list[Any]:
    match value:
        case types.CodeType():
            return [value.co_code, *value.co_names, *value.co_consts]
        case types.FunctionType():
            cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
            if _is_from_library(value):
                return [value.__qualname__, *cells]
            return [value.__code__, value.__defaults__, value.__kwdefaults__, *cells, *_globals_read(value)]
        case type():
            own = [] if _is_from_library(value) else [*value.__bases__, *vars(value).items()]
            return [value.__qualname__, *(part for part in own if not _is_bookkeeping(part))]
        case types.ModuleType():
            return []
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case property():
            return [value.fget]
        case types.MethodType():
            return [value.__func__, value.__self__]
        case dict():
            return list(value.items())
        case set() | frozenset():
            return sorted(value, key=repr)
        case list() | tuple():
            return [type(value), *value]
    if hasattr(value, "__wrapped__"):  # a static method, or a compiled function
        return [value.__wrapped__]
    return [type(value), object.__getstate__(value)]  # its attributes, slots included


def _is_bookkeeping(part: Any) -> bool:
    return isinstance(part, tuple) and part[0].startswith("__") and part[0] != "__call__"


def _globals_read(function: types.FunctionType) -> list[Any]:
    def names(code: types.CodeType) -> list[str]:
        return [*code.co_names, *(name for inner in code.co_consts if inspect.iscode(inner) for name in names(inner))]

    used = names(function.__code__)
    found = [function.__globals__[name] for name in used if name in function.__globals__]
    modules = [each for each in found if inspect.ismodule(each) and each.__name__.partition(".")[0] not in _LIBRARIES]
    return [*found, *(vars(module)[name] for module in modules for name in used if name in vars(module))]


def _is_from_library(definition: Any) -> bool:
    module = definition.__module__ or ""
    # A class that `exec` defines claims to be a builtin.
    pretends = module == "builtins" and not hasattr(sys.modules[module], definition.__name__)
    return module.partition(".")[0] in _LIBRARIES and not pretends
