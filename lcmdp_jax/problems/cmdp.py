"""A constrained MDP whose states can be listed: its truth, its exact values and its episodes."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from lcmdp_jax._xla.packing import once_each
from lcmdp_jax.core import checks, random
from lcmdp_jax.core.horizon import Step, backward, forward
from lcmdp_jax.core.products import inner, mean_under
from lcmdp_jax.core.pytree import Frozen
from lcmdp_jax.problems import tables
from lcmdp_jax.problems.constraint import Constrained, Constraint
from lcmdp_jax.problems.kernels import Kernel, LinearKernel
from lcmdp_jax.problems.records import Score, Trajectory, Value
from lcmdp_jax.problems.task import Task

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
        if isinstance(self.kernel, LinearKernel):
            return self.kernel.features
        return jnp.eye(self.states * self.actions, dtype=self.reward.dtype).reshape(self.states, self.actions, -1)

    @property
    def mu(self) -> Float[Array, "H d S"]:
        mu = self.kernel[-1].reshape(len(self.kernel[-1]), -1, self.states)
        return jnp.broadcast_to(mu, (self.horizon, *mu.shape[1:]))

    @property
    def transitions(self) -> Float[Array, "H S A S"]:
        """The full table of probabilities. A linear problem builds it only when asked."""
        if isinstance(self.kernel, LinearKernel):
            return jax.vmap(lambda mu: inner(self.features, mu.T))(self.mu)
        return self.mu.reshape(*self.reward.shape, self.states)

    @property
    @once_each
    def task(self) -> Task:
        """What a learner may know. A problem with a step limit keeps its rewards and costs hidden too."""
        hidden = self.step_limit is not None
        shared = ("initial_state", "safe_policy", "slack", "noise", "ridge", "horizon")
        return Task.unchecked(
            features=self.kernel.features if isinstance(self.kernel, LinearKernel) else None,
            reward=None if hidden else self.reward,
            constraint=self.constraint.replace(payoff=None) if hidden else self.constraint,
            start_only=False,
            **{name: getattr(self, name) for name in shared},
        )

    def totals(self, policy: Array, *payoffs: Array) -> list[Array]:
        """Return the expected total of each payoff `[..., H, S, A]` under a policy."""
        task = self.task.replace(start_only=True)

        def backup(step: Step, following: Any) -> tuple[list[Array], None]:
            q_values = [step.take_step_and_states(payoff) for payoff in payoffs]
            if not step.is_last:
                q_values = [q + self.kernel.expect(step, v) for q, v in zip(q_values, following, strict=True)]
            return [mean_under(step.take_step_and_states(policy), q) for q in q_values], None

        return [task.at_start(values) for values in backward(backup, self.horizon, None, task.start)[0]]

    def score(self, policy: Array, key: Array | None = None, episode: Array | None = None) -> Score:
        """Judge a policy by its exact value. The key and the episode are unused; estimated values need them."""
        constraint = self.constraint
        reward, safety = self.totals(policy, self.reward, constraint.safety())
        shortfall = constraint.bound - safety
        return Score(
            Value(reward, *constraint.totals(safety)), shortfall, shortfall > constraint.tolerance + _UNDERFLOW
        )

    def with_limit(self, limit: Any) -> Self:
        """Set the limit and recompute the slack, which is negative if the safe policy fails it."""
        changed = self.replace(constraint=self.constraint.at_limit(tables.new_limit(limit, self.constraint.shape)))
        # Half the tolerance, so that a policy accepted here is never judged unsafe by sums in another order.
        shortfall, rounding = changed.score(self.safe_policy).shortfall, changed.constraint.tolerance / 2
        return changed.replace(slack=jnp.where(shortfall > rounding, -shortfall, jnp.maximum(-shortfall, 0)))

    def with_noise(self, noise: Any) -> Self:
        return self.replace(noise=jnp.asarray(checks.number("noise", noise), float))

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
