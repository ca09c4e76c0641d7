"""Playing episodes, and keeping the tallies."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lcmdp_jax._xla.threefry import typed_key
from lcmdp_jax.contract import methods
from lcmdp_jax.contract.algorithm import Algorithm
from lcmdp_jax.contract.preparation import resolved, with_key
from lcmdp_jax.core.numerics import Compensated
from lcmdp_jax.core.pytree import in_working_precision, select
from lcmdp_jax.core.random import learner_key
from lcmdp_jax.planning.exact import optimal_values
from lcmdp_jax.problems.cmdp import CMDP
from lcmdp_jax.problems.functional import FunctionCMDP
from lcmdp_jax.problems.protocols import Problem
from lcmdp_jax.problems.records import Decision, Trajectory
from lcmdp_jax.simulation.history import Episode, kept_as, measure
from lcmdp_jax.simulation.shortcuts import task_in_loop, with_features_by_column


class Setup(NamedTuple):
    """What stays fixed throughout a run, apart from its key."""

    algorithm: Algorithm
    problem: Problem
    optimal_value: Any


class Run(NamedTuple):
    """All that is needed to continue a run."""

    learner: Any
    episode: Array  # how many have been played
    attempts: Array  # in the episode under way
    failed: Array
    totals: dict[str, Compensated]
    tallies: dict[str, Array]
    latest: dict[str, Array]

    @property
    def record(self) -> dict[str, Array]:
        return {name: total.value for name, total in self.totals.items()} | self.tallies | self.latest


def checked_problem(candidate: Any) -> Problem:
    if not isinstance(candidate, CMDP | FunctionCMDP):
        raise ValueError(
            f"cmdp is {type(candidate).__name__}; build it with tabular_cmdp, linear_cmdp or function_cmdp"
        )
    return candidate.unlabelled() if isinstance(candidate, CMDP) else candidate


def optimum_of(problem: Any) -> Array:
    return optimal_values(problem).reward if isinstance(problem, CMDP) else problem.optimal_value


def set_up(algorithm: Algorithm, problem: Problem, optimal_value: Any = None) -> Setup:
    """Derive the algorithm's constants and find the optimum, which are the same in every episode."""
    problem = in_working_precision(problem)
    optimal_value = optimum_of(problem) if optimal_value is None else optimal_value
    return Setup(resolved(algorithm, problem.task), problem, jnp.asarray(optimal_value, float))


def begin(setup: Setup, key: Array) -> Run:
    """Return a run that has played no episode. It has already failed if its safe policy is not safe."""
    setup = _keyed(setup, key)
    state = methods.init(setup.algorithm, setup.problem.task)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: _attempt(setup, key, state, jnp.int32(0))[-1]))
    totals = {name: Compensated.starting_at(zero) for name, zero in zeros.items() if kept_as(name) == "total"}
    tallies = {name: zero for name, zero in zeros.items() if kept_as(name) == "count"}
    tallies |= {name: zero - jnp.inf for name, zero in zeros.items() if kept_as(name) == "greatest"}
    latest = {name: zero for name, zero in zeros.items() if kept_as(name) == "latest"}
    return Run(state, jnp.int32(0), jnp.int32(0), ~(setup.problem.slack >= 0).all(), totals, tallies, latest)


def advance(setup: Setup, key: Array, run: Run, stops: Array) -> tuple[Run, dict[str, Array]]:
    """Play up to each episode in `stops`, and record the run there.

    A turn of the loop is one attempt, not one episode. In a tile, a run whose search has ended therefore plays on
    while its neighbours are still searching, and they meet only at the stops.
    """
    setup = _keyed(setup._replace(problem=with_features_by_column(setup.problem)), key)

    def turn(run: Run) -> Run:
        done, searching, taught, seen = _attempt(setup, key, run.learner, run.episode)
        totals = {name: total.add(seen[name]) for name, total in run.totals.items()}
        tallies = {
            name: tally + seen[name] if kept_as(name) == "count" else jnp.maximum(tally, seen[name])
            for name, tally in run.tallies.items()
        }
        latest = {name: seen[name] for name in run.latest}
        broken = ~(jnp.isfinite(seen["reward"]) & jnp.isfinite(seen["utility"]).all())
        played = Run(taught, run.episode + 1, jnp.int32(0), broken, totals, tallies, latest)
        passes = {"attempts": totals["attempts"]}
        stuck = run.attempts + 1 >= methods.MOST_ATTEMPTS
        waiting = Run(searching, run.episode, run.attempts + 1, stuck, run.totals | passes, run.tallies, latest)
        return played if done is True else select(done, played, waiting)

    def until(run: Run, stop: Array) -> tuple[Run, dict[str, Array]]:
        run = lax.while_loop(lambda run: (run.episode < stop) & ~run.failed, turn, run)
        return run, {
            name: jnp.where(run.failed, jnp.nan, x) if x.dtype.kind == "f" else x for name, x in run.record.items()
        }

    return lax.scan(until, run, stops)


def next_policy(setup: Setup, key: Array, run: Run) -> Any:
    """Return the policy that a run would play in its next episode."""
    return methods.whole_plan(_keyed(setup, key).algorithm, setup.problem.task, run.learner)[0].policy


def first_attempt(algorithm: Algorithm, problem: Problem, key: Array) -> tuple[Any, ...]:
    """Call each part of an algorithm and a problem once, as a run would. Tracing this shows what they compute."""
    setup = _keyed(set_up(algorithm, problem, optimal_value=0.0), key)
    return _attempt(setup, key, methods.init(setup.algorithm, setup.problem.task), jnp.int32(0))


def play(
    problem: Problem, optimal_value: Any, decision: Decision, key: Array, episode: Array
) -> tuple[Trajectory, dict[str, Array]]:
    """Return the episode that a decision gives, and its metrics."""
    value, shortfall, unsafe = problem.score(decision.judged, key, episode)
    trajectory = problem.rollout(decision.policy, key, episode)
    violations = problem.step_violations(trajectory)
    return trajectory, measure(Episode(decision, value, optimal_value - value.reward, shortfall, unsafe, violations))


def _keyed(setup: Setup, key: Array) -> Setup:
    return setup._replace(algorithm=with_key(setup.algorithm, learner_key(typed_key(key))))


def _attempt(setup: Setup, key: Array, state: Any, episode: Array) -> tuple[Any, Any, Any, dict[str, Array]]:
    """Make one attempt, then play and score its policy as if the search had ended.

    Return whether it has, the learner's state before and after the episode, and the episode's metrics.
    """
    algorithm, problem, optimal_value = setup
    task = task_in_loop(problem)
    decision, searching, done = methods.attempt(algorithm, task, state)
    trajectory, seen = play(problem, optimal_value, decision, key, episode)
    return done, searching, methods.update(algorithm, task, searching, trajectory), seen
