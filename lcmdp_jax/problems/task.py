"""What a learner may know of a problem whose states can be listed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from lcmdp_jax.core import checks
from lcmdp_jax.core.horizon import Step
from lcmdp_jax.core.numerics import indicator
from lcmdp_jax.core.pytree import is_concrete, static
from lcmdp_jax.problems import policies, tables
from lcmdp_jax.problems.constraint import Constraint
from lcmdp_jax.problems.observations import OnTransitions, check_episode, stated_extremes
from lcmdp_jax.problems.priors import BOUNDED_NOISE, checked_ridge, noise_unit
from lcmdp_jax.problems.records import Trajectory
from lcmdp_jax.problems.tabulated import Tabulated
from lcmdp_jax.problems.terms import read_terms
from lcmdp_jax.problems.trajectories import checked_indices, checked_trajectory


class Task(Tabulated):
    """Everything about a problem except its transitions. Build one to drive a real system by the manual loop.

    The payoffs, the constraint, `available`, `discount` and `initial_state` are those of `tabular_cmdp`. Leave out
    `reward`, and `utility` or `cost`, for a learner that estimates them. It also needs to with `transition_reward` or
    `transition_cost`, whose means depend on the transitions.

    Args:
        features: `[S, A, d]`, or None for a table (one-hot features).
        safe_policy: `[H, S, A]`, a policy that is known to meet the limit.
        slack: By how much it is known to, in the limit's units. A plain MDP needs none.
        stationary: True if the transitions are the same at every step. Learners may then pool the steps.
        max_cost: The most that one episode can cost. An unknown cost lies between 0 and this, or else in [0, 1].
        reward_range: The least and greatest reward of a step, if `reward` is unknown. By default, 0 and 1.
        noise: The standard deviation of the noise on observed payoffs. The default covers any observations within
            their ranges.
        ridge: The regulariser. Certificates need `|mu_h V|^2 <= d / ridge` whenever `|V| <= 1`. The default meets that
            for every `mu` that the features allow.
        horizon: Needed only if no array has a step axis.
    """

    features: Any
    safe_policy: Any
    max_cost: Any
    on_transitions: OnTransitions | None
    stationary: bool = static()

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
        transition_reward: Any = None,
        transition_cost: Any = None,
        terminal_reward: Any = None,
        terminal_cost: Any = None,
        discount: Any = None,
        available: Any = None,
        initial_state: Any = 0,
        safe_policy: Any,
        slack: Any = None,
        stationary: bool = False,
        max_cost: Any = None,
        reward_range: Any = None,
        noise: Any = None,
        ridge: Any = None,
        horizon: int | None = None,
    ) -> None:
        given = dict(locals())
        if not isinstance(stationary, bool | np.bool_):
            raise ValueError(f"stationary is {stationary!r}; it must be True or False")
        pair = checks.real_array("safe_policy", safe_policy).shape
        if len(pair) not in (2, 3):
            raise ValueError("safe_policy must have shape (H, S, A), or (S, A) if stationary")
        terms = read_terms(given, pair[-2:], may_be_unknown=True)
        shape, limits = (terms.horizon, *pair[-2:]), terms.limit.shape
        tables.refuse_if_too_large(shape, terms.limit.size)
        if slack is None and terms.kind != "none":
            raise ValueError("slack is missing; say by how much the safe policy is known to meet the limit")
        if features is not None:
            features = checks.real_array("features", features)
            if features.ndim != 3 or features.shape[:2] != shape[1:]:
                raise ValueError(f"features has shape {features.shape}, but needs ({shape[1]}, {shape[2]}, d)")
            features = None if tables.is_one_hot(features) else tables.with_stand_ins(features, terms.available)
        terms, on_transitions = OnTransitions.taken_from(terms, transition_reward, transition_cost)
        max_cost, *extremes = stated_extremes(terms, on_transitions, max_cost, reward_range)
        fields = terms.fields(*extremes) | {
            "features": features,
            "safe_policy": policies.as_table(terms.safe_policy, shape),
            "slack": tables.for_each_constraint("slack", 0 if slack is None else slack, limits),
            "ridge": checked_ridge(ridge, features),
            "max_cost": max_cost,
            "on_transitions": on_transitions,
        }
        if noise is None:
            fields["noise"] = BOUNDED_NOISE * noise_unit(fields["objective"], fields["constraint"])
        self.__dict__.update(jax.tree.map(jnp.asarray, fields), horizon=terms.horizon, stationary=bool(stationary))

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
        return self.objective.payoff is not None and self.constraint.payoff is not None

    def replace(self, **changes: Any) -> "Task":
        """Return a task with some of the constructor's arguments changed. The slack follows a new limit."""
        own, objective = self.constraint, self.objective
        arguments: dict[str, Any] = self.arguments() | (self.on_transitions.arguments() if self.on_transitions else {})
        arguments |= {name: getattr(self, name) for name in ("features", "safe_policy", "slack", "ridge")}
        arguments |= {"stationary": self.stationary, "max_cost": self.max_cost, "reward_range": None}
        if objective.payoff is None and "reward" not in changes and "transition_reward" not in arguments:
            arguments["reward_range"] = jnp.stack([objective.floor, objective.floor + objective.unit])
        if is_concrete(self) and self.noise == BOUNDED_NOISE * noise_unit(objective, own):
            arguments["noise"] = None  # the default follows the ranges
        # The entries of unavailable actions were dropped, and a pair's payoff was added to those of its transitions.
        lost = {"available", *(name for name in ("reward", "cost") if f"transition_{name}" in arguments)}
        for name in changes:
            checks.known_name("argument of this task", name, arguments)
            if name in lost:
                raise ValueError(f"{name} cannot be replaced in this task; build it again")
        causes = {own.payoff_name, "safe_policy", "initial_state", "horizon", "step_limit", "discount"}
        arguments["slack"] = following_slack(own, self.slack, changes, causes | {"terminal_cost", "transition_cost"})
        if "features" in changes:
            arguments["ridge"] = None
        return Task(**arguments | changes)

    def known_payoffs(self, step: Step | None = None) -> tuple[Array, Array]:
        """Return the reward and the safety as learners use them: those of one step, or the tables `[*M, H, S, A]`."""
        take = self._at_every_step if step is None else step.take_step_and_states
        reward, safety = (
            self.objective.scaled(take(self.objective.payoff)),
            self.constraint.safety(take(self.constraint.payoff)),
        )
        return self.discounted(reward, step), self.discounted(safety, step)

    def discounted(self, table: Array, step: Step | None = None) -> Array:
        """Weigh the payoffs of one step, or a table `[*M, H, S, A]`."""
        if self.discount is None:
            return table
        weight = self.discount ** (jnp.arange(self.horizon)[:, None, None] if step is None else step.number)
        return jnp.broadcast_to(weight, table.shape) * table

    def terminal_values(self) -> tuple[Array, Array]:
        """Return the reward and the safety with which an episode ends, as learners use them."""
        if self.terminal_reward is None:
            return jnp.zeros(1), jnp.zeros((*self.constraint.shape, 1))
        end = Step(self.horizon, self.depth)
        return self.discounted(self.objective.scaled_terminal, end), self.discounted(
            self.constraint.terminal_safety, end
        )

    def fall_back(self, condition: Array, policy: Array) -> Array:
        """Return the safe policy if `condition` holds, else `policy`."""
        return jnp.where(condition, self.safe_policy, policy)

    def uniform_policy(self) -> Array:
        return policies.uniform(self.available, self.safe_policy.shape)

    def checked_trajectory(self, trajectory: Trajectory) -> Trajectory:
        states = checked_indices("trajectory.states", trajectory.states, self.horizon + 1, self.states)
        trajectory = checked_trajectory(self, trajectory._replace(states=states))
        if self.on_transitions is not None:
            trajectory = self.on_transitions.added_to(trajectory)
        check_episode(self, trajectory)
        return trajectory


class StartedTask(Task):
    """A task whose episodes are known to begin at its start, so that no other state matters at the first step."""

    @property
    def _first_row(self) -> Array | None:
        return self.fixed_start


def following_slack(constraint: Constraint, slack: Array, changes: dict[str, Any], causes: set[str]) -> Any:
    """Return a task's slack after some changes. Without transitions, a change in one of its `causes` hides it."""
    if "slack" in changes:
        return changes["slack"]
    if constraint.kind != "none" and (unknown := changes.keys() & causes):
        raise ValueError(f"a new {min(unknown)} changes the safe policy's slack; pass slack= too")
    if constraint.kind not in changes:
        return slack
    rise = tables.new_limit(changes[constraint.kind], constraint.shape) - constraint.limit
    return slack - rise if constraint.kind == "threshold" else slack + rise


def start_distribution(initial_state: Array, states: int) -> Float[Array, " S"]:
    return initial_state if initial_state.ndim else indicator(initial_state, (states,)).astype(float)
