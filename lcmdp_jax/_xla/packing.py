"""Passing an algorithm, a task or a state to and from compiled code cheaply.

Each array that crosses `jax.jit` costs up to a microsecond, and a small episode takes only a few. A manual loop passes
the same algorithm and task every time, so their small arrays are joined into one, once.
"""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Result = TypeVar("Result")

_LARGEST_JOINED = 4096


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    joined: Array | None
    others: list[Any]
    rebuild: Callable[[Any, list[Any]], Any] = dataclasses.field(metadata={"static": True})

    def unpacked(self) -> Any:
        return self.rebuild(self.joined, self.others)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Changes:
    """A tree, less the arrays that it shares with an older one. Compiled code would otherwise copy those."""

    fresh: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})
    sources: tuple[int, ...] = dataclasses.field(metadata={"static": True})  # among the old leaves, then the fresh ones

    @classmethod
    def between(cls, old: Any, new: Any) -> "Changes":
        before, (after, structure) = jax.tree.leaves(old), jax.tree.flatten(new)
        shared = {*map(id, before)}
        fresh = [leaf for leaf in after if id(leaf) not in shared]
        places = {id(leaf): place for place, leaf in enumerate([*before, *fresh])}
        return cls(fresh, structure, tuple(places[id(leaf)] for leaf in after))

    def applied_to(self, old: Any) -> Any:
        leaves = jax.tree.leaves(old) + self.fresh
        return self.structure.unflatten([leaves[place] for place in self.sources])


def once_each(function: Callable[[Any], Result]) -> Callable[[Any], Result]:
    """Remember a function of a frozen object for as long as that object lives. A traced result is not kept."""
    known: weakref.WeakKeyDictionary[Any, Result] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def remembering(node: Any) -> Result:
        try:
            return known[node]
        except KeyError:
            result = function(node)
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(result))
        return result if is_traced else known.setdefault(node, result)

    return remembering


def packed(node: Any) -> Packed:
    return _packed_in[jax.config.jax_enable_x64](node)  # type: ignore[attr-defined]


def _pack(node: Any) -> Packed:
    leaves, structure = jax.tree.flatten(node)
    shapes = tuple(np.shape(leaf) if _is_small_real(leaf) else None for leaf in leaves)
    small = [np.ravel(leaf) for leaf, shape in zip(leaves, shapes, strict=True) if shape is not None]
    with jax.ensure_compile_time_eval():  # the result outlives any trace
        joined = jnp.asarray(np.concatenate(small), float) if small else None
    others = [leaf for leaf, shape in zip(leaves, shapes, strict=True) if shape is None]
    return Packed(joined, others, _rebuilder(structure, shapes))


_packed_in = {False: once_each(_pack), True: once_each(_pack)}


def _is_small_real(leaf: Any) -> bool:
    is_real = not isinstance(leaf, jax.core.Tracer) and jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
    return is_real and np.size(leaf) <= _LARGEST_JOINED


@functools.lru_cache(maxsize=1024)  # equal layouts share one function, which `jax.jit` compares by identity
def _rebuilder(structure: Any, shapes: tuple[tuple[int, ...] | None, ...]) -> Callable[[Any, list[Any]], Any]:
    def rebuild(joined: Any, others: list[Any]) -> Any:
        sizes = [math.prod(shape) for shape in shapes if shape is not None]
        small, rest = iter(jax.lax.split(joined, sizes) if sizes else ()), iter(others)
        return structure.unflatten(next(rest) if shape is None else next(small).reshape(shape) for shape in shapes)

    return rebuild
