"""NCS-LSVI, for a limit on the cost of every action taken (Roknilamouki et al., arXiv 2502.18655)."""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from lcmdp_jax.algorithms.base import BuiltIn, checked_init, checked_update
from lcmdp_jax.core.horizon import Step, backward
from lcmdp_jax.core.numerics import Compensated, indicator
from lcmdp_jax.core.products import inner
from lcmdp_jax.estimators import Gram, Ridge
from lcmdp_jax.estimators.ridge import refit
from lcmdp_jax.problems.assumptions import check_anchored_costs
from lcmdp_jax.problems.records import Decision, Trajectory
from lcmdp_jax.problems.task import Task


class NCSState(NamedTuple):
    ridge: Ridge  # of the rewards and the next values
    cost_gram: Gram  # of the offsets from the safe action
    cost_weights: Compensated  # [H, d, 1]
    episode: Array


class NCSLSVI(BuiltIn):
    """Least-squares value iteration over the actions whose cost is certified to be within the step limit.

    The safe policy must take, in each state, one action of cost 0. Reward and cost are learned from noisy observations.

    Attributes:
        beta1: The bonus on the value.
        beta2: The confidence width on the cost: by default the published one, on which safety rests.
        exploration: The scale on the published bonus for widening the allowed set, `(2 H / limit) beta2 |x|`.
        warmup: How many episodes to spend first on uniform actions close enough to the safe one to need no data.
    """

    beta1: Any = None
    beta2: Any = None
    exploration: Any = 0.05
    warmup: Any = 0.0
    delta: Any = 1e-5
    planned_episodes: int | None = None

    promises_safety = True
    learns_payoffs = True

    def attempt(self, task: Task, state: NCSState) -> tuple[Decision, NCSState, Array]:
        learner = self.resolve(task)
        gain = learner.exploration * 2 * task.horizon / task.step_limit

        def backup(step: Step, following: Array) -> tuple[Array, Array]:
            stage, offsets = state.ridge.at(task, step), _offsets(task, step)
            doubt = learner.beta2 * jax.tree.map(step.take_step, state.cost_gram).bonus(offsets)
            allowed = inner(step.take_step(state.cost_weights.value)[:, 0], offsets) + doubt <= task.step_limit
            q = stage.reward + stage.predict(stage.fit(following)) + learner.beta1 * stage.bonus + gain * doubt
            q = jnp.where(allowed, q, -jnp.inf)
            greedy = indicator(q.argmax(-1), (task.actions,))
            near = jnp.square(offsets).sum(-1) * task.dim <= task.ridge * task.step_limit**2
            weights = jnp.where(state.episode < learner.warmup, near, greedy).astype(float)
            return jnp.minimum(q.max(-1), task.horizon), weights / weights.sum(-1, keepdims=True)

        values, policy = backward(backup, task.horizon, jnp.zeros(1), task.start)
        return Decision(policy), state, jnp.isfinite(task.at_start(values))

    def resolve(self, task: Task) -> Self:
        resolved = self.derive(beta1=task.horizon / 4)
        if self.beta2 is not None:
            return resolved
        log = jnp.log((2 + 2.0 * self.planned * task.horizon) / self.delta)
        return resolved.derive(beta2=task.noise * jnp.sqrt(task.dim * log) + math.sqrt(task.dim))

    def check(self, task: Any) -> None:
        self.require(task.step_limit is not None, "a problem with a step_limit; for a limit on the total, use OPSE")
        self.require(task.features is not None, "features that lead gradually away from the safe action, not a table")

    def check_assumptions(self, cmdp: Any) -> None:
        check_anchored_costs(cmdp)

    def needs_planned_episodes(self, task: Any) -> bool:
        return self.beta2 is None

    @checked_init
    def init(self, task: Task) -> NCSState:
        gram = Gram.empty(task.dim, task.ridge, task.horizon)
        weights = Compensated.starting_at(jnp.zeros((task.horizon, task.dim, 1)))
        return NCSState(Ridge.empty(task, task.states, learn_payoffs=True), gram, weights, jnp.int32(0))

    @checked_update
    def update(self, task: Task, state: NCSState, trajectory: Trajectory) -> NCSState:
        ridge, states = state.ridge.update(task, trajectory), trajectory.states[:-1]
        anchors = task.safe_policy[jnp.arange(task.horizon), states].argmax(-1)
        offsets = task.features[states, trajectory.actions] - task.features[states, anchors]
        gram, gains = jax.vmap(Gram.add)(state.cost_gram, offsets)
        weights = jax.vmap(refit)(state.cost_weights, gains, offsets, 1 - trajectory.utilities[:, None])
        return NCSState(ridge, gram, weights, state.episode + 1)


def _offsets(task: Task, step: Step) -> Float[Array, "S A d"]:
    """Return each action's features less those of the safe action."""
    features = step.take_states(task.features)
    return features - (step.take_step_and_states(task.safe_policy)[..., None] * features).sum(1, keepdims=True)
