"""The exact optimum under several constraints, by column generation.

An optimum mixes at most M + 1 deterministic plans. A small LP, with a row for each constraint, finds the best mixture
of the plans known so far. Its prices weigh the payoffs for a backward induction, which finds a better plan or shows
that there is none.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Integer

from lcmdp_jax.core.numerics import pick
from lcmdp_jax.core.products import inner, weighted_sum
from lcmdp_jax.planning.induction import Furthest
from lcmdp_jax.problems.constraint import Constraint
from lcmdp_jax.problems.policies import Plan

_KEPT = 6  # plans for each payoff; forgetting any sooner makes the search find them again
_MOST_ROUNDS = 500  # for each payoff; only a search that rounding has trapped needs more
_HIGHS_OPTIONS = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10, "presolve": False}


class Blend(NamedTuple):
    """The best mixture of plans."""

    shares: list[Array]
    plans: list[Plan]
    totals: Float[Array, " 1+M"]
    multipliers: Float[Array, " M"]
    last: Plan  # best at the multipliers, even in states that it never reaches
    feasible: Array


class _Pool(NamedTuple):
    totals: Float[Array, "slots 1+M"]
    actions: Integer[Array, "slots H S"]
    shares: Float[Array, " slots"]
    weights: Float[Array, " 1+M"]  # for the next induction; the reward's is 0 until some mixture is safe
    slot: Array  # of the last plan found
    rounds: Array
    going: Array


def best_blend(furthest: Furthest, constraint: Constraint, widest_margin: bool = False) -> Blend:
    """Return the safe mixture of highest reward, or else that of the greatest least slack, each in its `unit`."""
    size = 1 + constraint.count
    slots = jnp.arange(_KEPT * size)

    def improve(pool: _Pool) -> _Pool:
        totals, plan = furthest(pool.weights)
        known, worth = slots < pool.rounds, inner(pool.totals, pool.weights)
        # Compared with the best known plan term by term, so that the totals' own size cancels exactly.
        change = totals - pick(pool.totals, jnp.where(known, worth, -jnp.inf).argmax())
        rounding = 2 * jnp.finfo(totals.dtype).eps * inner(jnp.where(change == 0, 0, abs(totals)), pool.weights)
        is_new = (pool.rounds == 0) | (inner(change, pool.weights) > rounding)
        slot = jnp.where(known, jnp.where(pool.shares > 0, jnp.inf, worth), -jnp.inf).argmin().astype(jnp.int32)
        grown = pool._replace(totals=pool.totals.at[slot].set(totals), actions=pool.actions.at[slot].set(plan.actions))
        shares, weights = lax.cond(
            is_new,
            lambda: _mix_on_host(grown.totals, slots <= pool.rounds, constraint, widest_margin),
            lambda: (pool.shares, pool.weights),
        )
        going = is_new & (pool.rounds < _MOST_ROUNDS * size) & jnp.isfinite(weights).all()
        return grown._replace(shares=shares, weights=weights, slot=slot, rounds=pool.rounds + 1, going=going)

    first = jnp.append(0, 1 / constraint.unit) if widest_margin else jnp.zeros(size).at[0].set(1)
    plan = jax.eval_shape(furthest, first)[1].actions
    empty = jnp.zeros((len(slots), size)), jnp.zeros((len(slots), *plan.shape), plan.dtype), jnp.zeros(len(slots))
    pool = lax.while_loop(
        lambda pool: pool.going, improve, _Pool(*empty, first, jnp.int32(0), jnp.int32(0), jnp.bool(True))
    )
    shares, chosen = lax.top_k(pool.shares, size)
    feasible = (pool.weights[0] > 0) & (pool.rounds <= _MOST_ROUNDS * size)
    return Blend(
        list(shares),
        [Plan(pick(pool.actions, slot)) for slot in chosen],
        weighted_sum(pool.shares, pool.totals),
        pool.weights[1:],
        Plan(pick(pool.actions, pool.slot)),
        feasible,
    )


def _mix_on_host(totals: Array, known: Array, constraint: Constraint, widest_margin: bool) -> tuple[Array, Array]:
    # Raw words cross to the host and back: its thread does not see a caller's `jax.enable_x64`, and would round.
    limits = jnp.stack([constraint.bound, constraint.tolerance, constraint.unit])
    arguments = totals.view(jnp.uint32), limits.astype(totals.dtype).view(jnp.uint32), known
    shape = jax.ShapeDtypeStruct((sum(totals.shape) * totals.dtype.itemsize // 4,), jnp.uint32)
    callback = functools.partial(_mix_words, dtype=totals.dtype, widest_margin=widest_margin)
    found = jax.pure_callback(callback, shape, *arguments, vmap_method="sequential").view(totals.dtype)
    return found[: len(totals)], found[len(totals) :]


def _mix_words(totals: Any, limits: Any, known: Any, dtype: Any, widest_margin: bool) -> np.ndarray:
    totals, limits = (np.ascontiguousarray(words).view(dtype).astype(float) for words in (totals, limits))
    known, shares = np.asarray(known), np.zeros(len(totals))
    shares[known], weights = _mix(totals[known], *limits, widest_margin=widest_margin)
    return np.concatenate([shares, weights]).astype(dtype).view(np.uint32)


def _mix(totals: np.ndarray, *limits: np.ndarray, widest_margin: bool) -> tuple[Any, np.ndarray]:
    """Return the plans' shares in their best mixture, and the weights that its prices put on the payoffs."""
    # Imported here because SciPy's optimisers take longer to load than a small sweep takes to run.
    from scipy.optimize import linprog

    (bound, tolerance, unit), failure = limits, (np.nan, np.full(totals.shape[1], np.nan))
    if not (np.isfinite(totals).all() and np.isfinite(bound).all()):
        return failure
    plans, margins = len(totals), (totals[:, 1:] - bound).T
    # HiGHS's tolerances are absolute, and it drops small entries, so the numbers that matter are scaled to about 1.
    sizes = np.maximum(np.minimum(abs(bound), unit), 1e-7 * abs(margins).max(1))
    sizes = np.where(sizes > 0, sizes, unit)
    rows, solve = (
        -margins / sizes[:, None],
        functools.partial(linprog, b_eq=[1], method="highs-ds", options=_HIGHS_OPTIONS),
    )
    losses = totals[:, 0].max() - totals[:, 0]
    scale = np.median(losses) or losses.max() or 1
    # A limit that float32 rounded just past what can be reached is still met.
    for allowance in () if widest_margin else (0 * tolerance, tolerance / 2):
        if (margins.max(1) >= -allowance).all():
            result = solve(losses / scale, rows, allowance / sizes, np.ones((1, plans)))
            if result.success:
                return result.x.clip(0), np.append(1, (-result.ineqlin.marginals).clip(0) * scale / sizes)
    per_margin = unit / sizes * (sizes / unit).min()
    ranges, last = [(0, None)] * plans + [(None, None)], np.eye(1, plans + 1, plans)
    result = solve(-last[0], np.column_stack([rows, per_margin]), 0 * sizes, 1 - last, bounds=ranges)
    if not result.success:
        return failure
    prices = (-result.ineqlin.marginals).clip(0) / sizes
    return result.x[:-1].clip(0), np.append(0, prices / (prices @ unit))
