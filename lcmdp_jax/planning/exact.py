"""Exact tools for a known problem. All work under `jax.jit`, `jax.vmap` and `jax.grad`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from lcmdp_jax.core import checks
from lcmdp_jax.core.horizon import Step
from lcmdp_jax.core.products import mean_under
from lcmdp_jax.core.pytree import in_working_precision, is_concrete
from lcmdp_jax.planning import vertices
from lcmdp_jax.planning.linear_program import best_occupancy
from lcmdp_jax.planning.sensitivity import Optimum, optimum_tangent
from lcmdp_jax.problems import tables
from lcmdp_jax.problems.cmdp import CMDP
from lcmdp_jax.problems.function_task import as_pytree
from lcmdp_jax.problems.functional import FunctionCMDP
from lcmdp_jax.problems.protocols import Problem
from lcmdp_jax.problems.records import Mixture, Score, Value


class Solution(NamedTuple):
    """The best safe policy and its values. The values are NaN if no policy is safe."""

    policy: Float[Array, "H S A"]
    reward: Array
    utility: Array
    multiplier: Array  # the reward lost per unit by which the limit tightens
    cost: Array | None = None
    budget: Array | None = None


def evaluate(cmdp: CMDP | FunctionCMDP, policy: Any, key: Array | None = None) -> Value:
    """Return a policy's expected total reward and utility. Where states are listed, it may be a `Mixture`.

    For a problem given by functions, the policy is a function `(step, state) -> [A]`, and the values are Monte Carlo
    estimates drawn with `key`, with their standard errors.
    """
    if isinstance(cmdp, CMDP):
        checked = _checked_mixture(cmdp, policy) if isinstance(policy, Mixture) else _checked_policy(cmdp, policy)
        return _exact_value(cmdp, checked)._replace(budget=cmdp.budget)
    if not isinstance(cmdp, FunctionCMDP):
        raise ValueError(f"cmdp is {type(cmdp).__name__}; build it with tabular_cmdp, linear_cmdp or function_cmdp")
    if key is None:
        raise ValueError("a problem given by functions is evaluated by Monte Carlo; pass key=")
    if not callable(policy):
        raise ValueError(f"policy is {type(policy).__name__}; pass a function (step, state) -> [A]")
    policy = as_pytree(policy)
    cmdp.sample(policy)[1].check_policy("policy")
    value = score(cmdp, policy, jax.random.key_data(key)).value
    if is_concrete(value) and not jnp.isfinite(value.reward):
        raise ValueError("policy is no distribution, or a function gave NaN, in a state that is rarely visited")
    return value


@jax.jit
def _exact_value(cmdp: CMDP, played: Array | Mixture) -> Value:
    cmdp, played = in_working_precision((cmdp, played))
    reward, safety = cmdp.totals(played)
    return Value(reward, _utility(cmdp, played, safety), cmdp.constraint.totals(safety)[1])


@jax.custom_jvp
def _utility(cmdp: CMDP, played: Array | Mixture, safety: Array) -> Array:
    return cmdp.constraint.totals(safety)[0]


@_utility.defjvp
def _differentiate_utility(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Utility is safety plus a constant for each step. Its usual gradient in a policy counts those constants too."""

    def counted(cmdp: CMDP, played: Array | Mixture, safety: Array) -> Array:
        steps = cmdp.replace_unchecked(reward=jnp.ones_like(cmdp.reward)).totals(played)[0]
        return cmdp.constraint.as_utility(safety, steps)

    return _utility(*primals), jax.jvp(counted, primals, tangents)[1]


@jax.jit
def score(cmdp: Problem, policy: Any, key: Any) -> Score:
    return in_working_precision(cmdp).score(in_working_precision(policy), key, jnp.int32(0))


def occupancy(cmdp: CMDP, policy: Any) -> Float[Array, "H S A"]:
    """Return the probability that a policy takes each action in each state at each step."""
    _need_listed_states(cmdp, "occupancy")
    return _occupancy(cmdp, _checked_policy(cmdp, policy))


