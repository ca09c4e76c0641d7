"""An environment with too many states to list, whose optimum is known by construction."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from lcmdp_jax.construct.functions import function_cmdp
from lcmdp_jax.core import checks, random
from lcmdp_jax.core.numerics import pick
from lcmdp_jax.core.products import weighted_sum
from lcmdp_jax.envs.paper import random_linear
from lcmdp_jax.planning.exact import solve
from lcmdp_jax.problems.functional import FunctionCMDP


class _Model(NamedTuple):
    """State `s` is member `s // kinds` of kind `s % kinds`."""

    features: Array  # [kinds, A, d]
    mu: Array  # [H, d, kinds]
    reward: Array  # [H, kinds, A]
    utility: Array
    safe_policy: Array
    members: Array  # of each kind


def _own(model: _Model, state: Array, table: Array) -> Array:
    """Take a state's row from a table `[kinds, A, ...]`. Every other member has the actions in reverse."""
    member, kind = jnp.divmod(state, len(model.features))
    return jnp.where(member % 2 == 1, pick(table, kind)[::-1], pick(table, kind))


def _with_blend(state: Array, rows: Array) -> Array:
    # Multiplying by the bits of the golden ratio spreads the states' shares evenly over [0, 1).
    share = (state.astype(jnp.uint32) * jnp.uint32(0x9E3779B9) >> 8).astype(float) * 2.0**-24
    return jnp.concatenate([rows, share * rows[:1] + (1 - share) * rows[1:2]])


def _features(model: _Model, state: Array) -> Array:
    return _with_blend(state, _own(model, state, model.features))


def _reward(model: _Model, step: Array, state: Array) -> Array:
    return _with_blend(state, _own(model, state, pick(model.reward, step)))


def _utility(model: _Model, step: Array, state: Array) -> Array:
    return _with_blend(state, _own(model, state, pick(model.utility, step)))


def _safe_policy(model: _Model, step: Array, state: Array) -> Array:
    return jnp.append(_own(model, state, pick(model.safe_policy, step)), 0)


def _next_state(model: _Model, key: Array, step: Array, state: Array, action: Array) -> Array:
    # One call of the fused cipher gives both draws.
    kind_bits, member_bits = random.threefry(jax.random.key_data(key), jnp.uint32(0), jnp.uint32(0))
    chances = weighted_sum(pick(_features(model, state), action), pick(model.mu, step))
    kind = random.categorical(chances, (kind_bits >> 8).astype(float) * 2.0**-24)
    return (member_bits % model.members).astype(jnp.int32) * len(model.features) + kind


def crowd(
    key: Array,
    *,
    states: int = 10**9,
    kinds: int = 10,
    actions: int = 3,
    dim: int = 5,
    horizon: int = 4,
    fraction: float = 0.68,
    rollouts: int = 256,
) -> FunctionCMDP:
    """A linear problem over up to 2^31 states, each with features of its own.

    Every state belongs to one of a few kinds, which form a small linear problem. It offers its kind's actions, and one
    more that blends two of them in a proportion of its own. A blend is worth what mixing the two is worth, so the
    optimum is that of the small problem.
    """
    kinds, actions = checks.count("kinds", kinds), checks.count("actions", actions, least=3)
    members = checks.count("states", states, least=kinds) // kinds
    small = random_linear(key, states=kinds, actions=actions - 1, dim=dim, horizon=horizon, fraction=fraction)
    model = _Model(small.features, small.mu, small.reward, small.utility, small.safe_policy, jnp.uint32(members))
    return function_cmdp(
        features=Partial(_features, model),
        reward=Partial(_reward, model),
        utility=Partial(_utility, model),
        safe_policy=Partial(_safe_policy, model),
        next_state=Partial(_next_state, model),
        initial_state=small.initial_state,
        threshold=small.threshold,
        slack=small.slack,
        horizon=horizon,
        optimal_value=solve(small).reward,
        rollouts=rollouts,
    )
