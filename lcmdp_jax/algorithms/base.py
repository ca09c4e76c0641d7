"""What every algorithm offers, and the loop that turns attempts into a plan."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lcmdp_jax._xla.packing import Packed, packed
from lcmdp_jax._xla.tiles import WORKING_COPIES, size_in_bytes
from lcmdp_jax.core import checks, memory
from lcmdp_jax.core.pytree import Frozen, in_working_precision, is_concrete, static
from lcmdp_jax.problems.records import Decision, Trajectory
from lcmdp_jax.problems.trajectories import checked_trajectory

MOST_ATTEMPTS = 256  # in one episode; only a search that has met a NaN needs more

Method = TypeVar("Method", bound=Callable[..., Any])


class Algorithm(Frozen):
    """A learner. Its settings are its fields; numbers are leaves, so a new value never recompiles.

    A subclass defines `init`, `update`, and either `plan` or `attempt`, all for a single run.
    """

    promises_safety: ClassVar[bool] = False
    learns: ClassVar[bool] = True

    def init(self, task: Any) -> Any:
        """Return the state before any episode."""
        raise NotImplementedError(f"{type(self).__name__} must define init(task)")

    def plan(self, task: Any, state: Any) -> tuple[Decision, Any]:
        """Decide what to play in the next episode."""
        return plan_by_attempts(packed(self), packed(task), state)

    def attempt(self, task: Any, state: Any) -> tuple[Decision, Any, Any]:
        """Do one backward pass. Return a decision, the new state, and whether the decision is final."""
        if type(self).plan is Algorithm.plan:
            raise NotImplementedError(f"{type(self).__name__} must define plan(task, state)")
        return *self.plan(task, state), True

    def update(self, task: Any, state: Any, trajectory: Trajectory) -> Any:
        """Learn from one episode."""
        raise NotImplementedError(f"{type(self).__name__} must define update(task, state, trajectory)")

    def numeric_settings(self) -> dict[str, Any]:
        """Return the settings that a grid may vary."""
        names = (field.name for field in dataclasses.fields(self) if not field.metadata.get("static"))
        return {name: getattr(self, name) for name in names if name not in ("search", "planned_episodes")}

    def derived_settings(self) -> list[str]:
        """Return the names of the settings that were left out."""
        return [name for name, value in self.numeric_settings().items() if value is None]

    def with_settings(self, **changes: Any) -> Self:
        """Return a copy with some settings changed and checked."""
        return dataclasses.replace(self, **changes)

    def resolve(self, task: Any) -> Self:
        """Return a copy in which every constant that was left out has been derived from the task."""
        return self

    def check(self, task: Any) -> None:
        """Raise ValueError if this algorithm cannot handle the task."""

    def check_assumptions(self, cmdp: Any) -> None:
        """Raise ValueError if a simulated problem breaks an assumption that the task cannot show. Runs on the host."""

    def needs_planned_episodes(self, task: Any) -> bool:
        """Whether the algorithm's formulas or storage depend on the number of episodes."""
        return hasattr(self, "planned_episodes")

    def for_episodes(self, task: Any, episodes: int) -> Self:
        """Fill in `planned_episodes` if it is needed, and refuse to go past it."""
        planned = getattr(self, "planned_episodes", None)
        if planned is None:
            return self.replace(planned_episodes=episodes) if self.needs_planned_episodes(task) else self
        if is_concrete(planned) and episodes > np.min(planned):
            raise ValueError(
                f"episodes is {episodes:,}, but {type(self).__name__} has planned_episodes={np.min(planned):,.0f}, "
                "on which its constants or its storage depend; start again with a larger planned_episodes"
            )
        return self


class BuiltIn(Algorithm):
    """An algorithm whose numeric settings are all non-negative, and are checked."""

    positive: ClassVar[tuple[str, ...]] = ("delta",)  # the settings that may not be zero
    per_step: ClassVar[tuple[str, ...]] = ()  # those that may give one number for each step
    needs_listed_states: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.name == "planned_episodes" and value is not None and is_concrete(value):
                self.__dict__[field.name] = checks.count(field.name, value)
            elif isinstance(field.default, bool):
                if not isinstance(value, bool | np.bool_):
                    raise ValueError(f"{field.name} is {value!r}; it must be True or False")
            elif (
                field.type is Any
                and not field.metadata.get("static")
                and (value is not None or field.default is not None)
            ):
                below = 1 if field.name == "delta" else np.inf
                self.__dict__[field.name] = checks.setting(field.name, value, field.name in self.positive, below)

    @property
    def learns_payoffs(self) -> bool:
        return False

    def check(self, task: Any) -> None:
        self.require(task.is_listed or not self.needs_listed_states, "listed states; use OPSE or BernsteinOPSE")
        self.require(task.step_limit is None, "a limit on the episode's total; for a limit on each step, use NCSLSVI")
        known = not task.is_listed or (task.reward is not None and task.constraint.payoff is not None)
        self.require(known or self.learns_payoffs, "the task's reward and utility, unless it is learning them")
        for name, value in self.numeric_settings().items():
            if name in self.per_step:
                self.require(
                    np.shape(value) in ((), (task.horizon,)), f"one {name}, or one for each of the {task.horizon} steps"
                )
            else:
                self.require(np.shape(value) == (), f"one number for {name}; to try several, use sweep(..., grid=)")

    @property
    def planned(self) -> Array:
        """K, for formulas."""
        return jnp.asarray(self.__dict__["planned_episodes"], float)

    def derive(self, **defaults: Any) -> Self:
        """Return a copy in which these settings take the given values, if they were left out."""
        return self.replace(**{name: value for name, value in defaults.items() if getattr(self, name) is None})

    def require(self, condition: bool, need: str) -> None:
        if not condition:
            raise ValueError(f"{type(self).__name__} needs {need}")


