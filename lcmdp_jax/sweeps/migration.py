"""Continuing a study folder of format 1."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from lcmdp_jax.algorithms.bernstein import BernsteinOPSE
from lcmdp_jax.algorithms.opse import OPSE
from lcmdp_jax.algorithms.scales import prior_pull
from lcmdp_jax.algorithms.softmax import SoftmaxLearner
from lcmdp_jax.core.random import instance_key
from lcmdp_jax.planning.exact import score
from lcmdp_jax.problems.cmdp import CMDP
from lcmdp_jax.problems.functional import FunctionCMDP
from lcmdp_jax.problems.protocols import Problem
from lcmdp_jax.simulation.loop import checked_problem
from lcmdp_jax.sweeps.identity import digest
from lcmdp_jax.sweeps.request import Request
from lcmdp_jax.sweeps.sources import Drawn, Instance

_TOLERANCE_PER_STEP = 2.5e-6  # format 1 counted no smaller shortfall as unsafe


def upgraded_settings(settings: dict[str, Any], request: Request) -> dict[str, Any]:
    """Return the settings as format 2 states them. Format 1 ignored the prior's bias, and pooled no steps."""
    algorithms, task = dict(settings["algorithms"]), request.source.samples[0].task
    for name, algorithm in request.algorithms.items():
        if name in algorithms and isinstance(algorithm, OPSE | BernsteinOPSE):
            mattered = prior_pull(task) and algorithms[name].get("c_u") is None
            algorithms[name] = algorithms[name] | {"c_prior": 0.0 if mattered else None}
            if algorithm.pools(task) or algorithm.pool_steps is not None:
                algorithms[name]["pool_steps"] = False
    return {name: value for name, value in settings.items() if name != "problem"} | {"algorithms": algorithms}


def obstacle(settings: dict[str, Any], request: Request) -> str | None:
    """Say why a study cannot go on with this request, if it cannot."""
    source = request.source
    given = [source.draw(instance_key(seed)) for seed in range(4)] if isinstance(source, Drawn) else source.samples
    problems: list[Any] = [*map(checked_problem, given)]
    for problem in problems:
        unit, is_cost = np.asarray(problem.constraint.unit), problem.budget is not None
        rescaled = any(
            isinstance(algorithm, SoftmaxLearner) and (is_cost or not isinstance(algorithm, OPSE))
            for algorithm in request.algorithms.values()
        )
        coarse = is_cost and (np.asarray(problem.budget) < 100 * _TOLERANCE_PER_STEP * problem.horizon).any()
        if isinstance(problem, CMDP) and not _was_possible(problem):
            return "it is of format 1, whose problem had rewards of size 1 and none of this one's later options"
        if coarse or (unit > 1).any() or (rescaled and (unit < 1).any()):
            return "it is of format 1, whose runs took this constraint to be of size 1; load_results still reads it"
    if str(settings.get("problem")) not in _digests(problems):
        hint = "" if isinstance(problems[0], CMDP) else ", whose ridge must be given, as 1 if it was left out"
        return f"its problem is not this call's{hint}"
    return None


def _was_possible(problem: CMDP) -> bool:
    later = (problem.available, problem.discount, problem.terminal_reward)
    return all(part is None for part in later) and bool((problem.objective.floor, problem.objective.unit) == (0, 1))


def _digests(problems: Sequence[Problem]) -> Iterator[str]:
    """Yield the fingerprints that format 1 may have given some problems: the bits of their fields, in its order."""
    forms = [list(_fields(problem)) for problem in problems]
    for choice in itertools.islice(itertools.product(*forms), 1024):
        yield digest(map(np.asarray, jax.tree.leaves(choice)))


def _fields(problem: Any) -> Iterator[Any]:
    if isinstance(problem, FunctionCMDP):
        yield problem, problem.probe_episodes()
        return
    constraint = problem.constraint
    plain = problem.replace_unchecked(constraint=constraint.replace(origin=0 * constraint.origin))
    slack = -np.asarray(score(plain, problem.safe_policy, None).shortfall)
    start, safe, one = problem.initial_state, problem.safe_policy, np.ones((), slack.dtype)
    head = (problem.dense().kernel, problem.reward, problem.utility, problem.threshold, start, safe)
    tail = (problem.noise, problem.ridge, (one, 0 * one), one, problem.cost, problem.budget, problem.step_limit)
    # The slack was a sum in an order that the compiler chose, so it may be off by a few steps of rounding.
    step = np.spacing(np.asarray(constraint.limit) + slack) / 2
    for steps in (0, *(sign * size for size in range(1, 5) for sign in (1, -1))):
        yield head, np.maximum(slack + steps * step, 0), tail


def first_episode_differs(episodes: np.ndarray, records: dict[str, np.ndarray], instance: Instance) -> bool:
    """Format 1 knew only the first four drawn problems, but episode 1's records give each run's optimum and limit."""
    if 1 not in episodes:
        return False
    first = {name: values[:, 0] for name, values in records.items()}
    if instance.problem.budget is None:
        limit, used = instance.problem.threshold, first["utility"] + first["signed_violation"]
    else:
        limit, used = instance.problem.budget, first["cost"] - first["signed_violation"]
    gaps = (used - limit, first["reward"] + first["regret"] - instance.optimal_value)
    return any((abs(gap) > 1e-4 * instance.problem.horizon).any() for gap in gaps)


def upgraded_tile(arrays: dict[str, np.ndarray], horizon: int) -> dict[str, np.ndarray]:
    """Format 1 had no `certified_cost`, and a learner counted the episodes that its estimator now does."""
    marks = (".visits", ".mu.value")  # every `Counts` has the first, and every `Ridge` the second
    estimators = [name.removesuffix(mark) for name in arrays for mark in marks if name.endswith(mark)]
    counters = {f"{place.removesuffix('.ridge')}.size" for place in estimators if place.endswith(".ridge")}
    if any(name.startswith(("state/learner.search", "state/learner.cost_gram")) for name in arrays):
        counters.add("state/learner.episode")  # of the softmax learners, and of NCSLSVI
    arrays = {name: array for name, array in arrays.items() if name not in counters}
    arrays |= {f"{place}.episodes": arrays["state/episode"] for place in estimators}
    places = [place for place in ("record/", "state/latest.") if f"{place}cost" in arrays]
    return arrays | {f"{place}certified_cost": horizon - arrays[f"{place}certified_utility"] for place in places}
