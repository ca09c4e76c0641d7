"""The one compiled loop, in which a learner plays a problem and is scored against the truth."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lcmdp_jax._xla.tiles import WORKING_COPIES, size_in_bytes, with_tiled_vmap
from lcmdp_jax.algorithms.base import MOST_ATTEMPTS, Algorithm, as_algorithm, one_attempt
from lcmdp_jax.core import checks, memory
from lcmdp_jax.core.numerics import Compensated
from lcmdp_jax.core.pytree import in_float64, in_working_precision, select
from lcmdp_jax.planning.exact import solve
from lcmdp_jax.problems.cmdp import CMDP
from lcmdp_jax.problems.functional import FunctionCMDP
from lcmdp_jax.problems.kernels import ColumnKernel, LinearKernel

Problem = CMDP | FunctionCMDP

_MARKS = (10, 12, 14, 16, 18, 20, 25, 30, 35, 40, 45, 50, 60, 70, 80, 90)  # recorded in every decade


class History(NamedTuple):
    """A run's records, one entry for each recorded episode. With M constraints, fields about utility end in `[M]`.

    After a run has failed, its real-valued records are NaN.
    """

    episode: Any
    regret: Any  # the total of optimal value minus reward
    strong_regret: Any  # the total of its positive parts
    violation: Any  # the total shortfall of the unsafe episodes, in the limit's units
    signed_violation: Any  # the total of threshold minus utility, or of cost minus budget
    worst_shortfall: Any  # the greatest of those so far
    unsafe_episodes: Any
    safe_deployments: Any
    attempts: Any  # how many times the learner planned: for the softmax family, its backward passes
    reward: Any  # these four describe the policy of the recorded episode
    utility: Any
    certified_utility: Any
    multiplier: Any
    optimal_value: Any  # these two have no episode axis
    failed: Any
    cost: Any = None  # for a problem stated with costs
    certified_cost: Any = None
    step_violations: Any = None  # for a problem with a step limit: how many actions taken exceeded it
    reward_error: Any = None  # standard errors, where `reward` and `utility` are Monte Carlo estimates
    utility_error: Any = None
    final_policy: Any = None  # what the run would play next, if `policies=True`


class Run(NamedTuple):
    """All that is needed to continue a run."""

    learner: Any
    episode: Array  # how many have been played
    attempts: Array  # in the episode under way
    failed: Array
    totals: dict[str, Compensated]
    tallies: dict[str, Array]
    latest: dict[str, Array]


class Setup(NamedTuple):
    """What stays fixed throughout a run."""

    algorithm: Algorithm
    problem: Problem
    optimal_value: Any


def record_count(episodes: int, record: str | Sequence[int] | None) -> int:
    """Return the length of `recorded_episodes`, without listing every episode."""
    if isinstance(record, str) and checks.known_name("record", record, ["all"]):
        return episodes
    return len(recorded_episodes(episodes, record))


def record_bytes(records: int, constraints: int = 1, other_numbers: int = 0) -> int:
    """Return about how much memory one run's `History` takes."""
    return (records * (7 + 7 * constraints) + 32 + other_numbers) * (8 if in_float64() else 4)


def recorded_episodes(episodes: int, record: str | Sequence[int] | None = None) -> np.ndarray:
    """Return the episodes to record. By default: 1 to 9, 16 round numbers in every decade, and the last episode."""
    if isinstance(record, str):
        checks.known_name("record", record, ["all"])
        return np.arange(1, episodes + 1, dtype=np.int32)
    if record is not None:
        listed = checks.real_array("record", record)
        wrong = (listed < 1) | (listed > episodes) | (listed != listed.round())
        checks.refuse_where(wrong, "record", listed, f"list whole numbers from 1 to {episodes:,}")
        return np.union1d(listed, [episodes]).astype(np.int32)
    marks = itertools.chain(range(1, 10), (mark * 10**power for power in itertools.count() for mark in _MARKS))
    return np.array([*itertools.takewhile(lambda mark: mark < episodes, marks), episodes], np.int32)


def optimum_of(problem: Problem) -> Array:
    return solve(problem).reward if isinstance(problem, CMDP) else problem.optimal_value


