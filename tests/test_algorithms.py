"""The contract that every algorithm keeps, and what is particular to those outside the softmax family."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import lcmdp_jax as lc
from lcmdp_jax.algorithms.baselines import FixedPolicy
from lcmdp_jax.algorithms.catalogue import ALGORITHMS
from lcmdp_jax.contract.preparation import numeric_settings
from lcmdp_jax.planning.extended import Box, solve_extended

HOMES = {
    "table": lambda: lc.tabular_cmdp(**reference.table(states=3, actions=2, fraction=0.6), noise=0.05),
    "linear": lambda: lc.linear_cmdp(**reference.linear(horizon=2)),
    "bandit": lambda: lc.envs.linear_bandit(jax.random.key(0)),
    "star": lambda: lc.envs.star(jax.random.key(0), states=4, horizon=2),
}
CASES = {
    "OPSE": (lc.OPSE(), "table"),
    "OPSE learning payoffs": (lc.OPSE(learn_payoffs=True), "table"),
    "BernsteinOPSE": (lc.BernsteinOPSE(), "linear"),
    "Ghosh2024": (lc.Ghosh2024(), "table"),
    "Ghosh2022": (lc.Ghosh2022(), "table"),
    "DOPE": (lc.DOPE(), "table"),
    "DOPEPlus": (lc.DOPEPlus(learn_payoffs=True), "table"),
    "NCSLSVI": (lc.NCSLSVI(), "star"),
    "OPLBSP": (lc.OPLBSP(), "bandit"),
    "Uniform": (lc.Uniform(), "table"),
    "AlwaysSafe": (lc.AlwaysSafe(), "table"),
}
every_algorithm = pytest.mark.parametrize("name", CASES)


@functools.cache
def home(name):
    return HOMES[CASES[name][1]]()


def test_the_contract_covers_every_algorithm():
    assert {type(algorithm) for algorithm, _ in CASES.values()} == set(ALGORITHMS)


@every_algorithm
def test_an_algorithm_keeps_the_contract(name):
    lc.testing.check_algorithm(CASES[name][0], home(name), episodes=700)


@every_algorithm
def test_runs_are_independent_and_new_numbers_do_not_recompile(name, compilations):
    algorithm, cmdp = CASES[name][0], home(name)
    first = reference.sweep(algorithm, cmdp, seeds=32, episodes=300)
    compilations.clear()
    second = reference.sweep(algorithm, cmdp, seeds=[*range(50, 79), 7, 2, 11], episodes=300)
    assert first.sel(seed=[7, 2, 11]).equals(second.sel(seed=[7, 2, 11]))
    given = {key: value + 0.001 for key, value in numeric_settings(algorithm).items() if value is not None}
    reference.sweep(algorithm.replace(**given), cmdp.replace(noise=np.float32(0.02)), seeds=32, episodes=400)
    assert not compilations


@pytest.mark.parametrize(
    "name", [name for name, (algorithm, _) in CASES.items() if not isinstance(algorithm, FixedPolicy)]
)
def test_the_defaults_learn_and_keep_their_promise(name):
    algorithm, cmdp = CASES[name][0], home(name)
    final = reference.sweep(algorithm, cmdp, seeds=32, episodes=100_000).isel(episode=-1)
    always_safe = 100_000 * (lc.solve(cmdp).reward - lc.evaluate(cmdp, cmdp.safe_policy).reward)
    assert final.regret.mean() < 0.5 * always_safe
    assert not final.failed.any()
    assert not (algorithm.promises_safety and final.unsafe_episodes.any())


@pytest.mark.parametrize("name", ["OPSE", "BernsteinOPSE", "Ghosh2022", "DOPE", "DOPEPlus"])
def test_degenerate_problems_give_no_nan(name):
    arrays = reference.table(states=3, actions=2, horizon=2)
    stuck = np.broadcast_to(np.eye(3)[0], arrays["transitions"].shape)
    changes = [
        {"reward": 0 * arrays["reward"]},
        {"utility": 0 * arrays["utility"], "threshold": 0},
        {"threshold": reference.most(arrays["transitions"], arrays["utility"])},
        {"transitions": stuck, "threshold": 0.1},
    ]
    data = reference.sweep(
        CASES[name][0], [lc.tabular_cmdp(**arrays | each) for each in changes], seeds=1, episodes=300
    )
    assert np.isfinite(data.regret).all()
    assert not (CASES[name][0].promises_safety and data.unsafe_episodes.any())


@pytest.mark.parametrize(
    ("algorithm", "problem", "message"),
    [
        (lc.DOPE(), "linear", "DOPE needs a table"),
        (lc.OPLBSP(), "table", "OPLBSP needs a bandit"),
        (lc.NCSLSVI(), "table", "NCSLSVI needs a problem with a step_limit"),
        (lc.OPSE(), "star", "use NCSLSVI"),
        (lc.OPSE(c_u=[1, 2]), "table", "one for each of the 3 steps"),
        (lc.DOPEPlus(planned_episodes=5), "table", "planned_episodes=5"),
        (lc.OPSE, "table", "pass an instance"),
    ],
)
def test_an_algorithm_says_why_it_cannot_run(algorithm, problem, message):
    with pytest.raises(ValueError, match=message):
        reference.sweep(algorithm, HOMES[problem](), seeds=1, episodes=10)


@pytest.mark.parametrize(("states", "horizon"), [(3, 3), (26, 2), (4, 6)])
def test_the_extended_problem_agrees_with_highs(states, horizon):
    outcomes, solve = set(), jax.jit(solve_extended)
    for seed, fraction in enumerate([0.3, 0.95, 1.0, 1.05, 1.6]):
        arrays, rng = reference.table(seed, states, 2, horizon), np.random.default_rng(seed)
        box = Box(
            arrays["transitions"],
            rng.random((horizon, states, 2, states)) / states,
            2 * arrays["reward"],
            arrays["utility"] - 0.1,
        )
        threshold = fraction * reference.most(box.centre, box.safety)
        task = lc.tabular_cmdp(**arrays).with_limit(threshold).task
        task = task.replace_unchecked(slack=0 * task.slack)  # so that the target is the threshold itself
        policy, edge = solve(task, box._replace(safety=task.constraint.safety(box.safety)))
        expected = reference.extended_optimum(*box, threshold)
        outcomes.add(expected is None)
        assert bool(edge.feasible) == (expected is not None)
        if expected is not None:
            assert edge.mean(lambda vertex: vertex.reward) == pytest.approx(expected, abs=1e-4)
            assert reference.extended_optimum(*box, threshold - 1e-5, policy) == pytest.approx(expected, abs=2e-3)
    assert outcomes == {True, False}


def test_the_published_constants_of_dope():
    task = lc.envs.factored().task
    dope, log = lc.DOPE(published=True, planned_episodes=1000).resolve(task), np.log(2 * 3 * 2 * 6 * 1000 / 0.01)
    assert (dope.c_variance, dope.c_range, dope.c_u, dope.c_r) == pytest.approx(
        (2 * log**0.5, 14 * log / 3, 6, 36 / 2.4), rel=1e-5
    )


def test_the_step_limit_has_its_own_optimum_and_count():
    cmdp = home("NCSLSVI")
    allowed = np.asarray(cmdp.cost <= cmdp.step_limit)
    expected = reference.most(np.asarray(cmdp.transitions), np.where(allowed, cmdp.reward, -np.inf))
    assert lc.solve(cmdp).reward == pytest.approx(expected, abs=1e-5)
    history = lc.simulate(lc.Uniform(), cmdp, jax.random.key(0), 20_000)
    rate = reference.value(np.asarray(cmdp.transitions), ~allowed, cmdp.task.uniform_policy())
    assert history.step_violations[-1] == pytest.approx(20_000 * rate, rel=0.06)
    dearer = cmdp.replace(cost=0.99 * cmdp.cost + 0.01)
    with pytest.raises(ValueError, match="safe action of cost 0"):
        lc.simulate(lc.NCSLSVI(), dearer, jax.random.key(0), 5)


def test_a_subclass_that_overrides_plan_is_the_one_that_plays():
    class Timid(lc.OPSE):
        def plan(self, task, state):
            decision, state = super().plan(task, state)
            return decision._replace(policy=task.safe_policy), state

    cmdp = lc.tabular_cmdp(**reference.table(states=3, actions=2, horizon=2, fraction=0))
    history = lc.simulate(Timid(), cmdp, jax.random.key(0), 5)
    np.testing.assert_allclose(history.reward, lc.evaluate(cmdp, cmdp.safe_policy).reward, rtol=1e-6)


def test_any_object_with_the_three_methods_can_be_swept():
    class FirstAction:
        def init(self, task):
            return jnp.int32(0)

        def plan(self, task, state):
            return lc.Decision(jnp.zeros_like(task.safe_policy).at[..., 0].set(1)), state

        def update(self, task, state, trajectory):
            return state + trajectory.actions.sum()

    arrays = reference.table()
    data = reference.sweep(FirstAction(), lc.tabular_cmdp(**arrays), seeds=32, episodes=5)
    expected = reference.value(arrays["transitions"], arrays["reward"], np.broadcast_to(np.eye(3)[0], (3, 4, 3)))
    np.testing.assert_allclose(data.reward, expected, atol=1e-5)
