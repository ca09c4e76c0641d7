"""A constrained MDP whose states can be listed: its truth, its exact values and its episodes."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from lcmdp_jax._xla.packing import once_each
from lcmdp_jax.core import checks, random
from lcmdp_jax.core.horizon import Step, forward
from lcmdp_jax.core.products import inner, mean_under
from lcmdp_jax.core.pytree import Frozen
from lcmdp_jax.problems import tables
from lcmdp_jax.problems.constraint import Constrained, Constraint
from lcmdp_jax.problems.kernels import Kernel
from lcmdp_jax.problems.priors import checked_ridge
from lcmdp_jax.problems.records import Mixture, Score, Trajectory, Value
from lcmdp_jax.problems.task import StartedTask, Task

_UNDERFLOW = 1e-30  # a limit of 0 has no rounding, but a product of probabilities may vanish


class Units(NamedTuple):
    """How rewards were brought into [0, 1]. A reward in the original units is `scale * reward + offset`."""

    reward_scale: Any = 1.0
    reward_offset: Any = 0.0


class CMDP(Frozen, Constrained):
    """Build one with `tabular_cmdp`, `linear_cmdp`, `from_gymnasium` or a function in `envs`.

    The fields that `Task` also has mean the same here. `cost` and `budget` are set if the problem was stated with them.
    With a `step_limit`, utility is 1 for an action that costs at most the limit, and the threshold is the horizon.
    """

    kernel: Kernel
    reward: Float[Array, "H S A"]
    constraint: Constraint
    initial_state: Array
    safe_policy: Float[Array, "H S A"]
    slack: Float[Array, "*M"]
    noise: Array
    ridge: Array
    units: Units

    sampling_bytes = 0

    @property
    def horizon(self) -> int:
        return self.reward.shape[-3]

    @property
    def states(self) -> int:
        return self.reward.shape[-2]

    @property
    def actions(self) -> int:
        return self.reward.shape[-1]

    @property
    def features(self) -> Float[Array, "S A d"]:
        """The features; one-hot for a table."""
        if self.kernel.features is not None:
            return self.kernel.features
        return jnp.eye(self.states * self.actions, dtype=self.reward.dtype).reshape(self.states, self.actions, -1)

    @property
    def mu(self) -> Float[Array, "H d S"]:
        return jnp.broadcast_to(self.kernel.mu, (self.horizon, *self.kernel.mu.shape[1:]))

    @property
    def transitions(self) -> Float[Array, "H S A S"]:
        """The full table of probabilities. A linear problem builds it only when asked."""
        if self.kernel.features is not None:
            return jax.vmap(lambda mu: inner(self.features, mu.T))(self.mu)
        return self.mu.reshape(*self.reward.shape, self.states)

    @property
    @once_each
    def task(self) -> Task:
        """What a learner may know. A problem with a step limit keeps its rewards and costs hidden too."""
        hidden = self.step_limit is not None
        shared = ("initial_state", "safe_policy", "slack", "noise", "ridge", "horizon")
        return Task.unchecked(
            features=self.kernel.features,
            reward=None if hidden else self.reward,
            constraint=self.constraint.replace(payoff=None) if hidden else self.constraint,
            **{name: getattr(self, name) for name in shared},
        )

    @property
    def started_task(self) -> StartedTask:
        return StartedTask.unchecked(**vars(self.task))

    def totals(self, policy: Array | Mixture) -> list[Array]:
        """Return a policy's expected total reward and safety. They are NaN if a row is no distribution."""
        if isinstance(policy, Mixture):
            return policy.mean(self.totals)
        if jnp.shape(policy) != self.reward.shape:
            raise ValueError(f"the policy has shape {jnp.shape(policy)}, but needs {self.reward.shape}")
        payoffs = self.reward, self.constraint.safety()

        def backup(step: Step, following: Any) -> tuple[list[Array], None]:
            rule, q_values = step.take_step_and_states(policy), [*map(step.take_step_and_states, payoffs)]
            if not step.is_last:
                q_values = [q + self.kernel.expect(step, v) for q, v in zip(q_values, following, strict=True)]
            reward, safety = (mean_under(rule, q) for q in q_values)
            return [jnp.where(checks.rows_are_distributions(rule), reward, jnp.nan), safety], None

        reward, safety = self.started_task.backward_from_start(backup, [jnp.zeros(1)] * 2)[0]
        return [reward, jnp.where(jnp.isnan(reward), jnp.nan, safety)]

    def score(self, played: Array | Mixture, key: Array | None = None, episode: Array | None = None) -> Score:
        """Judge a policy by its exact value. The key and the episode are unused; estimated values need them."""
        constraint = self.constraint
        reward, safety = self.totals(played)
        shortfall = constraint.bound - safety
        return Score(
            Value(reward, *constraint.totals(safety)), shortfall, shortfall > constraint.tolerance + _UNDERFLOW
        )

    def replace(self, **changes: Any) -> Self:
        """Return a problem with some of the constructor's arguments changed, and with the slack that they give.

        The slack is negative if the safe policy no longer meets the limit; runs on such a problem are skipped.
        """
        own, shape = self.constraint, self.reward.shape
        readers: dict[str, Callable[[Any], Any]] = {
            "reward": lambda array: tables.payoff("reward", array, shape),
            own.payoff_name: lambda array: tables.constrained_payoff(own.kind, array, shape, own.shape),
            own.kind: lambda array: tables.new_limit(array, own.shape),
            "initial_state": lambda array: tables.start(array, self.states),
            "safe_policy": lambda array: tables.policy("safe_policy", array, shape),
            "noise": lambda array: checks.number("noise", array),
            "ridge": lambda array: checked_ridge(array, self.kernel.features),
        }
        for name in changes.keys() - readers.keys():
            raise ValueError(
                f"{name} cannot be replaced in this problem; change {', '.join(readers)}, or build it again"
            )
        fields = {name: readers[name](checks.real_array(name, value)) for name, value in changes.items()}
        fields = {name: jnp.asarray(value, jnp.result_type(value)) for name, value in fields.items()}
        payoff, limit = fields.pop(own.payoff_name, own.payoff), fields.pop(own.kind, own.limit)
        if changes.keys() <= {"reward", "noise", "ridge"}:
            return self.replace_unchecked(**fields)
        constraint = Constraint.from_payoff(own.kind, payoff, own.limit, self.horizon)
        return self.replace_unchecked(constraint=constraint, **fields).with_limit(limit)

    def with_limit(self, limit: Any) -> Self:
        """Set the limit and recompute the slack, which is negative if the safe policy fails it."""
        constraint = self.constraint.at_limit(tables.new_limit(limit, self.constraint.shape))
        changed = self.replace_unchecked(constraint=constraint)
        # Half the tolerance, so that a policy accepted here is never judged unsafe by sums in another order.
        shortfall, rounding = changed.score(self.safe_policy).shortfall, constraint.tolerance / 2
        return changed.replace_unchecked(slack=jnp.where(shortfall > rounding, -shortfall, jnp.maximum(-shortfall, 0)))

    def with_noise(self, noise: Any) -> Self:
        return self.replace(noise=noise)

    def rollout(self, policy: Array, key: Array, episode: Array) -> Trajectory:
        """Play one episode. Its randomness depends only on the raw key and the episode's number."""
        draws = random.uniforms(key, episode, (self.horizon, 2))
        first = self.initial_state
        if first.ndim:
            first = random.categorical(first, random.uniforms(key, episode, (), stream=1))
        observed = self.utility if self.step_limit is None else 1 - self.cost
        observed = jnp.moveaxis(observed, 0, -1) if self.constraint.shape else observed

        def advance(step: Step, state: Array) -> tuple[Array, tuple[Array, ...]]:
            action_draw, state_draw = step.take_step(draws)
            action = random.categorical(step.entry(policy, state), action_draw)
            arrived = random.categorical(self.kernel.row(step, state, action), state_draw)
            return arrived, (state, action, *(step.entry(table, state, action) for table in (self.reward, observed)))

        last, (states, actions, rewards, utilities) = forward(advance, self.horizon, first)
        return Trajectory(jnp.append(states, last), actions, rewards, utilities.T).observed(self.noise, key, episode)

    def step_violations(self, trajectory: Trajectory) -> Array | None:
        """Count the actions of an episode that cost more than the step limit, if there is one."""
        if self.step_limit is None:
            return None
        allowed = self.utility[jnp.arange(self.horizon), trajectory.states[:-1], trajectory.actions]
        return (1 - allowed).sum()
