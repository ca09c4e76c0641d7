"""OPLB-SP, for constrained linear bandits (Kitamura et al., arXiv 2502.10138, Algorithm 1)."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from lcmdp_jax.algorithms import needs
from lcmdp_jax.algorithms.decisions import feasible_or_safe
from lcmdp_jax.algorithms.scales import Scales, relative_noise
from lcmdp_jax.contract.algorithm import Algorithm
from lcmdp_jax.core.products import mean_under
from lcmdp_jax.core.settings import Setting, episode_count, flag, setting
from lcmdp_jax.estimators import Estimator, empty_estimator
from lcmdp_jax.planning import vertices
from lcmdp_jax.problems.assumptions import check_linear_payoffs
from lcmdp_jax.problems.protocols import AnyTask
from lcmdp_jax.problems.records import Decision, Trajectory
from lcmdp_jax.problems.task import Task


class OPLBSP(Algorithm[Task, Estimator[Task]]):
    """Estimate reward and utility by ridge regression, and play the safe policy until its own bonus is small.

    Attributes:
        c_u: The penalty on utility: `B sqrt(ridge) + noise sqrt(d ln(4 K / delta))` by default.
        c_r: The bonus on reward: `2 c_u` by default, and the paper's `c_u (1 + 2 B / slack)` if `published`.
        norm_bound: B, a bound on the norm of the coefficients: `sqrt(d / ridge)` by default.
    """

    c_r: Setting = setting(at_least=0)
    c_u: Setting = setting(at_least=0)
    norm_bound: Setting = setting(at_least=0)
    published: bool = flag()
    delta: Setting = setting(1e-5, above=0, below=1)
    planned_episodes: Setting = episode_count(lambda self, _: self.c_u is None)

    promises_safety = True

    def init(self, task: Task) -> Estimator[Task]:
        return empty_estimator(task, learn_payoffs=True)

    def plan(self, task: Task, state: Estimator[Task]) -> tuple[Decision, Estimator[Task]]:
        stage = state.at(task, 0)
        reward = stage.reward + self.c_r * stage.bonus
        penalty = self.c_u * task.constraint.utility_unit.reshape(()) * stage.bonus
        safety = stage.safety.reshape(reward.shape) - penalty

        def mean(policy: Array, table: Array) -> Array:
            return task.at_start(mean_under(policy, table))

        def furthest(weights: tuple[Array, Array]) -> vertices.Vertex:
            policy = vertices.greedy(reward, safety, weights, stage.available)
            return vertices.Vertex(mean(policy, reward), mean(policy, safety), policy)

        edge = vertices.find_edge(furthest, task.constraint.target(task.slack).reshape(()))
        policy = edge.mean(lambda vertex: vertex.plan)
        confident = task.constraint.kind == "none" or mean(task.safe_policy[0], penalty) <= task.slack.reshape(()) / 2
        return feasible_or_safe(task, policy[None], edge, confident), state

    def update(self, task: Task, state: Estimator[Task], trajectory: Trajectory) -> Estimator[Task]:
        return state.update(task, trajectory)

    def resolve(self, task: Task) -> Self:
        resolved = self.with_defaults(norm_bound=jnp.sqrt(task.dim / task.ridge))
        if self.c_u is None:
            width = jnp.sqrt(task.dim * jnp.log(4.0 * self.planned_episodes / self.delta))
            resolved = resolved.with_defaults(
                c_u=resolved.norm_bound * jnp.sqrt(task.ridge) + relative_noise(task) * width
            )
        scales = Scales.from_task(task, hidden=True)
        ratio = 1 + 2 * resolved.norm_bound * scales.unit / scales.slack if self.published else 2
        return resolved.with_defaults(c_r=ratio * resolved.c_u)

    def check(self, task: AnyTask) -> None:
        bandit = needs.Need(
            lambda task: task.depth == 1,
            f"a bandit, with horizon 1 and no terminal payoff, but the horizon is {task.horizon}; use OPSE",
        )
        needs.require(self, task, needs.LISTED_STATES, needs.LIMIT_ON_TOTAL, bandit, needs.ONE_CONSTRAINT)

    def assumptions(self) -> Sequence[Callable[[Any], None]]:
        return [lambda cmdp: check_linear_payoffs(cmdp, self.norm_bound)]
