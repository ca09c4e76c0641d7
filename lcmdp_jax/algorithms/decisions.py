"""Turning what a learner has planned into a `Decision` in the user's units."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from lcmdp_jax.problems.records import Decision


def claiming(task: Any, safety: Array, decision: Decision) -> Decision:
    """Add the learner's own figure for the policy's total safety, as a utility and as a cost."""
    utility, cost = task.constraint.totals(safety)
    return decision._replace(certified_utility=utility, certified_cost=jnp.nan if cost is None else cost)


def certified_or_safe(task: Any, certified: Array, policy: Any, multiplier: Array, safety: Array) -> Decision:
    """Play `policy` if it is certified, and otherwise the safe one."""
    safety = jnp.where(certified, safety, task.constraint.bound + task.slack)
    return claiming(task, safety, Decision(task.fall_back(~certified, policy), multiplier, ~certified))
