"""Frozen dataclasses that are pytrees, and operations on whole trees."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

Tree = TypeVar("Tree")


def static(**options: Any) -> Any:
    """Declare a field that belongs to the structure of the pytree, so that a new value recompiles."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(static, dataclasses.field))
class Frozen:
    """Every subclass is a frozen, keyword-only dataclass and a pytree.

    A field may declare a check, as those of `core/settings.py` do. The constructor and `replace` apply it. JAX rebuilds
    pytrees from placeholders, which no check could accept, so rebuilding skips it.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        as_dataclass: Any = dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
        fields = dataclasses.fields(as_dataclass(cls))
        fixed = [field.name for field in fields if field.metadata.get("static")]
        traced = [field.name for field in fields if field.name not in fixed]
        keys = [jax.tree_util.GetAttrKey(name) for name in traced]

        def flatten(node: Frozen) -> tuple[list[Any], tuple[Any, ...]]:
            values = node.__dict__
            return [values[name] for name in traced], tuple(values[name] for name in fixed)

        def flatten_with_keys(node: Frozen) -> tuple[list[Any], tuple[Any, ...]]:
            children, structure = flatten(node)
            return list(zip(keys, children, strict=True)), structure

        def unflatten(structure: tuple[Any, ...], children: Iterable[Any]) -> Frozen:
            return cls.unchecked(**dict(zip(fixed + traced, (*structure, *children), strict=True)))

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def __post_init__(self) -> None:
        self.__dict__.update(self._checked(self.__dict__))

    def _checked(self, values: dict[str, Any]) -> dict[str, Any]:
        declared = self.__dataclass_fields__  # type: ignore[attr-defined]
        if unknown := values.keys() - declared.keys():
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)!r}")
        checks = {name: check for name in values if (check := declared[name].metadata.get("check"))}
        given = [name for name in checks if values[name] is not None or declared[name].default is not None]
        return values | {name: checks[name](name, values[name]) for name in given}

    @classmethod
    def unchecked(cls, **fields: Any) -> Self:
        """Build an instance from all its fields, taken as they are."""
        node = object.__new__(cls)
        node.__dict__.update(fields)
        return node

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed."""
        return self.replace_unchecked(**self._checked(changes))

    def replace_unchecked(self, **changes: Any) -> Self:
        return self.unchecked(**(self.__dict__ | changes))

    def with_defaults(self, **defaults: Any) -> Self:
        """Return a copy in which those of these fields that are None take the given values."""
        return self.replace_unchecked(**{name: x for name, x in defaults.items() if getattr(self, name) is None})


def select(condition: ArrayLike, chosen: Tree, otherwise: Tree) -> Tree:
    """`jnp.where` over two trees of one structure."""
    return jax.tree.map(lambda x, y: x if x is y else jnp.where(condition, x, y), chosen, otherwise)


def stack(trees: Sequence[Any]) -> Any:
    """Stack trees of one structure, on the host wherever NumPy can hold a leaf."""
    return jax.tree.map(lambda *leaves: (jnp if is_key(leaves[0]) else np).stack(leaves), *trees)


def unstacked(tree: Tree, index: Any) -> Tree:
    """Index the leading axis of every leaf, likewise on the host."""
    return jax.tree.map(lambda leaf: (leaf if is_key(leaf) else np.asarray(leaf))[index], tree)


def in_float64() -> bool:
    """Whether `jax.enable_x64` is in force in this thread."""
    return jax.config.jax_enable_x64  # type: ignore[attr-defined]


def in_working_precision(tree: Tree) -> Tree:
    """Cast every real leaf to float32, or to float64 under `jax.enable_x64`."""

    def cast(leaf: Any) -> Any:
        return jnp.asarray(leaf, float) if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) else leaf

    return jax.tree.map(cast, tree)


def is_key(leaf: Any) -> bool:
    """Whether this is a typed key of `jax.random`, which NumPy cannot hold."""
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def as_numbers(leaf: Any) -> Any:
    """Return a typed key's words, and any other leaf as it is."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def is_concrete(*trees: Any) -> bool:
    """Whether the values can be read on the host, as opposed to being traced."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))
