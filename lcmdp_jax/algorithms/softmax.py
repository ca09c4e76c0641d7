"""A learner made of three parts: an estimator of `P V`, a backup that ends in a softmax, and a search."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from lcmdp_jax.algorithms import needs
from lcmdp_jax.algorithms.decisions import certified_or_safe
from lcmdp_jax.contract.algorithm import Algorithm
from lcmdp_jax.core.horizon import Step
from lcmdp_jax.core.numerics import pick
from lcmdp_jax.core.pytree import Frozen
from lcmdp_jax.core.settings import Setting, choice, episode_count, part, setting
from lcmdp_jax.estimators import Estimator, Replay, Ridge, Stage, empty_estimator
from lcmdp_jax.estimators.replay import ReplayStage
from lcmdp_jax.planning.dual import DualSteps
from lcmdp_jax.planning.search import Goal, Search, Trial, WarmStart
from lcmdp_jax.problems.constraint import Constraint
from lcmdp_jax.problems.function_task import FunctionTask
from lcmdp_jax.problems.protocols import AnyTask
from lcmdp_jax.problems.records import Decision, Policy, Trajectory


class Values(NamedTuple):
    """One entry for each of the value functions, or for each of their regressions."""

    reward: Any
    safety: Any  # with a leading axis for M constraints
    dagger: Any = None  # OPSE's compensation for its pessimism


class BackwardPass(NamedTuple):
    """The policy of one multiplier, and the learner's own figure for its total from the start."""

    multiplier: Float[Array, "*M"]
    policy: Policy
    utility: Float[Array, "*M"]
    safety: Float[Array, "*M"]  # the same total, in the form that `Constraint` describes


class LearnerState(NamedTuple):
    estimator: Estimator[Any]
    search: Any


