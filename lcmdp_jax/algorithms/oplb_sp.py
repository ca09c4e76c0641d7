"""OPLB-SP, for constrained linear bandits (Kitamura et al., arXiv 2502.10138, Algorithm 1)."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from lcmdp_jax.algorithms.base import BuiltIn, checked_init, checked_update
from lcmdp_jax.algorithms.extended import decide
from lcmdp_jax.algorithms.scales import Scales
from lcmdp_jax.core.horizon import Step
from lcmdp_jax.core.products import mean_under
from lcmdp_jax.core.pytree import static
from lcmdp_jax.estimators import Estimator, empty_estimator
from lcmdp_jax.planning import vertices
from lcmdp_jax.problems.assumptions import check_linear_payoffs
from lcmdp_jax.problems.records import Decision, Trajectory
from lcmdp_jax.problems.task import Task


class OPLBSP(BuiltIn):
    """Estimate reward and utility by ridge regression, and play the safe policy until its own bonus is small.

    Attributes:
        c_u: The penalty on utility: `B sqrt(ridge) + noise sqrt(d ln(4 K / delta))` by default.
        c_r: The bonus on reward: `2 c_u` by default, and the paper's `c_u (1 + 2 B / slack)` if `published`.
        norm_bound: B, a bound on the norm of the coefficients: `sqrt(d / ridge)` by default.
    """

    c_r: Any = None
    c_u: Any = None
    norm_bound: Any = None
    published: bool = static(default=False)
    delta: Any = 1e-5
    planned_episodes: int | None = None

    promises_safety = True
    learns_payoffs = True

    def attempt(self, task: Task, state: Estimator) -> tuple[Decision, Estimator, Array]:
        learner, stage = self.resolve(task), state.at(task, Step(0, 1))  # type: ignore[arg-type]
        reward = stage.reward + learner.c_r * stage.bonus
        penalty = learner.c_u * task.constraint.utility_unit.reshape(()) * stage.bonus
        safety = stage.safety.reshape(reward.shape) - penalty

        def mean(policy: Array, table: Array) -> Array:
            return task.at_start(mean_under(policy, table))

        def furthest(weights: tuple[Array, Array]) -> vertices.Vertex:
            policy = vertices.greedy(reward, safety, weights)
            return vertices.Vertex(mean(policy, reward), mean(policy, safety), policy)

        edge = vertices.find_edge(furthest, task.constraint.target(task.slack).reshape(()))
        policy = edge.mean(lambda vertex: vertex.plan)
        confident = mean(task.safe_policy[0], penalty) <= task.slack.reshape(()) / 2
        decision, done = decide(task, policy[None], edge, confident)
        return decision, state, done

    def resolve(self, task: Task) -> Self:
        resolved = self.derive(norm_bound=jnp.sqrt(task.dim / task.ridge))
        if self.c_u is None:
            width = jnp.sqrt(task.dim * jnp.log(4.0 * self.planned / self.delta))
            resolved = resolved.derive(c_u=resolved.norm_bound * jnp.sqrt(task.ridge) + task.noise * width)
        scales = Scales.from_task(task, hidden=True)
        ratio = 1 + 2 * resolved.norm_bound * scales.unit / scales.slack if self.published else 2
        return resolved.derive(c_r=ratio * resolved.c_u)

    def check(self, task: Any) -> None:
        super().check(task)
        self.require(task.horizon == 1, f"a bandit, with horizon 1, but the horizon is {task.horizon}; use OPSE")
        self.require(task.constraint.count == 1, "a single constraint")

    def check_assumptions(self, cmdp: Any) -> None:
        check_linear_payoffs(cmdp, self.norm_bound)

    def needs_planned_episodes(self, task: Any) -> bool:
        return self.c_u is None

    @checked_init
    def init(self, task: Task) -> Estimator:
        return empty_estimator(task, learn_payoffs=True)

    @checked_update
    def update(self, task: Task, state: Estimator, trajectory: Trajectory) -> Estimator:
        return state.update(task, trajectory)  # type: ignore[arg-type]
