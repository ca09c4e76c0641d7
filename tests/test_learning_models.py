"""Learners on users' own models: units, options, observed costs, and pooled steps."""

import jax
import numpy as np
import pytest
import reference
import xarray as xr
from reference import sweep

import lcmdp_jax as lc

OPTIONS = ("available", "discount", "terminal_reward", "terminal_cost", "refunds")


def shop(scale=1.0, shift=0.0):
    own = reference.model(5, options=OPTIONS, states=3, horizon=2)
    return own | {"reward": scale * own["reward"] + shift, "terminal_reward": scale * own["terminal_reward"]}


def test_results_follow_the_units_of_the_reward():
    problems = [lc.tabular_cmdp(**shop(*units)) for units in ((1.0, 0.0), (2.0**-20, 0.0), (1024.0, -4096.0))]
    runs = [sweep(lc.BernsteinOPSE(), cmdp, seeds=1, episodes=3000) for cmdp in problems]
    data = xr.concat(runs, "problem").isel(seed=0, episode=-1)
    scales = np.array([1, 2.0**-20, 1024])
    np.testing.assert_allclose(data.regret / scales, data.regret[0], rtol=0.02)
    np.testing.assert_allclose(data.multiplier / scales, lc.solve(problems[0]).multiplier, rtol=0.3)
    assert not data.unsafe_episodes.any()


@pytest.mark.parametrize(
    "learner",
    [lc.OPSE(learn_payoffs=True), lc.Ghosh2024(pool_steps=True), lc.DOPE(pool_steps=True), lc.DOPEPlus()],
    ids=lambda learner: type(learner).__name__,
)
def test_a_learner_finds_a_reward_that_comes_only_at_the_end(learner):
    # Action 2 would lead to the prize for nothing, but is not available. Action 1 may, and the prize has a cost.
    moves = np.array([[[1, 0], [0.5, 0.5], [0, 1]], [[0, 1]] * 3])
    own = {"reward": [[-20, -30, 0]] * 2, "cost": [[0, 0, -9]] * 2, "available": [[1, 1, 0]] * 2, "discount": 0.9}
    cmdp = lc.tabular_cmdp(
        transitions=moves, **own, terminal_reward=[0, 900], terminal_cost=[0, 50], budget=20, horizon=2
    )
    data = sweep(learner, cmdp, seeds=1, episodes=20_000, policies=True).isel(seed=0, episode=-1)
    gap = lc.solve(cmdp).reward - lc.evaluate(cmdp, cmdp.safe_policy).reward
    assert data.regret < 0.7 * 20_000 * gap
    assert not data.final_policy[..., 2].any()
    assert not (learner.promises_safety and data.unsafe_episodes)


def test_a_plain_mdp_is_learned_from_sparse_transitions(always_sparse):
    cmdp = lc.tabular_cmdp(**reference.model(0, 300.0, 0, ("available",), horizon=3))
    data = sweep(lc.OPSE(), cmdp, seeds=1, episodes=5000).isel(seed=0, episode=-1)
    gap = data.optimal_value - lc.evaluate(cmdp, cmdp.safe_policy).reward
    assert (data.safe_deployments, data.unsafe_episodes) == (0, 0)
    assert data.optimal_value - data.reward < 0.2 * gap


def test_playing_an_unavailable_action_fails_a_run():
    cmdp = lc.tabular_cmdp(**shop())
    assert np.isnan(jax.jit(cmdp.score)(np.full(cmdp.shape, 1 / 3)).value.reward)


@pytest.mark.parametrize("is_table", [True, False])
def test_pooled_steps_are_one_regression(is_table):
    arrays = reference.linear(dim=7, states=8)
    cmdp = lc.linear_cmdp(**arrays | {"mu": arrays["mu"][0], "threshold": 0})
    if is_table:
        cmdp = lc.tabular_cmdp(transitions=cmdp.transitions[0], reward=cmdp.reward)
    episodes, values = reference.random_episodes(cmdp, 30), np.linspace(0, 1, 8)
    estimator = reference.taught(lc.BernsteinOPSE(), cmdp.task, episodes).estimator
    moves = [(states[step:], actions[step:]) for states, actions in episodes for step in range(3)]
    beta, kernel = reference.regression(np.asarray(cmdp.features, float), moves, 0)
    assert estimator.episodes == 30
    for step in (0, 1):
        stage = estimator.at(cmdp.task, step)
        np.testing.assert_allclose([stage.bonus, stage.predict(stage.fit(values))], [beta, kernel @ values], atol=1e-5)


