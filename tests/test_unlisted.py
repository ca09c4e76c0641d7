"""Problems given by functions."""

import functools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import lcmdp_jax as lc
from lcmdp_jax.estimators import Stage
from lcmdp_jax.estimators.replay import ReplayStage


@functools.cache
def both_ways(**changes):
    """One problem as tables and as functions, whose states are dicts with a continuous part."""
    listed = lc.linear_cmdp(**reference.linear())

    def next_state(key, step, state, action):
        row = listed.transitions[step, state["place"], action]
        return {"place": jax.random.choice(key, 6, p=row), "mood": jax.random.normal(key, (2,))}

    arguments = {
        "features": lambda state: listed.features[state["place"]],
        "reward": lambda step, state: listed.reward[step, state["place"]],
        "utility": lambda step, state: listed.utility[step, state["place"]],
        "safe_policy": lambda step, state: listed.safe_policy[step, state["place"]],
        "initial_state": as_state(0),
        "next_state": next_state,
        "threshold": listed.threshold,
        "slack": listed.slack,
        "horizon": 3,
        "ridge": listed.ridge,
    }
    return listed, lc.function_cmdp(**arguments | changes)


def as_state(places):
    return {"place": jnp.asarray(places), "mood": jnp.zeros((*np.shape(places), 2))}


def tabulate(policy):
    return jax.jit(jax.vmap(jax.vmap(policy, (None, 0)), (0, None)))(jnp.arange(3), as_state(np.arange(6)))


@pytest.mark.parametrize("algorithm", [lc.OPSE(c_r=1, c_u=0.3, c_dagger=1, b_dagger=1), lc.BernsteinOPSE(z=1, c=0.5)])
def test_a_problem_written_both_ways_gives_the_same_policies(algorithm, monkeypatch, tmp_path):
    # The one intended difference: without a list of states, values are bounded by what they could be.
    monkeypatch.setattr(Stage, "extremes", ReplayStage.extremes)
    listed, unlisted = both_ways()
    listed = listed.replace_unchecked(
        constraint=listed.constraint.replace(origin=jnp.zeros(()))
    )  # as those bounds assume
    algorithm = algorithm.replace(kappa=0.1, lambda_max=100, planned_episodes=160, search=lc.Bisection())
    episodes = reference.random_episodes(listed, 150)
    table, _ = algorithm.plan(listed.task, reference.taught(algorithm, listed.task, episodes))
    state = reference.taught(algorithm, unlisted.task, [(as_state(s), a) for s, a in episodes])
    function, _ = algorithm.plan(unlisted.task, state)
    assert not table.used_safe_policy
    np.testing.assert_allclose(tabulate(function.policy), table.policy, atol=2e-3)

    lc.save_policy(function.policy, tmp_path / "policy.npz")
    loaded = lc.load_policy(tmp_path / "policy.npz", unlisted.task)
    np.testing.assert_allclose(tabulate(loaded), tabulate(function.policy), atol=1e-5)
    with np.load(tmp_path / "policy.npz") as saved:
        assert sum(array.size for array in saved.values()) < 8 * 3 * 3**2


def test_monte_carlo_values_have_honest_errors():
    listed, unlisted = both_ways()
    exact = lc.evaluate(listed, listed.safe_policy)
    found = jax.vmap(lambda key: lc.evaluate(unlisted, unlisted.task.safe_policy, key))(
        jax.random.split(jax.random.key(0), 200)
    )
    scores = (found.utility - exact.utility) / found.utility_error
    assert (scores.mean(), scores.std()) == pytest.approx((0, 1), abs=0.25)


def test_regret_needs_the_optimum_and_a_sampled_start_is_bounded_from_below():
    _, unlisted = both_ways(
        initial_state=lambda key: as_state(jax.random.randint(key, (), 0, 2)), slack=0.0, start_samples=512
    )
    data = reference.sweep(lc.BernsteinOPSE(), unlisted, seeds=1, episodes=20)
    assert data.attrs["evaluation"] == "Monte Carlo"
    assert data.regret.isnull().all()
    assert (data.utility_error > 0).all()
    assert 0.3 < unlisted.task.at_start(jnp.arange(512.0) % 2) < 0.4


