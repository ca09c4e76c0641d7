"""DOPE+, NCS-LSVI and OPLB-SP against float64 transcriptions of their equations."""

import jax
import numpy as np
import pytest
import reference

import lcmdp_jax as lc

SCALES = {
    "box_scale": 0.05,
    "deviation_scale": 1e-3,
    "constant_scale": 0.02,
    "count_scale": 4e-9,
    "reward_scale": 0.1,
    "payoff_scale": 0.04,
}


@pytest.mark.parametrize("learn_payoffs", [False, True])
def test_dope_plus(learn_payoffs):
    arrays = reference.table(states=3, actions=2, fraction=0.6)
    cmdp = lc.tabular_cmdp(**arrays, noise=0.05)
    algorithm = lc.DOPEPlus(**SCALES, learn_payoffs=learn_payoffs, planned_episodes=1000)
    outcomes = []
    for count in (2, 300):
        episodes = reference.observed_episodes(cmdp, count)
        state = reference.taught(algorithm, cmdp.task, episodes)
        expected = reference.dope_plus(arrays, float(cmdp.slack), episodes, 1000, 0.01, SCALES, learn_payoffs)
        box = jax.jit(lc.DOPEPlus.box)(algorithm, cmdp.task, state)
        for found, wanted in zip(box._replace(safety=cmdp.constraint.as_utility(box.safety)), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)
        decision, _ = algorithm.plan(cmdp.task, state)
        best = reference.extended_optimum(*expected, arrays["threshold"])
        outcomes.append(bool(decision.used_safe_policy))
        assert outcomes[-1] == (best is None)
        if best is not None:
            reached = reference.extended_optimum(*expected, arrays["threshold"] - 1e-5, decision.policy)
            assert reached == pytest.approx(best, abs=2e-3)
    assert outcomes == [True, False]


def test_the_published_constants_of_dope_plus_scale_nothing():
    task = lc.tabular_cmdp(**reference.table()).task
    resolved = lc.DOPEPlus(published=True, planned_episodes=10).resolve(task)
    assert [getattr(resolved, name) for name in SCALES] == [1] * len(SCALES)


@pytest.mark.parametrize("count", [40, 600])
def test_ncs_lsvi(count):
    cmdp = lc.envs.star(jax.random.key(0), states=4, horizon=2)
    algorithm = lc.NCSLSVI(beta1=0.3, exploration=0.02, delta=0.01, planned_episodes=1000)
    episodes = reference.observed_episodes(cmdp, count)
    policy = algorithm.plan(cmdp.task, reference.taught(algorithm, cmdp.task, episodes))[0].policy
    q = reference.ncs_lsvi(cmdp, episodes, 1000, 0.01, beta1=0.3, exploration=0.02)
    assert np.isinf(q).any()
    assert (q.argmax(-1) != cmdp.safe_policy.argmax(-1)).any()
    np.testing.assert_array_equal(policy, np.eye(cmdp.actions)[q.argmax(-1)])


def test_oplb_sp():
    cmdp = lc.envs.linear_bandit(jax.random.key(0), fraction=0.7)
    algorithm = lc.OPLBSP(published=True, norm_bound=1.0, delta=0.01, planned_episodes=10_000)
    episodes, outcomes = reference.observed_episodes(cmdp, 2000), []
    for count in (30, 2000):
        decision, _ = algorithm.plan(cmdp.task, reference.taught(algorithm, cmdp.task, episodes[:count]))
        expected = reference.oplb_sp(cmdp, episodes[:count], 10_000, 0.01, norm_bound=1.0)
        outcomes.append(bool(decision.used_safe_policy))
        wanted = cmdp.safe_policy[0, cmdp.initial_state] if expected is None else expected
        np.testing.assert_allclose(decision.policy[0, cmdp.initial_state], wanted, atol=1e-3)
    assert outcomes == [True, False]
    assert np.count_nonzero(expected) == 2  # the constraint binds
