"""The extended problem of DOPE and DOPE+: the best policy and kernel within a box around the estimated kernel.

The papers solve a linear program over `z(h, s, a, s')`. With one constraint, backward induction finds its vertices,
and mixing the occupancies of two of them gives the same optimum.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from lcmdp_jax._xla.compiler import store
from lcmdp_jax.core.horizon import Step
from lcmdp_jax.core.products import inner, mean_under, weighted_sum
from lcmdp_jax.core.pytree import select
from lcmdp_jax.planning import vertices
from lcmdp_jax.problems.task import Task


class Box(NamedTuple):
    """Any kernel within `radius` of `centre`, with an optimistic reward and a pessimistic safety."""

    centre: Float[Array, "H S A S"]
    radius: Float[Array, "H S A S"]
    reward: Float[Array, "H S A"]
    safety: Float[Array, "H S A"]


def solve_extended(task: Task, box: Box) -> tuple[Float[Array, "H S A"], vertices.Edge]:
    """Return the best policy of an extended problem, and the edge that holds its values."""
    lower = jnp.maximum(box.centre - box.radius, 0)
    room, spare = jnp.minimum(box.centre + box.radius, 1) - lower, 1 - lower.sum(-1)

    terminal: Any = tuple(jnp.broadcast_to(values.ravel(), task.states) for values in task.terminal_values())

    def best_rows(step: Step, rank: Array) -> Float[Array, "S A S"]:
        floor, width = (step.take_states(step.take_step(table)) for table in (lower, room))
        return store(floor + _pour(step.take_step_and_states(spare), width, rank))

    def furthest(weights: tuple[Array, Array]) -> vertices.Vertex:
        def backup(step: Step, following: tuple[Array, Array]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
            rank = _rank(store(weights[0] * following[0] + weights[1] * following[1]))
            q_reward, q_safety = step.take_step_and_states(box.reward), step.take_step_and_states(box.safety)
            if not step.is_last:
                rows = best_rows(step, rank)
                q_reward, q_safety = q_reward + inner(following[0], rows), q_safety + inner(following[1], rows)
            available = None if task.available is None else step.take_step_and_states(task.available)
            policy = vertices.greedy(q_reward, q_safety, weights, available)
            return (mean_under(policy, q_reward), mean_under(policy, q_safety)), (policy, rank)

        (reward, safety), plan = task.backward_from_start(backup, terminal)
        return vertices.Vertex(reward, safety, plan)

    def occupancy(plan: tuple[Array, Array]) -> Array:
        # The search carries the ranks alone, which are far smaller than the kernel that they determine.
        policy, ranks = plan
        return vertices.occupancies(
            lambda step, visits: weighted_sum(visits, best_rows(step, step.take_step(ranks))),
            task.initial_state,
            policy,
        )

    edge = vertices.find_edge(furthest, task.constraint.target(task.slack).reshape(()))
    return vertices.mix(edge, occupancy, task.uniform_policy()), edge


def _rank(value: Float[Array, " S"]) -> Int[Array, " S"]:
    """For each state, count those that are more valuable, or equal and earlier."""
    this, other = value[:, None], value[None]
    return ((other > this) | ((other == this) & jnp.tri(len(value), k=-1, dtype=bool))).sum(-1, jnp.int32)


def _pour(spare: Float[Array, "S A"], room: Float[Array, "S A S"], rank: Int[Array, " S"]) -> Float[Array, "S A S"]:
    """Share out each row's spare mass, filling the room of the most valuable next states first.

    A binary search finds how many states each row fills. Unlike a sort, it vectorises across runs.
    """
    full, poured, order = jnp.zeros(spare.shape, jnp.int32), jnp.zeros_like(spare), rank[None, None]
    for bit in reversed(range((len(rank) - 1).bit_length())):
        mass = jnp.where(order < full[..., None] + 2**bit, room, 0).sum(-1)
        full, poured = select(mass <= spare, (full + 2**bit, mass), (full, poured))
    rest = jnp.clip((spare - poured)[..., None], 0, room)
    return jnp.where(order < full[..., None], room, jnp.where(order == full[..., None], rest, 0))