@jax.jit
def _occupancy(cmdp: CMDP, policy: Array) -> Float[Array, "H S A"]:
    cmdp, policy = in_working_precision((cmdp, policy))
    return vertices.occupancies(cmdp.kernel.push, cmdp.initial_state, policy)


def solve(cmdp: CMDP) -> Solution:
    """Return the safe policy of highest reward. With several constraints, HiGHS finds it on the host."""
    _need_listed_states(cmdp, "solve")
    return _solve(cmdp)


@jax.jit
def _solve(cmdp: CMDP) -> Solution:
    cmdp = in_working_precision(cmdp)
    policy, reward, safety, multiplier, feasible = _optimum(cmdp)
    utility, cost = cmdp.constraint.totals(safety)
    reward, utility, multiplier, cost = jax.tree.map(
        lambda x: x * jnp.where(feasible, 1, jnp.nan), (reward, utility, multiplier, cost)
    )
    return Solution(policy, reward, utility, multiplier, cost, cmdp.budget)


@jax.custom_jvp
def _optimum(cmdp: CMDP) -> Optimum:
    constraint = cmdp.constraint
    if constraint.count > 1:
        best, multiplier = best_occupancy(cmdp)
        policy, feasible = vertices.policy_of(best, cmdp.safe_policy), jnp.isfinite(multiplier).all()
    else:
        limits = (limit.reshape(()) for limit in (constraint.bound, constraint.tolerance))
        edge = vertices.find_edge(lambda weights: _furthest(cmdp, weights), *limits)
        policy = vertices.mix(edge, lambda plan: _occupancy(cmdp, plan), edge.safe.plan)
        multiplier, feasible = edge.multiplier.reshape(constraint.shape), edge.feasible
    reward, safety = cmdp.totals(policy)
    return Optimum(policy, reward, safety, multiplier, feasible)


@_optimum.defjvp
def _differentiate(problems: tuple[CMDP], changes: tuple[CMDP]) -> tuple[Optimum, Optimum]:
    optimum = _optimum(*problems)
    return optimum, optimum_tangent(*problems, *changes, optimum)


@jax.jit
def safest_policy(cmdp: CMDP) -> Float[Array, "H S A"]:
    """Return the policy of greatest slack; with several constraints, of greatest least slack, each in its `unit`."""
    cmdp = jax.lax.stop_gradient(cmdp)
    if cmdp.constraint.count > 1:
        return vertices.policy_of(best_occupancy(cmdp, widest_margin=True)[0], cmdp.task.uniform_policy())
    return _furthest(cmdp, (jnp.zeros(()), jnp.ones(()))).plan


def _furthest(cmdp: CMDP, weights: tuple[Array, Array]) -> vertices.Vertex:
    payoffs = jnp.stack([cmdp.reward, cmdp.constraint.safety().reshape(cmdp.reward.shape)])

    def backup(step: Step, following: Any) -> tuple[Array, Array]:
        q = step.take_step_and_states(payoffs) + (0 if step.is_last else cmdp.kernel.expect(step, following))
        policy = vertices.greedy(q[0], q[1], weights)
        return mean_under(policy, q), policy

    (reward, safety), policy = cmdp.task.backward_from_start(backup, jnp.zeros((2, 1)))
    return vertices.Vertex(reward, safety, policy)


def _checked_policy(cmdp: CMDP, policy: Any) -> Array:
    return jnp.asarray(tables.policy("policy", checks.real_array("policy", policy), cmdp.reward.shape))


def _checked_mixture(cmdp: CMDP, mixture: Mixture) -> Mixture:
    weights = checks.distributions("weights", checks.real_array("weights", mixture.weights))
    return Mixture(weights, jnp.stack([_checked_policy(cmdp, policy) for policy in mixture.policies]))


def _need_listed_states(cmdp: Any, tool: str) -> None:
    if not isinstance(cmdp, CMDP):
        raise ValueError(f"{tool} needs a problem from tabular_cmdp or linear_cmdp, but got {type(cmdp).__name__}")
