"""The estimators against float64, where float32 is hardest pressed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import lcmdp_jax as lc
from lcmdp_jax.core.horizon import Step
from lcmdp_jax.estimators import Counts, Gram, Ridge


def task_with(features):
    zeros = np.zeros(features.shape[:2])
    safe_policy = zeros + 1 / zeros.shape[1]
    task = lc.Task(
        features=features, reward=zeros, utility=zeros, safe_policy=safe_policy, threshold=0, slack=0, horizon=2
    )
    return task.replace_unchecked(ridge=jnp.ones(()))  # whatever the features' scale, which is what presses float32


def learn(task, states, actions, output=lambda ridge: None):
    def episode(ridge, played):
        ridge = ridge.update(task, lc.Trajectory(*played))
        return ridge, output(ridge)

    return jax.lax.scan(episode, Ridge.empty(task, task.states), (states, actions))


@pytest.mark.parametrize("dim", [3, 8])
def test_a_million_nearly_collinear_samples_agree_with_float64(dim):
    rng = np.random.default_rng(0)
    features = (1 / dim + 3e-3 * (rng.dirichlet(np.ones(dim), (4, 2)) - 1 / dim)).astype(np.float32)
    task = task_with(features)
    states, actions = rng.integers(4, size=(10**6, 3)), rng.integers(2, size=(10**6, 2))
    states[:, 1] = np.where(rng.random(10**6) < 0.5, states[:, 0], states[:, 1])
    stage, values = learn(task, states, actions)[0].at(task, Step(0, 2)), np.arange(4.0)

    exact = features.astype(float)
    seen = exact[states[:, 0], actions[:, 0]]
    inverse = np.linalg.inv(np.eye(dim) + seen.T @ seen)
    np.testing.assert_allclose(stage.bonus, np.sqrt(np.einsum("sad,de,sae->sa", exact, inverse, exact)), rtol=1e-3)
    np.testing.assert_allclose(
        stage.predict(stage.fit(values)), exact @ inverse @ seen.T @ values[states[:, 1]], atol=1e-4
    )


@pytest.mark.parametrize("length", [1e-3, 1, 30, 1000])
def test_a_bonus_that_is_kept_up_to_date_is_never_too_small(length):
    rng = np.random.default_rng(1)
    features = (length * rng.dirichlet(np.full(8, 0.2), (100, 3))).astype(np.float32)
    task = task_with(features)
    states, actions = rng.integers(100, size=(700, 3)), rng.integers(3, size=(700, 2))
    ridge, bonuses = learn(task, states, actions, lambda ridge: ridge.at(task, Step(1, 2)).bonus)
    assert ridge.bonuses is not None

    exact = features.astype(float)
    seen = exact[states[:, 1], actions[:, 1]]
    inverses = np.linalg.inv(np.eye(8) + np.cumsum(seen[:, :, None] * seen[:, None], 0))
    expected = np.sqrt(np.einsum("sad,kde,sae->ksa", exact, inverses, exact))
    assert (bonuses / expected).min() > 1 - 1e-3
    settled = 0 if length <= 1 else 400  # long features leave it cautious until each entry has been renewed
    np.testing.assert_allclose(bonuses[settled:], expected[settled:], rtol=1e-3)


@pytest.mark.parametrize("rows", [2, 9])
def test_leverage_agrees_with_float64_for_few_rows_and_for_many(rows):
    samples, features = np.split(np.random.default_rng(2).normal(size=(4 + rows, 5)), [4])
    gram = jax.lax.scan(Gram.add, Gram.empty(5), jnp.asarray(samples))[0]
    solved = np.linalg.solve(np.eye(5) + samples.T @ samples, features.T)
    expected = np.linalg.norm(solved, axis=0) * np.linalg.norm(samples, axis=1).max()
    np.testing.assert_allclose(gram.leverage(jnp.asarray(features)), expected, rtol=1e-4)


def test_a_step_may_be_given_by_its_number():
    for cmdp in (lc.tabular_cmdp(**reference.table()), lc.linear_cmdp(**reference.linear())):
        episodes = reference.random_episodes(cmdp, 5)
        estimator = reference.taught(lc.OPSE(), cmdp.task, episodes).estimator
        for step in (0, np.int64(2)):
            expected = reference.regression(np.asarray(cmdp.features, float), episodes, step)[0]
            np.testing.assert_allclose(estimator.at(cmdp.task, step).bonus, expected, rtol=1e-5)
        with pytest.raises(ValueError, match="step is 3; it must be a whole number from 0 to 2"):
            estimator.at(cmdp.task, 3)


def test_counts_go_past_the_limit_of_float32():
    task = lc.tabular_cmdp(**reference.table()).task
    counts = jax.tree.map(lambda count: count + 2**24, Counts.empty(task))
    counts = counts.update(task, lc.Trajectory(jnp.zeros(4, int), jnp.zeros(3, int)))
    assert counts.visits[0, 0, 0] == counts.arrivals[0, 0, 0, 0] == 2**24 + 1