def set_up(algorithm: Algorithm, problem: Problem, optimal_value: Any = None) -> Setup:
    """Derive the algorithm's constants and find the optimum, which are the same in every episode."""
    problem = in_working_precision(problem)
    optimal_value = optimum_of(problem) if optimal_value is None else optimal_value
    return Setup(in_working_precision(algorithm.resolve(problem.task)), problem, jnp.asarray(optimal_value, float))


def begin(setup: Setup) -> Run:
    """Return a run that has played no episode. It has already failed if its safe policy is not safe."""
    algorithm, problem, _ = setup
    learner = algorithm.init(problem.task)
    gains, counts, latest = jax.tree.map(
        jnp.zeros_like, jax.eval_shape(lambda: _attempt(setup, jnp.zeros(2, jnp.uint32), learner, jnp.int32(0))[2:])
    )
    tallies = counts | {"worst_shortfall": jnp.full_like(problem.slack, -jnp.inf)}
    totals = {name: Compensated.starting_at(zero) for name, zero in gains.items()}
    return Run(learner, jnp.int32(0), jnp.int32(0), ~(problem.slack >= 0).all(), totals, tallies, latest)


def advance(setup: Setup, key: Array, run: Run, stops: Array) -> tuple[Run, dict[str, Array]]:
    """Play up to each episode in `stops`, and record the run there.

    A turn of the loop is one attempt, not one episode. In a tile, a run whose search has ended therefore plays on
    while its neighbours are still searching, and they meet only at the stops.
    """
    problem = setup.problem
    if isinstance(problem, CMDP) and isinstance(problem.kernel, LinearKernel):
        setup = setup._replace(problem=problem.replace(kernel=ColumnKernel.from_kernel(problem.kernel)))

    def turn(run: Run) -> Run:
        done, (searching, taught), gains, counts, latest = _attempt(setup, key, run.learner, run.episode)
        totals = {name: run.totals[name].add(gain) for name, gain in gains.items()}
        tallies = {name: run.tallies[name] + count for name, count in counts.items()}
        tallies["worst_shortfall"] = jnp.maximum(run.tallies["worst_shortfall"], gains["signed_violation"])
        broken = ~(jnp.isfinite(latest["reward"]) & jnp.isfinite(latest["utility"]).all())
        played = Run(taught, run.episode + 1, jnp.int32(0), broken, totals, tallies, latest)
        passes = {"attempts": totals["attempts"]}
        stuck = run.attempts + 1 >= MOST_ATTEMPTS
        waiting = Run(searching, run.episode, run.attempts + 1, stuck, run.totals | passes, run.tallies, latest)
        return select(done, played, waiting)

    def until(run: Run, stop: Array) -> tuple[Run, dict[str, Array]]:
        run = lax.while_loop(lambda run: (run.episode < stop) & ~run.failed, turn, run)
        record = {name: total.value for name, total in run.totals.items()} | run.tallies | run.latest
        return run, {
            name: jnp.where(run.failed, jnp.nan, x) if x.dtype.kind == "f" else x for name, x in record.items()
        }

    return lax.scan(until, run, stops)


def first_attempt(algorithm: Algorithm, problem: Problem) -> tuple[Any, ...]:
    """Call each part of an algorithm and a problem once, as a run would. Tracing this shows what they compute."""
    setup = set_up(algorithm, problem, optimal_value=0.0)
    return _attempt(setup, jnp.zeros(2, jnp.uint32), setup.algorithm.init(setup.problem.task), jnp.int32(0))


def next_policy(setup: Setup, run: Run) -> Any:
    """Return the policy that a run would play in its next episode."""
    return setup.algorithm.plan(setup.problem.task, run.learner)[0].policy