def test_bad_functions_are_named():
    with pytest.raises(ValueError, match=r"reward returns shape \(2,\), but must return \(3,\)"):
        both_ways(reward=lambda step, state: jnp.zeros(2))
    with pytest.raises(ValueError, match=r"utility in sampled episodes\[0, 0, 0\] is 2"):
        both_ways(utility=lambda step, state: jnp.full(3, 2.0))
    with pytest.raises(ValueError, match="lower the slack"):
        both_ways(slack=2.0)
    with pytest.raises(ValueError, match="pass planned_episodes="):
        lc.OPSE().init(both_ways()[1].task)


def test_a_billion_states_are_learned_safely():
    cmdp = lc.envs.crowd(jax.random.key(0), horizon=3, rollouts=64)
    history = lc.simulate(lc.BernsteinOPSE(), cmdp, jax.random.key(0), 2000, record=[200, 1800], policies=True)
    assert history.unsafe_episodes[-1] == 0
    assert history.regret[2] - history.regret[1] < 0.5 * history.regret[0]
    assert history.final_policy(1, 999_999_999).sum() == pytest.approx(1)


def test_the_optimum_of_the_crowd_is_that_of_its_tables():
    cmdp, states = lc.envs.crowd(jax.random.key(2), states=30, horizon=3, rollouts=64), jnp.arange(30)
    small = lc.envs.random_linear(jax.random.key(2), states=10, actions=2, horizon=3)
    rows = jax.vmap(cmdp.task.rows, (0, None))(jnp.arange(3), states)
    kernel = np.einsum("sad,hdt->hsat", rows.features[0], np.tile(small.mu, 3) / 3)
    expected = reference.optimum(
        kernel, np.asarray(rows.reward), np.asarray(rows.utility), cmdp.threshold, int(small.initial_state)
    )
    assert cmdp.optimal_value == pytest.approx(expected, abs=1e-5)


def test_a_million_listed_states_need_no_square_table():
    states, rng = 10**6, np.random.default_rng(0)
    features, mu = rng.dirichlet([1, 1], (states, 2)), rng.dirichlet(np.ones(states), 2)
    tracemalloc.start()
    cmdp = lc.linear_cmdp(
        features=features, mu=mu, reward=features[..., 0], utility=features[..., 1], threshold=0.5, horizon=2
    )
    assert tracemalloc.get_traced_memory()[1] < 400 * states
    tracemalloc.stop()
    assert np.isfinite(reference.sweep(lc.OPSE(), cmdp, seeds=1, episodes=3).regret).all()


def test_replace_keeps_the_slack_and_a_mixture_is_estimated_as_a_whole():
    cmdp = lc.function_cmdp(
        features=lambda state: jnp.eye(2),
        reward=lambda step, state: jnp.array([0.0, 1.0]),
        utility=lambda step, state: jnp.array([1.0, 0.0]),
        safe_policy=lambda step, state: jnp.array([1.0, 0.0]),
        next_state=lambda key, step, state, action: state,
        initial_state=0,
        threshold=0.5,
        slack=0.5,
        horizon=1,
    ).replace(threshold=0.7, rollouts=4096)
    assert (cmdp.slack, cmdp.task.replace(threshold=0.9).slack) == pytest.approx((0.3, 0.1))
    with pytest.raises(ValueError, match="build the problem again"):
        cmdp.replace(next_state=cmdp.next_state)
    policies = jax.tree_util.Partial(lambda row, step, state: row, jnp.eye(2))
    score = jax.jit(lambda weights: cmdp.score(lc.Mixture(weights, policies), jnp.zeros(2, jnp.uint32), jnp.int32(0)))
    safe, unsafe, invalid = (score(jnp.array(weights)) for weights in ([0.75, 0.25], [0.5, 0.5], [0.9, 0.9]))
    assert safe.value.reward == pytest.approx(0.25, abs=0.03)
    assert (safe.unsafe, unsafe.unsafe, jnp.isnan(invalid.value.reward)) == (False, True, True)
