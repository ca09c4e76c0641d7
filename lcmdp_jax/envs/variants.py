"""Environments for bandits, for a limit on each step, and for several constraints."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lcmdp_jax.construct.listed import linear_cmdp, tabular_cmdp
from lcmdp_jax.core.products import inner
from lcmdp_jax.envs.compiled import compiled
from lcmdp_jax.envs.paper import at_fraction, buffer_moves, dirichlet, uniform
from lcmdp_jax.planning.exact import evaluate
from lcmdp_jax.problems.cmdp import CMDP


@compiled
def linear_bandit(key: Array, *, actions: int = 10, dim: int = 5, fraction: float = 0.7, noise: float = 0.1) -> CMDP:
    """One state and one step. Reward and utility are linear in Dirichlet features, and they pull against each other."""
    feature_key, reward_key, utility_key = jax.random.split(key, 3)
    features = dirichlet(feature_key, 0.3, (1, actions), dim)
    pay = uniform(reward_key, (1, dim))
    cmdp = linear_cmdp(
        features=features,
        mu=jnp.ones((1, dim, 1)),
        reward=inner(pay, features),
        utility=inner(0.7 * (1 - pay) + 0.3 * uniform(utility_key, (1, dim)), features),
        threshold=0.0,
        noise=noise,
    )
    return at_fraction(cmdp, fraction)


@compiled
def star(
    key: Array,
    *,
    states: int = 10,
    rays: int = 3,
    points: int = 5,
    dim: int = 5,
    horizon: int = 3,
    step_limit: float = 0.4,
    noise: float = 0.05,
) -> CMDP:
    """A linear problem with a limit on each action's cost, for `NCSLSVI`.

    Action 0 is free. The others lie along `rays` segments that lead away from it, at 1, 1/2, 1/4, ... of their length.
    """
    if dim < 3:
        raise ValueError(f"dim is {dim}; it must be at least 3, because two coordinates are free of cost")
    anchor_key, ray_key, mu_key, cost_key, reward_key = jax.random.split(key, 5)
    anchors = jnp.pad(dirichlet(anchor_key, 1.0, (states, 1), 2), ((0, 0), (0, 0), (0, dim - 2)))
    offsets = dirichlet(ray_key, 0.3, (states, rays), dim) - anchors
    along = (0.5 ** jnp.arange(points)[::-1])[None, None, :, None] * offsets[:, :, None]
    features = jnp.concatenate([anchors, anchors + along.reshape(states, -1, dim)], 1)
    prices = (0.3 + 0.7 * uniform(cost_key, (horizon, dim))).at[:, :2].set(0)
    return linear_cmdp(
        features=features,
        mu=dirichlet(mu_key, 0.3, (horizon, dim), states),
        reward=inner(0.7 * prices + 0.3 * uniform(reward_key, (horizon, dim)), features),
        cost=inner(prices, features),
        step_limit=step_limit,
        safe_policy=jnp.zeros(features.shape[:2]).at[:, 0].set(1),
        noise=noise,
    )


@compiled
def streaming_with_stalls(
    key: Array, *, buffer: int = 5, horizon: int = 6, energy: float = 0.15, stalls: float = 0.3, noise: float = 0.0
) -> CMDP:
    """A media buffer with budgets on energy and on stalls. At the defaults, both bind.

    Action 0 fetches high quality fast, which pays 1 and costs energy. Action 1 fetches it slowly, which pays 0.8.
    Action 2 fetches low quality, which arrives as often as under action 0 and pays nothing. An empty buffer is a stall.

    `energy` is a share of the horizon. `stalls` runs from 0, the stalls of always fetching fast, to 1, those of never.
    """
    arrival_key, departure_key = jax.random.split(key)
    fast = uniform(arrival_key, (), 0.8, 0.9)
    levels, actions = jnp.indices((buffer + 1, 3))
    tables: dict[str, Any] = {
        "transitions": buffer_moves(
            buffer + 1, jnp.stack([fast, 1 - fast, fast]), uniform(departure_key, (), 0.1, 0.4)
        ),
        "reward": jnp.array([1.0, 0.8, 0.0])[actions],
        "horizon": horizon,
    }
    stalling = tabular_cmdp(**tables, cost=levels == 0, budget=horizon, safe_policy=actions == 0)
    fewest, most = (evaluate(stalling, actions == always).cost for always in (0, 1))
    budget = jnp.stack([energy * horizon, fewest + stalls * (most - fewest)])  # type: ignore[operator]
    return tabular_cmdp(**tables, cost=jnp.stack([actions == 0, levels == 0]), budget=budget, noise=noise)