class SoftmaxLearner(Algorithm[AnyTask, LearnerState]):
    """A subclass writes `backup`, the equations of one step, and `attempt`, which says what to play.

    Its settings, and the multiplier of a backward pass, refer to the rewards of `Stage`, which lie in [0, 1].

    Attributes:
        kappa: The temperature of the softmax. It costs up to `kappa H ln A` of reward in every episode.
        lambda_max: The greatest multiplier.
        estimator: A function from the task to an empty estimator. By default, the one that suits the task.
        search: `WarmStart()` by default, or `DualSteps()` with several constraints.
        pool_steps: Share the data of all steps, which needs a stationary task. By default, only `BernsteinOPSE`
            does, wherever it can.
        planned_episodes: How many episodes to store, for a problem given by functions.
    """

    kappa: Setting = setting(above=0)
    lambda_max: Setting = setting(above=0)
    estimator: Callable[[Any], Estimator[Any]] | None = part("a function of the task", callable, static=True)
    search: Any = part("a search, such as WarmStart()", lambda search: isinstance(search, Search))
    pool_steps: bool | None = choice()
    planned_episodes: int | None = episode_count(lambda _, task: isinstance(task, FunctionTask), static=True)

    learn_payoffs = False  # a subclass whose backup allows for their error makes this a setting
    pools_by_default = False

    def init(self, task: AnyTask) -> LearnerState:
        if self.estimator is None:
            estimator = empty_estimator(task, self.learn_payoffs, self.planned_episodes, self.pools(task))
        else:
            estimator = self.estimator(task)
        return LearnerState(estimator, self._search(task).init(task.constraint.limit))

    def pools(self, task: AnyTask) -> bool:
        """Whether the steps of this task share their data."""
        return self.pools_by_default and task.stationary if self.pool_steps is None else self.pool_steps

    def update(self, task: AnyTask, state: LearnerState, trajectory: Trajectory) -> LearnerState:
        return state._replace(estimator=state.estimator.update(task, trajectory))

    def regress(self, stage: Stage, following: Values) -> Values:
        """Summarise the next step's values, in a size that does not depend on how many states there are."""
        # The prior pulls towards zero, so safety is measured from its least value, as the paper's utility is. A height
        # can dwarf a small budget, and is therefore rounded down.
        height = following.safety - stage.least_to_come(following.safety)
        height *= 1 - 8 * jnp.finfo(height.dtype).eps
        return jax.tree.map(stage.fit, following._replace(safety=height))

    def backup(self, stage: Stage, fits: Values, multiplier: Array) -> tuple[Float[Array, "S A"], Values]:
        """Return one step's policy and values, given the regressions of the next step's values."""
        raise NotImplementedError(f"{type(self).__name__} must define backup(stage, fits, multiplier)")

    def after_episodes(self, played: Array) -> Self:
        """Return the settings that hold after this many episodes."""
        return self

    def backward_pass(self, task: AnyTask, estimator: Estimator[Any], multiplier: Any) -> BackwardPass:
        """Back up every step for one multiplier. This is the pass that `plan` makes."""
        learner, constraint = self.resolve(task).after_episodes(estimator.episodes), task.constraint
        multiplier = jnp.broadcast_to(jnp.asarray(multiplier, float), constraint.shape)
        if constraint.count > 1:
            # Meeting several constraints at once takes a mixture of actions, which a cold softmax gives only for
            # multipliers that are exact to within its temperature.
            learner = learner.replace_unchecked(kappa=learner.kappa * (1 + (multiplier * _grain(constraint)).sum()))

        def one_step(step: Step, following: Values) -> tuple[Values, tuple[Any, Any]]:
            stage = estimator.at(task, step)
            fits = learner.regress(stage, following)
            policy, values = learner.backup(stage, fits, multiplier)
            weights = fits._replace(dagger=None) if values.dagger is None else fits
            return values, (None, weights) if isinstance(estimator, Replay) else (policy, None)

        terminal = Values(*task.terminal_values(), jnp.zeros(1))
        values, (policy, fits) = task.backward_from_start(one_step, terminal)
        if isinstance(estimator, Replay) and isinstance(task, FunctionTask):
            ridge = estimator.ridge._replace(mu=None, episodes=None)
            policy = WeightPolicy(learner=learner, task=task, ridge=ridge, fits=fits, multiplier=multiplier)
        return BackwardPass(multiplier, policy, constraint.totals(values.safety)[0], values.safety)

    def try_multiplier(self, task: AnyTask, state: LearnerState) -> tuple[BackwardPass, LearnerState, Array]:
        """Make the search's next backward pass. Also return the new state, and whether the search has ended."""
        constraint, unit = task.constraint, task.constraint.unit

        # Searches see safety in units of the greatest payoff, so their constants suit a cost of any size.
        def evaluate(scaled: Array) -> Trial:
            found = self.backward_pass(task, state.estimator, scaled / unit)
            return Trial(found.multiplier * unit, found.policy, found.safety / unit)

        target, episodes = constraint.target(task.slack), state.estimator.episodes
        goal = Goal(target / unit, self.lambda_max * unit.max(), episodes, _grain(constraint) / unit)
        trial, search, done = self._search(task).attempt(evaluate, goal, state.search)
        safety = trial.utility * unit
        found = BackwardPass(trial.multiplier / unit, trial.policy, constraint.totals(safety)[0], safety)
        return found, state._replace(search=search), done & jnp.isfinite(safety).all()

    def check(self, task: AnyTask) -> None:
        needs.require(self, task, needs.LIMIT_ON_TOTAL)
        if not self.learn_payoffs:
            needs.require(self, task, needs.KNOWN_PAYOFFS)
        if self.pool_steps and self.estimator is not None:
            raise ValueError("pool_steps applies to the default estimator; pass it to your own instead")
        if task.constraint.count > 1 and not self._search(task).handles_several_constraints:
            raise ValueError(f"{type(self).__name__} needs search=DualSteps() for several constraints")

    def _search(self, task: AnyTask) -> Search:
        return self.search or (DualSteps() if task.constraint.count > 1 else WarmStart())


def if_certified(task: AnyTask, found: BackwardPass) -> Decision:
    """Play a pass's policy if its safety meets every limit, and otherwise the safe one."""
    certified = (found.safety >= task.constraint.target(task.slack)).all()
    return certified_or_safe(task, certified, found.policy, found.multiplier, found.safety)


def _grain(constraint: Constraint) -> Array:
    """Return the size of the changes in safety that matter: a payoff's, unless the limit is far smaller."""
    return jnp.where(constraint.bound == 0, constraint.unit, jnp.minimum(constraint.unit, 16 * abs(constraint.bound)))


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
