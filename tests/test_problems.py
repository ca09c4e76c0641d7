import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st

import lcmdp_jax as lc


def changed(name, index, value):
    arrays = reference.table()
    arrays[name][index] = value
    return arrays


BAD_INPUT = [
    (changed("transitions", (1, 2, 0), [0.3, 0.3, 0.3, 0]), r"transitions\[1, 2, 0\] sums to 0.9; normalise"),
    (changed("transitions", (0, 1, 2), [1.5, -0.5, 0, 0]), r"transitions\[0, 1, 2, 1\] is -0.5"),
    (changed("transitions", (2, 0, 0, 3), np.nan), r"transitions\[2, 0, 0, 3\] is nan"),
    (changed("reward", (1, 1, 1), np.nan), r"reward\[1, 1, 1\] is nan"),
    (changed("utility", (0, 3, 2), np.inf), r"utility\[0, 3, 2\] is inf"),
    (reference.table() | {"reward": np.zeros((3, 5, 3))}, r"reward has shape \(3, 5, 3\), but needs \(H, 4, 3\)"),
    (reference.table() | {"horizon": 5}, "transitions has 3 steps, but horizon has 5"),
    (reference.table() | {"initial_state": 4}, "initial_state is 4; it must be between 0 and 3"),
    (reference.table() | {"initial_state": -1}, "initial_state is -1"),
    (reference.table() | {"initial_state": 0.5}, "whole number"),
    (reference.table() | {"initial_state": [0.5, 0.2, 0, 0]}, "initial_state sums to 0.7"),
    (reference.table(fraction=1.01), "no policy meets threshold = .*lower the threshold"),
    (reference.table(fraction=0.99) | {"safe_policy": np.full((4, 3), 1 / 3)}, "safe_policy is not safe"),
    (reference.table() | {"budget": 1.0}, "pass utility= with threshold="),
    (reference.table() | {"reward": [["a"]]}, "reward must hold real numbers"),
    (reference.table() | {"noise": -1}, "noise is -1"),
    (reference.table(constraints=2) | {"threshold": 0.1}, "give M limits"),
    (reference.table(constraints=2) | {"threshold": [0.1, 2.99]}, r"no policy meets threshold\[1\]"),
]


@pytest.mark.parametrize(("arguments", "message"), BAD_INPUT)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        lc.tabular_cmdp(**arguments)


def test_a_task_takes_one_kind_of_constraint():
    with pytest.raises(ValueError, match="the constraint was given as threshold and step_limit"):
        lc.Task(safe_policy=[[1]], threshold=1, step_limit=0.5, slack=0, horizon=1)


def test_bad_features_are_named():
    arrays = reference.linear()
    with pytest.raises(ValueError, match=r"\(features @ mu\)\[0, 0, 0\] sums to 2"):
        lc.linear_cmdp(**arrays | {"mu": 2 * arrays["mu"]})
    arrays["features"][2, 1] = [9, -8, 0]
    with pytest.raises(ValueError, match=r"\(features @ mu\)\[0, 2, 1, \d\] is -"):
        lc.linear_cmdp(**arrays)


def test_rounding_and_zero_slack_are_accepted():
    arrays = reference.table(states=300, horizon=2, fraction=1.0)
    rows = arrays["transitions"].astype(np.float32)
    arrays["reward"][0, 1] = arrays["utility"][0, 1] = [1 + 5e-7, -5e-7, 0.5]
    cmdp = lc.tabular_cmdp(**arrays | {"transitions": rows / rows.sum(-1, keepdims=True)})
    assert 0 <= cmdp.slack < 1e-6
    assert (cmdp.objective.floor, cmdp.objective.unit, cmdp.constraint.unit) == (0, 1, 1)


def test_stationary_arrays_hold_at_every_step():
    arrays = {name: value[0] for name, value in reference.table().items() if name != "threshold"}
    stepped = {name: np.stack([value] * 6) for name, value in arrays.items()}
    cmdp = lc.tabular_cmdp(**arrays, threshold=3, horizon=6)
    assert lc.solve(cmdp).reward == pytest.approx(reference.optimum(**stepped, threshold=3), abs=1e-5)
    assert cmdp.transitions.shape == (6, 4, 3, 4)
    with pytest.raises(ValueError, match="pass horizon="):
        lc.tabular_cmdp(**arrays, threshold=3)


@given(st.integers(0, 10**6), st.sampled_from([1, 3, 12]), st.sampled_from([0, 0.8, 0.97, 1]), st.booleans())
def test_solve_agrees_with_highs_and_attains_its_value(seed, horizon, fraction, sparse):
    arrays = reference.table(seed, horizon=horizon)
    if sparse:  # full of ties
        arrays |= {name: np.floor(arrays[name] + 0.2) for name in ("reward", "utility")}
    arrays["threshold"] = fraction * reference.most(arrays["transitions"], arrays["utility"])
    best, tolerance = lc.solve(lc.tabular_cmdp(**arrays)), 1e-5 * horizon
    assert best.reward == pytest.approx(reference.optimum(**arrays), abs=tolerance * (1 + float(best.multiplier) / 20))
    assert reference.value(arrays["transitions"], arrays["reward"], best.policy) == pytest.approx(
        float(best.reward), abs=tolerance
    )
    assert reference.value(arrays["transitions"], arrays["utility"], best.policy) >= arrays["threshold"] - tolerance / 4


def test_a_solution_worked_out_by_hand():
    best = lc.solve(
        lc.tabular_cmdp(transitions=[[[1], [1]]], reward=[[1, 0.5]], utility=[[0, 1]], threshold=0.25, horizon=1)
    )
    np.testing.assert_allclose(best.policy, [[[0.75, 0.25]]])
    assert (best.reward, best.utility, best.multiplier) == pytest.approx((0.875, 0.25, 0.5))


