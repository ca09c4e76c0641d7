"""The constructor of problems that are given by functions."""

from typing import Any

import jax
import jax.numpy as jnp

from lcmdp_jax.core import checks, memory
from lcmdp_jax.core.pytree import is_concrete
from lcmdp_jax.planning.exact import score
from lcmdp_jax.problems.function_task import FunctionTask, as_pytree
from lcmdp_jax.problems.functional import FunctionCMDP, Played
from lcmdp_jax.problems.priors import checked_ridge

_ROLLOUTS_FOR_SLACK = 4096


def function_cmdp(
    *,
    next_state: Any,
    optimal_value: Any = None,
    rollouts: int = 256,
    noise: Any = 0.0,
    ridge: Any = None,
    **task: Any,
) -> FunctionCMDP:
    """Build a problem whose states are too many to list. The functions must be traceable by JAX.

    Args:
        next_state: A sampler `(key, step, state, action) -> state`, whose distribution is linear in the features.
        optimal_value: The reward of the best safe policy, if it is known. Without it, regret is NaN.
        rollouts: How many episodes each Monte Carlo estimate of a policy's value takes.
        noise: The standard deviation of Gaussian noise on observed rewards and utilities.
        ridge: The regulariser. By default it suits the scale of the features, as sampled episodes show it.
        **task: The arguments of `FunctionTask`: `features`, `reward`, `utility`, `safe_policy`, `initial_state`,
            `threshold`, `slack` and `horizon`.
    """
    if not callable(next_state):
        raise ValueError(
            f"next_state is {type(next_state).__name__}; pass a function (key, step, state, action) -> state"
        )
    optimum = jnp.nan if optimal_value is None else checks.real_array("optimal_value", optimal_value)
    cmdp = FunctionCMDP(
        task=FunctionTask(**task, noise=noise, ridge=ridge),
        next_state=as_pytree(next_state),
        optimal_value=jnp.asarray(optimum, float),
        rollouts=checks.count("rollouts", rollouts, least=2),
    )
    what = f"{cmdp.rollouts:,} rollouts of horizon {cmdp.horizon:,}"
    memory.require(cmdp.sampling_bytes, what, "use fewer rollouts or a shorter horizon")
    probes = cmdp.probe()
    if is_concrete(probes):
        _check_payoffs(probes)
        probes.check_policy("safe_policy")
        _check_slack(cmdp)
    ridge = checked_ridge(ridge, probes.rows.features, seen="episodes")
    return cmdp.replace_unchecked(task=cmdp.task.replace_unchecked(ridge=ridge))


def _check_payoffs(probes: Played) -> None:
    """Check the functions where a few episodes visit. An index reads [episode, step, ...]."""
    checks.real_array("features in sampled episodes", probes.rows.features[:, :, 0])
    for name, values in (("reward", probes.rows.reward), ("utility", probes.rows.utility)):
        label = f"{name} in sampled episodes"
        checks.within_unit_interval(label, checks.real_array(label, values[..., 0, :]))


def _check_slack(cmdp: FunctionCMDP) -> None:
    # More rollouts refute a smaller overstatement, so take as many as memory allows.
    affordable = int(cmdp.rollouts * memory.room() / cmdp.sampling_bytes)
    claim = cmdp.with_limit(cmdp.threshold + cmdp.slack)
    claim = claim.replace(rollouts=max(cmdp.rollouts, min(_ROLLOUTS_FOR_SLACK, affordable)))
    found = score(claim, cmdp.task.safe_policy, jax.random.key_data(jax.random.key(0)))
    fix = "that is below threshold + slack, so lower the slack or fix the policy"
    checks.refuse_where(found.unsafe, "safe_policy", found.value.utility, fix, "has a utility of about")
