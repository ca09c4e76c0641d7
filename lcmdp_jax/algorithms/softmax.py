"""The family that plays a softmax of estimated action values: OPSE, BernsteinOPSE and Ghosh et al.

A member says how one step is backed up. The estimator, the backward pass and the search are shared.
"""

from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from lcmdp_jax._xla.packing import Packed, packed
from lcmdp_jax.algorithms.base import BuiltIn, checked_init, plan_by_attempts
from lcmdp_jax.algorithms.decisions import certified_or_safe, claiming
from lcmdp_jax.core.horizon import Step, backward
from lcmdp_jax.core.numerics import pick
from lcmdp_jax.core.pytree import Frozen, static
from lcmdp_jax.estimators import Estimator, Replay, Ridge, Stage, empty_estimator
from lcmdp_jax.estimators.replay import ReplayStage
from lcmdp_jax.planning.dual import DualSteps
from lcmdp_jax.planning.search import Goal, Search, Trial, WarmStart
from lcmdp_jax.problems.constraint import Constraint
from lcmdp_jax.problems.functional import FunctionTask
from lcmdp_jax.problems.records import Decision, Trajectory
from lcmdp_jax.problems.trajectories import checked_trajectory


class Values(NamedTuple):
    """One entry for each of the value functions, or for each of their regressions."""

    reward: Any
    safety: Any  # with a leading axis for M constraints
    dagger: Any = None  # OPSE's compensation for its pessimism


class LearnerState(NamedTuple):
    estimator: Estimator
    search: Any
    episode: Array  # how many have been played


