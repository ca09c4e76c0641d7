"""JAX's random numbers, bit for bit, in a form that XLA:CPU fuses and vectorises."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from lcmdp_jax._xla.compiler import store

IMPLEMENTATION = "threefry2x32"
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA


@jax.jit
def threefry(key: Array | Sequence[Array], high: Array, low: Array) -> tuple[Array, Array]:
    """Threefry-2x32 (Salmon et al., 2011), the cipher behind `jax.random`.

    On a CPU, JAX emits its 20 rounds as a loop, which costs more than a whole small episode. This form fuses.
    """
    schedule = (key[0], key[1], key[0] ^ key[1] ^ jnp.uint32(_KEY_PARITY))
    high, low = high + schedule[0], low + schedule[1]
    for round_ in range(20):
        rotation = _ROTATIONS[round_ % 8]
        high = high + low
        low = high ^ ((low << rotation) | (low >> (32 - rotation)))
        if round_ % 4 == 3:
            injection = round_ // 4 + 1
            high, low = high + schedule[injection % 3], low + (schedule[(injection + 1) % 3] + injection)
    return high, low


def typed_key(words: Array) -> Array:
    return jax.random.wrap_key_data(words, impl=IMPLEMENTATION)


def key_from(words: Sequence[Array]) -> Array:
    """Return the typed keys that have these two words."""
    return typed_key(jnp.stack([*map(store, words)], -1))


def fold_in(key: Array, data: Array) -> Array:
    return key_from(threefry(jax.random.key_data(key), jnp.uint32(0), data.astype(jnp.uint32)))


def split(key: Array, shape: tuple[int, ...]) -> Array:
    return key_from(_counted(key, shape))


def bits(key: Array, shape: tuple[int, ...]) -> Array:
    return store(jnp.bitwise_xor(*_counted(key, shape)))


def _counted(key: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    counters = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    return threefry(jax.random.key_data(key), jnp.uint32(0), counters)
