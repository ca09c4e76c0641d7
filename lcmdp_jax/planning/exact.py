"""Exact tools for a known problem. All work under `jax.jit`, `jax.vmap` and `jax.grad`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from lcmdp_jax.core import checks
from lcmdp_jax.core.horizon import LONGEST_WITHOUT_DRIFT, Step
from lcmdp_jax.core.pytree import in_working_precision, is_concrete
from lcmdp_jax.planning import vertices
from lcmdp_jax.planning.columns import best_blend
from lcmdp_jax.planning.induction import REWARD, SAFETY, induction, mixed
from lcmdp_jax.planning.sensitivity import Optimum, optimum_tangent
from lcmdp_jax.problems import tables
from lcmdp_jax.problems.cmdp import CMDP
from lcmdp_jax.problems.function_task import as_pytree
from lcmdp_jax.problems.functional import FunctionCMDP
from lcmdp_jax.problems.policies import Plan, as_table
from lcmdp_jax.problems.protocols import Problem
from lcmdp_jax.problems.records import Mixture, Score, Value


class Solution(NamedTuple):
    """The best safe policy and its values. The values are NaN if no policy is safe.

    In a state that it never reaches, the policy takes an action that is best when costs are priced by the multiplier.
    """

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
        checked = _checked_mixture(cmdp, policy) if isinstance(policy, Mixture) else checked_policy(cmdp, policy)
        return _exact_value(cmdp.unlabelled(), checked)._replace(budget=cmdp.budget)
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
        ones = jax.tree.map(jnp.ones_like, cmdp.objective)
        steps = cmdp.replace_unchecked(objective=ones, discount=None).totals(played)[0]
        return cmdp.constraint.as_utility(safety, steps)

    return _utility(*primals), jax.jvp(counted, primals, tangents)[1]


@jax.jit
def score(cmdp: Problem, policy: Any, key: Any) -> Score:
    return in_working_precision(cmdp).score(in_working_precision(policy), key, jnp.int32(0))


def occupancy(cmdp: CMDP, policy: Any) -> Float[Array, "H S A"]:
    """Return the probability that a policy takes each action in each state at each step."""
    need_listed_states(cmdp, "occupancy")
    return _occupancy(cmdp.unlabelled(), checked_policy(cmdp, policy))


@jax.jit
def _occupancy(cmdp: CMDP, policy: Array) -> Float[Array, "H S A"]:
    cmdp, policy = in_working_precision((cmdp, policy))
    return vertices.occupancies(cmdp.kernel.push, cmdp.initial_state, as_table(policy, cmdp.shape))


def value_function(cmdp: CMDP, policy: Any) -> Value:
    """Return what a policy can expect from each step and state on, as `[*M, H + 1, S]`.

    The last row holds the terminal payoffs. Each row is discounted from its own step.
    """
    need_listed_states(cmdp, "value_function")
    return _value_function(cmdp.unlabelled(), checked_policy(cmdp, policy))


@jax.jit
def _value_function(cmdp: CMDP, policy: Array) -> Value:
    cmdp, policy = in_working_precision((cmdp, policy))
    terminal = [jnp.broadcast_to(x, (*x.shape[:-1], cmdp.states)) for x in cmdp.terminal_values()]

    def backup(step: Step, following: list[Array]) -> tuple[list[Array], list[Array]]:
        values = cmdp.backup(policy, step, following)
        return values, values

    earlier = cmdp.backward(backup, terminal)[1]
    reward, safety = (
        jnp.moveaxis(jnp.append(x, last[None], 0), 0, -2) for x, last in zip(earlier, terminal, strict=True)
    )
    steps = jnp.broadcast_to(cmdp.depth - jnp.arange(cmdp.horizon + 1.0)[:, None], safety.shape)
    return Value(reward, cmdp.constraint.as_utility(safety, steps), cmdp.constraint.totals(safety)[1])


def solve(cmdp: CMDP) -> Solution:
    """Return the safe policy of highest reward."""
    need_listed_states(cmdp, "solve")
    # Waiting keeps a loop of solves from holding many large policies at once, and raises here if memory runs out.
    return jax.block_until_ready(_solve(cmdp.unlabelled()))


@jax.jit
def optimal_values(cmdp: CMDP) -> Solution:
    """`solve`, without the time and the memory that its policy takes."""
    return _solve(cmdp)._replace(policy=None)  # type: ignore[arg-type]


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
    if constraint.kind == "none":
        (reward,), plan = induction(cmdp, REWARD)(None)
        return Optimum(as_table(plan, cmdp.shape), reward, constraint.bound, constraint.bound, jnp.bool(True))
    found = (_under_several if constraint.count > 1 else _under_one)(cmdp)
    if cmdp.horizon <= LONGEST_WITHOUT_DRIFT:
        return found
    # Of actions that tie, induction takes the one that rounding favours. Evaluating again has no such bias.
    reward, safety = cmdp.totals(found.policy)
    return found._replace(reward=reward, safety=safety)


def _under_one(cmdp: CMDP) -> Optimum:
    constraint, furthest = cmdp.constraint, induction(cmdp)

    def vertex(weights: tuple[Array, Array]) -> vertices.Vertex:
        (reward, safety), plan = furthest(weights)
        return vertices.Vertex(reward, safety, plan)

    edge = vertices.find_edge(vertex, constraint.bound.reshape(()), constraint.tolerance.reshape(()))
    policy = mixed(cmdp, edge.shares, [edge.risky.plan, edge.safe.plan], edge.last.plan)
    safety, multiplier = (x.reshape(constraint.shape) for x in (edge.mean(lambda end: end.safety), edge.multiplier))
    return Optimum(policy, edge.mean(lambda end: end.reward), safety, multiplier, edge.feasible)


def _under_several(cmdp: CMDP) -> Optimum:
    shares, plans, totals, multiplier, last, feasible = best_blend(induction(cmdp), cmdp.constraint)
    return Optimum(mixed(cmdp, shares, plans, last), totals[0], totals[1:], multiplier, feasible)


@_optimum.defjvp
def _differentiate(problems: tuple[CMDP], changes: tuple[CMDP]) -> tuple[Optimum, Optimum]:
    optimum = _optimum(*problems)
    return optimum, optimum_tangent(*problems, *changes, optimum)


@jax.jit
def safest_policy(cmdp: CMDP) -> Plan | Float[Array, "H S A"]:
    """Return the policy of greatest slack; with several constraints, of greatest least slack, each in its `unit`."""
    cmdp = jax.lax.stop_gradient(cmdp)
    if cmdp.constraint.count == 1:
        return induction(cmdp, SAFETY)(None)[1]
    blend = best_blend(induction(cmdp), cmdp.constraint, widest_margin=True)
    return mixed(cmdp, blend.shares, blend.plans, blend.last)


def checked_policy(cmdp: CMDP, policy: Any) -> Array:
    """Return a user's policy as `[1 or H, S, A]`."""
    table = tables.shaped("policy", policy, cmdp.shape[1:], (), cmdp.horizon)
    tables.find_horizon(cmdp.horizon, {"policy": len(table) if table.ndim == 3 else None})
    available = (
        cmdp.available if cmdp.available is None or not is_concrete(cmdp.available) else np.asarray(cmdp.available)
    )
    return jnp.asarray(tables.policy("policy", table, available))


def _checked_mixture(cmdp: CMDP, mixture: Mixture) -> Mixture:
    weights = checks.distributions("weights", checks.real_array("weights", mixture.weights))
    return Mixture(
        weights, jnp.stack([as_table(checked_policy(cmdp, policy), cmdp.shape) for policy in mixture.policies])
    )


def need_listed_states(cmdp: Any, tool: str) -> None:
    if not isinstance(cmdp, CMDP):
        raise ValueError(f"{tool} needs a problem from tabular_cmdp or linear_cmdp, but got {type(cmdp).__name__}")
