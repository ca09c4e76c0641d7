"""Policies that never learn."""

from typing import Any

from lcmdp_jax.algorithms.base import BuiltIn
from lcmdp_jax.algorithms.decisions import claiming
from lcmdp_jax.problems.records import Decision, Trajectory


class _Fixed(BuiltIn):
    learns = False

    def check(self, task: Any) -> None:
        """A fixed policy suits any task."""

    def init(self, task: Any) -> tuple[()]:
        return ()

    def update(self, task: Any, state: tuple[()], trajectory: Trajectory) -> tuple[()]:
        return state


class Uniform(_Fixed):
    """Take every action with the same probability."""

    def attempt(self, task: Any, state: tuple[()]) -> tuple[Decision, tuple[()], bool]:
        return Decision(task.uniform_policy()), state, True


class AlwaysSafe(_Fixed):
    """Play the safe policy in every episode."""

    promises_safety = True

    def attempt(self, task: Any, state: tuple[()]) -> tuple[Decision, tuple[()], bool]:
        decision = Decision(task.safe_policy, used_safe_policy=True)
        return claiming(task, task.constraint.bound + task.slack, decision), state, True
