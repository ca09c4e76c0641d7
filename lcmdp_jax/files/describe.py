"""An algorithm's settings as plain data, and how two such descriptions differ."""

import dataclasses
import functools
import types
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from lcmdp_jax.contract.adapter import Adapter
from lcmdp_jax.core.pytree import as_numbers


def describe(value: Any, within: tuple[int, ...] = ()) -> Any:
    """Return settings in a form that JSON can hold. An object becomes a dict with its class under "name"."""

    def part(inner: Any) -> Any:
        return None if id(inner) in within else describe(inner, (*within, id(value)))

    if isinstance(value, Adapter):
        return part(value.inner)
    if value is None or isinstance(value, str | bool | int | float):
        return value
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return np.asarray(as_numbers(value)).tolist()
    if isinstance(value, Mapping):
        return {str(name): part(inner) for name, inner in value.items()}
    if isinstance(value, functools.partial):
        return {"name": "partial"} | part({"function": value.func, "args": value.args, "keywords": value.keywords})
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return {"name": type(value).__name__} | part(value._asdict())
    if isinstance(value, list | tuple):
        return [part(inner) for inner in value]
    if hasattr(value, "__qualname__"):  # a function, such as half of an optax optimiser, with what it closes over
        cells = [cell.cell_contents for cell in getattr(value, "__closure__", None) or () if cell != types.CellType()]
        return [value.__qualname__, *(part(inner) for inner in cells if inner is not value)]
    if isinstance(value, types.ModuleType):
        return value.__name__
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        fields = getattr(value, "__dict__", {})
    return {"name": type(value).__name__} | part(dict(fields))


def difference(place: str, stored: Any, asked: Any) -> str | None:
    """Describe the first place at which two descriptions differ."""
    if isinstance(stored, dict) and isinstance(asked, dict):
        parts = (difference(f"{place} {key}".strip(), stored.get(key), asked.get(key)) for key in stored | asked)
        return next(filter(None, parts), None)
    return None if stored == asked else f"its {place} is {stored}, and this call's is {asked}"
