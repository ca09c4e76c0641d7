"""The compiled programs of a sweep. Every argument has a leading axis with one tile for each local device."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from lcmdp_jax._xla import compiler
from lcmdp_jax._xla.tiles import over_tile
from lcmdp_jax.contract.algorithm import Algorithm
from lcmdp_jax.core.random import run_key
from lcmdp_jax.simulation import loop
from lcmdp_jax.simulation.loop import Run, Setup


class Programs(NamedTuple):
    begin: Callable[..., tuple[Algorithm, Array, Run]]
    advance: Callable[..., tuple[Run, dict[str, Array]]]
    next_policy: Callable[..., Array]


def _begin(setup: Setup, seed: Array, index: Array) -> tuple[Algorithm, Array, Run]:
    setup, key = loop.set_up(*setup), jax.random.key_data(run_key(seed, index))
    return setup.algorithm, key, loop.begin(setup, key)


@functools.cache
def programs(shared: bool, devices: tuple[Any, ...], version: str | None, plain: bool) -> Programs:
    """Return the programs for tiles that share one problem, or whose runs each have their own.

    JAX does not notice an edit to a variable that a user's code reads, so each `version` of that code is traced anew.
    Compiler options are fixed when a program is made, so they too depend on an argument: the `plain` switch.
    """
    setup_axes = Setup(0, None, None) if shared else 0  # type: ignore[arg-type]

    def on_devices(function: Callable[..., Any]) -> Callable[..., Any]:
        def local(*arguments: Any) -> Any:
            result = function(*jax.tree.map(lambda leaf: leaf[0], arguments))
            return jax.tree.map(lambda leaf: leaf[None], result)

        if len(devices) > 1:
            split, mesh = PartitionSpec("tiles"), Mesh(np.array(devices), ("tiles",))
            local = jax.shard_map(local, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
        return compiler.jit(local)

    return Programs(
        begin=on_devices(jax.vmap(_begin, (setup_axes, 0, 0))),
        advance=on_devices(over_tile(loop.advance, (setup_axes, 0, 0, None))),
        next_policy=on_devices(over_tile(loop.next_policy, (setup_axes, 0, 0))),
    )
