"""What a learner may know of a problem whose states are too many to list."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jaxtyping import Float

from lcmdp_jax.core import checks, memory
from lcmdp_jax.core.horizon import Step, backward
from lcmdp_jax.core.pytree import Frozen, static
from lcmdp_jax.problems import tables
from lcmdp_jax.problems.constraint import Constraint
from lcmdp_jax.problems.objective import Objective
from lcmdp_jax.problems.priors import BOUNDED_NOISE, checked_ridge
from lcmdp_jax.problems.protocols import Values
from lcmdp_jax.problems.records import Trajectory
from lcmdp_jax.problems.task import following_slack
from lcmdp_jax.problems.trajectories import check_shape, checked_trajectory

_START_MISS = math.log(1e6)  # the sampled start misleads a certificate with probability about exp(-this)
_BYTES_PER_NUMBER = 24  # with the copies that sampling makes


def as_pytree(function: Callable[..., Any]) -> Any:
    """Wrap a plain function so that it can be an argument of a jitted one."""
    return Partial(function) if jax.tree_util.all_leaves([function]) else function


class Rows(NamedTuple):
    """What a task says about some states at one step."""

    features: Float[Array, "S A d"]
    reward: Float[Array, "S A"]
    utility: Float[Array, "*M S A"]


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

    is_table = False
    knows_payoffs = True
    stationary = False
    available = None
    step_limit = None

    def __post_init__(self) -> None:
        functions = {name: getattr(self, name) for name in ("features", "reward", "utility", "safe_policy")}
        for name, function in functions.items():
            if not callable(function):
                raise ValueError(f"{name} is {type(function).__name__}; pass a function, or use linear_cmdp for tables")
        threshold, start = tables.limit("threshold", self.threshold), self.initial_state
        numbers = {
            "threshold": threshold,
            "slack": tables.for_each_constraint("slack", self.slack, threshold.shape),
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
        self.__dict__["ridge"] = checked_ridge(
            self.ridge, self.replace_unchecked(ridge=None)._start_features(), seen="start"
        )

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
        numbers = {"limit": self.threshold, "lowest": 0 * one, "unit": one, "origin": 0 * one}
        return Constraint(payoff=None, terminal=None, **numbers, kind="threshold", steps=self.horizon, discounted=False)

    @property
    def objective(self) -> Objective:
        return Objective(payoff=None, terminal=None, floor=jnp.zeros(()), unit=jnp.ones(()))

    @property
    def depth(self) -> int:
        return self.horizon

    def discounted(self, table: Array, step: Step) -> Array:
        return table

    def terminal_values(self) -> tuple[Array, Array]:
        return jnp.zeros(1), jnp.zeros((*self.threshold.shape, 1))

    def rows(self, step: int | Array, states: Any) -> Rows:
        """Evaluate the functions at a stack of states."""

        def row(state: Any) -> Rows:
            parts = self.features(state), self.reward(step, state), self.utility(step, state)
            return Rows(*(jnp.asarray(part, float) for part in parts))

        return jax.vmap(row, out_axes=Rows(0, 0, -2))(states)  # type: ignore[arg-type]

    def replace(self, **changes: Any) -> Self:
        """Return a task with some of the constructor's arguments changed. The slack follows a new threshold."""
        for name in changes:
            checks.known_name("argument of this task", name, self.__dict__)
        slack = following_slack(
            self.constraint, self.slack, changes, {"utility", "safe_policy", "initial_state", "horizon"}
        )
        arguments: dict[str, Any] = self.__dict__ | ({"ridge": None} if "features" in changes else {})
        return type(self)(**arguments | {"slack": slack} | changes)

    def backward_from_start(
        self, backup: Callable[[Step, Values], tuple[Values, Any]], terminal: Values
    ) -> tuple[Values, Any]:
        """Run `backward`, and return its values `at_start` with every step's output."""
        values, outputs = backward(backup, self.horizon, terminal)
        return jax.tree.map(self.at_start, values), outputs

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

    def checked_trajectory(self, trajectory: Trajectory) -> Trajectory:
        states = jax.tree.map(jnp.asarray, trajectory.states)
        for leaf in jax.tree.leaves(states):
            check_shape("trajectory.states", leaf, (self.horizon + 1, *leaf.shape[1:]))
        return checked_trajectory(self, trajectory._replace(states=states))


class Fallback(Frozen):
    """The safe policy if `condition` holds, and otherwise another."""

    condition: Array
    safe_policy: Any
    otherwise: Any

    def __call__(self, step: int | Array, state: Any) -> Float[Array, " A"]:
        return jnp.where(self.condition, self.safe_policy(jnp.int32(step), state), self.otherwise(step, state))


def _constant(probabilities: Array, step: Array, state: Any) -> Array:
    return probabilities
