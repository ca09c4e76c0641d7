"""What happens when a learner's `init`, `plan` or `update` is called.

A class holds only equations. Each is wrapped here, once, so that a caller gets it checked, resolved and compiled. The
simulator takes the equations from the same wrappers, so it cannot play other code than a manual loop does.
"""

import contextvars
import functools
import inspect
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from lcmdp_jax._xla.compiler import kept_in_loop
from lcmdp_jax._xla.packing import Changes, Packed, packed
from lcmdp_jax._xla.tiles import WORKING_COPIES, size_in_bytes
from lcmdp_jax.contract.preparation import check_task, lacks_planned_episodes, resolved, with_key
from lcmdp_jax.core import memory
from lcmdp_jax.core.pytree import in_working_precision, is_concrete
from lcmdp_jax.core.random import learner_key, run_key
from lcmdp_jax.problems.protocols import AnyTask
from lcmdp_jax.problems.records import Decision, Trajectory

if TYPE_CHECKING:
    from lcmdp_jax.contract.algorithm import Algorithm

MOST_ATTEMPTS = 256  # in one episode; only a search that has met a NaN needs more

Attempt = tuple[Decision, Any, Any]

# The learner whose equations are being traced. A call from within them is traced in place: a nested `jax.jit` would
# remember code that has since been edited.
_running: contextvars.ContextVar[Any] = contextvars.ContextVar("running", default=None)


def compile_methods(cls: type) -> None:
    """Wrap the methods of a new class of learner. Of `plan` and `attempt`, the one defined last is its plan."""
    latest = next(vars(each) for each in cls.__mro__ if vars(each).keys() & {"plan", "attempt"})
    if "plan" not in latest:
        cls.plan = _Plan(plan)  # type: ignore[attr-defined]
    for name, wrapper in (("init", _Init), ("plan", _Plan), ("update", _Update)):
        if not isinstance(method := inspect.getattr_static(cls, name), _Method):
            setattr(cls, name, wrapper(method))


def plan(self: Any, task: AnyTask, state: Any) -> Any:
    """Decide what to play next, by repeating `attempt` until it is done. Return the decision and the new state."""
    return self.attempt(task, state)


def init(learner: "Algorithm", task: AnyTask) -> Any:
    """Trace the `init` of a learner that is resolved and has its key. `attempt` and `update` do likewise."""
    return _trace(inspect.getattr_static(learner, "init"), learner, task)


def attempt(learner: "Algorithm", task: AnyTask, state: Any) -> Attempt:
    """A plan that is no search is done in one attempt."""
    return _as_attempt(_trace(inspect.getattr_static(learner, "plan"), learner, task, state))


def update(learner: "Algorithm", task: AnyTask, state: Any, trajectory: Trajectory) -> Any:
    return _trace(inspect.getattr_static(learner, "update"), learner, task, state, trajectory)


def whole_plan(learner: "Algorithm", task: AnyTask, state: Any) -> tuple[Decision, Any]:
    return _until_done(functools.partial(attempt, learner, task), state)


def _trace(method: Any, learner: "Algorithm", *arguments: Any) -> Any:
    equations = method.__wrapped__ if isinstance(method, _Method) else method
    token = _running.set(learner)
    try:
        return equations.__get__(learner, type(learner))(*arguments)
    finally:
        _running.reset(token)


def _as_attempt(result: Any) -> Attempt:
    if not isinstance(result, tuple) or len(result) not in (2, 3) or not isinstance(result[0], Decision):
        raise ValueError("plan must return (Decision(policy), state), and attempt (Decision(policy), state, done)")
    return result if len(result) == 3 else (result[0], result[1], True)


def _until_done(once: Callable[[Any], Attempt], state: Any) -> tuple[Decision, Any]:
    """Repeat an attempt until it is done. If it never is, the certified values are NaN."""

    def again(loop: tuple[Any, Any, Any, Array]) -> tuple[Decision, Any, Array, Array]:
        decision, state, done = once(loop[1])
        decision = decision._replace(
            certified_utility=jnp.where(done, decision.certified_utility, jnp.nan),
            certified_cost=jnp.where(done, decision.certified_cost, jnp.nan),
        )
        return decision, state, jnp.asarray(done), loop[3] + 1

    first = (None, state, jnp.bool(False), jnp.int32(0))
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(again, first)[0])
    return lax.while_loop(lambda loop: ~loop[2] & (loop[3] < MOST_ATTEMPTS), again, (blank, *first[1:]))[:2]


