"""How many runs share one pass through the compiled loop."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from lcmdp_jax._xla import compiler
from lcmdp_jax._xla.derivatives import differentiated_as
from lcmdp_jax._xla.lanes import per_run_leaves, vmap_last
from lcmdp_jax._xla.switch import on_cpu, plain

_LANES = 16  # the float32 numbers in a 512-bit register; widths are multiples of this
_WIDEST = 256
_FEWEST_FOR_LANES = 11  # fewer runs finish sooner one at a time, compilation included
_CORE_CACHE_BYTES = 2**19
_LARGEST_FOR_LANES = 2**20  # a tile of larger runs leaves even the shared cache, where a lone one stays
WORKING_COPIES = 8  # the temporaries of an episode, in units of a run's state


def size_in_bytes(tree: Any) -> int:
    return sum(math.prod(jnp.shape(leaf)) * jnp.result_type(leaf).itemsize for leaf in jax.tree.leaves(tree))


def tile_width(runs: int, run_bytes: int, workers: int = 1, tuned: bool = True) -> int:
    """Choose the number of runs in a tile, given what one run holds and how many tiles can advance at once.

    Unless the compiler's options are `tuned`, LLVM needs tiles twice as wide to vectorise them.
    """
    share = math.ceil(runs / workers)
    if not on_cpu():
        memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 2**32)
        return _even_width(share, max(1, memory // (2 * WORKING_COPIES * run_bytes)), 1)
    if share < _FEWEST_FOR_LANES or run_bytes > _LARGEST_FOR_LANES:
        return 1
    narrowest = _LANES if tuned else 2 * _LANES
    fitting = min(max(_CORE_CACHE_BYTES // run_bytes, 2 * narrowest), _WIDEST)
    widest = narrowest if 4 * run_bytes > _LARGEST_FOR_LANES else fitting // _LANES * _LANES
    return max(_even_width(share, widest, _LANES), narrowest)


def _even_width(runs: int, widest: int, unit: int) -> int:
    """Cut the runs into tiles of about `widest`, and return their width as a multiple of `unit`."""
    tiles = max(round(runs / widest), 1) if unit > 1 else math.ceil(runs / widest)
    return math.ceil(runs / tiles / unit) * unit


def over_tile(function: Callable[..., Any], in_axes: Sequence[Any]) -> Callable[..., Any]:
    """Map a function of one run over a tile. A lone run keeps XLA's own layout, which vectorises over states."""

    def mapped(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        pairs = list(zip(leaves, per_run_leaves(in_axes, arguments), strict=True))
        if next(len(leaf) for leaf, own in pairs if own) > 1:
            return (jax.vmap if plain.value else vmap_last)(function, tuple(in_axes))(*arguments)
        result = function(*jax.tree.unflatten(structure, [leaf[0] if own else leaf for leaf, own in pairs]))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], result)

    return mapped


def with_tiled_vmap(function: Callable[..., Any], run_bytes: int) -> Callable[..., Any]:
    """Return `function`, changed so that a caller's `jax.vmap` runs it in tiles with the run axis last."""
    if plain.value:
        return function
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def rule(runs: int, batched: Any, *arguments: Any) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(arguments)
        flags = jax.tree.leaves(batched)
        width = tile_width(runs, run_bytes, tuned=compiler.tuned.value)
        tile = over_tile(
            lambda *own: function(*jax.tree.unflatten(structure, own)), [0 if own else None for own in flags]
        )

        def advance(members: jax.Array) -> Any:
            return tile(*(leaf[members] if own else leaf for leaf, own in zip(leaves, flags, strict=True)))

        padded = jnp.minimum(jnp.arange(math.ceil(runs / width) * width), runs - 1)
        results = lax.map(advance, padded.reshape(-1, width))
        results = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:runs], results)
        return results, jax.tree.map(lambda _: True, results)

    def tiled(*arguments: Any) -> Any:
        # JAX cannot batch the derivative of a `custom_vmap` whose arguments hold None, as `jax.jacfwd` must.
        leaves, structure = jax.tree.flatten(arguments)
        return differentiated_as(
            lambda *own: function(*jax.tree.unflatten(structure, own)),
            lambda *own: wrapped(*jax.tree.unflatten(structure, own)),
        )(*leaves)

    return tiled
