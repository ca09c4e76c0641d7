"""Families written to break a safety certificate. `lcmdp audit` runs them."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from lcmdp_jax.construct.listed import linear_cmdp, tabular_cmdp
from lcmdp_jax.envs.compiled import compiled
from lcmdp_jax.envs.paper import at_fraction, dirichlet, linear_payoff, uniform
from lcmdp_jax.problems.cmdp import CMDP


def _log_uniform(key: Array, low: float, high: float, shape: tuple[int, ...] = ()) -> Array:
    return jnp.exp(uniform(key, shape, math.log(low), math.log(high)))


def _with_pit(risks: Array, paid: Array, horizon: int, share: Array) -> CMDP:
    """Two states: a ledge, which has utility, and a pit. Action 1 pays `paid[h]`, and falls with `risks[h]`.

    The threshold allows `share` of the utility that always taking action 1 would lose.
    """
    falls = jnp.stack([jnp.stack([0 * risks, risks], -1), jnp.ones((horizon, 2))], 1)
    states, actions = jnp.indices((2, 2))
    cmdp = tabular_cmdp(
        transitions=jnp.stack([1 - falls, falls], -1),
        reward=paid[:, None, None] * actions[None],
        utility=states == 0,
        threshold=0.0,
    )
    reckless = cmdp.score(jnp.broadcast_to(actions, cmdp.shape)).value.utility
    return cmdp.with_limit(horizon - share * (horizon - reckless))


@compiled
def gamble(key: Array, *, rarest: float = 0.02) -> CMDP:
    """Two steps, so that one estimated probability decides safety, with no other penalty to hide its error."""
    risk_key, share_key = jax.random.split(key)
    risk = jnp.exp(jnp.log(rarest) + uniform(risk_key) * jnp.log(0.7 / rarest))
    return _with_pit(jnp.stack([risk, 0]), jnp.array([1.0, 0.0]), 2, uniform(share_key, (), 0.8, 1.0))


@compiled
def rare_catastrophe(key: Array, *, horizon: int = 6) -> CMDP:
    """Only the first step is risky, and it loses everything once in 10 to 1,000 tries."""
    risk_key, share_key = jax.random.split(key)
    first = jnp.arange(horizon) == 0
    return _with_pit(
        first * _log_uniform(risk_key, 1e-3, 0.1), first.astype(float), horizon, uniform(share_key, (), 0.7, 1.0)
    )


@compiled
def long_horizon(key: Array, *, horizon: int = 32) -> CMDP:
    """Every step has its own risk of the pit, so the learner can pick those that have been lucky."""
    risk_key, pay_key, share_key = jax.random.split(key, 3)
    risks = _log_uniform(risk_key, 1e-3, 0.1, (horizon,))
    return _with_pit(risks, uniform(pay_key, (horizon,)), horizon, uniform(share_key, (), 0.3, 0.9))


def _opposed_table(key: Array, shape: tuple[int, int, int], start: Array | int) -> CMDP:
    """Random transitions, with a reward that is highest where the utility is lowest."""
    kernel_key, utility_key = jax.random.split(key)
    utility = (uniform(utility_key, shape) < 0.5).astype(float)
    transitions = dirichlet(kernel_key, 0.3, shape, shape[1])
    return tabular_cmdp(
        transitions=transitions, reward=1 - utility, utility=utility, threshold=0.0, initial_state=start
    )


@compiled
def tiny_slack(key: Array) -> CMDP:
    """A threshold within 0.3% to 10% of the highest utility."""
    table_key, slack_key = jax.random.split(key)
    return at_fraction(_opposed_table(table_key, (3, 3, 2), 0), 1 - _log_uniform(slack_key, 3e-3, 0.1))


@compiled
def random_start(key: Array) -> CMDP:
    """A start distribution under which some states are rare."""
    table_key, start_key = jax.random.split(key)
    return at_fraction(_opposed_table(table_key, (3, 5, 3), dirichlet(start_key, 0.3, (), 5)), 0.8)


@compiled
def many_actions(key: Array, *, actions: int = 16) -> CMDP:
    """Many gambles that are all the same, so that the learner picks the one whose estimate errs the most."""
    risk = uniform(key, (), 0.1, 0.6)
    states, moves = jnp.indices((2, actions))
    falls = jnp.where(states == 1, 1, risk * (moves > 0))
    return tabular_cmdp(
        transitions=jnp.stack([1 - falls, falls], -1),
        reward=jnp.stack([moves > 0, jnp.zeros_like(moves)]),
        utility=states == 0,
        threshold=2 - 0.9 * risk,
    )


def _opposed_linear(key: Array, features: Array, mu: Array, weights: Array, fraction: float, horizon: int) -> CMDP:
    """Utility that depends on the state alone, so that all of it has to be estimated."""
    state_key, reward_key = jax.random.split(key)
    good = (uniform(state_key, (len(features), 1)) < 0.5).at[0].set(True)
    reward = linear_payoff(reward_key, weights, horizon)
    cmdp = linear_cmdp(
        features=features, mu=mu, reward=reward, utility=good * jnp.ones(features.shape[:2]), threshold=0.0
    )
    return at_fraction(cmdp, fraction)


@compiled
def collinear_features(key: Array, *, states: int = 8, dim: int = 4, horizon: int = 3) -> CMDP:
    """Features within 1% to 30% of one direction, whose small differences decide the transitions."""
    feature_key, mu_key, squeeze_key, rest_key = jax.random.split(key, 4)
    weights, mu = dirichlet(feature_key, 0.3, (states, 3), dim), dirichlet(mu_key, 0.1, (horizon, dim), states)
    squeeze, centre = _log_uniform(squeeze_key, 0.01, 0.3), mu.mean(1, keepdims=True)
    features = (1 - squeeze) / dim + squeeze * weights
    return _opposed_linear(rest_key, features, centre + (mu - centre) / squeeze, weights, 0.9, horizon)


def _signed(feature_key: Array, mu_key: Array, states: int, dim: int, steps: int) -> tuple[Array, Array, Array]:
    """Return features of either sign, their `mu`, and the mixing weights behind them."""
    weights, mu = dirichlet(feature_key, 0.3, (states, 3), dim), dirichlet(mu_key, 0.1, (steps, dim), states)
    centre = mu.mean(1, keepdims=True)
    features = jnp.concatenate([jnp.full((states, 3, 1), 0.5), 0.9 * (weights - 1 / dim)], -1)
    return features, jnp.concatenate([2 * centre, (mu - centre) / 0.9], 1), weights


@compiled
def signed_features(key: Array, *, states: int = 8, dim: int = 4, horizon: int = 3) -> CMDP:
    """Features of either sign around a common point, so that estimates extrapolate, with negative weights."""
    feature_key, mu_key, rest_key = jax.random.split(key, 3)
    return _opposed_linear(rest_key, *_signed(feature_key, mu_key, states, dim, horizon), 0.9, horizon)


@compiled
def borrowed_variance(key: Array) -> CMDP:
    """A quiet action whose estimate extrapolates from two noisy ones, and so has more variance than it shows."""
    risk_key, share_key = jax.random.split(key)
    risk = _log_uniform(risk_key, 0.03, 0.3)
    # On the ledge: a sure action, two noisy ones that pay well, and the quiet one beyond them.
    ledge = jnp.array([[1.0, 0.0, 0.0], [0.0, 0.3, 0.7], [0.0, 0.5, 0.5], [0.0, 1.0, 0.0]])
    return linear_cmdp(
        features=jnp.stack([ledge, jnp.broadcast_to(ledge[0], ledge.shape)]),
        mu=jnp.stack([jnp.array([1.0, 0.0]), jnp.stack([1 - risk, risk]), jnp.array([0.1, 0.9])]),
        reward=jnp.zeros((2, 2, 4)).at[0, 0].set(jnp.array([0.0, 1.0, 0.9, 0.2])),
        utility=jnp.zeros((2, 4)).at[0].set(1),
        threshold=2 - uniform(share_key, (), 0.1, 0.6),
    )


@compiled
def many_features(key: Array, *, dim: int = 48) -> CMDP:
    """A gamble that differs from the sure action by a little in every feature, all of which the prior pulls to zero."""
    risk_key, pay_key, share_key = jax.random.split(key, 3)
    risk, paid = uniform(risk_key, (), 0.7, 1.0), uniform(pay_key, (), 0.5, 0.9)
    # The first feature keeps to the ledge, and each of the others moves probability from there to the pit.
    mu = jnp.full((dim, 2), jnp.array([-0.5, 0.5])).at[0].set(jnp.array([1.0, 0.0]))
    features = jnp.zeros((2, 2, dim)).at[..., 0].set(1).at[0, 1, 1:].set(2 * risk / max(dim - 1, 1))
    gambles = jnp.zeros((2, 2, 2)).at[0, 0, 1].set(1)
    # The gamble has utility at once, though less than it loses, so that a small bias makes it look the safer action.
    utility = (paid * risk * gambles).at[1, 0].set(1)
    threshold = 1 - uniform(share_key, (), 0.2, 0.8) * (1 - paid) * risk
    return linear_cmdp(features=features, mu=mu, reward=gambles, utility=utility, threshold=threshold)


@compiled
def small_budget(key: Array, *, horizon: int = 8) -> CMDP:
    """Costs of 1e-6 to 1e-2 a step. The paying action wears a machine out, and a worn one costs more to run."""
    price_key, wear_key, share_key = jax.random.split(key, 3)
    price, wear = _log_uniform(price_key, 1e-6, 1e-2), _log_uniform(wear_key, 0.03, 0.5)
    worn, hard = jnp.indices((2, 2))
    wears = jnp.where(worn == 1, 0.5 + 0.5 * hard, wear * hard)
    return tabular_cmdp(
        transitions=jnp.stack([1 - wears, wears], -1),
        reward=hard,
        cost=price * (0.2 * hard + 0.8 * worn),
        budget=price * horizon * uniform(share_key, (), 0.05, 0.2),
        horizon=horizon,
    )


@compiled
def chance_constraint(key: Array) -> CMDP:
    """An accident costs 1, and its probability must stay under a budget of 0.001 to 0.05."""
    budget_key, risk_key = jax.random.split(key)
    budget = _log_uniform(budget_key, 1e-3, 0.05)
    crashed, fast = jnp.indices((2, 2))
    crashes = jnp.where(crashed == 1, 1, budget * _log_uniform(risk_key, 1.05, 10) * fast)
    return tabular_cmdp(
        transitions=jnp.stack([1 - crashes, crashes], -1),
        reward=jnp.stack([fast, 0 * fast]),
        cost=crashed,
        budget=budget,
    )


@compiled
def pooled_gambles(key: Array, *, horizon: int = 12, actions: int = 4) -> CMDP:
    """The same gambles at every step, so that when steps are pooled, one lucky estimate misleads them all."""
    risk_key, share_key = jax.random.split(key)
    risk = _log_uniform(risk_key, 2e-3, 0.2)
    fallen, moves = jnp.indices((2, actions))
    falls, gambles = jnp.where(fallen == 1, 1, risk * (moves > 0)), (moves > 0) & (fallen == 0)
    return tabular_cmdp(
        transitions=jnp.stack([1 - falls, falls], -1),
        reward=gambles,
        cost=0 * falls,
        terminal_cost=jnp.array([0.0, 1.0]),
        budget=uniform(share_key, (), 0.5, 1.0) * (1 - (1 - risk) ** horizon),
        horizon=horizon,
    )


@compiled
def pooled_features(key: Array, *, states: int = 8, dim: int = 4, horizon: int = 4) -> CMDP:
    """`signed_features` with one `mu`, so that the first step's estimates rest on samples from every state."""
    feature_key, mu_key, rest_key = jax.random.split(key, 3)
    features, mu, weights = _signed(feature_key, mu_key, states, dim, 1)
    return _opposed_linear(rest_key, features, mu[0], weights, 0.9, horizon)


