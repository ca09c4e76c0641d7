"""Backward induction on a known problem, and the policy that mixes some of its results."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from lcmdp_jax._xla.compiler import store, store_in_order
from lcmdp_jax._xla.folds import fold, reduced, slicer
from lcmdp_jax.core.horizon import Step, forward
from lcmdp_jax.core.products import weighted_sum
from lcmdp_jax.core.pytree import select
from lcmdp_jax.planning import vertices
from lcmdp_jax.problems.cmdp import CMDP
from lcmdp_jax.problems.kernels import Kernel, TableKernel
from lcmdp_jax.problems.policies import Plan, rule_at
from lcmdp_jax.problems.sparse import SparseKernel
from lcmdp_jax.problems.task import start_distribution

REWARD, SAFETY, EVERY_PAYOFF = slice(0, 1), slice(1, None), slice(None)
_MOST_ONE_BY_ONE = 4  # payoffs; with more, one matrix product wins

Furthest = Callable[[Any], tuple[Float[Array, " payoffs"], Plan]]


def induction(cmdp: CMDP, wanted: slice = EVERY_PAYOFF) -> Furthest:
    """Return a function from weights on the reward and each safety to the best plan's totals, and that plan.

    A single payoff needs no weights. Of actions that tie, the safest is taken, and then the first.
    """
    pair = cmdp.shape[1:]
    tables = [cmdp.objective.payoff, *cmdp.constraint.safety().reshape(cmdp.constraint.count, -1, *pair)][wanted]
    last_reward, last_safety = cmdp.terminal_values()
    terminal = jnp.vstack([last_reward, last_safety])[wanted]
    # With the states last, every sum and comparison vectorises.
    payoffs = store_in_order(jnp.stack(jnp.broadcast_arrays(*tables)).swapaxes(-1, -2))
    available = None if cmdp.available is None else store_in_order(cmdp.available.swapaxes(-1, -2))
    expect = _by_action(cmdp.kernel, len(tables))
    order = jnp.arange(cmdp.actions, dtype=float)[:, None]  # floats are stored faster than integers

    def furthest(weights: Any) -> tuple[Array, Plan]:
        def backup(step: Step, following: Array) -> tuple[Array, Array]:
            q = step.take_step(payoffs, 1)
            q = q if step.is_last else store(q + cmdp.one_step_earlier(expect(step, following)))
            merits = _merits(q, weights, None if available is None else step.take_step(available))
            ranked = slicer((*merits, jnp.broadcast_to(order, q[0].shape)), 0)
            actions = store(fold(_better, cmdp.actions, ranked, 0)[-1])
            values = reduced(lax.add, q * (order == actions)[None], 1)[:, 0]
            return values, actions[0].astype(Plan.index_type(cmdp.actions))

        totals, actions = cmdp.backward_from_start(backup, terminal)
        return totals, Plan(actions)

    return furthest


def _by_action(
    kernel: Kernel, payoffs: int
) -> Callable[[Step, Float[Array, "payoffs S"]], Float[Array, "payoffs A S"]]:
    """Return the kernel's `expect`, with the states last, in the form that XLA runs fastest."""
    if isinstance(kernel, SparseKernel) or payoffs > _MOST_ONE_BY_ONE:
        return lambda step, values: kernel.expect(step, values).swapaxes(-1, -2)
    if not isinstance(kernel, TableKernel) or kernel.steps > 1:
        return lambda step, values: jnp.stack([kernel.expect(step, each).T for each in values])
    # A table that is read at every step repays turning it, so that each next state's probabilities lie together.
    columns = store_in_order(kernel.probabilities[0].T)
    return lambda _, values: jnp.stack([weighted_sum(each, columns) for each in values])


def _merits(q: Float[Array, "payoffs A S"], weights: Any, available: Any) -> tuple[Array, ...]:
    """Return what ranks the actions: their scores, and then their safety."""
    if len(q) == 1:
        return (q[0] if available is None else jnp.where(available, q[0], -jnp.inf),)
    priced = q[1] if len(q) == 2 else store(reduced(lax.add, weights[1:, None, None] * q[1:], 0)[0])
    both = weights[0], weights[1] if len(q) == 2 else 1
    return vertices.weighted_scores(q[0], priced, both, available, axis=0), reduced(lax.add, q[1:], 0)[0]


def _better(held: tuple[Array, ...], other: tuple[Array, ...]) -> tuple[Array, ...]:
    """Compare two actions, each given as its merits and then its index."""
    wins = other[-1] < held[-1]
    for ours, theirs in zip(held[-2::-1], other[-2::-1], strict=True):
        wins = (theirs > ours) | ((theirs == ours) & wins)
    return select(wins, other, held)


def mixed(cmdp: CMDP, shares: Sequence[Array], plans: Sequence[Plan], elsewhere: Plan) -> Float[Array, "H S A"]:
    """Return the policy whose occupancy mixes those of some plans. It follows `elsewhere` where none arrives.

    Only one step's occupancies are held at a time.
    """

    def advance(step: Step, masses: list[Array]) -> tuple[list[Array], Array]:
        parts = [store(x[None] * rule_at(step, plan, cmdp.actions).T) for x, plan in zip(masses, plans, strict=True)]
        policy = vertices.policy_of(sum(parts[1:], parts[0]), rule_at(step, elsewhere, cmdp.actions).T, axis=0)
        return [cmdp.kernel.push(step, part.T) for part in parts], store(policy).T

    start = start_distribution(cmdp.initial_state, cmdp.states)
    return forward(advance, cmdp.horizon, [share * start for share in shares])[1]
