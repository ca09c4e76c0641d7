"""What DOPE and DOPE+ share: the best policy and kernel within a box around the estimated kernel.

The papers solve a linear program over `z(h, s, a, s')`. With one constraint, backward induction finds its vertices,
and mixing the occupancies of two of them gives the same optimum.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from lcmdp_jax._xla.compiler import store
from lcmdp_jax.algorithms.base import BuiltIn, checked_init, checked_update
from lcmdp_jax.algorithms.decisions import certified_or_safe
from lcmdp_jax.core.horizon import Step, backward
from lcmdp_jax.core.products import inner, mean_under, weighted_sum
from lcmdp_jax.core.pytree import select
from lcmdp_jax.estimators import Counts
from lcmdp_jax.planning import vertices
from lcmdp_jax.problems.records import Decision, Trajectory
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
            policy = vertices.greedy(q_reward, q_safety, weights)
            return (mean_under(policy, q_reward), mean_under(policy, q_safety)), (policy, rank)

        values, plan = backward(backup, task.horizon, (jnp.zeros(task.states),) * 2, task.start)
        return vertices.Vertex(task.at_start(values[0]), task.at_start(values[1]), plan)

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


def decide(task: Task, policy: Array, edge: vertices.Edge, allowed: Any = True) -> tuple[Decision, Array]:
    """Play an edge's policy if it is feasible and `allowed`, else the safe one. Also say whether no NaN was met."""
    safety = edge.mean(lambda vertex: vertex.safety).reshape(task.constraint.shape)
    decision = certified_or_safe(task, edge.feasible & allowed, policy, edge.multiplier, safety)
    return decision, jnp.isfinite(edge.safe.safety + edge.safe.reward)


class ExtendedLearner(BuiltIn):
    """A member says how the counts give a `Box`."""

    promises_safety = True

    def box(self, task: Task, counts: Counts) -> Box:
        raise NotImplementedError

    def check(self, task: Any) -> None:
        super().check(task)
        self.require(task.features is None, "a table: it bounds each transition probability; for features, use OPSE")
        self.require(task.constraint.count == 1, "a single constraint; for several, use OPSE or BernsteinOPSE")

    @checked_init
    def init(self, task: Task) -> Counts:
        return Counts.empty(task, self.learns_payoffs, last_arrival=True)

    def attempt(self, task: Task, state: Counts) -> tuple[Decision, Counts, Array]:
        decision, done = decide(task, *solve_extended(task, self.resolve(task).box(task, state)))
        return decision, state, done

    @checked_update
    def update(self, task: Task, state: Counts, trajectory: Trajectory) -> Counts:
        return state.update(task, trajectory)


def by_step(constant: Any) -> Array:
    """Shape a number, or one number for each step, to multiply a table `[H, S, A]`."""
    return jnp.reshape(constant, (-1, 1, 1))
