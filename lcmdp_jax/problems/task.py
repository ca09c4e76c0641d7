"""What a learner may know of a problem whose states can be listed."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from lcmdp_jax.core import checks
from lcmdp_jax.core.numerics import indicator, pick
from lcmdp_jax.core.products import inner
from lcmdp_jax.core.pytree import Frozen, static
from lcmdp_jax.problems import tables
from lcmdp_jax.problems.constraint import Constrained, Constraint
from lcmdp_jax.problems.priors import BOUNDED_NOISE, checked_ridge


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
    start_only: bool = static()  # lets planners evaluate the first step at the start alone; the simulator sets it

    is_listed = True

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
        self.__dict__.update(jax.tree.map(jnp.asarray, fields), horizon=horizon, start_only=False)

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
    def start(self) -> Array | None:
        """The one state at which the first step must be evaluated, or None for all of them."""
        return self.initial_state if self.start_only and self.initial_state.ndim == 0 else None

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


def start_distribution(initial_state: Array, states: int) -> Float[Array, " S"]:
    return initial_state if initial_state.ndim else indicator(initial_state, (states,)).astype(float)
