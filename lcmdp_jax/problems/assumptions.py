"""Host-side checks that a simulated problem meets what the simulator and its learners assume."""

from typing import Any

import numpy as np

from lcmdp_jax.core import checks
from lcmdp_jax.core.pytree import is_concrete
from lcmdp_jax.problems.cmdp import CMDP
from lcmdp_jax.problems.functional import FunctionCMDP
from lcmdp_jax.problems.kernels import TableKernel
from lcmdp_jax.problems.protocols import AnyTask, Problem

_MISFIT = 1e-4


def check_values(cmdp: Problem) -> None:
    """Check the numbers of a problem that may have been built under tracing, or of a stack of them."""
    if not isinstance(cmdp, CMDP) or not is_concrete(cmdp):
        return
    kernel, constraint = cmdp.kernel, cmdp.constraint
    rows = {"safe_policy": cmdp.safe_policy}
    if isinstance(kernel, TableKernel):
        rows["transitions"] = kernel.probabilities
    elif kernel.features is not None:
        features, mu = np.asarray(kernel.features), np.asarray(kernel.mu)
        # Signed terms cancel, which magnifies the rounding of float32.
        sums, sizes = (
            np.einsum("...sad,...hd->...hsa", x, y)
            for x, y in ((features, mu.sum(-1, float)), (abs(features), abs(mu).sum(-1)))
        )
        checks.sums_to_one("(features @ mu)", 1 + (sums - 1) / np.maximum(sizes, 1))
    if np.ndim(cmdp.initial_state) > np.ndim(cmdp.noise):
        rows["initial_state"] = cmdp.initial_state
    else:
        checks.indices("initial_state", np.asarray(cmdp.initial_state), cmdp.states)
    for name, table in rows.items():
        checks.is_distribution(name, np.asarray(table))
    for name, payoff in (("reward", cmdp.objective.payoff), (constraint.payoff_name, constraint.payoff)):
        checks.real_array(name, payoff)


def check_linear_payoffs(cmdp: Problem, norm_bound: Any = None) -> None:
    """Check that reward and utility are linear in the features, with coefficients no longer than the bound."""
    if not is_concrete(cmdp, norm_bound):
        return
    norm_bound = _longest_coefficients(cmdp.task) if norm_bound is None else norm_bound
    if isinstance(cmdp, FunctionCMDP):
        rows = cmdp.probe().rows
        for step in range(cmdp.horizon):
            features, reward, utility = (np.asarray(part)[:, step] for part in rows)
            _check_linear(f"reward at step {step} of sampled episodes", features[:, 0], reward[:, 0], np.inf)
            utility = np.moveaxis(utility[..., 0, :], 0, -2)
            _check_linear(f"utility at step {step} of sampled episodes", features[:, 0], utility, float(norm_bound))
    elif isinstance(cmdp, CMDP) and not cmdp.task.is_table:
        _check_linear("reward", cmdp.features, cmdp.reward, np.inf)
        _check_linear("utility", cmdp.features, cmdp.constraint.as_share(cmdp.utility), float(norm_bound))


def check_anchored_costs(cmdp: CMDP) -> None:
    """Check that the safe policy takes one free action in each state, and that payoffs are linear in the features."""
    if not is_concrete(cmdp):
        return
    safe = np.asarray(cmdp.safe_policy)
    checks.refuse_where(
        safe.max(-1) < 1, "safe_policy", safe.max(-1), "it must take one action in each state", "peaks at"
    )
    own = (safe * np.asarray(cmdp.cost)).sum(-1)
    fix = "each state needs a safe action of cost 0"
    checks.refuse_where(own > checks.RANGE_TOLERANCE * float(cmdp.step_limit), "safe_policy", own, fix, "costs")
    _check_linear("reward", cmdp.features, cmdp.reward, np.inf)
    _check_linear("cost", cmdp.features, cmdp.cost, _longest_coefficients(cmdp.task))


def _longest_coefficients(task: AnyTask) -> float:
    return np.sqrt(task.dim / float(task.ridge))


def _check_linear(name: str, features: Any, table: Any, norm_bound: float) -> None:
    rows = np.asarray(features, float).reshape(-1, features.shape[-1])
    targets = np.asarray(table, float).reshape(-1, len(rows)).T
    weights = np.linalg.lstsq(rows, targets, rcond=1e-6)[0]
    misfit = abs(rows @ weights - targets).T.reshape(table.shape)
    fix = "a payoff that is learned must be linear in the features"
    checks.refuse_where(misfit > _MISFIT * abs(targets).max(), name, misfit, fix, "differs from its best linear fit by")
    norms = np.linalg.norm(weights, axis=0).reshape(table.shape[:-2])
    fix = f"the confidence width assumes at most {norm_bound:.3g}, so scale the features up"
    checks.refuse_where(norms > norm_bound * (1 + _MISFIT), name, norms, fix, "has coefficients of norm")
