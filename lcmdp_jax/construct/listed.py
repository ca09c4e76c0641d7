"""The checking constructors of problems whose states are listed."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lcmdp_jax.core import checks
from lcmdp_jax.core.pytree import is_concrete
from lcmdp_jax.planning.exact import safest_policy
from lcmdp_jax.problems import tables
from lcmdp_jax.problems.cmdp import CMDP, Units
from lcmdp_jax.problems.constraint import Constraint, Kind
from lcmdp_jax.problems.kernels import Kernel, LinearKernel, TableKernel
from lcmdp_jax.problems.priors import ridge_for_kernel

_SIGN_CHECK_PRODUCTS = 2**31  # the most multiplications spent looking for a negative probability
_BLOCK_ENTRIES = 2**22


def tabular_cmdp(
    *,
    transitions: Any,
    reward: Any,
    utility: Any = None,
    threshold: Any = None,
    cost: Any = None,
    budget: Any = None,
    step_limit: Any = None,
    initial_state: Any = 0,
    safe_policy: Any = None,
    horizon: int | None = None,
    noise: Any = 0.0,
) -> CMDP:
    """Build a problem from a table of transition probabilities.

    State the constraint as `utility` with `threshold`, `cost` with `budget`, or `cost` with `step_limit`. An array
    without its step axis holds at every step. Under `jax.jit` or `jax.vmap`, only shapes are checked.

    Args:
        transitions: `[H, S, A, S]`; the last axis is the distribution of the next state.
        reward: `[H, S, A]` in [0, 1].
        utility: `[H, S, A]` in [0, 1], or `[M, H, S, A]` for M constraints.
        threshold: The least expected total utility; `[M]` for M constraints.
        cost: Like `utility`, but with a budget it may have any size.
        budget: The greatest expected total cost; `[M]` for M constraints.
        step_limit: The greatest cost of any single action taken.
        initial_state: An index, or a distribution `[S]`.
        safe_policy: `[H, S, A]`. By default, the safest policy.
        horizon: The number of steps, if no array has a step axis.
        noise: The standard deviation of Gaussian noise on observed rewards and utilities.
    """
    table = checks.real_array("transitions", transitions)
    if table.ndim not in (3, 4) or table.shape[-1] != table.shape[-3] or table.size == 0:
        raise ValueError(f"transitions has shape {table.shape}, but needs (H, S, A, S), or (S, A, S) if stationary")
    kernel = TableKernel(checks.distributions("transitions", table).reshape(-1, *table.shape[-3:]))
    stated = tables.stated_constraint(utility, cost, threshold, budget, step_limit)
    return _assemble(kernel, {"transitions": (table, -4)}, reward, stated, initial_state, safe_policy, horizon, noise)


def linear_cmdp(
    *,
    features: Any,
    mu: Any,
    reward: Any,
    utility: Any = None,
    threshold: Any = None,
    cost: Any = None,
    budget: Any = None,
    step_limit: Any = None,
    initial_state: Any = 0,
    safe_policy: Any = None,
    horizon: int | None = None,
    noise: Any = 0.0,
) -> CMDP:
    """Build a problem whose transitions are `P[h, s, a] = features[s, a] @ mu[h]`.

    `features` is `[S, A, d]` and `mu` is `[H, d, S]`. The other arguments are those of `tabular_cmdp`.
    """
    features, mu = checks.real_array("features", features), checks.real_array("mu", mu)
    if features.ndim != 3 or features.size == 0:
        raise ValueError(f"features has shape {features.shape}, but needs (S, A, d)")
    states, actions, dim = features.shape
    if mu.ndim not in (2, 3) or mu.shape[-2:] != (dim, states) or mu.size == 0:
        raise ValueError(f"mu has shape {mu.shape}, but needs (H, {dim}, {states}), or ({dim}, {states}) if stationary")
    kernel: Kernel = LinearKernel(features, mu.reshape(-1, dim, states))
    if is_concrete(kernel):
        _check_product(kernel.features, kernel.mu)
    if tables.is_one_hot(features):
        kernel = TableKernel(checks.distributions("mu", mu).reshape(-1, states, actions, states))
    stated = tables.stated_constraint(utility, cost, threshold, budget, step_limit)
    return _assemble(kernel, {"mu": (mu, -3)}, reward, stated, initial_state, safe_policy, horizon, noise)


def _check_product(features: Any, mu: Any) -> None:
    """Check that `features @ mu` holds distributions, without ever holding all of it."""
    name = "(features @ mu)"
    checks.sums_to_one(name, np.einsum("sad,hd->hsa", features, mu.sum(-1)))
    if features.min() >= 0 and mu.min() >= 0:
        return
    states = len(features)
    stride = -(-features.size * mu.shape[0] * states // _SIGN_CHECK_PRODUCTS)
    sample = np.arange(0, states, stride)
    for step, measures in enumerate(mu):
        for block in np.array_split(sample, -(-len(sample) * features.shape[1] * states // _BLOCK_ENTRIES)):
            rows = features[block] @ measures
            if rows.size and rows.min() < -checks.RANGE_TOLERANCE:
                state, action, arrived = np.unravel_index(rows.argmin(), rows.shape)
                place = f"[{step}, {block[state]}, {action}, {arrived}]"
                raise ValueError(f"{name}{place} is {rows.min():.7g}; a probability cannot be negative")


def _assemble(
    kernel: Kernel,
    source: dict[str, tuple[Any, int]],
    reward: Any,
    stated: tuple[Kind, str, Any, Any],
    initial_state: Any,
    safe_policy: Any,
    horizon: int | None,
    noise: Any,
) -> CMDP:
    kind, payoff_name, payoff, limit = stated
    reward = checks.real_array("reward", reward)
    safe = None if safe_policy is None else checks.real_array("safe_policy", safe_policy)
    stepped = {payoff_name: (payoff if payoff.ndim == limit.ndim + 3 else None, -3)}
    steps = tables.find_horizon(horizon, **source, reward=(reward, -3), **stepped, safe_policy=(safe, -3))
    dim, states = kernel.mu.shape[1:]
    shape = (steps, states, dim // states if kernel.features is None else kernel.features.shape[1])
    tables.refuse_if_too_large(shape, limit.size, sum(part.size for part in jax.tree.leaves(kernel)))
    cmdp = _complete(
        kind,
        tables.constrained_payoff(kind, payoff, shape, limit.shape),
        limit,
        kernel=kernel,
        reward=tables.payoff("reward", reward, shape),
        initial_state=tables.start(initial_state, shape[1]),
        safe_policy=None if safe is None else tables.policy("safe_policy", safe, shape),
        noise=jnp.asarray(checks.number("noise", noise), float),
    )
    if is_concrete(cmdp) and np.min(cmdp.slack) < 0:
        raise InfeasibleError(_why_unsafe(cmdp, safe is not None), cmdp)
    return cmdp


@functools.partial(jax.jit, static_argnums=0)
def _complete(kind: Kind, payoff: Any, limit: Any, safe_policy: Any, **fields: Any) -> CMDP:
    """Derive the fields that the user did not give."""
    reward = fields["reward"]
    constraint, one = Constraint.from_payoff(kind, payoff, limit, len(reward)), jnp.ones((), reward.dtype)
    blank: dict[str, Any] = {"safe_policy": jnp.zeros_like(reward), "slack": jnp.zeros_like(limit)}
    cmdp = CMDP(
        constraint=constraint, ridge=ridge_for_kernel(fields["kernel"]), units=Units(one, 0 * one), **blank, **fields
    )
    if safe_policy is None:
        safe_policy = safest_policy(cmdp)
        if kind == "step_limit":
            cheapest = jax.nn.one_hot(payoff.argmin(-1), cmdp.actions, dtype=reward.dtype)
            safe_policy = jnp.where((payoff <= limit).any(-1).all(), cheapest, safe_policy)
    return cmdp.replace_unchecked(safe_policy=safe_policy).with_limit(limit)


class InfeasibleError(ValueError):
    """The safe policy of `cmdp` misses its limit."""

    def __init__(self, message: str, cmdp: CMDP | None = None) -> None:
        super().__init__(message)
        self.cmdp = cmdp


def _why_unsafe(cmdp: CMDP, policy_was_given: bool) -> str:
    kind, limits = cmdp.constraint.kind, cmdp.constraint.limit
    safest = cmdp.replace_unchecked(safe_policy=safest_policy(cmdp)).with_limit(limits)
    reachable = policy_was_given and np.min(safest.slack) >= 0
    slack = np.asarray((cmdp if reachable else safest).slack)
    worst = np.unravel_index(np.argmin(slack / cmdp.constraint.unit), slack.shape)
    name = f"{kind}{list(map(int, worst)) or ''}"
    limit, gap = float(limits[worst]), -slack[worst]
    reached = {
        "threshold": f"reaches a utility of {limit - gap:.7g}",
        "budget": f"costs {limit + gap:.7g}",
        "step_limit": f"exceeds it {gap:.7g} times an episode",
    }[kind]
    if reachable:
        return f"safe_policy is not safe: {name} is {limit:.7g}, and it {reached}; fix it, or leave it out"
    fix = "lower" if kind == "threshold" else "raise"
    return f"no policy meets {name} = {limit:.7g}: the safest one {reached}; {fix} the {kind}"


def in_units(cmdp: CMDP, units: Units) -> CMDP:
    """Record how a problem's rewards were brought into [0, 1]."""
    return cmdp.replace_unchecked(units=Units(*(jnp.asarray(factor, cmdp.reward.dtype) for factor in units)))
