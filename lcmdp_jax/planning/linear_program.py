"""The occupancy LP, solved by HiGHS on the host, for problems with several constraints."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lcmdp_jax.problems.cmdp import CMDP
from lcmdp_jax.problems.task import start_distribution

_HIGHS_OPTIONS = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-9}


def best_occupancy(cmdp: CMDP, widest_margin: bool = False) -> tuple[Array, Array]:
    """Return the occupancy of highest reward, or of greatest least slack, and the multipliers. NaN if infeasible."""
    constraint = cmdp.constraint
    features, mu = cmdp.kernel.features, cmdp.kernel.mu
    start = start_distribution(cmdp.initial_state, cmdp.states)
    dtype = cmdp.reward.dtype

    def solve(*arrays: Any) -> list[np.ndarray]:
        host = [x if x is None else np.ascontiguousarray(x) for x in arrays]
        exact = [x if x is None else x.view(dtype).astype(float) for x in host]
        return [np.ascontiguousarray(x, dtype).view(np.uint32) for x in _solve(*exact, widest_margin=widest_margin)]

    # Raw words cross to the host and back: its thread does not see a caller's `jax.enable_x64`, and would round.
    def words(array: Array) -> Array:
        return array.astype(dtype).view(jnp.uint32)

    limits = (constraint.safety(), constraint.bound, constraint.tolerance, constraint.unit)
    arguments = jax.tree.map(words, (features, mu, start, cmdp.reward, *limits))
    shapes = jax.eval_shape(lambda: [words(cmdp.reward), words(constraint.bound)])
    occupancy, multipliers = jax.pure_callback(solve, shapes, *arguments, vmap_method="sequential")
    return occupancy.view(dtype), multipliers.view(dtype)


def _solve(*arrays: Any, widest_margin: bool) -> tuple[np.ndarray, np.ndarray]:
    # Imported here because SciPy's optimisers take longer to load than a small sweep takes to run.
    from scipy import optimize, sparse

    features, mu, start, reward, safety, bound, tolerance, unit = arrays
    failure = np.full(reward.shape, np.nan), np.full(bound.shape, np.nan)
    if not all(np.isfinite(array).all() for array in arrays if array is not None):
        return failure
    horizon, states, actions = reward.shape
    dim = mu.shape[1]
    # The variables are the occupancies, each step's mean features, and the margin. Passing through the mean features
    # keeps the matrix linear in the number of states.
    embed = sparse.eye(dim) if features is None else sparse.csr_array(features.reshape(-1, dim).T)
    arrive = sparse.block_diag([sparse.csr_array(mu[min(step, len(mu) - 1)].T) for step in range(horizon)])
    delay = sparse.eye(horizon * states, k=-states)
    leave = sparse.kron(sparse.eye(horizon * states), np.ones((1, actions)))
    flow = sparse.block_array(
        [
            [leave, -delay @ arrive, sparse.csr_array((horizon * states, 1))],
            [sparse.kron(sparse.eye(horizon), embed), -sparse.eye(horizon * dim), None],
        ]
    )
    supply = np.pad(start, (0, flow.shape[0] - states))
    # HiGHS's tolerances are absolute, and it drops small entries, so each limit is scaled to about 1.
    sizes = np.clip(abs(bound), 1e-8 * unit, unit)
    rows = [-safety.reshape(len(bound), -1), np.zeros((len(bound), horizon * dim)), unit[:, None]]
    limits = np.hstack(rows) / sizes[:, None]
    worth = 1 / (sizes / unit).min() if widest_margin else 1 / (reward.max() or 1)
    gain = worth * np.concatenate([reward.ravel() * (not widest_margin), np.zeros(horizon * dim), [widest_margin]])
    ranges = [(0, None)] * reward.size + [(None, None)] * (horizon * dim) + [(None, None) if widest_margin else (0, 0)]
    # A limit that float32 rounded just past what can be reached is still met.
    for allowance in (0, tolerance / 2):
        result = optimize.linprog(
            -gain, limits, (allowance - bound) / sizes, flow, supply, ranges, options=_HIGHS_OPTIONS
        )
        if result.success:
            return result.x[: reward.size].reshape(reward.shape), -result.ineqlin.marginals / sizes / worth
    return failure
