"""Users' own models: their units, options and layouts, and the answers that `solve` gives about them."""

import gymnasium
import jax
import numpy as np
import pytest
import reference
from scipy import sparse

import lcmdp_jax as lc
from lcmdp_jax.core.horizon import Step
from lcmdp_jax.problems.sparse import SparseKernel

EVERY = ("available", "discount", "terminal_reward", "terminal_cost", "transition_reward", "transition_cost")


def check_against_highs(own, cmdp):
    best = lc.solve(cmdp)
    sizes = abs(reference.written_out(own)[2]).max((1, 2, 3)) * own["horizon"]
    reward, *costs = reference.totals(own, best.policy)
    price = np.ravel(best.multiplier) @ sizes[1:] if costs else 0
    assert [reward, float(best.reward)] == pytest.approx(
        [reference.best_reward(own)] * 2, abs=1e-6 * (sizes[0] + price)
    )
    assert not (np.asarray(best.policy) * (1 - own.get("available", 1))).any()
    if costs:
        assert (costs <= own["budget"] + 1e-6 * sizes[1:]).all()
        assert (abs(np.ravel(best.cost) - costs) <= 1e-6 * sizes[1:]).all()


@pytest.mark.parametrize(
    ("limits", "options", "is_sparse"),
    [
        (0, EVERY, False),
        (1, (*EVERY, "refunds", "initial_state"), False),
        (1, ("steps", "available", "transition_cost"), True),
        (3, (*EVERY, "refunds"), True),
    ],
)
def test_solve_agrees_with_highs_at_every_scale(limits, options, is_sparse, request):
    if is_sparse:
        request.getfixturevalue("always_sparse")
    moves = {name: x for name, x in reference.model(0, options=options).items() if name in ("transitions", "available")}
    for seed, scale in enumerate(10.0 ** np.arange(-6, 7)):
        own = reference.model(seed, scale, limits, options)
        if is_sparse:  # with the same entries, so that it compiles once
            own |= moves
            uniform = np.broadcast_to(own["available"] / own["available"].sum(-1, keepdims=True), (6, 5, 3))
            own["budget"] = reference.totals(own, uniform)[1:].reshape(own["budget"].shape)
        check_against_highs(own, lc.tabular_cmdp(**own))


def test_every_layout_gives_the_same_problem():
    own = reference.model(1, limits=0, options=("transition_reward",))
    moves, paid = own.pop("transitions"), own.pop("transition_reward")
    expected = lc.tabular_cmdp(**own, transitions=moves, transition_reward=paid)
    layouts = [
        ("transitions", lambda x: sparse.coo_matrix(x.reshape(15, 5))),
        ("transitions", lambda x: [sparse.csc_array(x[:, action]) for action in range(3)]),
        ("transitions_by_action", lambda x: x.swapaxes(0, 1)),
        ("transitions_by_action", lambda x: sparse.csr_array(x.swapaxes(0, 1).reshape(15, 5))),
        ("transitions", lambda x: [sparse.csr_array(x.reshape(15, 5))] * 6),
    ]
    for name, lay_out in layouts:
        cmdp = lc.tabular_cmdp(**own, **{name: lay_out(moves)}, transition_reward=lay_out(paid))
        np.testing.assert_allclose(cmdp.transitions, expected.transitions, atol=1e-7)
        np.testing.assert_allclose(cmdp.reward, own["reward"] + (moves * paid).sum(-1) + np.zeros((6, 1, 1)), atol=1e-6)


