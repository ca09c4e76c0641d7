"""Policies that never learn."""

from lcmdp_jax.algorithms.decisions import claiming
from lcmdp_jax.contract.algorithm import Algorithm
from lcmdp_jax.problems.protocols import AnyTask
from lcmdp_jax.problems.records import Decision, Trajectory


class FixedPolicy(Algorithm[AnyTask, tuple[()]]):
    def init(self, task: AnyTask) -> tuple[()]:
        return ()

    def update(self, task: AnyTask, state: tuple[()], trajectory: Trajectory) -> tuple[()]:
        return state


class Uniform(FixedPolicy):
    """Take every action with the same probability."""

    def plan(self, task: AnyTask, state: tuple[()]) -> tuple[Decision, tuple[()]]:
        return Decision(task.uniform_policy()), state


class AlwaysSafe(FixedPolicy):
    """Play the safe policy in every episode."""

    promises_safety = True

    def plan(self, task: AnyTask, state: tuple[()]) -> tuple[Decision, tuple[()]]:
        decision = Decision(task.safe_policy, used_safe_policy=True)
        return claiming(task, task.constraint.bound + task.slack, decision), state