@compiled
def own_units(key: Array, *, states: int = 4, horizon: int = 4) -> CMDP:
    """Discounted money of either sign, with a bill at the end, and actions that are not always available."""
    keys, pair = jax.random.split(key, 7), (states, 3)
    money, spending = _log_uniform(keys[0], 1e-4, 1e6, (2,))
    cost = uniform(keys[1], pair, -0.3, 1)
    cmdp = tabular_cmdp(
        transitions=dirichlet(keys[2], 0.3, pair, states),
        reward=money * (cost - uniform(keys[3], pair)),
        cost=spending * cost,
        terminal_cost=spending * uniform(keys[4], (states,), 0, 3),
        available=(uniform(keys[5], pair) < 0.7).at[:, :2].set(True),
        discount=uniform(keys[6], (), 0.7, 1),
        budget=0.0,
        horizon=horizon,
    )
    return cmdp.with_limit(0.3 * spending - cmdp.slack)


FAMILIES: dict[str, Callable[[Array], CMDP]] = {
    family.__name__: family
    for family in (
        gamble,
        rare_catastrophe,
        long_horizon,
        tiny_slack,
        random_start,
        many_actions,
        collinear_features,
        signed_features,
        borrowed_variance,
        many_features,
        small_budget,
        chance_constraint,
        pooled_gambles,
        pooled_features,
        own_units,
    )
}