MOVES = reference.model(2)["transitions"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transitions": MOVES.swapaxes(0, 1)}, r"looks like \[A, S, S\], so pass it as transitions_by_action="),
        ({"transitions": MOVES.swapaxes(0, 2)}, "its columns do sum to 1"),
        ({"transitions": MOVES * (np.arange(3) > 0)[:, None]}, r"transitions\[0, 0\] sums to 0; .* available="),
        ({"transitions": sparse.eye(7, 5)}, r"needs real numbers and shape \(S \* A, S\)"),
        ({"transitions_by_action": MOVES}, "pass either"),
        ({"reward": MOVES}, "pass it as transition_reward="),
        ({"reward": np.ones((3, 5))}, "transpose it"),
        ({"reward": np.full((5, 3), -1e30)}, "rule an action out with available="),
        ({"reward": None}, "has no reward"),
        ({"transition_reward": np.where(MOVES > 0, np.inf, 0)}, "finite wherever a transition can happen"),
        ({"available": np.eye(5, 3)}, r"available\[3\] counts 0"),
        ({"available": np.eye(3)[[0] * 5], "safe_policy": np.eye(3)[[1] * 5]}, "that action is not available"),
        ({"terminal_reward": np.ones(3)}, r"terminal_reward has shape \(3,\), but needs \(5,\)"),
        ({"discount": 1.05}, "discount is 1.05; it must be at most 1"),
        ({"budget": None}, "cost= with budget="),
    ],
)
def test_a_likely_mix_up_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        lc.tabular_cmdp(**reference.model(2) | changes)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_only_visible_rounding_explains_a_sum(is_sparse, request):
    if is_sparse:
        request.getfixturevalue("always_sparse")

    def read(row):
        moves = np.tile(np.eye(4)[:, None], (1, 1, 1))
        moves[2, 0] = row
        return np.asarray(lc.tabular_cmdp(transitions=moves, reward=np.ones((4, 1)), horizon=1).transitions[0, 2, 0])

    for row in (
        [0.33, 0.33, 0.33, 0],
        [0.167, 0.167, 0.167, 0.5],
        np.float16([0.1, 0.2, 0.3, 0.4]),
        np.float32([0.13, 0.88, 0, 0]),
    ):
        np.testing.assert_allclose(read(row), np.divide(row, np.sum(row, dtype=float), dtype=float), rtol=1e-6)
    for row in (
        [0.8, 0.1, 0, 0],
        [0.7, 0.1, 0.1, 0],
        [0.333, 0.333, 0.33, 0],
        [1 / 3, 1 / 3, 0.333, 0],
        [0.5, 0.25, 0, 0],
    ):
        with pytest.raises(ValueError, match=r"transitions\[2, 0\] sums to"):
            read(row)


def test_entries_of_unavailable_actions_are_ignored():
    own = reference.model(3, 10.0, options=(*EVERY, "refunds", "initial_state"))
    barred = ~own["available"]
    spoiled = {"reward": np.where(barred, -np.inf, own["reward"]), "cost": np.where(barred, np.nan, own["cost"])}
    cmdp = lc.tabular_cmdp(**own | spoiled | {"transitions": np.where(barred[..., None], np.nan, own["transitions"])})
    check_against_highs(own, cmdp)
    with pytest.raises(ValueError, match="that action is not available"):
        lc.evaluate(cmdp, np.full((5, 3), 1 / 3))


def test_ragged_rows_take_room_in_proportion_to_their_entries():
    rng, states = np.random.default_rng(0), 300
    lengths = np.append([states, 77, 40], rng.integers(1, 4, 4 * states - 3))
    moves = np.zeros((4 * states, states))
    for row, length in zip(moves, rng.permutation(lengths), strict=True):
        row[rng.choice(states, length, replace=False)] = rng.dirichlet(np.ones(length))
    kernel, moves = SparseKernel.from_rows(sparse.csr_array(moves), 2), moves.reshape(2, states, 2, states)
    assert kernel.chances.size < 2.5 * lengths.sum()
    step, values, visits = Step(1, 2), rng.normal(size=(2, states)), rng.random((states, 2))
    expected, pushed = jax.jit(lambda v, d: (kernel.expect(step, v), kernel.push(step, d)))(values, visits)
    np.testing.assert_allclose(expected, np.einsum("sat,mt->msa", moves[1], values), atol=1e-5)
    np.testing.assert_allclose(pushed, np.einsum("sat,sa->t", moves[1], visits), atol=1e-5)
    np.testing.assert_allclose(kernel.mu.reshape(moves.shape), moves, atol=1e-7)
    state, action, draws = *np.indices((states, 2)).reshape(2, -1), rng.random(2 * states)
    for at in (0, 1):
        drawn = jax.jit(jax.vmap(lambda *own, at=at: kernel.draw(Step(at, 2), *own)))(state, action, draws)
        np.testing.assert_array_equal(drawn, (moves[at, state, action].cumsum(1) <= draws[:, None]).sum(1))


