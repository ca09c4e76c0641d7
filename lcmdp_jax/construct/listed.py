"""The checking constructors of problems whose states are listed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lcmdp_jax.construct.layouts import Rows, read_rows
from lcmdp_jax.construct.payoffs import with_mean_payoffs
from lcmdp_jax.construct.transitions import as_distributions, kernel_of
from lcmdp_jax.core import checks
from lcmdp_jax.core.pytree import is_concrete
from lcmdp_jax.planning.exact import safest_policy
from lcmdp_jax.problems import policies, tables
from lcmdp_jax.problems.cmdp import CMDP
from lcmdp_jax.problems.kernels import Kernel, LinearKernel
from lcmdp_jax.problems.priors import ridge_for_kernel
from lcmdp_jax.problems.terms import Terms, read_terms

_SIGN_CHECK_PRODUCTS = 2**31  # the most multiplications spent looking for a negative probability
_BLOCK_ENTRIES = 2**22


def tabular_cmdp(
    *,
    transitions: Any = None,
    transitions_by_action: Any = None,
    reward: Any = None,
    utility: Any = None,
    threshold: Any = None,
    cost: Any = None,
    budget: Any = None,
    step_limit: Any = None,
    transition_reward: Any = None,
    transition_cost: Any = None,
    terminal_reward: Any = None,
    terminal_cost: Any = None,
    discount: Any = None,
    available: Any = None,
    initial_state: Any = 0,
    safe_policy: Any = None,
    horizon: int | None = None,
    noise: Any = 0.0,
) -> CMDP:
    """Build a problem from a table of transition probabilities. Payoffs are any finite numbers, in your own units.

    State the constraint as `utility` with `threshold`, `cost` with `budget`, or `cost` with `step_limit`, or leave it
    out for a plain MDP. An array without its step axis holds at every step. Under `jax.jit` or `jax.vmap`, only shapes
    are checked.

    Args:
        transitions: `[H, S, A, S]`; the last axis is the distribution of the next state. Or a SciPy sparse
            `[S * A, S]`, a list of A sparse `[S, S]`, or a list of H of either.
        transitions_by_action: `[H, A, S, S]`, or a sparse `[A * S, S]`, in place of `transitions`.
        reward: `[H, S, A]`.
        utility: `[H, S, A]`, or `[M, H, S, A]` for M constraints. Likewise `cost`.
        threshold: The least expected total utility; `[M]` for M constraints.
        budget: The greatest expected total cost; `[M]` for M constraints.
        step_limit: The greatest cost of any single action taken.
        transition_reward: A reward that depends on the next state, laid out as the transitions are. It adds to any
            `reward`. Likewise `transition_cost`, which for M constraints is a list of M.
        terminal_reward: `[S]`, earned in the last state reached. Likewise `terminal_cost`, which may be `[M, S]`.
        discount: Step h's payoffs are weighed by `discount^h`, and the terminal ones by `discount^H`.
        available: `[H, S, A]`, True for the actions that can be taken. Entries for the others are ignored.
        initial_state: An index, or a distribution `[S]`.
        safe_policy: `[H, S, A]`. By default, the safest policy; in a plain MDP, the uniform one.
        horizon: The number of steps, if no array has a step axis.
        noise: The standard deviation of Gaussian noise on observed payoffs.
    """
    given = dict(locals())
    names = [name for name in ("transitions", "transitions_by_action") if given[name] is not None]
    if len(names) != 1:
        raise ValueError("pass either transitions=, as [S, A, S], or transitions_by_action=, as [A, S, S]")
    by_action = transitions is None
    rows = read_rows(names[0], given[names[0]], by_action)
    mask = _mask(given, rows)
    moves = as_distributions(rows, mask)
    given |= with_mean_payoffs(given, lambda: moves, mask, by_action)
    terms = read_terms(given, rows.shape[-2:], {rows.name: rows.steps})
    return _assemble(kernel_of(moves, terms.horizon), terms)


def linear_cmdp(
    *,
    features: Any,
    mu: Any,
    reward: Any = None,
    utility: Any = None,
    threshold: Any = None,
    cost: Any = None,
    budget: Any = None,
    step_limit: Any = None,
    transition_reward: Any = None,
    transition_cost: Any = None,
    terminal_reward: Any = None,
    terminal_cost: Any = None,
    discount: Any = None,
    available: Any = None,
    initial_state: Any = 0,
    safe_policy: Any = None,
    horizon: int | None = None,
    noise: Any = 0.0,
) -> CMDP:
    """Build a problem whose transitions are `P[h, s, a] = features[s, a] @ mu[h]`.

    `features` is `[S, A, d]` and `mu` is `[H, d, S]`. The other arguments are those of `tabular_cmdp`.
    """
    given = dict(locals())
    features, mu = checks.real_array("features", features), checks.real_array("mu", mu)
    if features.ndim != 3 or features.size == 0:
        raise ValueError(f"features has shape {features.shape}, but needs (S, A, d)")
    states, actions, dim = features.shape
    if mu.ndim not in (2, 3) or mu.shape[-2:] != (dim, states) or mu.size == 0:
        raise ValueError(f"mu has shape {mu.shape}, but needs (H, {dim}, {states}), or ({dim}, {states}) if stationary")
    rows = Rows("mu", None, (*mu.shape[:-2], states, actions))
    if tables.is_one_hot(features):
        del given["features"], given["mu"]
        return tabular_cmdp(transitions=mu.reshape(*rows.shape, states), **given)
    mask = _mask(given, rows)
    features = tables.with_stand_ins(features, mask)
    kernel = LinearKernel(features, mu.reshape(-1, dim, states))
    if is_concrete(kernel):
        _check_product(kernel.features, kernel.mu)
    given |= with_mean_payoffs(given, lambda: rows._replace(table=features @ mu[..., None, :, :]), mask)
    return _assemble(kernel, read_terms(given, (states, actions), {"mu": rows.steps}))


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


def _mask(given: dict[str, Any], rows: Rows) -> Any:
    """Read `available` ahead of the other terms, since it says which transitions to check."""
    if given["available"] is None:
        return None
    table = tables.shaped("available", given["available"], rows.shape[-2:], (), given["horizon"])
    if table.ndim == 3:
        tables.find_horizon(given["horizon"], {rows.name: rows.steps, "available": len(table)})
    return tables.availability(table)


def _assemble(kernel: Kernel, terms: Terms) -> CMDP:
    if not is_concrete(kernel):  # it has yet to be computed
        entries = sum(part.size for part in jax.tree.leaves(kernel))
        tables.refuse_if_too_large((terms.horizon, *terms.reward.shape[1:]), terms.limit.size, other_entries=entries)
    kernel = jax.tree.map(jnp.asarray, kernel)
    cmdp = CMDP.unchecked(kernel=kernel, horizon=terms.horizon, labels=None, **_completed(kernel, terms))
    if is_concrete(cmdp) and np.min(cmdp.slack) < 0:
        raise InfeasibleError(why_unsafe(cmdp, terms.safe_policy is not None), cmdp)
    return cmdp


@jax.jit
def _completed(kernel: Kernel, terms: Terms) -> dict[str, Any]:
    """Derive the fields that the user did not give. The kernel is not returned, because that would copy it."""
    fields = terms.fields() | {"ridge": ridge_for_kernel(kernel), "slack": jnp.zeros_like(terms.limit)}
    cmdp = CMDP(kernel=kernel, horizon=terms.horizon, stored_safe_policy=terms.safe_policy, **fields)
    if terms.safe_policy is None:
        cmdp = cmdp.replace_unchecked(stored_safe_policy=_default_safe_policy(cmdp))
    return fields | {"stored_safe_policy": cmdp.stored_safe_policy, "slack": cmdp.with_slack().slack}


def _default_safe_policy(cmdp: CMDP) -> Any:
    own = cmdp.constraint
    if own.kind == "none":
        steps = 1 if cmdp.available is None else len(cmdp.available)
        return policies.uniform(cmdp.available, (steps, *cmdp.shape[1:]))
    safest = safest_policy(cmdp)
    if own.kind != "step_limit":
        return safest
    costs = own.payoff if cmdp.available is None else jnp.where(cmdp.available, own.payoff, jnp.inf)
    cheapest = costs.argmin(-1).astype(safest.actions.dtype)
    return policies.Plan(jnp.where((costs <= own.limit).any(-1).all(), cheapest, safest.actions))


class InfeasibleError(ValueError):
    """The safe policy of `cmdp` misses its limit."""

    def __init__(self, message: str, cmdp: CMDP | None = None) -> None:
        super().__init__(message)
        self.cmdp = cmdp


def why_unsafe(cmdp: CMDP, policy_was_given: bool) -> str:
    kind, limits = cmdp.constraint.kind, cmdp.constraint.limit
    safest = cmdp.replace_unchecked(stored_safe_policy=safest_policy(cmdp.unlabelled())).with_slack()
    reachable = policy_was_given and np.min(safest.slack) >= 0
    slack = np.asarray((cmdp if reachable else safest).slack)
    worst = np.unravel_index(np.argmin(slack / cmdp.constraint.unit), slack.shape)
    names = cmdp.labels.constraints if cmdp.labels else ()
    name = f"{kind}{[names[index] if names else int(index) for index in worst] or ''}"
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
