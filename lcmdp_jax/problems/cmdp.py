"""A constrained MDP whose states can be listed: its truth, its exact values and its episodes."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from lcmdp_jax._xla.packing import once_each
from lcmdp_jax.core import checks, random
from lcmdp_jax.core.horizon import Step, forward
from lcmdp_jax.core.products import inner, mean_under
from lcmdp_jax.core.pytree import static
from lcmdp_jax.problems import tables
from lcmdp_jax.problems.kernels import Kernel, TableKernel
from lcmdp_jax.problems.labels import Labels
from lcmdp_jax.problems.policies import Plan, as_table, rule_at
from lcmdp_jax.problems.priors import checked_ridge
from lcmdp_jax.problems.records import Mixture, Score, Trajectory, Value
from lcmdp_jax.problems.sparse import SparseKernel
from lcmdp_jax.problems.tabulated import Tabulated
from lcmdp_jax.problems.task import StartedTask, Task
from lcmdp_jax.problems.terms import read_terms

_UNDERFLOW = 1e-30  # a limit of 0 has no rounding, but a product of probabilities may vanish


class CMDP(Tabulated):
    """Build one with `tabular_cmdp`, `linear_cmdp`, `from_table`, `from_gymnasium` or a function in `envs`.

    The constructor's arguments are attributes, in the user's units. `reward` and `cost` include the mean of any payoff
    on transitions. With a `step_limit`, utility is 1 for an action that costs at most the limit.

    Attributes:
        labels: The names of the states and actions, if the problem came from `from_table`.
    """

    kernel: Kernel
    stored_safe_policy: Plan | Float[Array, "H S A"]
    labels: Labels | None = static(default=None)

    sampling_bytes = 0

    @property
    def states(self) -> int:
        return self.objective.payoff.shape[-2]

    @property
    def actions(self) -> int:
        return self.objective.payoff.shape[-1]

    @property
    def shape(self) -> tuple[int, int, int]:
        """That of a policy."""
        return self.horizon, self.states, self.actions

    @property
    def stationary(self) -> bool:
        """Whether the transitions were given once, for every step."""
        return self.kernel.steps == 1

    @property
    def safe_policy(self) -> Float[Array, "H S A"]:
        return as_table(self.stored_safe_policy, self.shape)

    @property
    def features(self) -> Float[Array, "S A d"]:
        """The features; one-hot for a table."""
        if self.kernel.features is not None:
            return self.kernel.features
        return jnp.eye(self.states * self.actions, dtype=self.noise.dtype).reshape(self.states, self.actions, -1)

    @property
    def mu(self) -> Float[Array, "H d S"]:
        return self._at_every_step(self.kernel.mu)

    @property
    def transitions(self) -> Float[Array, "H S A S"]:
        """The full table of probabilities, which is built only when asked for."""
        if self.kernel.features is not None:
            return jax.vmap(lambda mu: inner(self.features, mu.T))(self.mu)
        return self.mu.reshape(*self.shape, self.states)

    @property
    @once_each
    def task(self) -> Task:
        """What a learner may know. A problem with a step limit keeps its rewards and costs hidden too."""
        shared: dict[str, Any] = {name: getattr(self, name) for name in Tabulated.__dataclass_fields__}  # type: ignore[attr-defined]
        if self.step_limit is not None:
            shared |= {name: shared[name].replace(payoff=None) for name in ("objective", "constraint")}
        own = {"features": self.kernel.features, "safe_policy": self.safe_policy, "stationary": self.stationary}
        return Task.unchecked(**shared, **own, max_cost=None, on_transitions=None)

    @property
    def started_task(self) -> StartedTask:
        return StartedTask.unchecked(**vars(self.task))

    def unlabelled(self) -> Self:
        """Return the problem as compiled code should get it, so that new labels do not compile again."""
        return self if self.labels is None else self.replace_unchecked(labels=None)

    def expanded(self) -> Self:
        """Give the payoffs and the safe policy every step, so that problems of one size have one structure."""
        tables.refuse_if_too_large(self.shape, self.constraint.count)
        payoffs: dict[str, Any] = {"objective": self.objective, "constraint": self.constraint}
        return self.replace_unchecked(
            **{name: part.replace(payoff=self._at_every_step(part.payoff)) for name, part in payoffs.items()},
            available=self._at_every_step(self.available),
            stored_safe_policy=self.safe_policy,
        )

    def dense(self) -> Self:
        """Return the problem with any sparse transitions as a full table."""
        if not isinstance(self.kernel, SparseKernel):
            return self
        return self.replace_unchecked(kernel=TableKernel(self.kernel.mu.reshape(-1, *self.shape[1:], self.states)))

    def one_step_earlier(self, values: Array) -> Array:
        return values if self.discount is None else self.discount * values

    def terminal_values(self) -> list[Array]:
        """Return the reward and the safety with which an episode ends."""
        if self.terminal_reward is None:
            return [jnp.zeros(1), jnp.zeros((*self.constraint.shape, 1))]
        return [self.terminal_reward, self.constraint.terminal_safety]

    def backup(self, policy: Plan | Array, step: Step, following: list[Array]) -> list[Array]:
        """Return a policy's reward and safety from a step on. The reward is NaN where it is no distribution."""
        rule, own = rule_at(step, policy, self.actions), self.constraint
        q_values = [step.take_step_and_states(self.objective.payoff), own.safety(step.take_step_and_states(own.payoff))]
        if not step.is_last:
            to_come = (self.one_step_earlier(self.kernel.expect(step, values)) for values in following)
            q_values = [now + later for now, later in zip(q_values, to_come, strict=True)]
        reward, safety = (mean_under(rule, q) for q in q_values)
        if self.available is not None:
            rule = jnp.where(step.take_step_and_states(self.available) | (rule == 0), rule, jnp.nan)
        return [jnp.where(checks.rows_are_distributions(rule), reward, jnp.nan), safety]

    def totals(self, policy: Plan | Array | Mixture) -> list[Array]:
        """Return a policy's expected total reward and safety.

        They are NaN if a row is no distribution over the available actions.
        """
        if isinstance(policy, Mixture):
            return policy.mean(self.totals)
        first = self.backward(
            lambda step, following: (self.backup(policy, step, following), None),
            self.terminal_values(),
            self.fixed_start,
        )[0]
        reward, safety = map(self.at_start, first)
        return [reward, jnp.where(jnp.isnan(reward), jnp.nan, safety)]

    def score(self, played: Array | Mixture, key: Array | None = None, episode: Array | None = None) -> Score:
        """Judge a policy by its exact value. The key and the episode are unused; estimated values need them."""
        shape = jnp.shape(played.policies)[1:] if isinstance(played, Mixture) else jnp.shape(played)
        if shape != self.shape:
            raise ValueError(f"the policy has shape {shape}, but needs {self.shape}")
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
        own, arguments = self.constraint, self.arguments()
        names = [name for name in (*arguments, "safe_policy", "ridge") if name not in ("available", "horizon")]
        for name in changes.keys() - set(names):
            raise ValueError(f"{name} cannot be replaced in this problem; change {', '.join(names)}, or build it again")
        changed = self
        if given := {name: x for name, x in changes.items() if name not in (own.kind, "noise", "ridge")}:
            terms = read_terms(arguments | given, self.shape[1:])
            changed = changed.replace_unchecked(**terms.fields())
            if terms.safe_policy is not None:
                changed = changed.replace_unchecked(stored_safe_policy=jnp.asarray(terms.safe_policy, float))
            changed = changed if given.keys() == {"reward"} else changed.with_slack()
        if "ridge" in changes:
            changed = changed.replace_unchecked(ridge=checked_ridge(changes["ridge"], self.kernel.features))
        changed = changed.with_noise(changes["noise"]) if "noise" in changes else changed
        return changed.with_limit(changes[own.kind]) if own.kind in changes else changed

    def with_limit(self, limit: Any) -> Self:
        """Set the limit and recompute the slack, which is negative if the safe policy fails it."""
        if self.constraint.kind == "none":
            raise ValueError("this problem has no constraint; build it again with cost= and budget=")
        constraint = self.constraint.at_limit(tables.new_limit(limit, self.constraint.shape))
        return self.replace_unchecked(constraint=constraint).with_slack()

    def with_slack(self) -> Self:
        """Find the slack of the safe policy."""
        return self if self.constraint.kind == "none" else self.replace_unchecked(slack=_slack(self.unlabelled()))

    def with_noise(self, noise: Any) -> Self:
        return self.replace_unchecked(noise=jnp.asarray(checks.number("noise", noise), float))

    def rollout(self, policy: Array, key: Array, episode: Array) -> Trajectory:
        """Play one episode. Its randomness depends only on the raw key and the episode's number."""
        draws, own = random.uniforms(key, episode, (self.horizon, 2)), self.constraint
        first = self.initial_state
        if first.ndim:
            first = random.categorical(first, random.uniforms(key, episode, (), stream=1))
        payoffs = self.objective.payoff, jnp.moveaxis(own.payoff, 0, -1) if own.shape else own.payoff

        def advance(step: Step, state: Array) -> tuple[Array, tuple[Array, ...]]:
            action_draw, state_draw = step.take_step(draws)
            action = random.categorical(step.entry(policy, state), action_draw)
            arrived = self.kernel.draw(step, state, action, state_draw)
            return arrived, (state, action, *(step.entry(table, state, action) for table in payoffs))

        last, (states, actions, rewards, paid) = forward(advance, self.horizon, first)
        seen = Trajectory(
            jnp.append(states, last), actions, rewards, **{"costs" if own.is_cost else "utilities": paid.T}
        )
        return seen.observed(self.noise, key, episode).completed(own)

    def step_violations(self, trajectory: Trajectory) -> Array | None:
        """Count the actions of an episode that cost more than the step limit, if there is one."""
        if self.step_limit is None:
            return None
        allowed = self.utility[jnp.arange(self.horizon), trajectory.states[:-1], trajectory.actions]
        return (1 - allowed).sum()


@jax.jit
def _slack(cmdp: CMDP) -> Float[Array, "*M"]:
    slack = cmdp.totals(cmdp.stored_safe_policy)[1] - cmdp.constraint.bound
    # Half the tolerance, so that a policy accepted here is never judged unsafe by sums in another order.
    return jnp.where(slack < -cmdp.constraint.tolerance / 2, slack, jnp.maximum(slack, 0))
