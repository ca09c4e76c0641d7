"""Policies over listed states, in the forms that take least room."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Integer

from lcmdp_jax.core.horizon import Step
from lcmdp_jax.core.numerics import indicator


class Plan(NamedTuple):
    """A deterministic policy, at a byte for each step and state."""

    actions: Integer[Array, "H S"]

    @staticmethod
    def index_type(actions: int) -> Any:
        return jnp.uint8 if actions < 256 else jnp.int32


def rule_at(step: Step, policy: Plan | Array, actions: int) -> Float[Array, "S A"]:
    """Return one step of a plan or a table, as probabilities."""
    if isinstance(policy, Plan):
        return indicator(step.take_states(step.take_step(policy.actions)), (actions,)).astype(float)
    return step.take_step_and_states(policy)


def as_table(policy: Plan | Array, shape: tuple[int, ...]) -> Float[Array, "H S A"]:
    if isinstance(policy, Plan):
        return indicator(policy.actions, shape[-1:]).astype(float)
    return policy if policy.shape[-3] == shape[0] else jnp.repeat(policy, shape[0], -3)


def uniform(available: Any, shape: tuple[int, ...]) -> Float[Array, "H S A"]:
    """Return the policy that takes each available action with the same probability."""
    if available is None:
        return jnp.full(shape, 1 / shape[-1], float)
    return jnp.broadcast_to(available / available.sum(-1, keepdims=True), shape).astype(float)