def _attempt(setup: Setup, key: Array, learner: Any, episode: Array) -> tuple[Any, ...]:
    """Make one attempt, then play and score its policy as if the search had ended."""
    algorithm, problem, optimal_value = setup
    task = problem.task.replace(start_only=True) if isinstance(problem, CMDP) else problem.task
    decision, searching, done = one_attempt(algorithm, task, learner)
    if isinstance(problem, CMDP) and jnp.shape(decision.policy) != problem.reward.shape:
        raise ValueError(f"plan gave a policy of shape {jnp.shape(decision.policy)}, but needs {problem.reward.shape}")
    trajectory = problem.rollout(decision.policy, key, episode)
    value, shortfall, unsafe = problem.score(decision.policy, key, episode)
    regret = optimal_value - value.reward
    gains = {
        "regret": regret,
        "strong_regret": jnp.maximum(regret, 0),
        "violation": jnp.where(unsafe, shortfall, 0),
        "signed_violation": shortfall,
        "attempts": jnp.ones_like(regret),
    }
    counts = {
        "unsafe_episodes": unsafe.any(),
        "safe_deployments": decision.used_safe_policy,
        "step_violations": problem.step_violations(trajectory),
    }
    claims = {"certified_utility": decision.certified_utility, "multiplier": decision.multiplier}
    if problem.budget is not None:
        claims["certified_cost"] = decision.certified_cost
    latest = value._asdict() | {name: jnp.broadcast_to(claim, shortfall.shape) for name, claim in claims.items()}
    states = searching, algorithm.update(task, searching, trajectory)
    return done, states, gains, _present(counts, jnp.int32), _present(latest, float)


def _present(fields: dict[str, Any], dtype: Any) -> dict[str, Array]:
    return {name: jnp.asarray(field).astype(dtype) for name, field in fields.items() if field is not None}


def simulate(
    algorithm: Any,
    cmdp: Problem,
    key: Array,
    episodes: int,
    *,
    record: str | Sequence[int] | None = None,
    policies: bool = False,
    optimal_value: Any = None,
) -> History:
    """Run one learner for `episodes` episodes. Pure: `jax.jit` it with `episodes` static, and `jax.vmap` it.

    `record` and `policies` are as in `sweep`, and `optimal_value` saves solving the problem again. The key
    `run_key(seed, problem)` replays a run of a sweep.
    """
    check_problem(cmdp)
    episodes = checks.count("episodes", episodes)
    algorithm = as_algorithm(algorithm).for_episodes(cmdp.task, episodes)
    algorithm.check(cmdp.task)
    records = record_count(episodes, record)
    size = 2 * record_bytes(records, cmdp.constraint.count)  # the loop's own copy, and the one returned
    memory.require(size, f"the records of {records:,} episodes", "record fewer episodes with record=")
    algorithm.check_assumptions(cmdp)
    if isinstance(key, int):
        raise ValueError(f"key is the number {key}; pass jax.random.key({key}), or run_key({key}) to replay a sweep")
    if (words := jax.random.key_data(key)).ndim != 1:
        raise ValueError(f"key holds {words.shape[:-1]} keys; pass one, and use jax.vmap or sweep for many runs")
    return _simulate(algorithm, cmdp, words[:2], optimal_value, recorded_episodes(episodes, record), policies)


@functools.partial(jax.jit, static_argnames="policies")
def _simulate(
    algorithm: Algorithm, problem: Problem, key: Array, optimal_value: Any, stops: Array, policies: bool
) -> History:
    working_bytes(algorithm, problem)
    setup = set_up(algorithm, problem, optimal_value)

    def whole(setup: Setup, key: Array, stops: Array) -> dict[str, Any]:
        run, records = advance(setup, key, begin(setup), stops)
        return records | {"failed": run.failed, "final_policy": next_policy(setup, run) if policies else None}

    records = with_tiled_vmap(whole, run_bytes(setup))(setup, key, stops)
    return History(episode=stops, optimal_value=setup.optimal_value, **records)


def run_bytes(setup: Setup) -> int:
    """Estimate what one run holds: its learner's state and a policy."""
    task = setup.problem.task
    return size_in_bytes((jax.eval_shape(lambda s: s.algorithm.init(s.problem.task), setup), task.safe_policy)) + 256


def working_bytes(algorithm: Algorithm, problem: Problem, runs: int = 1) -> int:
    """Estimate the memory that some runs take while they advance together. Raise if that is more than there is."""
    size = WORKING_COPIES * run_bytes(Setup(algorithm, problem, np.zeros(())))
    size = runs * (size + (0 if isinstance(problem, CMDP) else problem.sampling_bytes))
    fix = "use fewer states or a shorter horizon" if isinstance(problem, CMDP) else "plan fewer episodes"
    memory.require(size, f"running {type(algorithm).__name__} on this problem", fix)
    return size


def check_problem(candidate: Any) -> None:
    if not isinstance(candidate, Problem):
        raise ValueError(
            f"cmdp is {type(candidate).__name__}; build it with tabular_cmdp, linear_cmdp or function_cmdp"
        )