class Adapter(Algorithm):
    """Any object with `init`, `plan` and `update`. One that is not a pytree is compiled anew for each call."""

    traced: Any = None
    fixed: Any = static(default=None)

    @property
    def inner(self) -> Any:
        return self.fixed() if self.traced is None else self.traced

    def numeric_settings(self) -> dict[str, Any]:
        return {}

    def init(self, task: Any) -> Any:
        return self.inner.init(task)

    def plan(self, task: Any, state: Any) -> tuple[Decision, Any]:
        return self.inner.plan(task, state)

    def update(self, task: Any, state: Any, trajectory: Trajectory) -> Any:
        return self.inner.update(task, state, trajectory)


def as_algorithm(candidate: Any) -> Algorithm:
    if isinstance(candidate, Algorithm):
        return candidate
    if isinstance(candidate, type):
        raise ValueError(f"algorithm is the class {candidate.__name__}; pass an instance: {candidate.__name__}()")
    if not all(callable(getattr(candidate, name, None)) for name in ("init", "plan", "update")):
        raise ValueError(
            f"algorithm is {type(candidate).__name__}; pass one with init, plan and update, such as OPSE()"
        )
    # The object may be unhashable, or may have changed since it was last compiled. A new function is neither.
    return Adapter(fixed=lambda: candidate) if jax.tree_util.all_leaves([candidate]) else Adapter(traced=candidate)


def one_attempt(algorithm: Algorithm, task: Any, state: Any) -> tuple[Decision, Any, Any]:
    """Call `attempt`, unless a subclass has since overridden `plan`, which that would ignore."""
    latest = next(vars(each) for each in type(algorithm).__mro__ if vars(each).keys() & {"plan", "attempt"})
    return algorithm.attempt(task, state) if "attempt" in latest else Algorithm.attempt(algorithm, task, state)


@jax.jit
def plan_by_attempts(algorithm: Packed, task: Packed, state: Any) -> tuple[Decision, Any]:
    """Repeat `attempt` until it ends. If it never does, the certified values are NaN."""

    def again(loop: tuple[Any, Any, Any, Array]) -> tuple[Decision, Any, Array, Array]:
        # XLA:CPU runs a small loop as one kernel. This stops it from moving work out, where each piece costs far more.
        *fixed, state, count = lax.optimization_barrier((algorithm, task, loop[1], loop[3]))
        learner, known = (each.unpacked() for each in fixed)
        decision, state, done = learner.resolve(known).attempt(known, state)
        claims = {name: getattr(decision, name) for name in ("certified_utility", "certified_cost")}
        decision = decision._replace(**{name: jnp.where(done, claim, jnp.nan) for name, claim in claims.items()})
        return decision, state, jnp.asarray(done), count + 1

    first = (None, state, jnp.bool(False), jnp.int32(0))
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(again, first)[0])
    return lax.while_loop(lambda loop: ~loop[2] & (loop[3] < MOST_ATTEMPTS), again, (blank, *first[1:]))[:2]


def checked_init(init: Method) -> Method:
    """Compile an `init` method, and check the task on the host before each call."""
    compiled = jax.jit(lambda self, task: init(self, in_working_precision(task)))

    @functools.wraps(init)
    def checked(self: Algorithm, task: Any) -> Any:
        if hasattr(task, "task"):
            raise ValueError("task is a whole problem, which a learner may not see; pass its .task")
        self.check(task)
        if self.needs_planned_episodes(task) and getattr(self, "planned_episodes", None) is None:
            raise ValueError(
                f"{type(self).__name__} needs to know how many episodes it will play; pass planned_episodes="
            )
        if is_concrete(task):  # the simulator, which traces this, has checked for itself
            size = WORKING_COPIES * size_in_bytes(compiled.eval_shape(self, task))
            memory.require(size, f"running {type(self).__name__} on this task", "use a smaller one")
        return compiled(self, task)

    return checked  # type: ignore[return-value]


def checked_update(update: Method) -> Method:
    """Compile an `update` method, and check the trajectory on the host before each call."""
    compiled = jax.jit(lambda self, task, state, seen: update(self.unpacked(), task.unpacked(), state, seen))

    @functools.wraps(update)
    def checked(self: Algorithm, task: Any, state: Any, trajectory: Trajectory) -> Any:
        return compiled(packed(self), packed(task), state, checked_trajectory(task, trajectory))

    return checked  # type: ignore[return-value]
