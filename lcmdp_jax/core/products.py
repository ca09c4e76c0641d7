"""Sums of products, at full precision. A GPU's default, TF32, would void a certificate."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from lcmdp_jax._xla.folds import contract


def inner(left: Array, right: Array) -> Array:
    """Sum products over the last axis of each."""
    return contract(left, right, right.ndim - 1)


def weighted_sum(weights: Array, rows: Array) -> Array:
    """Sum `rows` over their leading axes, weighted by `weights`, which has the shape of those axes."""
    if weights.size == 1:
        return weights.reshape(()) * rows.reshape(rows.shape[weights.ndim :])
    return contract(weights.ravel(), rows.reshape(weights.size, *rows.shape[weights.ndim :]), 0)


def apply_weights(weights: Array, features: Array) -> Array:
    """Evaluate a linear function: `inner(weights, features)`, for features with many rows and few columns."""
    if features.ndim == 1:
        return inner(weights, features)
    columns = jnp.moveaxis(features, -1, 0).reshape(features.shape[-1], -1)
    return contract(weights, columns, 0).reshape(*weights.shape[:-1], *features.shape[:-1])


def mean_under(policy: Float[Array, "S A"], q: Float[Array, "*M S A"]) -> Float[Array, "*M S"]:
    """Average action values under a policy."""
    return (jnp.broadcast_to(policy, q.shape) * q).sum(-1)
