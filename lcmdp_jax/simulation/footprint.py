"""How much memory a run takes, from the shapes of its state and its records."""

import jax
import jax.numpy as jnp
from jax import Array

from lcmdp_jax._xla.tiles import WORKING_COPIES, size_in_bytes
from lcmdp_jax.contract.algorithm import Algorithm
from lcmdp_jax.core import memory
from lcmdp_jax.problems.protocols import Problem
from lcmdp_jax.simulation.loop import Run, begin, set_up

_BOOKKEEPING_BYTES = 256


def outline(algorithm: Algorithm, problem: Problem) -> Run:
    """Return the shapes of a run. Tracing it also raises any error in the learner's code."""
    return _fresh_run.eval_shape(algorithm, problem)


@jax.jit
def _fresh_run(algorithm: Algorithm, problem: Problem) -> Run:
    return begin(set_up(algorithm, problem, optimal_value=0.0), jnp.zeros(2, jnp.uint32))


def record_bytes(record: dict[str, Array], records: int) -> int:
    """Return about how much one run's records take, given one of them."""
    return records * size_in_bytes(record) + _BOOKKEEPING_BYTES


def run_bytes(run: Run, problem: Problem) -> int:
    """Estimate what one run holds, given its `outline`: its learner's state and a policy."""
    return size_in_bytes((run.learner, problem.task.safe_policy)) + _BOOKKEEPING_BYTES


def working_bytes(algorithm: Algorithm, problem: Problem, run: Run, runs: int = 1) -> int:
    """Estimate the memory that some runs take while they advance together. Raise if that is more than there is."""
    size = runs * (WORKING_COPIES * run_bytes(run, problem) + problem.sampling_bytes)
    fix = "plan fewer episodes" if problem.sampling_bytes else "use fewer states or a shorter horizon"
    memory.require(size, f"running {type(algorithm).__name__} on this problem", fix)
    return size