def test_a_linear_problem_with_a_random_start():
    arrays, start = reference.linear(), np.arange(6) / 15
    cmdp = lc.linear_cmdp(**arrays, initial_state=start)
    kernel = np.einsum("sad,hdt->hsat", arrays["features"], arrays["mu"])
    best = lc.solve(cmdp)
    assert best.reward == pytest.approx(
        reference.optimum(kernel, arrays["reward"], arrays["utility"], arrays["threshold"], start), abs=1e-5
    )
    assert (lc.occupancy(cmdp, best.policy) * cmdp.reward).sum() == pytest.approx(float(best.reward), abs=1e-5)
    np.testing.assert_allclose(cmdp.transitions, kernel, atol=1e-6)


@pytest.mark.parametrize("constraints", [1, 2, 5])
def test_several_constraints(constraints):
    arrays = reference.table(1, constraints=constraints)
    cmdp = lc.tabular_cmdp(**arrays)
    best = lc.solve(cmdp)
    assert best.reward == pytest.approx(reference.optimum(**arrays), abs=1e-5)
    assert (best.utility >= cmdp.threshold - 1e-5).all()
    # No policy has a greater least slack than the default safe one.
    with pytest.raises(ValueError, match="no policy meets"):
        lc.tabular_cmdp(**arrays | {"threshold": arrays["threshold"] + float(cmdp.slack.min()) + 1e-4})


def test_a_small_budget_is_not_rounded_away():
    cmdp = lc.tabular_cmdp(transitions=[[[1], [1]]], reward=[[0, 1]], cost=[[0, 1e-7]], budget=3e-6, horizon=100)
    best = lc.solve(cmdp)
    assert (best.reward, best.cost, cmdp.budget) == pytest.approx((30, 3e-6, 3e-6), rel=1e-4)


def test_constructors_and_solve_work_under_jit_and_vmap():
    arrays = reference.table()
    thresholds = jnp.array([1.0, 1.9, 50.0, jnp.nan])
    found = jax.jit(jax.vmap(lambda b: lc.solve(lc.tabular_cmdp(**arrays | {"threshold": b})).reward))(thresholds)
    expected = [reference.optimum(**arrays | {"threshold": b}) for b in (1.0, 1.9)]
    np.testing.assert_allclose(found, [*expected, np.nan, np.nan], atol=1e-5)


def test_float64():
    with jax.enable_x64(True):
        for arrays in (reference.table(fraction=0.95), reference.table(constraints=2)):
            assert lc.solve(lc.tabular_cmdp(**arrays)).reward == pytest.approx(reference.optimum(**arrays), abs=1e-10)


@pytest.mark.parametrize(
    ("name", "optimum"), [("media", 3.25330), ("inventory", 6.66532), ("factored", 2), ("ring", 13.16219)]
)
def test_published_environments_have_their_optima(name, optimum):
    assert lc.solve(getattr(lc.envs, name)()).reward == pytest.approx(optimum, abs=5e-5)


def test_job_scheduling():
    cmdp = lc.envs.job_scheduling()
    np.testing.assert_allclose(cmdp.transitions[0, 9, 1, 7:], [0.8, 0.1, 0.1])
    np.testing.assert_allclose(cmdp.utility[0, [9, 1, 0], 1], [0.85, 0.45, 0], atol=1e-6)
    np.testing.assert_allclose(cmdp.reward[:, 9, 1], [0.8, 0.8, 0.1, 0.1, 0.1, 0.1, 0.8, 0.8, 0.8, 0.8], atol=1e-6)


def test_streaming_and_its_stalls():
    cmdps = jax.vmap(lc.envs.streaming)(jax.random.split(jax.random.key(0), 3))
    np.testing.assert_allclose(cmdps.threshold, 0.6 * 4, rtol=1e-6)  # always slow has utility 4
    assert (lc.solve(lc.envs.streaming_with_stalls(jax.random.key(0))).multiplier > 0.1).all()


@pytest.mark.parametrize("name", lc.envs.hard.FAMILIES)
def test_the_hard_families_are_valid_problems(name):
    cmdp = lc.envs.hard.FAMILIES[name](jax.random.key(1))
    assert cmdp.transitions.min() > -1e-5
    np.testing.assert_allclose(cmdp.transitions.sum(-1), 1, atol=1e-4)
    assert cmdp.slack > 0


def test_the_episodes_follow_the_kernel():
    cmdp = lc.linear_cmdp(**reference.linear(), initial_state=np.arange(6) / 15, noise=0.3)
    policy, key = lc.solve(cmdp).policy * 0.7 + 0.1, jax.random.key_data(lc.run_key(0))
    played = jax.jit(jax.vmap(cmdp.rollout, (None, None, 0)))(policy, key, jnp.arange(60_000))
    pairs = np.asarray(played.states[:, :-1] * 3 + played.actions)
    shares = [np.bincount(step, minlength=18) / len(step) for step in pairs.T]
    np.testing.assert_allclose(shares, lc.occupancy(cmdp, policy).reshape(3, 18), atol=0.008)
    errors = played.rewards - np.asarray(cmdp.reward).reshape(3, 18)[np.arange(3), pairs]
    assert (errors.mean(), errors.std()) == pytest.approx((0, 0.3), abs=0.003)


def test_the_concentration_of_a_linear_problem_reaches_its_measures():
    cmdp = lc.envs.random_linear(jax.random.key(0), states=6, dim=3, horizon=2, concentration=1e4)
    np.testing.assert_allclose(cmdp.mu, 1 / 6, atol=0.01)
