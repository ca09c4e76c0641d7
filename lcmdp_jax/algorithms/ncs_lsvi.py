"""NCS-LSVI, for a limit on the cost of every action taken (Roknilamouki et al., arXiv 2502.18655)."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from lcmdp_jax.algorithms import needs
from lcmdp_jax.algorithms.decisions import spoiled_unless_finite
from lcmdp_jax.contract.algorithm import Algorithm
from lcmdp_jax.core.horizon import Step
from lcmdp_jax.core.numerics import Compensated, indicator
from lcmdp_jax.core.products import inner
from lcmdp_jax.core.settings import Setting, episode_count, setting
from lcmdp_jax.estimators import Gram, Ridge
from lcmdp_jax.estimators.ridge import refit
from lcmdp_jax.problems.assumptions import check_anchored_costs
from lcmdp_jax.problems.protocols import AnyTask
from lcmdp_jax.problems.records import Decision, Trajectory
from lcmdp_jax.problems.task import Task

_STEP_LIMIT = needs.Need(
    lambda task: task.constraint.kind == "step_limit", "a problem with a step_limit; for a limit on the total, use OPSE"
)
_FEATURES = needs.Need(
    lambda task: not task.is_table, "features that lead gradually away from the safe action, not a table"
)


class NCSState(NamedTuple):
    ridge: Ridge  # of the rewards and the next values
    cost_gram: Gram  # of the offsets from the safe action
    cost_weights: Compensated  # [H, d, 1]


class NCSLSVI(Algorithm[Task, NCSState]):
    """Least-squares value iteration over the actions whose cost is certified to be within the step limit.

    The safe policy must take, in each state, one action of cost 0. Reward and cost are learned from noisy observations.

    Attributes:
        beta1: The bonus on the value.
        beta2: The confidence width on the cost: by default the published one, on which safety rests.
        exploration: The scale on the published bonus for widening the allowed set, `(2 H / limit) beta2 |x|`.
        warmup: How many episodes to spend first on uniform actions close enough to the safe one to need no data.
    """

    beta1: Setting = setting(at_least=0)
    beta2: Setting = setting(at_least=0)
    exploration: Setting = setting(0.05, at_least=0)
    warmup: Setting = setting(0.0, at_least=0)
    delta: Setting = setting(1e-5, above=0, below=1)
    planned_episodes: Setting = episode_count(lambda self, _: self.beta2 is None)

    promises_safety = True

    def init(self, task: Task) -> NCSState:
        gram = Gram.empty(task.dim, task.ridge, task.horizon)
        weights = Compensated.starting_at(jnp.zeros((task.horizon, task.dim, 1)))
        return NCSState(Ridge.empty(task, task.states, learn_payoffs=True), gram, weights)

    def plan(self, task: Task, state: NCSState) -> tuple[Decision, NCSState]:
        gain = self.exploration * 2 * task.horizon / task.step_limit

        def backup(step: Step, following: Array) -> tuple[Array, Array]:
            stage, offsets = state.ridge.at(task, step), _offsets(task, step)
            doubt = self.beta2 * jax.tree.map(step.take_step, state.cost_gram).bonus(offsets)
            allowed = inner(step.take_step(state.cost_weights.value)[:, 0], offsets) + doubt <= task.step_limit
            q = stage.reward + stage.predict(stage.fit(following)) + self.beta1 * stage.bonus + gain * doubt
            near = jnp.square(offsets).sum(-1) * task.dim <= task.ridge * task.step_limit**2
            if stage.available is not None:
                allowed, near = allowed & stage.available, near & stage.available
            q = jnp.where(allowed, q, -jnp.inf)
            greedy = indicator(q.argmax(-1), (task.actions,))
            weights = jnp.where(state.ridge.episodes < self.warmup, near, greedy).astype(float)
            return jnp.minimum(q.max(-1), task.depth), weights / weights.sum(-1, keepdims=True)

        value, policy = task.backward_from_start(backup, task.terminal_values()[0])
        return spoiled_unless_finite(Decision(policy), value), state

    def update(self, task: Task, state: NCSState, trajectory: Trajectory) -> NCSState:
        ridge, states = state.ridge.update(task, trajectory), trajectory.states[:-1]
        anchors = task.safe_policy[jnp.arange(task.horizon), states].argmax(-1)
        offsets = task.features[states, trajectory.actions] - task.features[states, anchors]
        gram, gains = jax.vmap(Gram.add)(state.cost_gram, offsets)
        weights = jax.vmap(refit)(state.cost_weights, gains, offsets, trajectory.costs[:, None])
        return NCSState(ridge, gram, weights)

    def resolve(self, task: Task) -> Self:
        resolved = self.with_defaults(beta1=task.horizon / 4)
        if self.beta2 is not None:
            return resolved
        log = jnp.log((2 + 2.0 * self.planned_episodes * task.horizon) / self.delta)
        return resolved.with_defaults(beta2=task.noise * jnp.sqrt(task.dim * log) + math.sqrt(task.dim))

    def check(self, task: AnyTask) -> None:
        needs.require(self, task, _STEP_LIMIT, _FEATURES)

    def assumptions(self) -> Sequence[Callable[[Any], None]]:
        return [check_anchored_costs]


def _offsets(task: Task, step: Step) -> Float[Array, "S A d"]:
    """Return each action's features less those of the safe action."""
    features = step.take_states(task.features)
    return features - (step.take_step_and_states(task.safe_policy)[..., None] * features).sum(1, keepdims=True)
