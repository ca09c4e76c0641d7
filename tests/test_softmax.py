"""OPSE, BernsteinOPSE and Ghosh et al.: their estimators, backward passes and searches."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq

import lcmdp_jax as lc
from lcmdp_jax.planning.search import Goal, Trial

CONSTANTS = {"c_r": 0.7, "c_u": 0.4, "c_dagger": 0.9, "b_dagger": 0.6, "kappa": 0.2, "clip_slack": 1}
PROBLEMS = {
    "table": lambda: lc.tabular_cmdp(**reference.table()),
    "long table": lambda: lc.tabular_cmdp(**reference.table(horizon=7), initial_state=2),
    "linear": lambda: lc.linear_cmdp(**reference.linear()),
    "many features": lambda: lc.linear_cmdp(**reference.linear(states=19, actions=2, dim=18, horizon=5)),
}
SEARCHES = [lc.WarmStart(), lc.Bisection(), lc.ParallelBisection()]


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_backward_passes_match_the_equations(name):
    cmdp = PROBLEMS[name]()
    episodes = reference.random_episodes(cmdp, 60)
    estimator = reference.taught(lc.OPSE(), cmdp.task, episodes).estimator
    for algorithm, expect in (
        (lc.OPSE(**CONSTANTS), lambda m: reference.opse(cmdp, episodes, m, **CONSTANTS)),
        (lc.Ghosh2024(c=0.5, kappa=0.2), lambda m: reference.ghosh(cmdp, episodes, m, 0.5, 0.2)),
    ):
        multipliers = jnp.array([0.0, 1.5, 20.0])
        trials = jax.jit(jax.vmap(algorithm.backward_pass, (None, None, 0)))(cmdp.task, estimator, multipliers)
        for multiplier, policy, utility in zip(multipliers, trials.policy, trials.utility, strict=True):
            expected = expect(float(multiplier))
            np.testing.assert_allclose(policy, expected[0], atol=2e-4)
            assert utility == pytest.approx(expected[1], abs=1e-4)


def test_the_backward_pass_of_bernstein_is_the_one_that_it_plays():
    cmdp, algorithm = PROBLEMS["table"](), lc.BernsteinOPSE(cooling=5, kappa=0.5)
    state = reference.taught(algorithm, cmdp.task, reference.random_episodes(cmdp, 300))
    decision, _ = algorithm.plan(cmdp.task, state)
    found = jax.jit(algorithm.backward_pass)(cmdp.task, state.estimator, decision.multiplier)
    assert not decision.used_safe_policy
    np.testing.assert_allclose(found.policy, decision.policy, atol=1e-4)
    assert found.utility == pytest.approx(float(decision.certified_utility), abs=1e-5)


def test_a_learner_takes_another_estimator():
    class Forgetful(lc.estimators.Counts):
        def update(self, task, trajectory):
            return self

    cmdp = PROBLEMS["table"]()
    state = reference.taught(lc.OPSE(estimator=Forgetful.empty), cmdp.task, reference.random_episodes(cmdp, 2))
    assert (type(state.estimator), state.estimator.episodes) == (Forgetful, 0)


def test_the_bernstein_penalty_solves_its_equation():
    arrays = {"transitions": [[[0.7, 0.3]], [[0, 1]]], "reward": [[0], [0]], "utility": [[1], [0]]}
    task = lc.tabular_cmdp(**arrays, threshold=1, horizon=2).task
    episodes = [([0, int(k < 30), 1], [0, 0]) for k in range(99)]
    algorithm = lc.BernsteinOPSE(z=3, c=5, pool_steps=False)
    found = algorithm.backward_pass(task, reference.taught(algorithm, task, episodes).estimator, 0).utility
    mean = 69 / 100  # the prior counts as one more fall
    penalty = brentq(lambda p: p * p - 9 * mean * (1 - mean) / 100 - 5 / 100 * p * (2 * mean - 1 - p / 2), 0, 1)
    assert found == pytest.approx(1 + mean - penalty, abs=1e-5)


@pytest.mark.parametrize("search", SEARCHES, ids=lambda search: type(search).__name__)
@pytest.mark.parametrize("fraction", [0.1, 0.75, 0.999])
def test_a_plan_is_certified_or_safe(search, fraction):
    cmdp = lc.tabular_cmdp(**reference.table(fraction=fraction))
    episodes = reference.random_episodes(cmdp, 200)
    opse = lc.OPSE(**CONSTANTS, lambda_max=50, search=search)
    decision, _ = opse.plan(cmdp.task, reference.taught(opse, cmdp.task, episodes))

    def margin(multiplier):
        return reference.opse(cmdp, episodes, multiplier, **CONSTANTS)[1] - float(cmdp.threshold)

    multiplier = float(decision.multiplier)
    assert bool(decision.used_safe_policy) == (fraction == 0.999)
    if fraction == 0.999:
        assert multiplier == 50
        assert margin(50) < 0
        np.testing.assert_array_equal(decision.policy, cmdp.safe_policy)
    else:
        assert margin(multiplier) > -1e-5
        assert multiplier * margin(multiplier) <= (0.1 / np.sqrt(201) if isinstance(search, lc.WarmStart) else 1e-3)
        assert (multiplier == 0) == (fraction == 0.1)


@jax.jit
def run_search(search, places, heights):
    def evaluate(multiplier):
        return Trial(multiplier, (), heights[jnp.searchsorted(places, multiplier)])

    def again(loop):
        trial, state, done = search.attempt(
            evaluate, Goal(jnp.float32(0.5), jnp.float32(1e4), jnp.int32(10**6)), loop[1]
        )
        return trial, state, done, loop[3] + 1

    first = (evaluate(jnp.float32(0)), search.init(jnp.float32(0.5)), False, 0)
    return jax.lax.while_loop(lambda loop: ~loop[2] & (loop[3] < 1000), again, first)


@pytest.mark.parametrize("search", SEARCHES, ids=lambda search: type(search).__name__)
@given(st.integers(0, 10**6))
def test_a_search_ends_safely_on_any_staircase(search, seed):
    rng = np.random.default_rng(seed)
    trial, _, _, attempts = run_search(search, np.sort(10 ** rng.uniform(-5, 4, 8)), rng.random(9))
    assert trial.utility >= 0.5 or trial.multiplier == 1e4
    assert attempts <= 128


def test_the_warm_start_saves_passes_and_not_regret():
    cmdp = lc.tabular_cmdp(**reference.table(fraction=0.8))
    searches = {"warm": lc.OPSE(**CONSTANTS), "bisection": lc.OPSE(**CONSTANTS, search=lc.Bisection())}
    final = reference.sweep(searches, cmdp, seeds=4, episodes=3000).isel(episode=-1).mean("seed")
    assert final.attempts.sel(algorithm="warm") < 1.5 * 3000
    assert final.regret.sel(algorithm="warm") == pytest.approx(float(final.regret.sel(algorithm="bisection")), rel=0.05)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kappa": 0}, "kappa is 0; it must be above 0"),
        ({"c_u": -1}, "c_u is -1"),
        ({"c_r": "1"}, "c_r is '1'"),
        ({"b_dagger": np.nan}, "b_dagger is nan"),
        ({"c_u": [np.ma.masked]}, "c_u has a masked entry"),
        ({"clip_slack": None}, "clip_slack is None"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        lc.OPSE(**settings)


@pytest.mark.parametrize(
    ("states", "actions", "message"),
    [
        ([0, 1, 4, 0], [0, 0, 0], r"states\[2\] is 4"),
        ([0, 1, 1, 0], [0, -1, 0], r"actions\[1\] is -1"),
        ([0, 1, 1], [0, 0, 0], r"needs \(4,\)"),
    ],
)
def test_a_bad_trajectory_is_named(states, actions, message):
    task = PROBLEMS["table"]().task
    with pytest.raises(ValueError, match=message):
        reference.taught(lc.OPSE(), task, [(jnp.array(states), actions)])


def test_learned_payoffs_do_not_read_the_tables():
    cmdp = lc.linear_cmdp(**reference.linear(), noise=0.1)
    known = cmdp.task
    blind = lc.Task(
        **{name: getattr(known, name) for name in ("features", "safe_policy", "threshold", "slack", "noise", "ridge")}
    )
    opse, seen = lc.OPSE(learn_payoffs=True), cmdp.rollout(cmdp.safe_policy, jnp.zeros(2, jnp.uint32), jnp.int32(0))
    trials = [
        opse.backward_pass(task, opse.update(task, opse.init(task), seen).estimator, 1.0) for task in (known, blind)
    ]
    np.testing.assert_array_equal(trials[0].policy, trials[1].policy)
    with pytest.raises(ValueError, match="needs the task's reward and utility"):
        lc.OPSE().init(blind)
    curved = lc.linear_cmdp(**reference.linear() | {"utility": cmdp.utility**4, "threshold": 0})
    with pytest.raises(ValueError, match="must be linear in the features"):
        lc.simulate(opse, curved, jax.random.key(0), 5)


@pytest.mark.parametrize("optimizer", [None, optax.sgd(0.25)])
def test_ghosh_2022_takes_one_projected_dual_step(optimizer):
    cmdp = lc.tabular_cmdp(**reference.table(fraction=0.99))
    algorithm = lc.Ghosh2022(c=0.1, kappa=0.2, optimizer=optimizer, step_size=0.25)
    episodes = reference.random_episodes(cmdp, 50)
    first, state = algorithm.plan(cmdp.task, reference.taught(algorithm, cmdp.task, episodes))
    second, _ = algorithm.plan(cmdp.task, state)
    step = 0.25 * (float(cmdp.threshold) - reference.ghosh(cmdp, episodes, 0, 0.1, 0.2)[1])
    assert step > 0
    assert (first.multiplier, second.multiplier) == pytest.approx((0, step), abs=1e-5)


def test_a_smaller_delta_is_safer_and_the_audit_replays_its_worst_run():
    reckless = lc.BernsteinOPSE(delta=0.5)
    rows = [
        lc.audit(each, lc.envs.hard.gamble, seeds=512, episodes=2000, progress=False).iloc[0]
        for each in (reckless, lc.BernsteinOPSE())
    ]
    assert 0 < rows[0].unsafe_share < 0.5
    assert (rows[1].unsafe_runs, rows[1].unsafe_upper_bound) == (0, pytest.approx(1 - 0.05 ** (1 / 512)))
    replay = reference.sweep(reckless, lc.envs.hard.gamble, seeds=[int(rows[0].worst_seed)], episodes=2000)
    assert replay.worst_shortfall[0, -1] == pytest.approx(rows[0].worst_shortfall, rel=0.05)


def test_several_constraints_are_met_while_learning():
    cmdp = lc.envs.random_tabular(jax.random.key(0), constraints=5, density=0.4, fraction=0.8)
    algorithms = {"learner": lc.BernsteinOPSE(), "safe": lc.AlwaysSafe(), "uniform": lc.Uniform()}
    final = reference.sweep(algorithms, cmdp, seeds=2, episodes=10_000).isel(episode=-1)
    assert final.violation.sizes["constraint"] == 5
    assert final.unsafe_episodes.max("seed").values.tolist() == [0, 0, 10_000]
    assert (final.regret.sel(algorithm="learner") < 0.5 * final.regret.sel(algorithm="safe")).all()
