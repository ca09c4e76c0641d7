"""The switch that turns the tuning off."""

import os
from contextlib import AbstractContextManager

import jax

plain = jax.make_user_context(os.environ.get("LCMDP_PLAIN_VMAP") == "1")  # a part of the key of every `jax.jit` cache


def plain_vmap(enabled: bool = True) -> AbstractContextManager[None]:
    """Within this context, batch runs with `jax.vmap` itself, and compile with XLA's default options.

    Results agree to within rounding, and come more slowly. `LCMDP_PLAIN_VMAP=1` does the same for a whole process.
    """
    return plain(bool(enabled))


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"
