"""The exact optimum under one constraint, without an LP solver.

The pairs (safety, reward) that policies reach form a polygon, and backward induction finds its furthest vertex in
any direction. The search keeps a vertex on each side of the bound and looks in the direction normal to their chord.
When nothing lies beyond the chord, it is an edge, and the optimum mixes its ends.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from lcmdp_jax._xla.folds import reduced
from lcmdp_jax.core.horizon import Step, forward
from lcmdp_jax.core.numerics import indicator
from lcmdp_jax.core.pytree import select
from lcmdp_jax.problems.task import start_distribution

_MOST_VERTICES = 128  # each one at least halves the gap, so this is far beyond float64's resolution


class Vertex(NamedTuple):
    reward: Array
    safety: Array
    plan: Any  # whatever determines its occupancy


_Search = tuple[Array, Array, Vertex, Vertex, Vertex]


class Edge(NamedTuple):
    risky: Vertex  # below the bound, unless the constraint does not bind
    safe: Vertex
    shares: tuple[Array, Array]  # of each in the optimum; 1 less the safe share would round a small risky one away
    multiplier: Array
    feasible: Array
    last: Vertex  # the last one looked at, which is best at the multiplier even in states that it never reaches

    def mean(self, part: Callable[[Vertex], Array]) -> Array:
        """Return the optimum's value of something that is linear in the occupancy."""
        return self.shares[0] * part(self.risky) + self.shares[1] * part(self.safe)


def weighted_scores(reward: Array, safety: Array, weights: Any, available: Any, axis: int) -> Array:
    """Return a weighted sum of two action values, which is -inf for an action that is not available."""
    best = reduced(lax.max, safety if available is None else jnp.where(available, safety, -jnp.inf), axis)
    # Subtracting the best safety keeps small differences in reward visible beside a large weight on safety.
    scores = weights[0] * reward + weights[1] * (safety - best)
    return scores if available is None else jnp.where(available, scores, -jnp.inf)


def greedy(reward: Array, safety: Array, weights: tuple[Array, Array], available: Any = None) -> Float[Array, "S A"]:
    """Return the deterministic policy that maximises a weighted sum of two action values."""
    scores = weighted_scores(reward, safety, weights, available, axis=-1)
    return indicator(scores.argmax(-1), scores.shape[-1:]).astype(scores.dtype)


def find_edge(furthest: Callable[[tuple[Array, Array]], Vertex], bound: Array, allowance: Any = 0.0) -> Edge:
    """Find the edge that holds the optimum. `furthest((reward weight, safety weight))` is backward induction.

    It is feasible if the safest vertex is within `allowance` of the bound.
    """
    rounding = 4 * jnp.finfo(bound.dtype).eps * abs(bound)
    one, zero = jnp.ones_like(bound), jnp.zeros_like(bound)

    def look(search: _Search) -> _Search:
        count, _, risky, safe, _ = search
        normal = (safe.safety - risky.safety, risky.reward - safe.reward)
        found = furthest(select(count == 0, (one, zero), select(count == 1, (zero, one), normal)))
        beyond = normal[0] * (found.reward - risky.reward) + normal[1] * (found.safety - risky.safety) > 0
        is_new = (count < 2) | (beyond & (found.safety > risky.safety) & (found.reward > safe.reward))
        meets = found.safety >= jnp.minimum(bound, jnp.where(count < 2, bound, safe.safety)) - rounding
        risky = select((count == 0) | ((count > 1) & is_new & ~meets), found, risky)
        safe = select((count < 2) | (is_new & meets), found, safe)
        going = jnp.where(count == 0, ~meets, is_new & (safe.safety > risky.safety) & (count < _MOST_VERTICES))
        return count + 1, going & ((count != 1) | (found.safety >= bound - rounding - allowance)), risky, safe, found

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(furthest, (one, zero)))
    _, _, risky, safe, last = lax.while_loop(
        lambda search: search[1], look, (jnp.int32(0), jnp.bool(True), blank, blank, blank)
    )
    span = safe.safety - risky.safety
    divisor = jnp.where(span > 0, span, 1)
    risky_share = jnp.where(span > 0, jnp.clip((safe.safety - bound) / divisor, 0, 1), 0)
    safe_share = jnp.where(span > 0, jnp.clip((bound - risky.safety) / divisor, 0, 1), 1)
    multiplier = jnp.maximum(risky.reward - safe.reward, 0) / divisor
    return Edge(risky, safe, (risky_share, safe_share), multiplier, safe.safety >= bound - rounding - allowance, last)


def occupancies(
    push: Callable[[Step, Array], Array], initial_state: Array, policy: Float[Array, "H S A"]
) -> Float[Array, "H S A"]:
    """Return the probability of each state and action at each step, given a kernel's `push`."""
    horizon, states, _ = policy.shape

    def advance(step: Step, distribution: Array) -> tuple[Array, Array]:
        occupancy = distribution[:, None] * step.take_step(policy)
        return push(step, occupancy), occupancy

    return forward(advance, horizon, start_distribution(initial_state, states))[1]


def policy_of(occupancy: Array, elsewhere: Array, axis: int = -1) -> Array:
    """Return the policy that has this occupancy, with its actions along `axis`, and elsewhere follows `elsewhere`."""
    occupancy = jnp.maximum(occupancy, 0)
    visits = reduced(lax.add, occupancy, axis)
    reached = visits > 1e-30
    return jnp.where(reached, occupancy / jnp.where(reached, visits, 1), elsewhere)


def mix(edge: Edge, occupancy_of: Callable[[Any], Array], elsewhere: Array) -> Float[Array, "H S A"]:
    """Return the policy whose occupancy mixes those of the edge's ends."""
    return policy_of(edge.mean(lambda vertex: occupancy_of(vertex.plan)), elsewhere)
