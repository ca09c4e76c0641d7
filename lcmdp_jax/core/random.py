"""Random numbers that depend only on a run's key and the episode."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from lcmdp_jax._xla.compiler import store
from lcmdp_jax._xla.threefry import IMPLEMENTATION, threefry, typed_key
from lcmdp_jax.core.numerics import pick

_RUN_STREAM = 2**31 - 1  # far from the indices that `jax.random.split` uses when it draws an instance
_LONGEST_ROW = 12


def uniforms(key: Array, episode: Array, shape: tuple[int, ...], stream: int = 0) -> Array:
    """Return an episode's draws from [0, 1), the same in float32 and float64. `key` is raw: two uint32."""
    counters = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape) + jnp.uint32(stream << 28)
    high, low = threefry(key, episode.astype(jnp.uint32), counters)
    return store(((high ^ low) >> 8).astype(jnp.int32).astype(float) * 2.0**-24)


def normals(key: Array, episode: Array, shape: tuple[int, ...], stream: int) -> Array:
    """Return an episode's standard normal draws."""
    return math.sqrt(2) * jax.lax.erf_inv(2 * uniforms(key, episode, shape, stream) - 1 + 2.0**-24)


def run_key(seed: int | Array, problem: int | Array = 0) -> Array:
    """Return the key with which `simulate` replays the run of a sweep that has this seed and problem index."""
    return jax.random.fold_in(jax.random.fold_in(instance_key(seed), _RUN_STREAM), problem)


def episode_key(key: Array, episode: Array, stream: int | Array) -> Array:
    """Return a typed key for one episode. The offset keeps clear of the counters that `uniforms` uses."""
    return typed_key(jnp.stack(threefry(key, episode.astype(jnp.uint32), jnp.uint32(2**31) + stream)))


def learner_key(key: Array) -> Array:
    """Return the `self.key` that a learner has in the run of this key. The problem never draws from it."""
    return episode_key(jax.random.key_data(key), jnp.uint32(2**32 - 1), 0)


def instance_key(seed: int | Array) -> Array:
    """Return the key from which a sweep draws the problem of this seed."""
    return jax.random.key(seed, impl=IMPLEMENTATION)


@jax.jit
def categorical(probabilities: Array, uniform: Array) -> Array:
    """Invert the distribution function at `uniform`. An outcome of probability zero is never returned."""
    return store(_locate(probabilities, uniform)[0])


def _locate(masses: Array, position: Array) -> tuple[Array, Array]:
    """Return the last outcome with mass that begins at or before `position`, and how far into it that lies."""
    size = len(masses)
    if size > _LONGEST_ROW:
        # Descending through blocks needs only their sums, which vectorise; a long running sum does not.
        count = next((n for n in range(_LONGEST_ROW, 7, -1) if size % n == 0), 8)
        blocks = jnp.pad(masses, (0, -size % count)).reshape(count, -1)
        block, position = _locate(blocks.sum(1), position)
        index, position = _locate(pick(blocks, block), position)
        return block * blocks.shape[1] + index, position
    index, depth = jnp.int32(0), position
    for outcome in range(1, size):
        position = position - jnp.maximum(masses[outcome - 1], 0)
        reached = (position >= 0) & (masses[outcome] > 0)
        index, depth = jnp.where(reached, outcome, index), jnp.where(reached, position, depth)
    return index, depth
