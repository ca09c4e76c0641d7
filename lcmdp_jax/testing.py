"""A test that a learner keeps the contract. Call it from your own test suite."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lcmdp_jax import envs
from lcmdp_jax._xla import compiler
from lcmdp_jax._xla.tiles import over_tile
from lcmdp_jax.contract.adapter import as_algorithm
from lcmdp_jax.contract.algorithm import Algorithm
from lcmdp_jax.contract.preparation import check_task, for_episodes, with_key
from lcmdp_jax.core import checks
from lcmdp_jax.core.pytree import as_numbers, stack, unstacked
from lcmdp_jax.core.random import learner_key, run_key
from lcmdp_jax.problems.protocols import Problem
from lcmdp_jax.problems.records import Decision
from lcmdp_jax.simulation import loop
from lcmdp_jax.simulation.history import kept_as

__all__ = ["check_algorithm"]

_SEEDS = 2
_WIDTH = 32  # wide enough to be batched as a large sweep is
_STRETCH = 3  # episodes compared from each state, so that `update` counts too
_TOLERANCE = 2e-3
_MOST_DIFFERENT = _WIDTH // 8  # rounding can break a tie or end a search another way, but seldom does


class _Step(NamedTuple):
    state: Any  # before planning
    decision: Decision
    metrics: dict[str, Any]


def check_algorithm(algorithm: Any, cmdp: Problem | None = None, *, episodes: int = 300) -> None:
    """Raise AssertionError, with the reason, unless a learner keeps the contract.

    It is driven by the manual loop for two seeds. Its state must keep its shapes and types, and each decision must be
    valid. A copy of it must not be traced again. From 32 of the states met, the simulator must then make the same
    decisions, alone and in a batch. Whether it learns, or is safe, is for `sweep` and `audit` to say.

    Args:
        cmdp: By default, the first that its `check` accepts of a small table, linear problem, bandit and `envs.star`.
        episodes: Of each seed. Give a learner enough to leave its first phase.
    """
    episodes, learner = checks.count("episodes", episodes, least=_STRETCH), as_algorithm(algorithm)
    problem = _first_accepted(learner) if cmdp is None else loop.checked_problem(cmdp)
    learner = for_episodes(learner, problem.task, episodes)
    runs = [list(_manual_loop(learner, problem, seed, episodes)) for seed in range(_SEEDS)]
    for steps in runs:
        _check_held_decisions([step.decision for step in steps])
    _check_one_trace(learner, problem, runs)
    _check_simulator(learner, problem, runs)


def _first_accepted(learner: Algorithm) -> Problem:
    key, reasons = jax.random.key(0), []
    for build in (
        lambda: envs.random_tabular(key, states=4, actions=3, horizon=2, density=0.5, fraction=0.5, noise=0.05),
        lambda: envs.random_linear(key, states=6, dim=3, horizon=2, noise=0.05),
        lambda: envs.linear_bandit(key),
        lambda: envs.star(key, states=4, horizon=2),
    ):
        problem = build()
        try:
            check_task(learner, problem.task)
        except ValueError as error:
            reasons.append(str(error))
        else:
            return problem
    raise ValueError(f"the learner accepts none of the default problems ({reasons[0]}); pass one as cmdp=")


@contextlib.contextmanager
def _explained(reason: str) -> Iterator[None]:
    try:
        yield
    except (AssertionError, ValueError) as error:
        raise AssertionError(f"{reason}: {error}") from error


_play = jax.jit(loop.play)


def _manual_loop(learner: Algorithm, problem: Problem, seed: int, episodes: int) -> Iterator[_Step]:
    task, learner, words = problem.task, with_key(learner, learner_key(run_key(seed))), _words(seed)
    state = learner.init(task)
    first = _outline(state)
    for episode in range(episodes):
        decision, planned = learner.plan(task, state)
        with _explained(f"the decision of episode {episode + 1} is not valid"):
            _check_decision(problem, decision)
            trajectory, metrics = jax.device_get(_play(problem, 0.0, decision, words, np.int32(episode)))
            assert np.isfinite(metrics["reward"]), "it holds something that is no distribution"
        yield _Step(state, decision, metrics)
        state = learner.update(task, planned, trajectory)
        for method, returned in (("plan", planned), ("update", state)):
            if (found := _outline(returned)) != first:
                raise AssertionError(f"{method} returned a state of {found}, but init gave {first}; make them agree")


def _words(seed: int) -> Array:
    return jax.random.key_data(run_key(seed))


def _outline(state: Any) -> Any:
    leaves, structure = jax.tree.flatten(state)
    return [f"{leaf.dtype}{list(leaf.shape)}" for leaf in leaves], structure


def _check_decision(problem: Problem, decision: Decision) -> None:
    if not callable(decision.policy):
        chex.assert_equal_shape([decision.policy, problem.task.safe_policy])
        chex.assert_type(decision.policy, float)
        checks.is_distribution("policy", checks.real_array("policy", decision.policy))
    chex.assert_shape(decision.used_safe_policy, ())
    if decision.mixture is not None:
        weights, policies = decision.mixture
        drawn = any(_same(decision.policy, unstacked(policies, index)) for index in np.flatnonzero(weights))
        assert drawn, "its policy is none of those to which its mixture gives weight"


def _same(first: Any, second: Any, tolerance: float = 1e-6) -> bool:
    pairs = zip(*(map(as_numbers, jax.tree.leaves(tree)) for tree in (first, second)), strict=True)
    return all(np.allclose(x, y, tolerance, tolerance, equal_nan=True) for x, y in pairs)


def _check_held_decisions(decisions: list[Decision]) -> None:
    promised = 0  # how many episodes are covered by a promise
    for episode, decision in enumerate(decisions):
        if episode < promised and not _same(decision.judged, decisions[episode - 1].judged):
            raise AssertionError(f"the decision changed in episode {episode + 1}, but holds promised {promised}")
        promised = max(promised, 0 if decision.holds is None else episode + int(np.asarray(decision.holds)))


def _check_one_trace(learner: Algorithm, problem: Problem, runs: list[list[_Step]]) -> None:
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def plan(learner: Algorithm, task: Any, state: Any) -> Any:
        return learner.plan(task, state)

    with _explained("an equal learner, or a later state, is compiled again; look for a static field that changes"):
        for seed, steps in enumerate(runs):
            plan.eval_shape(with_key(dataclasses.replace(learner), run_key(seed)), problem.task, steps[-1 - seed].state)


def _check_simulator(learner: Algorithm, problem: Problem, runs: list[list[_Step]]) -> None:
    """Compare from the manual loop's own states. Two whole runs would part for good at one flipped action."""
    starts = np.geomspace(1, len(runs[0]) - _STRETCH + 1, _WIDTH).astype(np.int32) - 1
    seeds = [lane % _SEEDS for lane in range(_WIDTH)]
    setup = jax.jit(loop.set_up)(learner, problem, 0.0)
    fresh = [*map(jax.jit(lambda key: loop.begin(setup, key)), map(_words, range(_SEEDS)))]
    for seed, run in enumerate(fresh):
        if not _same(run.learner, runs[seed][0].state, _TOLERANCE):
            raise AssertionError("init gives another state in a simulation than in the manual loop")
    stretches = [runs[seed][start : start + _STRETCH] for seed, start in zip(seeds, starts, strict=True)]
    cases = [
        (_words(seed), fresh[seed]._replace(learner=steps[0].state, episode=start))
        for seed, start, steps in zip(seeds, starts, stretches, strict=True)
    ]

    def stretch(setup: loop.Setup, key: Array, run: loop.Run) -> dict[str, Array]:
        return loop.advance(setup, key, run, run.episode + 1 + jnp.arange(_STRETCH))[1]

    alone = jax.jit(stretch)
    for way, records in (
        ("alone", stack([alone(setup, *case) for case in cases])),
        ("in a batch", compiler.jit(over_tile(stretch, (None, 0, 0)))(setup, *stack(cases))),
    ):
        for name in filter(lambda name: kept_as(name) == "latest", records):
            expected = [[step.metrics[name] for step in steps] for steps in stretches]
            _compare(f"{name} differs {way}", np.asarray(records[name]), np.array(expected), starts)


def _compare(what: str, found: np.ndarray, expected: np.ndarray, starts: np.ndarray) -> None:
    wrong = [lane for lane in range(_WIDTH) if not _same(found[lane], expected[lane], _TOLERANCE)]
    if len(wrong) > _MOST_DIFFERENT:
        raise AssertionError(
            f"{what} from the manual loop, from {len(wrong)} of {_WIDTH} states: after episode {starts[wrong[0]]} "
            f"it is {found[wrong[0]]}, against {expected[wrong[0]]}. "
            "Draw random numbers only from self.key, and keep what changes in the state"
        )
