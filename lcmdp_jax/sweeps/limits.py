"""Refusing a sweep that cannot fit in memory, before any work."""

import math

from lcmdp_jax._xla.tiles import size_in_bytes
from lcmdp_jax.core import memory
from lcmdp_jax.problems.cmdp import CMDP
from lcmdp_jax.simulation import footprint
from lcmdp_jax.sweeps.request import Request
from lcmdp_jax.sweeps.seeds import PLACING_BYTES

_FIXES = "use fewer seeds or grid points, record fewer episodes with record=, or leave out policies=True"


def refuse_large_results(request: Request, records: int, copies: int) -> None:
    problem = request.source.samples[0]
    if request.policies and not isinstance(problem, CMDP):
        raise ValueError(
            "policies=True stores tables; for a problem given by functions, use simulate(..., policies=True)"
        )
    runs = len(request.algorithms) * math.prod(request.shape)
    policy = size_in_bytes(problem.task.safe_policy) if request.policies else 0
    # Every algorithm has room for the diagnostics of all.
    record = {name: kind for run in request.outlines.values() for name, kind in run.record.items()}
    size = copies * runs * (footprint.record_bytes(record, records) + policy)
    what = f"the results ({runs:,} runs with {records:,} records each)"
    memory.require(size + PLACING_BYTES * len(request.seeds), what, _FIXES)


def tiles_that_fit(request: Request, width: int) -> int:
    """Return how many tiles of this width can advance at once. Raise if not even one can."""
    problem = request.source.samples[0]
    sizes = (
        footprint.working_bytes(request.algorithms[name], problem, run, width) for name, run in request.outlines.items()
    )
    return max(1, int(memory.room() // max(sizes)))