def _ready(learner: "Algorithm", task: AnyTask) -> "Algorithm":
    """Resolve a learner, unless it is calling a method of its own. Without a key, it gets that of seed 0."""
    if learner is _running.get():
        return learner
    return resolved(with_key(learner, learner_key(run_key(0))) if learner.key is None else learner, task)


def _unpacked(learner: Packed, task: Packed) -> tuple["Algorithm", AnyTask]:
    return in_working_precision((learner.unpacked(), task.unpacked()))


class _Method:
    """A method that keeps its equations in `__wrapped__`."""

    __wrapped__: Any

    def __init__(self, equations: Callable[..., Any]) -> None:
        functools.update_wrapper(self, equations, updated=())  # type: ignore[arg-type]

    def __get__(self, learner: Any, owner: type | None = None) -> Any:
        return self if learner is None else types.MethodType(self, learner)  # type: ignore[arg-type]

    def in_place(self, learner: "Algorithm", task: AnyTask, *arguments: Any) -> Any:
        return _trace(self, _ready(learner, task), task, *arguments)


class _Init(_Method):
    def __call__(self, learner: "Algorithm", task: AnyTask) -> Any:
        name = type(learner).__name__
        if hasattr(task, "task"):
            raise ValueError("task is a whole problem, which a learner may not see; pass its .task")
        if learner is not _running.get():
            check_task(learner, task)
        if lacks_planned_episodes(learner, task):
            raise ValueError(f"{name} needs to know how many episodes it will play; pass planned_episodes=")
        if _running.get() is not None:
            return self.in_place(learner, task)
        if is_concrete(task):
            size = WORKING_COPIES * size_in_bytes(_compiled_init.eval_shape(self, packed(learner), packed(task)))
            memory.require(size, f"running {name} on this task", "use a smaller one")
        return _compiled_init(self, packed(learner), packed(task))


class _Plan(_Method):
    def __call__(self, learner: "Algorithm", task: AnyTask, state: Any) -> tuple[Decision, Any]:
        searches = self.__wrapped__ is plan
        if _running.get() is not None:
            once = functools.partial(self.in_place, learner, task)
            return _until_done(once, state) if searches else once(state)
        arguments = packed(learner), packed(task), state
        # Even a single attempt is fastest in a loop, but `jax.grad` cannot pass through one.
        decision, changes = _compiled_plan(self, searches or is_concrete(arguments), *arguments)
        return decision, changes.applied_to(state)


class _Update(_Method):
    def __call__(self, learner: "Algorithm", task: AnyTask, state: Any, trajectory: Trajectory) -> Any:
        trajectory = task.checked_trajectory(trajectory)
        if _running.get() is not None:
            return self.in_place(learner, task, state, trajectory.completed(task.constraint))
        return _compiled_update(self, packed(learner), packed(task), state, trajectory).applied_to(state)


@functools.partial(jax.jit, static_argnums=0)
def _compiled_init(method: _Method, learner: Packed, task: Packed) -> Any:
    return method.in_place(*_unpacked(learner, task))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled_plan(method: _Method, loops: bool, learner: Packed, task: Packed, state: Any) -> tuple[Decision, Changes]:
    def once(state: Any) -> Attempt:
        *packs, held = kept_in_loop((learner, task, state))
        own, known = _unpacked(*packs)
        decision, changed, done = _as_attempt(method.in_place(own, known, held))
        # The ridge is always positive, but XLA would remove a loop that it knew to turn only once.
        return decision, Changes.between(held, changed).applied_to(state), done & (known.ridge > 0)

    decision, changed = _until_done(once, state) if loops else once(state)[:2]
    return decision, Changes.between(state, changed)


@functools.partial(jax.jit, static_argnums=0)
def _compiled_update(method: _Method, learner: Packed, task: Packed, state: Any, trajectory: Trajectory) -> Changes:
    own, known = _unpacked(learner, task)
    return Changes.between(state, method.in_place(own, known, state, trajectory.completed(known.constraint)))
