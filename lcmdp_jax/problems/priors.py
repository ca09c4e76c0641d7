"""The regulariser and the noise level under which a certificate's assumptions hold.

Ridge regression pulls its coefficients, `mu V`, towards zero. Certificates allow for that pull provided that
`|mu V|^2 <= d / ridge` whenever `|V| <= 1`, so features that are small, or close together, need a small ridge.
"""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from lcmdp_jax.core import checks
from lcmdp_jax.core.products import inner
from lcmdp_jax.core.pytree import is_concrete
from lcmdp_jax.problems.constraint import Constraint
from lcmdp_jax.problems.kernels import Kernel
from lcmdp_jax.problems.objective import Objective

BOUNDED_NOISE = 0.5  # by Hoeffding's lemma, an observation in [0, 1] is no noisier than a Gaussian of this deviation
_ROUNDING = 1e-5  # a direction this much thinner than the widest is taken for float32 rounding
_WEAKEST_PRIOR = 1e-10  # relative to the squared features; under it, the first update cancels every digit
_RIDGE_FOR_UNSEEN = 1e-4  # covers features down to a hundredth of the usual size, in directions that no sample shows
_DESIGN_ROUNDS = 8


def noise_unit(objective: Objective, constraint: Constraint) -> Array:
    """Return the narrowest of the ranges that are brought to [0, 1] to be learned. Noise is measured against it."""
    return objective.unit if constraint.kind == "none" else jnp.minimum(objective.unit, constraint.utility_unit.min())


def ridge_for_kernel(kernel: Kernel) -> Array:
    """Return the paper's regulariser, 1, or a smaller one if `mu` is larger than the paper assumes."""
    if kernel.features is None:
        return jnp.ones((), float)
    excess = jnp.square(abs(kernel.mu).sum(-1)).mean(-1).max()
    return jnp.where(excess > 1.001, 1 / excess, 1)


def checked_ridge(
    ridge: Any, features: Float[Array, "... d"] | None, seen: Literal["all", "episodes", "start"] = "all"
) -> Array:
    """Check a regulariser against the features, or if it is None, choose one that suits every `mu` that they allow.

    `seen` says which states the features belong to.
    """
    given = jnp.asarray(1.0 if ridge is None else checks.number("ridge", ridge, positive=True), float)
    if features is None:
        return given
    rows = jnp.asarray(features, float).reshape(-1, features.shape[-1])
    cautious, greatest, longest = _ridges(rows, seen != "all")
    if ridge is None:
        if seen == "start":  # its few rows may be nearly collinear by chance, which is no reason to refuse
            return jnp.maximum(cautious, _WEAKEST_PRIOR * longest)
        if is_concrete(cautious) and not cautious > _WEAKEST_PRIOR * longest:
            raise ValueError(
                "the features differ too much in scale, or too little in direction, to be learned safely; "
                "rescale each feature so that its greatest value is about 1"
            )
        return cautious
    if is_concrete(given, greatest) and given > 1.01 * greatest:
        raise ValueError(
            f"ridge is {given:.3g}, but features of this scale allow at most {greatest:.3g}; "
            "leave ridge out, and a safe one is chosen"
        )
    return given


@jax.jit
def _ridges(rows: Float[Array, "N d"], sampled: bool) -> tuple[Array, Array, Array]:
    """Return a ridge that is safe, one above which none is, and the greatest squared length of a row.

    `row . mu V` lies in [-1, 1], so any weighted mean of its square is at most 1, and each choice of weights bounds
    `|mu V|`. Weighting the rows by their leverage tightens that bound.
    """
    sizes, dim = abs(rows).max(0), rows.shape[1]
    sizes = jnp.where(sizes > 0, sizes, sizes.max())
    balanced = rows / sizes

    def improve(weights: Array, _: Any) -> tuple[Array, tuple[Array, Array]]:
        _, widths, axes = jnp.linalg.svd(jnp.sqrt(weights)[:, None] * balanced, full_matrices=False)
        spanned = widths > _ROUNDING * widths[0]
        whitening = jnp.where(spanned, 1 / widths, 0)[:, None] * axes
        weights *= jnp.square(inner(balanced, whitening)).sum(-1)
        return weights / weights.sum(), (jnp.square(jnp.linalg.norm(whitening / sizes, 2)), spanned.sum())

    bounds, ranks = jax.lax.scan(improve, jnp.full(len(rows), 1 / len(rows)), length=_DESIGN_ROUNDS)[1]
    squares = jnp.square(rows).sum(-1)
    cap = jnp.where(sampled & (ranks[0] < dim), _RIDGE_FOR_UNSEEN * jnp.minimum(squares.max(), 1), 1)
    # Every row gives 1 for the constant value, whose coefficients are therefore at least 1 / |row| long.
    return jnp.minimum(dim / bounds.min(), cap), dim * squares.min(), squares.max()