def test_a_stationary_sparse_model_is_stored_once_and_survives_saving(tmp_path):
    states, rng = 2000, np.random.default_rng(0)
    moves = sparse.csr_array((np.ones(2 * states), rng.integers(states, size=2 * states), range(2 * states + 1)))
    moves.resize(2 * states, states)
    cmdp = lc.tabular_cmdp(
        transitions=moves, reward=rng.random((states, 2)), cost=rng.random((states, 2)), budget=40, horizon=100
    )
    lc.save_problem(cmdp, tmp_path / "problem.npz")
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(cmdp)) < 140 * states  # 100 of them are the safe policy's
    assert (tmp_path / "problem.npz").stat().st_size < 160 * states
    jax.tree.map(np.testing.assert_array_equal, lc.load_problem(tmp_path / "problem.npz"), cmdp)


def test_the_value_function_is_discounted_from_each_step():
    own = reference.model(3, 10.0, options=(*EVERY, "refunds", "initial_state"))
    cmdp = lc.tabular_cmdp(**own)
    policy = np.asarray(lc.solve(cmdp).policy)
    value = lc.value_function(cmdp, policy)
    for step, state in np.ndindex(6, 5):
        expected = reference.totals(own | {"horizon": 6 - step, "initial_state": np.eye(5)[state]}, policy[step:])
        assert (value.reward[step, state], value.cost[step, state]) == pytest.approx(expected, rel=1e-4)
    np.testing.assert_allclose(
        [value.reward[6], value.cost[6]], [own["terminal_reward"], own["terminal_cost"]], rtol=1e-6
    )


def aside(budget):
    """State 0 buys a reward of 2 for each unit of cost. State 1 is never reached."""
    moves = np.tile(np.eye(2)[:, None], (1, 5, 1))
    reward, cost = [[0, 2, 0, 0, 0], [-1, 9, 0, 5, 9]], [[0, 1, 0, 0, 0], [0, 8, 0, 1, 7]]
    return lc.tabular_cmdp(transitions=moves, reward=reward, cost=cost, budget=budget, horizon=1)


def test_a_state_that_is_never_reached_gets_its_best_action():
    assert lc.solve(aside(0.5)).policy[0, 1].tolist() == [0, 0, 0, 1, 0]  # at the price 2
    assert lc.solve(aside(3.0)).policy[0, 1].tolist() == [0, 0, 0, 0, 1]  # the cheaper of two that pay 9


def test_the_curve_of_reward_against_budget():
    cmdp = lc.tabular_cmdp(
        transitions=np.ones((1, 3, 1)), reward=[[-5, 25, 35]], cost=[[10, 20, 40]], budget=15, horizon=1
    )
    given = lc.budget_curve(cmdp, [5, 15, 30, 50])
    np.testing.assert_allclose(given, [[5, np.nan, np.nan], [15, 10, 3], [30, 30, 0.5], [50, 35, 0]], rtol=1e-6)
    whole = lc.budget_curve(cmdp)
    assert whole.budget.iloc[[0, -1]].tolist() == [10, 40]
    np.testing.assert_allclose(whole.reward, np.interp(whole.budget, [10, 20, 40], [-5, 25, 35]), atol=1e-5)
    above, below = lc.plot.budget_curve(whole).axes
    np.testing.assert_array_equal(
        [above.lines[0].get_ydata(), below.lines[0].get_ydata()], whole[["reward", "price"]].T
    )


def test_a_long_walk_along_the_cliff_keeps_its_digits():
    env = gymnasium.make("CliffWalkingSlippery-v1")
    moves, payoffs = np.zeros((49, 4, 49)), np.zeros((2, 49, 4))
    moves[48, :, 48] = 1
    for state, action in np.ndindex(48, 4):
        for chance, arrived, reward, ended in env.unwrapped.P[state][action]:
            moves[state, action, 48 if ended else arrived] += chance
            payoffs[:, state, action] += chance * reward, chance * (arrived < 24)
    cmdp = lc.from_gymnasium(env, horizon=1000, cost=lambda s, a, arrived, *_: arrived < 24, budget=10)
    best = lc.solve(cmdp)
    price, long = float(best.multiplier), np.broadcast_to(moves, (1000, *moves.shape))
    reward, cost = (reference.value(long, np.tile(table, (1000, 1, 1)), best.policy, 36) for table in payoffs)
    bound = reference.most(long, np.tile(payoffs[0] - price * payoffs[1], (1000, 1, 1)), 36) + 10 * price
    assert price > 0
    assert (best.reward, reward, cost) == pytest.approx((bound, bound, 10), rel=1e-5)