class SoftmaxLearner(BuiltIn):
    """Shared settings.

    Attributes:
        kappa: The temperature of the softmax. It costs up to `kappa H ln A` of reward in every episode.
        lambda_max: The greatest multiplier.
        search: `WarmStart()` by default, or `DualSteps()` with several constraints.
        planned_episodes: How many episodes to store, for a problem given by functions.
    """

    kappa: Any = None
    lambda_max: Any = None
    search: Search | None = None
    planned_episodes: int | None = static(default=None)

    positive: ClassVar[tuple[str, ...]] = ("kappa", "lambda_max")
    needs_listed_states = False

    def backup(self, stage: Stage, fits: Values, multiplier: Array) -> tuple[Float[Array, "S A"], Values]:
        """Return one step's policy and values, given the regressions of the next step's values."""
        raise NotImplementedError

    def regress(self, stage: Stage, following: Values) -> Values:
        """Summarise the next step's values, in a size that does not depend on how many states there are."""
        # The prior pulls towards zero, so safety is measured from its least value, as the paper's utility is. A height
        # can dwarf a small budget, and is therefore rounded down.
        height = following.safety - stage.least_to_come(following.safety)
        height *= 1 - 8 * jnp.finfo(height.dtype).eps
        return jax.tree.map(stage.fit, following._replace(safety=height))

    def backward_pass(self, task: Any, estimator: Estimator, multiplier: Any) -> Trial:
        """Return the policy for one multiplier, and the learner's own figure for its utility."""
        multiplier = jnp.broadcast_to(jnp.asarray(multiplier, float), task.constraint.shape)
        policy, safety = self.resolve(task).policy_and_safety(task, estimator, multiplier)
        return Trial(multiplier, policy, task.constraint.totals(safety)[0])

    def policy_and_safety(self, task: Any, estimator: Estimator, multiplier: Array) -> tuple[Any, Array]:
        """The backward pass of a learner whose constants are resolved."""
        learner, constraint = self, task.constraint
        if constraint.count > 1:
            # Meeting several constraints at once takes a mixture of actions, which a cold softmax gives only for
            # multipliers that are exact to within its temperature.
            learner = learner.replace(kappa=learner.kappa * (1 + (multiplier * _grain(constraint)).sum()))

        def backup(step: Step, following: Values) -> tuple[Values, Any]:
            stage = estimator.at(task, step)
            fits = learner.regress(stage, following)
            policy, values = learner.backup(stage, fits, multiplier)
            return values, policy if task.is_listed else fits

        terminal = Values(jnp.zeros(1), jnp.zeros((*constraint.shape, 1)), jnp.zeros(1))
        values, policy = backward(backup, task.horizon, learner.kept(terminal), task.start)
        if isinstance(estimator, Replay):
            ridge = estimator.ridge._replace(mu=None)
            policy = WeightPolicy(learner=learner, task=task, ridge=ridge, fits=policy, multiplier=multiplier)
        return policy, task.at_start(values.safety)

    def in_episode(self, played: Array) -> Self:
        """Return the settings that hold after this many episodes."""
        return self

    def kept(self, values: Values) -> Values:
        """Drop the value functions that this learner does not keep."""
        return values._replace(dagger=None)

    def searcher(self, task: Any) -> Search:
        return self.search or (DualSteps() if task.constraint.count > 1 else WarmStart())

    def check(self, task: Any) -> None:
        super().check(task)
        search = self.searcher(task)
        self.require(isinstance(search, Search), f"a search such as WarmStart(), but search is {search!r}")
        self.require(task.constraint.count == 1 or search.several, "search=DualSteps() for several constraints")

    def needs_planned_episodes(self, task: Any) -> bool:
        return not task.is_listed

    @checked_init
    def init(self, task: Any) -> LearnerState:
        estimator = empty_estimator(task, self.learns_payoffs, None if task.is_listed else self.planned_episodes)
        return LearnerState(estimator, self.searcher(task).init(task.constraint.limit), jnp.int32(0))

    def attempt(self, task: Any, state: LearnerState) -> tuple[Decision, LearnerState, Array]:
        learner = self.resolve(task).in_episode(state.episode)
        unit, target = task.constraint.unit, task.constraint.target(task.slack)

        # Searches see safety in units of the greatest payoff, so their constants suit a cost of any size.
        def evaluate(scaled: Array) -> Trial:
            scaled = jnp.broadcast_to(scaled, unit.shape)
            policy, safety = learner.policy_and_safety(task, state.estimator, scaled / unit)
            return Trial(scaled, policy, safety / unit)

        goal = Goal(target / unit, learner.lambda_max * unit.max(), state.episode, _grain(task.constraint) / unit)
        trial, search, done = learner.searcher(task).attempt(evaluate, goal, state.search)
        multiplier, safety = trial.multiplier / unit, trial.utility * unit
        if self.promises_safety:
            decision = certified_or_safe(task, (safety >= target).all(), trial.policy, multiplier, safety)
        else:
            decision = claiming(task, safety, Decision(trial.policy, multiplier, jnp.bool(False)))
        return decision, state._replace(search=search), done & jnp.isfinite(safety).all()

    # Every array that crosses `jax.jit` costs a manual loop a microsecond or two, so these pass only what changes.
    def plan(self, task: Any, state: LearnerState) -> tuple[Decision, LearnerState]:
        decision, search = _decide(packed(self), packed(task), state)
        return decision, LearnerState(state.estimator, search, state.episode)

    def update(self, task: Any, state: LearnerState, trajectory: Trajectory) -> LearnerState:
        estimator, episode = _learn(packed(task), state.estimator, state.episode, checked_trajectory(task, trajectory))
        return LearnerState(estimator, state.search, episode)


def _grain(constraint: Constraint) -> Array:
    """Return the size of the changes in safety that matter: a payoff's, unless the limit is far smaller."""
    return jnp.where(constraint.bound == 0, constraint.unit, jnp.minimum(constraint.unit, 16 * abs(constraint.bound)))


@jax.jit
def _decide(learner: Packed, task: Packed, state: LearnerState) -> tuple[Decision, Any]:
    decision, state = plan_by_attempts(learner, task, state)
    return decision, state.search


@jax.jit
def _learn(task: Packed, estimator: Estimator, episode: Array, trajectory: Trajectory) -> tuple[Estimator, Array]:
    return estimator.update(task.unpacked(), trajectory), episode + 1


class WeightPolicy(Frozen):
    """A policy `(step, state) -> [A]` for any state, held in O(H d^2) numbers."""

    learner: SoftmaxLearner
    task: FunctionTask
    ridge: Ridge
    fits: Values
    multiplier: Array

    def __call__(self, step: int | Array, state: Any) -> Float[Array, " A"]:
        index = jnp.asarray(step, jnp.int32)
        rows = self.task.rows(index, jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], state))
        stage = ReplayStage(**self.ridge.stage_fields(self.task, Step(index, self.task.horizon), *rows))
        fits = jax.tree.map(lambda fit: pick(fit, index), self.fits)
        return self.learner.backup(stage, fits, self.multiplier)[0][0]