@pytest.mark.parametrize("steps", [1, 3])
def test_a_large_table_counts_every_visit(steps):
    task = lc.Task(reward=np.ones((600, 1)), safe_policy=np.ones((600, 1)), horizon=3, stationary=True)
    empty = lc.estimators.Counts.empty(task, last_arrival=True, pool_steps=steps == 1)
    counts = jax.jit(type(empty).update)(empty, task, lc.Trajectory(np.array([7, 7, 7, 599]), np.zeros(3, int)))
    expected = np.zeros((steps, 600, 1, 600), int)
    np.add.at(expected, (np.arange(3) % steps, 7, 0, [7, 7, 599]), 1)
    assert np.array_equal(counts.arrivals, expected)


def test_many_pooled_gambles_are_no_less_safe_than_one():
    found = lc.audit(lc.BernsteinOPSE(delta=0.02), lc.envs.hard.many_actions, seeds=512, episodes=2000, progress=False)
    assert found.unsafe_share.item() < 0.035  # with no allowance for their number, it is 0.11


TASK = {"budget": 90, "safe_policy": [[1, 0], [1, 0]], "slack": 90, "horizon": 2}
KNOWN = {"reward": [[5, 70], [0, 0]], "cost": [[0, 60], [0, 40]]}


def test_a_task_is_pooled_only_if_it_is_said_to_be_stationary():
    for stationary, steps in ((False, 2), (True, 1)):
        task = lc.Task(**TASK, **KNOWN, stationary=stationary)
        assert len(jax.eval_shape(lc.BernsteinOPSE().init, task).estimator.visits) == steps
        assert len(jax.eval_shape(lc.OPSE().init, task).estimator.visits) == 2
    with pytest.raises(ValueError, match="stationary=True"):
        lc.OPSE(pool_steps=True).init(task.replace(stationary=False))


def test_replacing_a_range_keeps_the_default_noise_in_proportion():
    task = lc.Task(**TASK, max_cost=100, reward_range=(0, 4))
    assert (task.noise, task.replace(reward_range=(0, 50)).noise) == (2, 25)
    with pytest.raises(ValueError, match="available cannot be replaced"):
        task.replace(available=np.ones((2, 2)))


def test_observed_payoffs_are_in_the_users_units():
    learner, episode = lc.OPSE(learn_payoffs=True), lc.Trajectory([0, 1, 1], [1, 0])
    on_transitions = np.zeros((2, 2, 2))
    on_transitions[0, 1] = -1, 1
    for task, seen in (
        (lc.Task(**TASK, max_cost=100, reward_range=(-40, 40)), episode._replace(rewards=[40, 0], costs=[60, 0])),
        (lc.Task(**TASK, transition_reward=40 * on_transitions, transition_cost=60 * on_transitions), episode),
    ):
        state = learner.init(task)
        sums = learner.update(task, state, seen).estimator.payoff_sums.value[:, 0, 0, 1]
        assert (sums[0], -task.constraint.from_share(sums[1])) == pytest.approx((1, 60))
        assert (task.replace(budget=100).objective.unit, task.noise) == (80, 40)


@pytest.mark.parametrize(
    ("own", "seen", "message"),
    [
        ({"max_cost": 100}, {"costs": [60, 50]}, "the episode costs 110; max_cost says"),
        (KNOWN | {"max_cost": 99}, {}, "the episode costs 100"),
        ({}, {"costs": [60, 0]}, r"costs\[0\] is 60; .* pass max_cost="),
        ({}, {"rewards": [0, -70]}, r"rewards\[1\] is -70; .* pass reward_range="),
        (KNOWN | {"available": [[1, 1], [1, 0]]}, {}, r"actions\[1\] is 1; it is not available"),
    ],
)
def test_an_episode_that_the_task_rules_out_is_refused(own, seen, message):
    with pytest.raises(ValueError, match=message):
        lc.Uniform().update(lc.Task(**TASK, **own), (), lc.Trajectory([0, 1, 1], [1, 1], **seen))
