"""How an optimum moves with its problem.

The search for it is discrete, but near the optimum only a little changes: the policy shifts between the actions that
it already mixes, just enough to keep each binding constraint tight. One Newton step on that is exact to first order.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from lcmdp_jax.core.products import inner, weighted_sum
from lcmdp_jax.problems.cmdp import CMDP


class Optimum(NamedTuple):
    policy: Float[Array, "H S A"]
    reward: Array
    safety: Float[Array, "*M"]
    multiplier: Float[Array, "*M"]
    feasible: Array


def optimum_tangent(cmdp: CMDP, change: CMDP, optimum: Optimum) -> Optimum:
    """Return the derivative of a problem's optimum along a change of the problem."""
    policy, multiplier = optimum.policy, optimum.multiplier.ravel()
    binding, mixed = multiplier > 0, policy > 0

    def slopes(problem: CMDP) -> tuple[Float[Array, " N"], Float[Array, "M N"]]:
        """The gradients of reward and safety, along the shifts that the policy can make."""
        gradients = jax.jacrev(problem.totals)(policy)
        shifts = [jnp.where(mixed, x - x.mean(-1, where=mixed, keepdims=True), 0) for x in gradients]
        return shifts[0].ravel(), shifts[1].reshape(len(multiplier), -1)

    all_rows = slopes(cmdp)[1]
    rows = jnp.where(binding[:, None], all_rows, 0)
    lengths = jnp.where(rows.any(1), abs(rows).max(1), 1)
    # Scaled, so that a constraint in small units is not taken for rounding.
    inverse = jnp.linalg.pinv(rows / lengths[:, None], rtol=1e-5) / lengths

    def nearby(problem: CMDP) -> Optimum:
        reward, safety = problem.totals(policy)
        margins = jnp.where(binding, (safety - problem.constraint.bound).ravel(), 0)
        reward_slope, safety_slopes = slopes(problem)
        shift = -inner(inverse, margins)
        drifted = safety.ravel() + inner(all_rows, shift)
        return Optimum(
            policy + shift.reshape(policy.shape),
            reward + inner(multiplier, margins),  # also right at a corner, where the policy mixes nothing
            jnp.where(binding, problem.constraint.bound.ravel(), drifted).reshape(safety.shape),
            -weighted_sum(reward_slope + weighted_sum(multiplier, safety_slopes), inverse).reshape(safety.shape),
            optimum.feasible,
        )

    return jax.jvp(nearby, [cmdp], [change])[1]
