"""What a learner may know of a problem whose states can be listed."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from lcmdp_jax.core import checks
from lcmdp_jax.core.horizon import Step, backward
from lcmdp_jax.core.numerics import indicator, pick
from lcmdp_jax.core.products import inner
from lcmdp_jax.core.pytree import Frozen, static
from lcmdp_jax.problems import tables
from lcmdp_jax.problems.constraint import Constrained, Constraint
from lcmdp_jax.problems.priors import BOUNDED_NOISE, checked_ridge
from lcmdp_jax.problems.protocols import Values
from lcmdp_jax.problems.trajectories import checked_indices


class Task(Frozen, Constrained):
    """Everything about a problem except its transitions. Build one to drive a real system by the manual loop.

    State the constraint as in `tabular_cmdp`. Leave out `reward`, and `utility` or `cost`, for a learner that
    estimates them; they are then taken to lie in [0, 1].

    Args:
        features: `[S, A, d]`, or None for a table (one-hot features).
        reward: `[H, S, A]` in [0, 1].
        initial_state: An index, or a distribution `[S]`.
        safe_policy: `[H, S, A]`, a policy that is known to meet the limit.
        slack: By how much it is known to, in the limit's units.
        noise: The standard deviation of the noise on observed rewards and utilities. The default covers any
            observations in [0, 1].
        ridge: The regulariser. Certificates need `|mu_h V|^2 <= d / ridge` whenever `|V| <= 1`. The default meets that
            for every `mu` that the features allow.
        horizon: Needed only if no array has a step axis.
    """

    features: Any
    reward: Any
    constraint: Constraint
    initial_state: Any
    safe_policy: Any
    slack: Any
    noise: Any
    ridge: Any
    horizon: int = static()

    def __init__(
        self,
        *,
        features: Any = None,
        reward: Any = None,
        utility: Any = None,
        threshold: Any = None,
        cost: Any = None,
        budget: Any = None,
        step_limit: Any = None,
        initial_state: Any = 0,
        safe_policy: Any,
        slack: Any,
        noise: Any = BOUNDED_NOISE,
        ridge: Any = None,
        horizon: int | None = None,
    ) -> None:
        kind, name, payoff, limit = tables.stated_constraint(
            utility, cost, threshold, budget, step_limit, may_be_unknown=True
        )
        given = {"features": features, "reward": reward, "safe_policy": safe_policy}
        features, reward, safe = (x if x is None else checks.real_array(n, x) for n, x in given.items())
        if safe is None or safe.ndim not in (2, 3):
            raise ValueError("safe_policy must have shape (H, S, A), or (S, A) if stationary")
        stepped = {name: (payoff if payoff is not None and payoff.ndim > limit.ndim + 2 else None, -3)}
        horizon = tables.find_horizon(horizon, safe_policy=(safe, -3), reward=(reward, -3), **stepped)
        shape = (horizon, *safe.shape[-2:])
        tables.refuse_if_too_large(shape, limit.size)
        if features is not None and (features.ndim != 3 or features.shape[:2] != shape[1:]):
            raise ValueError(f"features has shape {features.shape}, but needs ({shape[1]}, {shape[2]}, d)")
        features = None if features is None or tables.is_one_hot(features) else features
        payoff = None if payoff is None else tables.constrained_payoff(kind, payoff, shape, limit.shape)
        fields = {
            "features": features,
            "reward": None if reward is None else tables.payoff("reward", reward, shape),
            "constraint": Constraint.from_payoff(kind, payoff, limit, horizon),
            "initial_state": tables.start(initial_state, shape[1]),
            "safe_policy": tables.policy("safe_policy", safe, shape),
            "slack": tables.slack(slack, limit.shape),
            "noise": checks.number("noise", noise),
            "ridge": checked_ridge(ridge, features),
        }
        self.__dict__.update(jax.tree.map(jnp.asarray, fields), horizon=horizon)

    @property
    def states(self) -> int:
        return self.safe_policy.shape[-2]

    @property
    def actions(self) -> int:
        return self.safe_policy.shape[-1]

    @property
    def dim(self) -> int:
        return self.states * self.actions if self.features is None else self.features.shape[-1]

    @property
    def is_table(self) -> bool:
        return self.features is None

    @property
    def knows_payoffs(self) -> bool:
        return self.reward is not None and self.constraint.payoff is not None

    def replace(self, **changes: Any) -> "Task":
        """Return a task with some of the constructor's arguments changed. The slack follows a new limit."""
        constraint = self.constraint
        arguments = {name: value for name, value in self.__dict__.items() if name != "constraint"}
        arguments |= {constraint.kind: constraint.limit, constraint.payoff_name: constraint.payoff}
        for name in changes:
            checks.known_name("argument of this task", name, arguments)
        causes = {constraint.payoff_name, "safe_policy", "initial_state", "horizon", "step_limit"}
        arguments["slack"] = following_slack(constraint, self.slack, changes, causes)
        return Task(**arguments | ({"ridge": None} if "features" in changes else {}) | changes)

    def backward_from_start(
        self, backup: Callable[[Step, Values], tuple[Values, Any]], terminal: Values
    ) -> tuple[Values, Any]:
        """Run `backward`, and return its values at the start with every step's output.

        A simulation evaluates the first step only where it can be reached, so at a fixed start that step has one row.
        """
        values, outputs = backward(backup, self.horizon, terminal, self._first_row)
        return jax.tree.map(self.at_start, values), outputs

    @property
    def _first_row(self) -> Array | None:
        return None

    def at_start(self, values: Float[Array, "*M S"]) -> Float[Array, "*M"]:
        """Average the first step's values over the start."""
        if self.initial_state.ndim:
            return inner(values, self.initial_state)
        return pick(values, 0 if values.shape[-1] == 1 else self.initial_state, -1)

    def fall_back(self, condition: Array, policy: Array) -> Array:
        """Return the safe policy if `condition` holds, else `policy`."""
        return jnp.where(condition, self.safe_policy, policy)

    def uniform_policy(self) -> Array:
        return jnp.full_like(self.safe_policy, 1 / self.actions)

    def checked_states(self, states: Any) -> Any:
        return checked_indices("trajectory.states", states, self.horizon + 1, self.states)


class StartedTask(Task):
    """A task whose episodes are known to begin at its start, so that no other state matters at the first step."""

    @property
    def _first_row(self) -> Array | None:
        return None if self.initial_state.ndim else self.initial_state


def following_slack(constraint: Constraint, slack: Array, changes: dict[str, Any], causes: set[str]) -> Any:
    """Return a task's slack after some changes. Without transitions, a change in one of its `causes` hides it."""
    if "slack" in changes:
        return changes["slack"]
    if unknown := changes.keys() & causes:
        raise ValueError(f"a new {min(unknown)} changes the safe policy's slack; pass slack= too")
    if constraint.kind not in changes:
        return slack
    rise = tables.new_limit(changes[constraint.kind], constraint.shape) - constraint.limit
    return slack - rise if constraint.kind == "threshold" else slack + rise


def start_distribution(initial_state: Array, states: int) -> Float[Array, " S"]:
    return initial_state if initial_state.ndim else indicator(initial_state, (states,)).astype(float)
