"""What an estimator offers, and what it tells a backup about one step."""

from typing import Any, Protocol, Self, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from lcmdp_jax.core.horizon import Step
from lcmdp_jax.core.pytree import Frozen
from lcmdp_jax.problems.constraint import Constraint, leading
from lcmdp_jax.problems.protocols import AnyTask
from lcmdp_jax.problems.records import Trajectory

TaskKind = TypeVar("TaskKind", bound=AnyTask, contravariant=True)


class Stage(Frozen):
    """One step, at the states being evaluated. The estimate of `P V` is `predict(fit(V))`.

    Attributes:
        reward: The task's, or its ridge estimate where payoffs are being learned. It is brought into [0, 1], as
            `Objective` describes, and then discounted.
        safety: Likewise, for the constraint, but in its own units. See `Constraint`.
        available: Which actions can be taken, or None if all can.
        bonus: The paper's beta, the norm of the features under the inverse Gram matrix.
        leverage: The most weight that one sample, or the prior, can have in an estimate.
    """

    step: Step
    reward: Float[Array, "S A"]
    safety: Float[Array, "*M S A"]
    constraint: Constraint
    available: Any = None
    bonus: Float[Array, "S A"]
    leverage: Float[Array, "S A"]

    @property
    def utility(self) -> Float[Array, "*M S A"]:
        """The constraint's payoff as a utility, in [0, 1] for a cost. Its total must reach `task.threshold`."""
        return self.constraint.as_utility(self.safety)

    def least_to_come(self, table: Array) -> Array:
        """Return the least total safety of the later steps, shaped to broadcast against a table `[*M, ...]`."""
        return leading(self.step.remaining * self.constraint.floor, table)

    def fit(self, values: Float[Array, "*M S"]) -> Array:
        """Regress the next step's values on this step's features."""
        raise NotImplementedError

    def predict(self, fit: Array) -> Float[Array, "*M S A"]:
        """Evaluate a regression at this step's states and actions."""
        raise NotImplementedError

    def noise(self, variance: Float[Array, "*M S A"]) -> Array:
        """Bound the variance of the samples behind each estimate, given the variance at each state and action."""
        raise NotImplementedError

    def variance_growth(self, mean: Array, variance: Array, span: Array) -> Array:
        """Bound the true variance's excess per unit by which the true mean is lower. Values lie in [0, span]."""
        raise NotImplementedError

    def extremes(self, values: Float[Array, "*M S"], ceiling: ArrayLike) -> tuple[Array, Array]:
        """Return the least and greatest next value, each `[*M, 1]`. No value is outside [0, ceiling]."""
        return values.min(-1, keepdims=True), values.max(-1, keepdims=True)


class Estimator(Protocol[TaskKind]):
    """A pytree that summarises the episodes seen."""

    @property
    def episodes(self) -> Array:
        """How many it has been given."""

    def update(self, task: TaskKind, trajectory: Trajectory) -> Self: ...

    def at(self, task: TaskKind, step: Step | int) -> Stage:
        """Return what is known about one step."""


def observed_payoffs(task: AnyTask, trajectory: Trajectory) -> Float[Array, "H 1+M"]:
    """Return each step's observed reward, followed by its utilities, all brought into [0, 1]."""
    utilities = jnp.zeros(task.horizon) if task.constraint.kind == "none" else trajectory.utilities
    if trajectory.rewards is None or utilities is None:
        raise ValueError("this learner estimates the payoffs; give the Trajectory rewards=, and utilities= or costs=")
    return jnp.vstack([task.objective.scaled(trajectory.rewards), task.constraint.as_share(utilities)], dtype=float).T


def split_payoffs(task: Any, payoffs: Float[Array, "1+M S A"], step: Step | None) -> tuple[Array, Array]:
    """Return the reward and the safety, given estimates of the `observed_payoffs` at one step, or at all."""
    shares = payoffs[1:].reshape(*task.constraint.shape, *payoffs.shape[1:])
    return task.discounted(payoffs[0], step), task.discounted(task.constraint.from_share(shares), step)


def known_of(task: AnyTask, step: Step) -> dict[str, Any]:
    """Return the fields of a stage that need no data."""
    available = None if task.available is None else step.take_step_and_states(task.available)
    return {"step": step, "constraint": task.constraint, "available": available}


def check_pooling(task: AnyTask, learn_payoffs: bool) -> None:
    if not task.stationary:
        raise ValueError(
            "pool_steps needs transitions that are the same at every step; give them without a step axis, "
            "or build the Task with stationary=True"
        )
    if learn_payoffs:
        raise ValueError("pool_steps needs known payoffs: stationary transitions do not make the payoffs so")
