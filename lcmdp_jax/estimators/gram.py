"""The Gram matrix of ridge regression, and the bonus that it gives.

In float32, Sherman-Morrison updates lose positive definiteness. Here the inverse is held as a square root, so it cannot
become indefinite.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from lcmdp_jax.core.numerics import Compensated, indicator, pick
from lcmdp_jax.core.products import apply_weights, inner, weighted_sum


class Gram(NamedTuple):
    """The matrix `ridge I + sum of phi phi'`, held as `root` with `root' root` equal to its inverse."""

    root: Compensated  # [d, d]
    reach: Array  # the greatest norm among the samples, the prior's included

    @classmethod
    def empty(cls, dim: int, ridge: ArrayLike = 1.0, steps: int | None = None) -> Self:
        """Return the prior, or a stack of `steps` of them."""
        scale, stack = jnp.sqrt(jnp.asarray(ridge, float)), () if steps is None else (steps,)
        return cls(
            Compensated.starting_at(jnp.broadcast_to(jnp.eye(dim) / scale, (*stack, dim, dim))), jnp.full(stack, scale)
        )

    def add(self, features: Float[Array, " d"]) -> tuple[Self, Float[Array, " d"]]:
        """Add a sample. Also return the gain, `inverse @ features` after the update."""
        gram, solved, growth = self.rank_one_update(features)
        return gram, solved / growth

    def rank_one_update(self, features: Float[Array, " d"]) -> tuple[Self, Float[Array, " d"], Array]:
        """Potter's update. Also return `solved` and `growth`: the inverse falls by `solved solved' / growth`."""
        whitened = inner(self.root.value, features)
        solved = weighted_sum(whitened, self.root.value)
        growth = 1 + inner(whitened, whitened)
        root = self.root.add(jnp.outer(whitened, solved / -(growth + jnp.sqrt(growth))))
        return type(self)(root, jnp.maximum(self.reach, jnp.linalg.norm(features))), solved, growth

    def bonus(self, features: Float[Array, "... d"]) -> Float[Array, "..."]:
        """Return `sqrt(features' inverse features)`."""
        return _norm(apply_weights(self.root.value, features))

    def leverage(self, features: Float[Array, "... d"]) -> Float[Array, "..."]:
        """Bound `|features' inverse sample|` over all samples, by Cauchy-Schwarz."""
        root = self.root.value
        if features.size < root.size:  # with fewer rows than features, forming the inverse would cost the most
            return jnp.linalg.norm(inner(inner(features, root), root.T), axis=-1) * self.reach
        return _norm(apply_weights(inner(root.T, root.T), features)) * self.reach


def _norm(columns: Array) -> Array:
    return jnp.sqrt(jnp.square(columns.reshape(len(columns), -1)).sum(0)).reshape(columns.shape[1:])


class BonusTable(NamedTuple):
    """Every bonus of a task, kept up to date in d operations each, where `Gram.bonus` takes d^2.

    Subtraction keeps its early rounding while the bonus shrinks, so each episode also renews one entry of every step.
    """

    squares: Float[Array, "H S A"]
    oldest: Array  # the flat position of the state and action to renew next

    @classmethod
    def empty(cls, features: Float[Array, "S A d"], ridge: Array, steps: int) -> Self:
        squares = jnp.square(features).sum(-1) / ridge
        return cls(jnp.broadcast_to(squares, (steps, *squares.shape)), jnp.int32(0))

    def after(
        self, before: Gram, solved: Float[Array, "H d"], growth: Float[Array, " H"], features: Float[Array, "S A d"]
    ) -> Self:
        """Follow a `rank_one_update` of each step's Gram matrix."""
        rows, growth = features.reshape(-1, features.shape[-1]), growth[:, None, None]
        renewed = jnp.square(jax.vmap(Gram.bonus, (0, None))(before, pick(rows, self.oldest)))[:, None, None]
        squares = jnp.where(indicator(self.oldest[None], features.shape[:2]), renewed, self.squares)
        # Features longer than the prior assumes can cancel most of a square at once. Round that towards caution.
        share = jnp.where(growth > 2, 1 - 32 * jnp.finfo(growth.dtype).eps, 1) / growth
        squares = jnp.maximum(squares - share * jnp.square(apply_weights(solved, features)), squares * (1 / growth))
        return type(self)(squares, jnp.where(self.oldest + 1 < len(rows), self.oldest + 1, 0))
