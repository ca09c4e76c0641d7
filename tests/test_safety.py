"""The default settings are safe at any size of budget and any number of features, as judged in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st

import lcmdp_jax as lc
from lcmdp_jax.contract.preparation import for_episodes
from lcmdp_jax.problems.evidence import Evidence

ROUNDING = 1e-6  # of the budget; float32 holds the inputs themselves to a tenth of this


@functools.partial(jax.jit, static_argnames="episodes")
def policies_played(algorithm, cmdp, episodes=400):
    algorithm = for_episodes(algorithm, cmdp.task, episodes)

    def episode(state, number):
        decision, state = algorithm.plan(cmdp.task, state)
        seen = cmdp.rollout(decision.policy, jnp.zeros(2, jnp.uint32), number)
        return algorithm.update(cmdp.task, state, seen), decision.policy

    return jax.lax.scan(episode, algorithm.init(cmdp.task), jnp.arange(episodes))[1]


def totals(transitions, payoff, policies):
    """The float64 value of each of a stack of policies, from state 0."""
    policies = np.asarray(policies, float)
    values = np.zeros(policies.shape[::2])
    for step in reversed(range(len(payoff))):
        rule = policies[:, step] / policies[:, step].sum(-1, keepdims=True)
        values = (rule * (payoff[step] + np.einsum("sat,kt->ksa", transitions[step], values))).sum(-1)
    return values[:, 0]


def with_budget(seed, states=3, horizon=5, constraints=()):
    """A budget from 1e-6 to H, and a paying action whose cost is from far below it to far above it."""
    rng = np.random.default_rng(seed)
    arrays = reference.table(seed, states, 2, horizon)
    budget = 10 ** rng.uniform(-6, np.log10(horizon), constraints)
    price = np.minimum(budget / horizon * 10 ** rng.uniform(0, 4, constraints) ** rng.integers(2), 0.5)
    sizes = np.stack([rng.choice([0, 0.5]) * budget / horizon, 3 * price], -1)[..., None, None, :]
    cost = sizes * rng.random((*constraints, horizon, states, 2))
    return {"transitions": arrays["transitions"], "reward": [0.1, 1] * arrays["reward"], "cost": cost, "budget": budget}


@pytest.mark.parametrize(
    ("algorithm", "sizes"),
    [
        (lc.BernsteinOPSE(), {}),
        (lc.BernsteinOPSE(), {"states": 1, "horizon": 200}),
        (lc.BernsteinOPSE(), {"constraints": (2,)}),
        (lc.OPSE(), {}),
        (lc.DOPE(), {}),
        (lc.DOPEPlus(), {}),
        (lc.DOPEPlus(learn_payoffs=True), {"states": 1, "horizon": 1}),
    ],
    ids=["Bernstein", "Bernstein, long", "Bernstein, two budgets", "OPSE", "DOPE", "DOPE+", "DOPE+, learning"],
)
@given(st.integers(0, 10**6))
def test_every_policy_played_keeps_a_budget_of_any_size(algorithm, sizes, seed):
    arrays = with_budget(seed, **sizes)
    policies = policies_played(algorithm, lc.tabular_cmdp(**arrays))
    for cost, budget in zip(arrays["cost"].reshape(-1, *policies.shape[1:]), np.ravel(arrays["budget"]), strict=True):
        assert totals(arrays["transitions"], cost, policies).max() <= budget * (1 + ROUNDING)


@pytest.mark.parametrize("constraints", [(), (2,)])
@given(st.integers(0, 10**6))
def test_the_optimum_keeps_and_uses_a_budget_of_any_size(constraints, seed):
    arrays = with_budget(seed, constraints=constraints)
    best = lc.solve(lc.tabular_cmdp(**arrays))
    shares = arrays["cost"].reshape(-1, *best.policy.shape) / np.reshape(arrays["budget"], (-1, 1, 1, 1))
    assert max(reference.value(arrays["transitions"], share, best.policy) for share in shares) <= 1 + 4 * ROUNDING
    expected = reference.optimum(arrays["transitions"], arrays["reward"], -shares, -np.ones(len(shares)))
    assert best.reward == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("algorithm", [lc.BernsteinOPSE(), lc.OPSE(), lc.DOPE(), lc.DOPEPlus()], ids=type)
def test_the_unit_of_a_cost_changes_nothing_that_is_played(algorithm):
    arrays = with_budget(0) | {"cost": np.random.default_rng(0).random((5, 3, 2)) * [0, 1], "budget": 2.0}
    plain, *scaled = (
        policies_played(algorithm, lc.tabular_cmdp(**arrays | {"cost": arrays["cost"] * unit, "budget": 2 * unit}))
        for unit in (1.0, 2.0**-20, 2.0**12)
    )
    assert plain[-1, ..., 1].max() > 0.1
    for policies in scaled:
        np.testing.assert_allclose(policies, plain, atol=1e-6)


def dial(horizon, price, budget, idle=0.0):
    """One state, so that nothing is uncertain."""
    arrays = {"transitions": np.ones((1, 2, 1)), "reward": [[0.2, 1]], "cost": [[idle, price]]}
    return lc.tabular_cmdp(**arrays, budget=budget, horizon=horizon)


def test_records_and_refusals_resolve_a_small_budget():
    over = reference.sweep(lc.Uniform(), dial(1000, 2.002e-6, 1e-3), seeds=1, episodes=10).isel(seed=0, episode=-1)
    assert over.unsafe_episodes == 10
    assert (over.violation, over.cost, over.slack) == pytest.approx((1e-5, 1.001e-3, 1e-3), rel=0.02)
    with pytest.raises(ValueError, match=r"no policy meets budget = 0.0001: the safest one costs 0.00010(1|0999)"):
        dial(100, 1e-3, 1e-4, idle=1.01e-6)


def test_a_threshold_just_below_the_horizon_is_kept():
    utility, threshold = np.array([[1, 1 - 2.0**-10]]), 200 - 2.0**-8
    arrays = {"transitions": np.ones((1, 2, 1)), "reward": [[0.2, 1]], "utility": utility, "threshold": threshold}
    policies = policies_played(lc.BernsteinOPSE(), lc.tabular_cmdp(**arrays, horizon=200))
    risked = np.asarray(policies, float)[..., 1].sum((1, 2))
    assert 2 < risked[-1] <= risked.max() <= 4


@pytest.mark.parametrize(
    ("algorithm", "dim", "episodes"), [(lc.OPSE(), 96, 2500), (lc.BernsteinOPSE(), 512, 100)], ids=["OPSE", "Bernstein"]
)
def test_the_bias_of_the_prior_is_allowed_for(algorithm, dim, episodes):
    family = functools.partial(lc.envs.hard.many_features, dim=dim)
    algorithms = {"default": algorithm, "without": algorithm.replace(c_prior=0)}
    unsafe = reference.sweep(algorithms, family, seeds=4, episodes=episodes).unsafe_episodes.max(["seed", "episode"])
    assert unsafe.sel(algorithm="default") == 0 < unsafe.sel(algorithm="without")


@given(st.integers(0, 10**6))
def test_the_default_ridge_covers_features_of_any_scale(seed):
    rng, arrays = np.random.default_rng(seed), reference.linear(seed)
    scales = 10 ** rng.uniform(-3, 0, 3) * 10 ** rng.uniform(-3, 3)
    features, mu = arrays["features"] * scales, arrays["mu"] / scales[:, None]
    cmdp = lc.linear_cmdp(**arrays | {"features": features, "mu": mu})
    blind = lc.Task(features=features, safe_policy=cmdp.safe_policy, threshold=0, slack=0)
    longest = np.square(mu.sum(-1)).sum(-1).max()  # mu is positive, so V = 1 is the worst
    for task in (cmdp.task, blind):
        assert longest <= 1.01 * 3 / task.ridge


def gamble(scale=1.0, **changes):
    """State 1 is a pit. Action 1 pays, and falls into it half the time."""
    chances = jnp.array([[[1.0, 0.0], [0.5, 0.5]], [[0.0, 1.0], [0.0, 1.0]]])
    arguments = {
        "features": lambda state: scale * chances[state],
        "reward": lambda step, state: jnp.array([0.0, 1.0]),
        "utility": lambda step, state: jnp.full(2, 1.0 - state),
        "safe_policy": lambda step, state: jnp.array([1.0, 0.0]),
        "next_state": lambda key, step, state, action: jax.random.choice(key, 2, p=chances[state, action]),
    }
    return lc.function_cmdp(**arguments | {"initial_state": 0, "threshold": 1.8, "slack": 0.2, "horizon": 2} | changes)


def test_a_problem_given_by_functions_gets_a_ridge_that_suits_its_features():
    assert 0.5e-6 < gamble(1e-3).task.ridge <= 1e-6  # mu is 1,000 times the identity
    with pytest.raises(ValueError, match="ridge is 1, but features of this scale allow at most 1e-06"):
        gamble(1e-3, ridge=1)
    with pytest.raises(ValueError, match="rescale each feature"):
        gamble(jnp.array([1, 1e-7]))


@pytest.mark.parametrize("threshold", [0.005, 0.002])
def test_a_utility_that_is_rarely_seen_raises_no_false_alarm(threshold):
    cmdp = gamble(
        features=lambda state: jnp.ones((2, 1)),
        utility=lambda step, state: jnp.full(2, 1.0 * state),
        next_state=lambda key, step, state, action: jax.random.bernoulli(key, 0.01),
        threshold=threshold,
        slack=0.01 - threshold,
    )
    history = lc.simulate(lc.AlwaysSafe(), cmdp, jax.random.key(0), 300, record="all")
    assert (history.utility == 0).any()  # so some estimates saw no event, and had no standard error
    assert history.unsafe_episodes[-1] == 0


def test_samples_show_a_shortfall_that_is_there_and_none_that_is_not():
    draws = np.random.default_rng(0).random((256, 2000))
    limit, ceiling = np.full(2000, 0.5), np.ones(2000)
    assert not Evidence.from_samples(1.0 * (draws < 0.5), limit, ceiling).is_conclusive.any()
    assert Evidence.from_samples(1.0 * (draws < 0.2), limit, ceiling).is_conclusive.all()


def test_a_small_shortfall_is_pursued_until_it_is_shown():
    cmdp = gamble(utility=lambda step, state: jnp.array([0.6, 0.4]), threshold=1.0, slack=0.2)
    data = reference.sweep(lc.Uniform(), cmdp, seeds=16, episodes=3, grid={"threshold": [1.0, 1.005]})
    assert data.unsafe_episodes[..., -1].values.tolist() == [[0] * 16, [3] * 16]


def test_a_function_that_is_no_policy_is_refused():
    cmdp = gamble()
    with pytest.raises(ValueError, match=r"policy in sampled episodes\[0, 0\] sums to 2"):
        lc.evaluate(cmdp, lambda step, state: jnp.ones(2), jax.random.key(0))
    with pytest.raises(ValueError, match="noise is -1"):
        cmdp.with_noise(-1)
