"""What XLA must be told to compile the simulation loop well."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from lcmdp_jax._xla.switch import on_cpu, plain

Tree = TypeVar("Tree")

_DROPS_BARRIERS = jax.__version_info__ < (0, 11, 2)  # on a CPU, before it fuses kernels
_CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_experimental_ynn_fusion_type": "",  # this library runs out of memory on a tile of linear runs
    "xla_backend_optimization_level": 2,  # level 3 unrolls the loop over a tile's runs instead of vectorising it
}
if _DROPS_BARRIERS:
    # The second pass compiles a small loop as one kernel, and in these versions it aborts on a barrier.
    _CPU_OPTIONS["xla_disable_hlo_passes"] = "cse_barrier_expander,small-while-loop-hoisting"

tuned = jax.make_user_context(False)  # whether the program being traced will be compiled with those options


def jit(function: Callable[..., Any], **arguments: Any) -> Callable[..., Any]:
    """`jax.jit` with the compiler options of `sweep`. JAX accepts options only on the outermost `jit`."""
    options = dict(_accepted(tuple(_CPU_OPTIONS.items()))) if on_cpu() and not plain.value else None

    @functools.wraps(function)
    def traced(*positional: Any, **named: Any) -> Any:
        with tuned(bool(options)):
            return function(*positional, **named)

    return jax.jit(traced, compiler_options=options, **arguments)


@functools.cache
def _accepted(options: tuple[tuple[str, Any], ...]) -> tuple[tuple[str, Any], ...]:
    """Return the options with which this XLA compiles. They are experimental, so any release may drop one."""
    try:
        jax.jit(lax.neg).lower(jax.ShapeDtypeStruct((), jnp.float32)).compile(dict(options))
    except (jax.errors.JaxRuntimeError, ValueError):
        return tuple(option for option in options if len(options) > 1 and _accepted((option,)))
    return options


def kept_in_loop(tree: Tree) -> Tree:
    """Stop XLA from moving work on these arrays out of a loop.

    XLA:CPU runs a small loop as one kernel. Outside it, each piece of work is a kernel, and costs far more.
    """
    return lax.optimization_barrier(tree)


def store(array: Array) -> Array:
    """Make XLA compute an array once, instead of again inside every kernel that reads it."""
    if tuned.value or not (_DROPS_BARRIERS and on_cpu()):
        return lax.optimization_barrier(array)
    if array.dtype == bool:
        return store(array.astype(jnp.int32)) != 0
    if not jnp.isdtype(array.dtype, ("integral", "real floating")):  # dividing an infinite complex number gives NaN
        return array
    return lax.div(array, lax.optimization_barrier(lax.full_like(array, 1)))  # XLA never duplicates a division


def store_in_order(array: Array) -> Array:
    """`store`, in row-major order. XLA would otherwise keep the order of the source, and transpose at every read."""
    return store(array.ravel()).reshape(array.shape)
