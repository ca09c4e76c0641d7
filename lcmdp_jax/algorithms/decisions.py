"""Turning what a learner has planned into a `Decision` in the user's units."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from lcmdp_jax.planning.vertices import Edge
from lcmdp_jax.problems.protocols import AnyTask
from lcmdp_jax.problems.records import Decision, Policy


def claiming(task: AnyTask, safety: Array, decision: Decision) -> Decision:
    """Add the learner's own figure for the policy's total safety, as a utility and as a cost.

    The multiplier becomes a price in the user's reward.
    """
    utility, cost = task.constraint.totals(safety)
    return decision._replace(
        multiplier=decision.multiplier * task.objective.unit,
        certified_utility=utility,
        certified_cost=jnp.nan if cost is None else cost,
    )


def certified_or_safe(task: AnyTask, certified: Array, policy: Policy, multiplier: Array, safety: Array) -> Decision:
    """Play `policy` if it is certified, and otherwise the safe one."""
    safety = jnp.where(certified, safety, task.constraint.bound + task.slack)
    return claiming(task, safety, Decision(task.fall_back(~certified, policy), multiplier, ~certified))


def feasible_or_safe(task: AnyTask, policy: Array, edge: Edge, allowed: Any = True) -> Decision:
    """Play the policy of an edge if it is feasible and `allowed`, and otherwise the safe one."""
    safety = edge.mean(lambda vertex: vertex.safety).reshape(task.constraint.shape)
    multiplier = jnp.where(edge.feasible, edge.multiplier, jnp.nan)
    decision = certified_or_safe(task, edge.feasible & allowed, policy, multiplier, safety)
    return spoiled_unless_finite(decision, edge.safe.safety + edge.safe.reward)


def spoiled_unless_finite(decision: Decision, value: Array) -> Decision:
    """Fail the run if planning met a NaN, which a comparison or an `argmax` would otherwise hide."""
    return decision._replace(policy=jnp.where(jnp.isfinite(value), decision.policy, jnp.nan))
