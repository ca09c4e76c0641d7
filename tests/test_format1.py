"""Files of format 1 open whole. Those in `format1/` were written by release 0.1.0, from the problems below."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import sweep

import lcmdp_jax as lc
from lcmdp_jax.files.arrays import by_name, under
from lcmdp_jax.sweeps.checkpoints import Checkpoint

FILES = Path(__file__).parent / "format1"
CHANCES = np.array([[[1.0, 0.0], [0.75, 0.25]], [[0.0, 1.0], [0.0, 1.0]]])
PAYOFFS = {"reward": [[0, 1], [0, 0]], "cost": [[0, 0], [1, 1]], "budget": 0.125, "horizon": 2}


def table():
    return lc.tabular_cmdp(transitions=CHANCES, **PAYOFFS)


def linear():
    return lc.linear_cmdp(features=CHANCES, mu=np.eye(2), **PAYOFFS)


def functions():
    chances = jnp.asarray(CHANCES)
    return lc.function_cmdp(
        features=lambda state: chances[state],
        reward=lambda step, state: jnp.array([0.0, 1.0]),
        utility=lambda step, state: jnp.full(2, 1.0 - state),
        safe_policy=lambda step, state: jnp.array([1.0, 0.0]),
        next_state=lambda key, step, state, action: jax.random.choice(key, 2, p=chances[state, action]),
        initial_state=0,
        threshold=1.5,
        slack=0.5,
        horizon=2,
    )


@pytest.mark.parametrize(
    ("name", "algorithm", "build"),
    [("table", lc.BernsteinOPSE(pool_steps=False), table), ("linear", lc.OPSE(c_prior=0), linear)],
)
def test_a_study_is_extended_and_keeps_its_records(name, algorithm, build, tmp_path):
    folder = shutil.copytree(FILES / name, tmp_path / name)
    before = lc.load_results(folder)
    with pytest.raises(ValueError, match="its problem is not this call's"):
        sweep(algorithm, build().with_limit(0.25), seeds=2, episodes=40, out=folder)
    longer = sweep(algorithm, build(), seeds=3, episodes=80, out=folder)
    for record in ("regret", "cost", "certified_utility", "unsafe_episodes"):
        np.testing.assert_array_equal(longer[record][:2].sel(episode=before.episode), before[record])
    fresh = sweep(algorithm, build(), seeds=3, episodes=80)
    np.testing.assert_allclose(longer.regret, fresh.regret, rtol=0.02)
    np.testing.assert_allclose(longer.certified_cost, fresh.certified_cost, atol=0.02)
    assert lc.load_results(folder).equals(longer)


@pytest.mark.parametrize(
    ("name", "algorithm", "build", "setting"),
    [("table", lc.BernsteinOPSE(), table, {"pool_steps": False}), ("linear", lc.OPSE(), linear, {"c_prior": 0.0})],
)
def test_a_study_is_not_continued_under_a_default_that_has_changed(name, algorithm, build, setting, tmp_path):
    folder = shutil.copytree(FILES / name, tmp_path / name)
    with pytest.raises(ValueError, match="pass {}={} to".format(*next(iter(setting.items())))):
        sweep(algorithm, build(), seeds=2, episodes=80, out=folder)
    with pytest.raises(ValueError, match="none of this one's later options"):
        sweep(algorithm.replace(**setting), build().replace(discount=0.5), seeds=2, episodes=80, out=folder)
    assert lc.load_results(folder).identical(lc.load_results(FILES / name))


def test_the_state_of_every_kind_of_learner_is_migrated():
    counts, ridge = (lc.estimators.empty_estimator(build().task) for build in (table, linear))
    star = lc.linear_cmdp(features=CHANCES, mu=np.eye(2), reward=np.eye(2), cost=0 * np.eye(2), step_limit=1, horizon=2)
    states = {
        "dope": counts,
        "ncs_lsvi": jax.eval_shape(lc.NCSLSVI(planned_episodes=100).init, star.task),
        "replay": jax.eval_shape(lc.OPSE(planned_episodes=50).init, functions().task),
        "own": (ridge, 0),
    }
    for name, state in states.items():
        saved = under("learner.", Checkpoint.load(FILES / "states" / f"{name}.npz", None, horizon=2).state)
        assert saved.keys() == by_name(state).keys()
        assert [int(array[0]) for place, array in saved.items() if place.endswith("episodes")] == [20]


def test_a_problem_whose_costs_were_scaled_opens_in_their_units():
    cmdp = lc.load_problem(FILES / "problem.npz")  # reaching the goal pays 1 and costs 40, and the budget is 10
    assert (cmdp.cost.max(), cmdp.budget, lc.solve(cmdp).reward) == pytest.approx((40, 10, 0.25))


def test_a_problem_whose_rewards_were_scaled_opens_in_their_units():
    cmdp = lc.load_problem(FILES / "cliff.npz")  # CliffWalking, whose goal is 13 steps away
    assert (cmdp.reward.min(), lc.solve(cmdp).reward) == pytest.approx((-100, -13), abs=1e-3)


def test_weights_give_the_policy_that_was_saved():
    task = functions().task
    for name, gambles in (("opse", 0.99991024), ("bernstein", 0.53539127)):
        assert lc.load_policy(FILES / f"{name}.npz", task)(0, 0)[1] == pytest.approx(gambles, abs=1e-4)
