"""Ridge regression on general features, by recursive least squares.

In float32, `inverse_gram @ sums` magnifies the rounding of sums that grow without bound. Here the coefficients are
corrected by each sample's residual, so their errors fade instead of adding up.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from lcmdp_jax.core.horizon import Step, as_step, forward
from lcmdp_jax.core.numerics import Compensated, entry, indicator
from lcmdp_jax.core.products import apply_weights, inner, weighted_sum
from lcmdp_jax.estimators.gram import BonusTable, Gram
from lcmdp_jax.estimators.stage import Stage, known_of, observed_payoffs, split_payoffs
from lcmdp_jax.problems.protocols import AnyTask
from lcmdp_jax.problems.records import Trajectory
from lcmdp_jax.problems.task import Task, start_distribution

_FEWEST_FEATURES_FOR_TABLE = 7  # with fewer, computing every bonus afresh is as fast


def refit(coefficients: Compensated, gain: Array, features: Array, targets: Array) -> Compensated:
    """Correct ridge coefficients `[d, T]` for one more sample with targets `[T]`, given the gain from `Gram.add`."""
    return coefficients.add(jnp.outer(gain, targets - weighted_sum(features, coefficients.value)))


class RidgeStage(Stage):
    features: Float[Array, "S A d"]
    mu: Any  # [d, S]; None at the last step
    reachable: Any = True  # [S, 1]: where samples can have come from

    def fit(self, values: Array) -> Array:
        if self.mu is None:
            return jnp.zeros((*values.shape[:-1], self.features.shape[-1]))
        return inner(values, self.mu)

    def predict(self, fit: Array) -> Array:
        return jnp.zeros((*fit.shape[:-1], 1, 1)) if self.step.is_last else apply_weights(fit, self.features)

    def noise(self, variance: Array) -> Array:
        # Every sample of the step enters every estimate, so the variance at one state and action says too little.
        return jnp.where(self.reachable, variance, 0).max((-2, -1), keepdims=True)

    def variance_growth(self, mean: Array, variance: Array, span: Array) -> Array:
        # A sample's weight may be negative, so a surprise in either direction can lower the truth.
        return span


class Ridge(NamedTuple):
    """A Gram matrix for each step, and the estimate of `mu`, so that `P V` is `features @ (mu @ V)`.

    Where the steps are pooled, there is one of each, which serves for all.
    """

    gram: Gram  # with a leading step axis
    mu: Any  # Compensated [H - 1, d, S]
    episodes: Any
    payoffs: Compensated | None = None  # [H, d, 1 + M], if payoffs are being learned
    bonuses: BonusTable | None = None

    @classmethod
    def empty(cls, task: AnyTask, outcomes: int, learn_payoffs: bool = False, pool_steps: bool = False) -> Self:
        steps, arrivals = (1, 1) if pool_steps else (task.horizon, task.depth - 1)
        mu = Compensated.starting_at(jnp.zeros((arrivals, task.dim, outcomes)))
        payoffs = Compensated.starting_at(jnp.zeros((steps, task.dim, 1 + task.constraint.count)))
        gram, bonuses = Gram.empty(task.dim, task.ridge, steps), None
        if isinstance(task, Task) and task.dim >= _FEWEST_FEATURES_FOR_TABLE:
            bonuses = BonusTable.empty(task.features, task.ridge, steps)
        return cls(gram, mu, jnp.int32(0), payoffs if learn_payoffs else None, bonuses)

    def update(self, task: Task, trajectory: Trajectory) -> Self:
        features = jax.vmap(entry, (None, 0, 0))(task.features, trajectory.states[:-1], trajectory.actions)
        if not self._is_pooled(task):
            return self.add(task, features, trajectory.states[1 : 1 + len(self.mu.value)], trajectory)

        def add_step(step: Step, ridge: Self) -> tuple[Self, None]:
            sample = step.take_step(features)[None], step.take_step(trajectory.states[1:])[None]
            return ridge.add(task, *sample, trajectory), None

        return forward(add_step, task.horizon, self)[0]._replace(episodes=self.episodes + 1)

    def _is_pooled(self, task: AnyTask) -> bool:
        return len(self.gram.reach) < task.horizon

    def add(self, task: Any, features: Float[Array, "H d"], outcomes: Array, trajectory: Trajectory) -> Self:
        """Add a sample to each step. `outcomes` are the columns of `mu` at which the first ones arrived."""
        gram, solved, growth = jax.vmap(Gram.rank_one_update)(self.gram, features)
        gains, moved = solved / growth[:, None], len(outcomes)
        mu = jax.vmap(refit)(self.mu, gains[:moved], features[:moved], indicator(outcomes, self.mu.value.shape[-1:]))
        payoffs = self.payoffs and jax.vmap(refit)(self.payoffs, gains, features, observed_payoffs(task, trajectory))
        bonuses = self.bonuses and self.bonuses.after(self.gram, solved, growth, task.features)
        return type(self)(gram, mu, self.episodes + 1, payoffs, bonuses)

    def at(self, task: Task, step: Step | int) -> RidgeStage:
        step, is_pooled = as_step(step, task.horizon, task.depth), self._is_pooled(task)
        if is_pooled:  # the first step's estimates then rest on samples from every state, so all their variances count
            step = step._replace(only_state=None)
        known = (None, None) if self.payoffs is not None else task.known_payoffs(step)
        fields = self.stage_fields(task, step, step.take_states(task.features), *known)
        if step.is_first and step.only_state is None and not is_pooled:
            fields["reachable"] = start_distribution(task.initial_state, task.states)[:, None] > 0
        return RidgeStage(**fields)

    def stage_fields(self, task: AnyTask, step: Step, features: Array, reward: Any, safety: Any) -> dict[str, Any]:
        gram = jax.tree.map(step.take_step, self.gram)
        if self.payoffs is not None:
            reward, safety = split_payoffs(task, apply_weights(step.take_step(self.payoffs.value).T, features), step)
        return known_of(task, step) | {
            "reward": reward,
            "safety": safety,
            "bonus": gram.bonus(features)
            if self.bonuses is None
            else jnp.sqrt(step.take_step_and_states(self.bonuses.squares)),
            "leverage": gram.leverage(features),
            "features": features,
            "mu": None if step.is_last or self.mu is None else step.take_step(self.mu.value),
        }
