"""Problems given by functions, for state spaces too large to list."""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from lcmdp_jax.core import checks, random
from lcmdp_jax.core.horizon import Step, forward
from lcmdp_jax.core.products import inner
from lcmdp_jax.core.pytree import Frozen, select, static
from lcmdp_jax.problems import tables
from lcmdp_jax.problems.constraint import Constraint
from lcmdp_jax.problems.evidence import Evidence
from lcmdp_jax.problems.function_task import FunctionTask, Rows
from lcmdp_jax.problems.records import Mixture, Score, Trajectory, Value

_PROBES = 64  # episodes of each policy, along which the functions are checked
_MOST_BATCHES = 32  # of rollouts, for the verdict on one policy


class Played(NamedTuple):
    """What each step of an episode saw and did."""

    states: Any
    actions: Array
    probabilities: Array
    rows: Rows

    def check_policy(self, name: str) -> None:
        """Raise unless the policy gave a distribution over the actions at every step."""
        label = f"{name} in sampled episodes"
        checks.distributions(label, checks.real_array(label, self.probabilities))


class FunctionCMDP(Frozen):
    """A problem given by functions. Build one with `function_cmdp`."""

    task: FunctionTask
    next_state: Any  # (key, step, state, action) -> state
    optimal_value: Array  # NaN if it is unknown
    rollouts: int = static()

    budget = None

    @property
    def horizon(self) -> int:
        return self.task.horizon

    @property
    def threshold(self) -> Array:
        return self.task.threshold

    @property
    def slack(self) -> Array:
        return self.task.slack

    @property
    def constraint(self) -> Constraint:
        return self.task.constraint

    @property
    def sampling_bytes(self) -> int:
        """About how much memory one estimate of a policy's value takes."""
        return max(self.rollouts, 2 * _PROBES) * self.horizon * self.task.row_bytes

    def replace(self, **changes: Any) -> Self:
        """Return a problem with another threshold, noise, optimal value or number of rollouts."""
        for name in changes.keys() - {"threshold", "noise", "optimal_value", "rollouts"}:
            raise ValueError(f"a new {name} needs the checks of function_cmdp; build the problem again")
        changed = self.with_limit(changes["threshold"]) if "threshold" in changes else self
        changed = changed.with_noise(changes["noise"]) if "noise" in changes else changed
        rollouts = checks.count("rollouts", changes.get("rollouts", self.rollouts), least=2)
        optimum = jnp.asarray(changes.get("optimal_value", changed.optimal_value), float)
        return changed.replace_unchecked(rollouts=rollouts, optimal_value=optimum)

    def with_limit(self, limit: Any) -> Self:
        """Set the threshold. The slack follows; the optimum is no longer known."""
        limit = tables.new_limit(limit, self.threshold.shape)
        limit = jnp.broadcast_to(jnp.asarray(limit, self.threshold.dtype), self.threshold.shape)
        task = self.task.replace_unchecked(threshold=limit, slack=self.slack + self.threshold - limit)
        optimum = jnp.where((limit == self.threshold).all(), self.optimal_value, jnp.nan)
        return self.replace_unchecked(task=task, optimal_value=optimum)

    def with_noise(self, noise: Any) -> Self:
        return self.replace_unchecked(
            task=self.task.replace_unchecked(noise=jnp.asarray(checks.number("noise", noise), float))
        )

    @jax.jit
    def probe_episodes(self) -> list[tuple[Any, Played]]:
        """Return some fixed episodes of the safe policy, and as many of the uniform one, with their last states."""
        return [self.sample(policy) for policy in (self.task.safe_policy, self.task.uniform_policy())]

    @jax.jit
    def probe(self) -> Played:
        """Return the steps of all the `probe_episodes`."""
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *(steps for _, steps in self.probe_episodes()))

    @jax.jit
    def sample(self, policy: Any) -> tuple[Any, Played]:
        return jax.vmap(self._play, (None, 0))(policy, jax.random.split(jax.random.key(0), _PROBES))

    def _play(self, policy: Any, key: Array) -> tuple[Any, Played]:
        """Return the last state, and the steps before it."""
        start_key, step_keys, action_key = jax.random.split(key, 3)
        draws = jax.random.uniform(action_key, (self.horizon,), jnp.float32)

        def advance(step: Step, state: Any) -> tuple[Any, Played]:
            index = jnp.int32(step.number)
            probabilities = jnp.asarray(policy(index, state), float)
            if probabilities.shape != (self.task.actions,):
                raise ValueError(
                    f"policy returns shape {probabilities.shape}, but must return ({self.task.actions},): "
                    "a probability for each action"
                )
            action = random.categorical(probabilities, step.take_step(draws))
            arrived = self.next_state(jax.random.fold_in(step_keys, index), index, state, action)
            arrived = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), arrived, state)
            rows = self.task.rows(index, jax.tree.map(lambda leaf: leaf[None], state))
            return arrived, Played(state, action, probabilities, rows)

        return forward(advance, self.horizon, jax.tree.map(jnp.asarray, self.task.draw_start(start_key)))

    def rollout(self, policy: Any, key: Array, episode: Array) -> Trajectory:
        last, (states, actions, _, rows) = self._play(policy, random.episode_key(key, episode, 0))
        steps = jnp.arange(self.horizon)
        rewards, utilities = rows.reward[steps, 0, actions], jnp.moveaxis(rows.utility, 0, -3)[..., steps, 0, actions]
        states = jax.tree.map(lambda visited, end: jnp.concatenate([visited, end[None]]), states, last)
        return Trajectory(states, actions, rewards, utilities).observed(self.task.noise, key, episode)

    def score(self, played: Any, key: Array, episode: Array) -> Score:
        """Estimate a policy's value from fresh rollouts. While it looks unsafe, take more for the verdict."""

        def sample(loop: tuple[Array, Value, Evidence]) -> tuple[Array, Value, Evidence]:
            batches, first, evidence = loop
            value, more = self._estimate(played, random.episode_key(key, episode, 1 + batches))
            return batches + 1, select(batches == 0, value, first), evidence.joined(more)

        def is_open(loop: tuple[Array, Value, Evidence]) -> Array:
            return (loop[0] == 0) | ((loop[0] < _MOST_BATCHES) & loop[2].needs_more)

        shapes = jax.eval_shape(self._estimate, played, random.episode_key(key, episode, 1))
        value, evidence = jax.tree.map(jnp.zeros_like, shapes)
        _, value, evidence = jax.lax.while_loop(is_open, sample, (jnp.uint32(0), value, evidence))
        return Score(value, self.threshold - value.utility, evidence.is_conclusive)

    @jax.jit
    def _estimate(self, played: Any, key: Array) -> tuple[Value, Evidence]:
        """The value is NaN if the rollouts meet a row that is no distribution."""

        def payoffs(key: Array) -> list[Array]:
            policy, weights = _drawn(played, key)
            _, (_, _, chances, rows) = self._play(policy, key)
            valid = checks.rows_are_distributions(chances) & jnp.isfinite(weights).all()
            # Averaging over the action at each step lowers the variance.
            chances = jnp.where(valid[:, None], chances, jnp.nan)
            return [jax.vmap(inner)(payoff, chances)[..., 0] for payoff in (rows.reward, rows.utility)]

        rewards, utilities = jax.vmap(payoffs)(jax.random.split(key, self.rollouts))
        reward, utility = rewards.sum(1), utilities.sum(1)
        errors = (total.std(0, ddof=1) / math.sqrt(self.rollouts) for total in (reward, utility))
        value = Value(reward.mean(0), utility.mean(0), None, *errors)
        # From a fixed start, the first step's utility is the same in every rollout.
        varies = callable(self.task.initial_state) or isinstance(played, Mixture)
        ceiling = self.horizon - 1 + (jnp.ones_like(value.utility) if varies else utilities[0, 0])
        return value, Evidence.from_samples(utility, self.threshold - self.constraint.tolerance, ceiling)

    def step_violations(self, trajectory: Trajectory) -> None:
        return None


def _drawn(played: Any, key: Array) -> tuple[Any, Array]:
    """Return the policy of one rollout, and the weights by which it was drawn."""
    if not isinstance(played, Mixture):
        return played, jnp.ones(1)
    weights, draw = played.checked_weights(), jax.random.uniform(jax.random.fold_in(key, 2**32 - 1), dtype=jnp.float32)
    chosen = random.categorical(weights, draw)
    return jax.tree.map(lambda leaf: leaf[chosen], played.policies), weights
