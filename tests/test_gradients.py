"""Gradients, against finite differences of float64 values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import lcmdp_jax as lc
from lcmdp_jax.contract.preparation import numeric_settings


def slope(function, point, direction, step=1e-6):
    """A central difference along a direction, for trees of arrays."""
    above, below = (function(jax.tree.map(lambda x, d, s=s: x + s * d, point, direction)) for s in (step, -step))
    return jax.tree.map(lambda high, low: (high - low) / (2 * step), above, below)


def along(gradient, direction):
    return sum(np.vdot(x, d) for x, d in zip(jax.tree.leaves(gradient), jax.tree.leaves(direction), strict=True))


def test_evaluate_in_the_policy_and_the_payoffs():
    arrays, rng = reference.table(horizon=6), np.random.default_rng(0)
    cmdp = lc.tabular_cmdp(**arrays)
    point = (rng.dirichlet(np.ones(3), (6, 4)), arrays["reward"], arrays["utility"])

    def ours(policy, reward, utility):
        value = lc.evaluate(cmdp.replace(reward=reward, utility=utility), policy)
        return value.reward + 2 * value.utility

    def through_vmap(policy, *payoffs):
        return jax.vmap(ours, (0, None, None))(jnp.stack([policy, policy]), *payoffs).mean()

    gradient, direction = jax.jit(jax.grad(through_vmap, (0, 1, 2)))(*point), tuple(rng.normal(size=(3, 6, 4, 3)))
    expected = slope(lambda x: reference.value(arrays["transitions"], x[1] + 2 * x[2], x[0]), point, direction)
    assert along(gradient, direction) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("constraints", [None, 3])
def test_solve_in_the_limit_and_the_payoffs(constraints):
    arrays, rng = reference.table(2, fraction=0.95, constraints=constraints), np.random.default_rng(0)
    if constraints:
        arrays["threshold"] *= [1.15, 0.5, 1.15]
    transitions = arrays.pop("transitions")
    direction = {name: rng.normal(size=np.shape(x)) for name, x in arrays.items()}

    def solved(arrays):
        return lc.solve(lc.tabular_cmdp(transitions=transitions, **arrays))

    with jax.enable_x64(True):
        gradient = jax.jit(jax.grad(lambda arrays: solved(arrays).reward))(arrays)
        solution, tangent = jax.jit(lambda x, d: jax.jvp(solved, [x], [d]))(arrays, direction)
        differences = slope(jax.jit(solved), arrays, direction)
    assert np.count_nonzero(solution.multiplier) == (2 if constraints else 1)
    np.testing.assert_allclose(gradient["threshold"], -np.asarray(solution.multiplier), atol=1e-9)
    expected = slope(lambda x: reference.optimum(transitions, **x), arrays, direction, step=1e-5)
    assert along(gradient, direction) == pytest.approx(expected, rel=1e-4)
    for name in ("policy", "utility", "multiplier"):
        np.testing.assert_allclose(getattr(tangent, name), getattr(differences, name), rtol=1e-4, atol=1e-5)


def test_the_price_of_a_small_budget_is_the_gradient_by_hand():
    def best(budget, price):
        arrays = {"transitions": np.ones((1, 2, 1)), "reward": [[0, 1]], "horizon": 5}
        solution = lc.solve(lc.tabular_cmdp(**arrays, cost=price * jnp.array([[0, 1]]), budget=budget))
        return solution.reward, solution.cost

    # The reward is budget / price until all five steps are bought.
    slopes = jax.jit(jax.vmap(jax.jacrev(best, (0, 1)), (0, None)))(jnp.array([1.5e-6, 2e-6, 1.0, -1.0]), 1e-6)
    (in_budget, in_price), (cost_in_budget, cost_in_price) = slopes
    np.testing.assert_allclose(in_budget, [1e6, 1e6, 0, np.nan], rtol=1e-4)
    np.testing.assert_allclose(in_price, [-1.5e6, -2e6, 0, np.nan], rtol=1e-4)
    np.testing.assert_allclose([cost_in_budget[:3], cost_in_price[:3]], [[1, 1, 0], [0, 0, 5]], atol=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "build"),
    [
        (lc.OPSE(c_u=0.3, c_r=0.53, c_dagger=0.83, clip_slack=0.5), lambda: lc.tabular_cmdp(**reference.table())),
        (lc.BernsteinOPSE(z=1, c=0.5, c_prior=0.1), lambda: lc.tabular_cmdp(**reference.table())),
        (lc.BernsteinOPSE(z=1, c=0.5, c_prior=0.1), lambda: lc.linear_cmdp(**reference.linear())),
    ],
)
def test_a_backward_pass_in_the_multiplier_and_the_constants(algorithm, build):
    with jax.enable_x64(True):
        cmdp, rng = build(), np.random.default_rng(0)
        # Few episodes leave pairs that were seen once or never, whose variance is exactly 0.
        estimator = reference.taught(algorithm, cmdp.task, reference.random_episodes(cmdp, 25)).estimator
        weights, resolved = rng.normal(size=cmdp.reward.shape), algorithm.replace(kappa=0.3).resolve(cmdp.task)
        point = {name: x for name, x in numeric_settings(resolved).items() if x is not None}, 0.7

        def outcome(point):
            found = resolved.replace(**point[0]).backward_pass(cmdp.task, estimator, point[1])
            return found.utility + (weights * found.policy).sum()

        point = jax.tree.map(np.asarray, point)
        both = jax.jit(jax.value_and_grad(outcome))
        for _ in range(3):
            direction = jax.tree.map(lambda x: rng.normal(size=x.shape) * (x > 0), point)
            expected = slope(lambda x: both(jax.tree.map(np.asarray, x))[0], point, direction)
            assert along(both(point)[1], direction) == pytest.approx(float(expected), rel=1e-5)


def test_a_softmax_is_smooth_where_scores_tie():
    gradient = jax.grad(lambda x: lc.softmax_policy(jnp.array([x, 0.0]), 0.5)[0][0])(0.0)
    assert gradient == pytest.approx(0.25 / 0.5)
