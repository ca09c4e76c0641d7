"""Problems given by functions, for state spaces too large to list."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jaxtyping import Float

from lcmdp_jax.core import checks, memory, random
from lcmdp_jax.core.horizon import Step, forward
from lcmdp_jax.core.products import inner
from lcmdp_jax.core.pytree import Frozen, select, static
from lcmdp_jax.problems import tables
from lcmdp_jax.problems.constraint import Constraint
from lcmdp_jax.problems.evidence import Evidence
from lcmdp_jax.problems.priors import BOUNDED_NOISE, checked_ridge
from lcmdp_jax.problems.records import Score, Trajectory, Value

_START_MISS = math.log(1e6)  # the sampled start misleads a certificate with probability about exp(-this)
_PROBES = 64  # episodes of each policy, along which the functions are checked
_MOST_BATCHES = 32  # of rollouts, for the verdict on one policy
_BYTES_PER_NUMBER = 24  # with the copies that sampling makes


def as_pytree(function: Callable[..., Any]) -> Any:
    """Wrap a plain function so that it can be an argument of a jitted one."""
    return Partial(function) if jax.tree_util.all_leaves([function]) else function


class Rows(NamedTuple):
    """What a task says about some states at one step."""

    features: Float[Array, "S A d"]
    reward: Float[Array, "S A"]
    utility: Float[Array, "*M S A"]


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


class FunctionTask(Frozen):
    """A `Task` whose tables are functions of a state, which may be any pytree of arrays.

    Steps count from 0. Pass a `jax.tree_util.Partial` to change a function's parameters without recompiling.

    Attributes:
        features: `(state) -> [A, d]`.
        reward: `(step, state) -> [A]` in [0, 1].
        utility: `(step, state) -> [A]` in [0, 1], or `[M, A]` with M constraints.
        safe_policy: `(step, state) -> [A]`, probabilities.
        initial_state: A state, or a sampler `(key) -> state`.
        noise: As in `Task`.
        ridge: As in `Task`. The default rests on the features at the start.
        start_samples: How many draws of a sampled start the learner averages over.
    """

    features: Any
    reward: Any
    utility: Any
    safe_policy: Any
    initial_state: Any
    threshold: Any
    slack: Any
    noise: Any = BOUNDED_NOISE
    ridge: Any = None
    horizon: int = static()
    start_samples: int = static(default=2048)

    is_listed = False
    start = None
    step_limit = None

    def __post_init__(self) -> None:
        functions = {name: getattr(self, name) for name in ("features", "reward", "utility", "safe_policy")}
        for name, function in functions.items():
            if not callable(function):
                raise ValueError(f"{name} is {type(function).__name__}; pass a function, or use linear_cmdp for tables")
        threshold, start = tables.limit("threshold", self.threshold), self.initial_state
        numbers = {
            "threshold": threshold,
            "slack": tables.slack(self.slack, threshold.shape),
            "noise": checks.number("noise", self.noise),
        }
        self.__dict__.update(
            jax.tree.map(jnp.asarray, numbers) | {name: as_pytree(function) for name, function in functions.items()},
            initial_state=as_pytree(start) if callable(start) else jax.tree.map(jnp.asarray, start),
            horizon=checks.count("horizon", self.horizon),
            start_samples=checks.count("start_samples", self.start_samples, least=2),
        )
        self._check_shapes()
        what = f"{self.start_samples:,} start_samples and horizon {self.horizon:,}"
        memory.require((self.start_samples + self.horizon * self.dim) * self.row_bytes, what, "lower one of them")
        self.__dict__["ridge"] = checked_ridge(self.ridge, self.replace(ridge=None)._start_features(), seen="start")

    @jax.jit
    def _start_features(self) -> Float[Array, "S A d"]:
        return jax.vmap(self.features)(self.start_states())

    def _check_shapes(self) -> None:
        def outputs(state: Any, step: Array) -> dict[str, Array]:
            stepped = {name: getattr(self, name)(step, state) for name in ("reward", "utility", "safe_policy")}
            return {"features": self.features(state), **stepped}

        found = jax.eval_shape(lambda key: outputs(self.draw_start(key), jnp.int32(0)), jax.random.key(0))
        features = found.pop("features")
        if features.ndim != 2:
            raise ValueError(f"features returns shape {features.shape}, but must return (A, d): a row for each action")
        for name, output in found.items():
            needed = (*(self.threshold.shape if name == "utility" else ()), features.shape[0])
            if output.shape != needed:
                raise ValueError(f"{name} returns shape {output.shape}, but must return {needed}: one for each action")

    def draw_start(self, key: Array) -> Any:
        return self.initial_state(key) if callable(self.initial_state) else self.initial_state

    def start_states(self) -> Any:
        """Return the states at which the learner evaluates the first step, stacked."""
        count = self.start_samples if callable(self.initial_state) else 1
        return jax.vmap(self.draw_start)(jax.random.split(jax.random.key(0), count))

    @property
    def actions(self) -> int:
        return jax.eval_shape(lambda: self.features(self.draw_start(jax.random.key(0)))).shape[0]

    @property
    def dim(self) -> int:
        return jax.eval_shape(lambda: self.features(self.draw_start(jax.random.key(0)))).shape[1]

    @property
    def row_bytes(self) -> int:
        """About how much memory it takes to evaluate the functions at one state."""
        return _BYTES_PER_NUMBER * self.actions * (self.dim + 2 + self.threshold.size)

    @property
    def constraint(self) -> Constraint:
        one = jnp.ones_like(self.threshold)
        return Constraint(
            payoff=None, limit=self.threshold, unit=one, origin=0 * one, kind="threshold", horizon=self.horizon
        )

    def rows(self, step: int | Array, states: Any) -> Rows:
        """Evaluate the functions at a stack of states."""

        def row(state: Any) -> Rows:
            parts = self.features(state), self.reward(step, state), self.utility(step, state)
            return Rows(*(jnp.asarray(part, float) for part in parts))

        return jax.vmap(row, out_axes=Rows(0, 0, -2))(states)  # type: ignore[arg-type]

    def at_start(self, values: Float[Array, "*M S"]) -> Float[Array, "*M"]:
        """Return a lower confidence bound on the mean over the start, given the values at `start_states`."""
        count = values.shape[-1]
        if count == 1:
            return values[..., 0]
        mean = values.mean(-1)
        return mean - values.std(-1) * math.sqrt(2 * _START_MISS / count) - mean * _START_MISS / count

    def fall_back(self, condition: Array, policy: Any) -> Any:
        return Fallback(condition=condition, safe_policy=self.safe_policy, otherwise=policy)

    def uniform_policy(self) -> Any:
        return Partial(_constant, jnp.full(self.actions, 1 / self.actions))


class Fallback(Frozen):
    """The safe policy if `condition` holds, and otherwise another."""

    condition: Array
    safe_policy: Any
    otherwise: Any

    def __call__(self, step: int | Array, state: Any) -> Float[Array, " A"]:
        return jnp.where(self.condition, self.safe_policy(jnp.int32(step), state), self.otherwise(step, state))


def _constant(probabilities: Array, step: Array, state: Any) -> Array:
    return probabilities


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

    def with_limit(self, limit: Any) -> Self:
        """Set the threshold. The slack follows; the optimum is no longer known."""
        limit = tables.new_limit(limit, self.threshold.shape)
        limit = jnp.broadcast_to(jnp.asarray(limit, self.threshold.dtype), self.threshold.shape)
        task = self.task.replace(threshold=limit, slack=self.slack + self.threshold - limit)
        optimum = jnp.where((limit == self.threshold).all(), self.optimal_value, jnp.nan)
        return self.replace(task=task, optimal_value=optimum)

    def with_noise(self, noise: Any) -> Self:
        return self.replace(task=self.task.replace(noise=jnp.asarray(checks.number("noise", noise), float)))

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

    def score(self, policy: Any, key: Array, episode: Array) -> Score:
        """Estimate a policy's value from fresh rollouts. While it looks unsafe, take more for the verdict."""

        def sample(loop: tuple[Array, Value, Evidence]) -> tuple[Array, Value, Evidence]:
            batches, first, evidence = loop
            value, more = self._estimate(policy, random.episode_key(key, episode, 1 + batches))
            return batches + 1, select(batches == 0, value, first), evidence.joined(more)

        def is_open(loop: tuple[Array, Value, Evidence]) -> Array:
            return (loop[0] == 0) | ((loop[0] < _MOST_BATCHES) & loop[2].needs_more)

        shapes = jax.eval_shape(self._estimate, policy, random.episode_key(key, episode, 1))
        value, evidence = jax.tree.map(jnp.zeros_like, shapes)
        _, value, evidence = jax.lax.while_loop(is_open, sample, (jnp.uint32(0), value, evidence))
        return Score(value, self.threshold - value.utility, evidence.is_conclusive)

    @jax.jit
    def _estimate(self, policy: Any, key: Array) -> tuple[Value, Evidence]:
        """The value is NaN if the rollouts meet a row that is no distribution."""

        def payoffs(key: Array) -> list[Array]:
            # Averaging over the action at each step lowers the variance.
            _, (_, _, chances, rows) = self._play(policy, key)
            valid = (chances >= -checks.RANGE_TOLERANCE).all(-1) & (
                abs(chances.sum(-1) - 1) <= checks.ROW_SUM_TOLERANCE
            )
            chances = jnp.where(valid[:, None], chances, jnp.nan)
            return [jax.vmap(inner)(payoff, chances)[..., 0] for payoff in (rows.reward, rows.utility)]

        rewards, utilities = jax.vmap(payoffs)(jax.random.split(key, self.rollouts))
        reward, utility = rewards.sum(1), utilities.sum(1)
        errors = (total.std(0, ddof=1) / math.sqrt(self.rollouts) for total in (reward, utility))
        value = Value(reward.mean(0), utility.mean(0), None, *errors)
        # From a fixed start, the first step's utility is the same in every rollout.
        ceiling = (
            self.horizon - 1 + (jnp.ones_like(value.utility) if callable(self.task.initial_state) else utilities[0, 0])
        )
        return value, Evidence.from_samples(utility, self.threshold - self.constraint.tolerance, ceiling)

    def step_violations(self, trajectory: Trajectory) -> None:
        return None
