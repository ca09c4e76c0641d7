"""`simulate`: one run, as a pure function."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lcmdp_jax._xla.tiles import with_tiled_vmap
from lcmdp_jax.contract.adapter import as_algorithm
from lcmdp_jax.contract.algorithm import Algorithm
from lcmdp_jax.contract.preparation import check_task, for_episodes
from lcmdp_jax.core import checks, memory
from lcmdp_jax.core.pytree import Frozen, static
from lcmdp_jax.problems.protocols import Problem
from lcmdp_jax.simulation import footprint, loop
from lcmdp_jax.simulation.history import METRICS, History
from lcmdp_jax.simulation.loop import Run, Setup
from lcmdp_jax.simulation.schedule import record_count, recorded_episodes


class Bookmark(Frozen):
    """Where a run stopped. The counts are static, so that the length of a longer run's records is known."""

    run: Run  # less the learner's state, which the history holds
    episodes: int = static()
    first_episodes: int = static()  # of the first call, which filled in any `planned_episodes`


def simulate(
    algorithm: Any,
    cmdp: Problem,
    key: Array,
    episodes: int,
    *,
    record: str | Sequence[int] | None = None,
    policies: bool = False,
    optimal_value: Any = None,
    resume: History | None = None,
) -> History:
    """Run one learner up to episode `episodes`. Pure: `jax.jit` it with `episodes` static, and `jax.vmap` it.

    Args:
        key: `run_key(seed, problem)` replays a run of a sweep.
        record: As in `sweep`, and so is `policies`.
        optimal_value: Saves solving the problem again.
        resume: The history of a shorter run. This one goes on from its `final_state`, and keeps its records. With
            the same key, the result is that of an uninterrupted run.
    """
    problem, episodes, words = loop.checked_problem(cmdp), checks.count("episodes", episodes), _words_of(key)
    reached, first_episodes = (0, episodes) if resume is None else _progress_of(resume, episodes)
    algorithm = for_episodes(
        for_episodes(as_algorithm(algorithm), problem.task, first_episodes), problem.task, episodes
    )
    check_task(algorithm, problem.task)
    records, outline = record_count(episodes, record), footprint.outline(algorithm, problem)
    footprint.working_bytes(algorithm, problem, outline)
    size = 2 * footprint.record_bytes(outline.record, records)  # the loop's own copy, and the one returned
    memory.require(size, f"the records of {records:,} episodes", "record fewer episodes with record=")
    for check in algorithm.assumptions():
        check(problem)

    run, earlier = (None, None) if resume is None else _unfinished(resume, outline)
    stops, run_bytes = recorded_episodes(episodes, record), footprint.run_bytes(outline, problem)
    history = _simulate(
        algorithm, problem, words, optimal_value, stops[stops > reached], run, earlier, policies, run_bytes
    )
    return history._replace(bookmark=Bookmark(run=history.bookmark, episodes=episodes, first_episodes=first_episodes))


@functools.partial(jax.jit, static_argnames=("policies", "run_bytes"))
def _simulate(
    algorithm: Algorithm,
    problem: Problem,
    key: Array,
    optimal_value: Any,
    stops: Array,
    run: Run | None,
    earlier: dict[str, Array] | None,
    policies: bool,
    run_bytes: int,
) -> History:
    def whole(setup: Setup, key: Array, stops: Array, run: Run | None) -> tuple[Run, dict[str, Array], Any]:
        run, records = loop.advance(setup, key, loop.begin(setup, key) if run is None else run, stops)
        return run, records, loop.next_policy(setup, key, run) if policies else None

    setup = loop.set_up(algorithm, problem, optimal_value)
    last, records, policy = with_tiled_vmap(whole, run_bytes)(setup, key, stops, run)
    records["episode"] = stops
    if earlier is not None:
        records = {name: jnp.concatenate([earlier[name], values]) for name, values in records.items()}
    return History(
        **{name: records.pop(name) for name in ("episode", *METRICS) if name in records},
        info=records,
        optimal_value=setup.optimal_value,
        failed=last.failed,
        final_policy=policy,
        final_state=last.learner,
        bookmark=last._replace(learner=None),
    )


def _words_of(key: Any) -> Array:
    if isinstance(key, int):
        raise ValueError(f"key is the number {key}; pass jax.random.key({key}), or run_key({key}) to replay a sweep")
    if (words := jax.random.key_data(key)).ndim != 1:
        raise ValueError(f"key holds {words.shape[:-1]} keys; pass one, and use jax.vmap or sweep for many runs")
    return words[:2]


def _progress_of(history: Any, episodes: int) -> tuple[int, int]:
    if not isinstance(history, History) or not isinstance(history.bookmark, Bookmark):
        raise ValueError(f"resume is {type(history).__name__}; pass what simulate returned. A sweep resumes with out=")
    if jnp.ndim(history.failed):
        raise ValueError(f"resume holds {jnp.shape(history.failed)} runs; map it with jax.vmap, along with the keys")
    reached = history.bookmark.episodes
    if episodes <= reached:
        raise ValueError(
            f"episodes is {episodes:,}, but resume has already played {reached:,}; "
            f"episodes counts from the start, so pass {reached + episodes:,} for {episodes:,} more"
        )
    return reached, history.bookmark.first_episodes


def _unfinished(history: History, expected: Run) -> tuple[Run, dict[str, Array]]:
    """Return the run behind a history, and its records so far."""
    run = history.bookmark.run._replace(learner=history.final_state)
    found, needed = (
        {jax.tree_util.keystr(path): jnp.shape(leaf) for path, leaf in jax.tree.leaves_with_path(each)}
        for each in (run, expected)
    )
    for name in found | needed:
        if found.get(name) != needed.get(name):
            raise ValueError(
                f"resume comes from another learner or problem: its {name[1:]} has shape {found.get(name)}, "
                f"and this run's has {needed.get(name)}"
            )
    return run, {name: getattr(history, name) for name in ("episode", *METRICS)} | history.info
