"""The memory that seeds alone take. This imports no JAX, so that a command can refuse before it loads."""

from lcmdp_jax.core import memory

PLACING_BYTES = 250  # of the lists and dicts that place a seed in its tile
_LEAST_RECORD_BYTES = 180


def refuse_too_many_seeds(seeds: int) -> None:
    memory.require(seeds * (PLACING_BYTES + _LEAST_RECORD_BYTES), f"{seeds:,} seeds", "use fewer")
