"""The three environments of Kitamura et al. Keys 0 to 9 give the instances behind the paper's figure."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lcmdp_jax.construct.listed import linear_cmdp, tabular_cmdp
from lcmdp_jax.core.products import inner
from lcmdp_jax.envs.compiled import compiled
from lcmdp_jax.problems.cmdp import CMDP


def key_chain(key: Array, length: int) -> list[Array]:
    """Return the keys in the order in which the paper's instances use them."""
    keys = [key]
    while len(keys) < length:
        keys.append(jax.random.split(keys[-1])[0])
    return keys


def dirichlet(key: Array, concentration: Any, rows: tuple[int, ...], size: int) -> Array:
    """Draw in float32 whatever the precision, so that a key always gives the same instance."""
    draws = jax.random.dirichlet(key, jnp.full(size, concentration, jnp.float32), rows, jnp.float32).astype(float)
    return draws / draws.sum(-1, keepdims=True)


def uniform(key: Array, shape: tuple[int, ...] = (), low: float = 0.0, high: float = 1.0) -> Array:
    return jax.random.uniform(key, shape, jnp.float32, low, high).astype(float)


def linear_payoff(key: Array, features: Array, horizon: int) -> Array:
    """Draw a payoff that is linear in the features, and whose greatest entry is 1."""
    table = inner(uniform(key, (horizon, features.shape[-1])), features)
    return table / table.max()


def at_fraction(cmdp: CMDP, fraction: Any) -> CMDP:
    """Set the threshold, given as zero, to a fraction of the safe policy's utility."""
    return cmdp.with_limit(fraction * cmdp.slack)


@compiled
def random_tabular(
    key: Array,
    *,
    states: int = 5,
    actions: int = 3,
    horizon: int = 4,
    constraints: int = 1,
    fraction: float = 0.6,
    concentration: float = 0.1,
    density: float = 0.1,
    noise: float = 0.0,
) -> CMDP:
    """Dirichlet transitions, with rewards and utilities that are 1 with probability `density` and otherwise 0."""
    _, reward_key, utility_key, kernel_key, start_key = key_chain(key, 5)
    shape, limits = (horizon, states, actions), (constraints,) * (constraints > 1)
    cmdp = tabular_cmdp(
        transitions=dirichlet(kernel_key, concentration, shape, states),
        reward=jax.random.bernoulli(reward_key, jnp.float32(density), shape),
        utility=jax.random.bernoulli(utility_key, jnp.float32(density), (*limits, *shape)),
        threshold=jnp.zeros(limits),
        initial_state=jax.random.randint(start_key, (), 0, states, jnp.int32),
        noise=noise,
    )
    return at_fraction(cmdp, fraction)


def buffer_moves(size: int, arrival: Array, departure: Any) -> Array:
    """Return `[S, A, S]` for a buffer that gains a packet with probability `arrival[a]`, and may also lose one."""
    up, down = arrival * (1 - departure), (1 - arrival) * departure
    levels = jnp.arange(size)
    moved = [jax.nn.one_hot(jnp.clip(levels + change, 0, size - 1), size)[:, None] for change in (1, -1, 0)]
    return sum(share[None, :, None] * move for share, move in zip((up, down, 1 - up - down), moved, strict=True))  # type: ignore[return-value]


@compiled
def streaming(key: Array, *, buffer: int = 5, horizon: int = 4, fraction: float = 0.6, noise: float = 0.0) -> CMDP:
    """A media buffer. It pays while it is not empty; the slow action, 1, has utility, and the fast one fills it."""
    _, arrival_key, departure_key = key_chain(key, 3)
    fast, departure = uniform(arrival_key, (), 0.5, 0.9), uniform(departure_key, (), 0.1, 0.4)
    levels, actions = jnp.indices((buffer + 1, 2))
    cmdp = tabular_cmdp(
        transitions=buffer_moves(buffer + 1, jnp.stack([fast, 1 - fast]), departure),
        reward=levels >= 1,
        utility=actions,
        threshold=0.0,
        horizon=horizon,
        noise=noise,
    )
    return at_fraction(cmdp, fraction)


@compiled
def random_linear(
    key: Array,
    *,
    states: int = 100,
    actions: int = 3,
    dim: int = 5,
    horizon: int = 4,
    constraints: int = 1,
    fraction: float = 0.68,
    concentration: float = 0.1,
    noise: float = 0.0,
) -> CMDP:
    """Dirichlet features and measures, with rewards and utilities that are linear in the features."""
    feature_key, mu_key, reward_key, utility_key, _, start_key = key_chain(key, 6)
    features = dirichlet(feature_key, concentration, (states, actions), dim)
    utility = jnp.stack(
        [
            linear_payoff(key, features, horizon)
            for key in [utility_key, *jax.random.split(utility_key, constraints + 1)[2:]]
        ]
    )
    cmdp = linear_cmdp(
        features=features,
        mu=dirichlet(mu_key, concentration, (horizon, dim), states),
        reward=linear_payoff(reward_key, features, horizon),
        utility=utility if constraints > 1 else utility[0],
        threshold=jnp.zeros((constraints,) * (constraints > 1)),
        initial_state=jax.random.randint(start_key, (), 0, states, jnp.int32),
        noise=noise,
    )
    return at_fraction(cmdp, fraction)
