"""Learners that are not subclasses of `Algorithm`."""

from typing import Any

import jax

from lcmdp_jax.contract.algorithm import Algorithm
from lcmdp_jax.contract.preparation import with_key
from lcmdp_jax.core.settings import part
from lcmdp_jax.problems.protocols import AnyTask
from lcmdp_jax.problems.records import Decision, Trajectory


def _has_the_methods(candidate: Any) -> bool:
    return all(callable(getattr(candidate, name, None)) for name in ("init", "plan", "update"))


class Adapter(Algorithm[AnyTask, Any]):
    """Any object with `init`, `plan` and `update`. One that is not a pytree is compiled anew for each call."""

    traced: Any = part("a learner", _has_the_methods)
    fixed: Any = part("a function that returns a learner", callable, static=True)

    @property
    def inner(self) -> Any:
        return self.fixed() if self.traced is None else self.traced

    def init(self, task: AnyTask) -> Any:
        return self.inner.init(task)

    def plan(self, task: AnyTask, state: Any) -> tuple[Decision, Any]:
        return self.inner.plan(task, state)

    def update(self, task: AnyTask, state: Any, trajectory: Trajectory) -> Any:
        return self.inner.update(task, state, trajectory)


def as_algorithm(candidate: Any) -> Algorithm:
    """Return a learner that is ready to be given a run's key."""
    if isinstance(candidate, Algorithm):
        return with_key(candidate, None)
    if isinstance(candidate, type):
        raise ValueError(f"algorithm is the class {candidate.__name__}; pass an instance: {candidate.__name__}()")
    if not _has_the_methods(candidate):
        raise ValueError(
            f"algorithm is {type(candidate).__name__}; pass one with init, plan and update, such as OPSE()"
        )
    # The object may be unhashable, or may have changed since it was last compiled. A new function is neither.
    return Adapter(fixed=lambda: candidate) if jax.tree_util.all_leaves([candidate]) else Adapter(traced=candidate)
