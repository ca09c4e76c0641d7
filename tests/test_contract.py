"""What a user's own learner can count on, and what `check_algorithm` tells it."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
from reference import sweep

import lcmdp_jax as lc


def coin_problem(**changes):
    """One state. In each of two steps, action 1 pays 1 and costs 1."""
    arrays = {"transitions": [[[1], [1]]], "reward": [[0, 1]], "cost": [[0, 1]], "budget": 1, "horizon": 2}
    return lc.tabular_cmdp(**arrays | changes)


def leaning(chance):
    return jnp.broadcast_to(jnp.stack([1.0 - chance, 1.0 * chance]), (2, 1, 2))


class Coin(lc.Algorithm):
    """Takes action 1 with a random chance, up to `most`."""

    most: float = lc.setting(at_least=0, at_most=1)

    def init(self, task):
        return jnp.int32(0)

    def plan(self, task, played):
        draw = jax.random.uniform(jax.random.fold_in(self.key, played))
        return lc.Decision(leaning(self.most * draw), info={"draw": draw, "pair": played + jnp.arange(2)}), played

    def update(self, task, played, trajectory):
        return played + 1

    def resolve(self, task):
        return self.with_defaults(most=task.budget / task.horizon)


def test_each_run_has_its_own_key_whatever_the_batch_and_its_diagnostics_are_recorded(tmp_path):
    data = sweep({"coin": Coin(), "safe": lc.AlwaysSafe()}, coin_problem(), seeds=64, episodes=5)
    coin = data.sel(algorithm="coin")
    for seed in (0, 63):
        key = lc.learner_key(lc.run_key(seed))
        assert coin.draw[seed].values.tolist() == [jax.random.uniform(jax.random.fold_in(key, k)) for k in range(5)]
    assert len(np.unique(coin.draw)) == 64 * 5
    np.testing.assert_allclose(coin.reward, coin.draw, atol=1e-6)  # two steps, at a chance of half the draw
    assert coin.pair.dims == ("seed", "episode", "pair_axis_0")
    assert coin.pair[0, -1].values.tolist() == [4, 5]
    assert data[["draw", "pair"]].sel(algorithm="safe").isnull().all().to_dataarray().all()
    lc.export_csv(coin, tmp_path / "coin.csv")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "coin.csv").draw, coin.draw.values.ravel(), rtol=1e-6)
    alone = lc.simulate(Coin(key=jax.random.key(9)), coin_problem(), lc.run_key(63), 5)
    np.testing.assert_array_equal(alone.draw, coin.draw[63])
    assert (alone.final_state, alone.info["pair"].dtype) == (5, jnp.int32)


def test_the_manual_loop_resolves_checks_and_keys_any_learner():
    task, coin = coin_problem().task, Coin()
    decision, state = coin.plan(task, coin.init(task))
    assert decision.info["draw"] == jax.random.uniform(jax.random.fold_in(lc.learner_key(lc.run_key(0)), 0))
    assert decision.policy[0, 0, 1] == pytest.approx(0.5 * decision.info["draw"])
    assert Coin(key=jax.random.key(1)).plan(task, state)[0].info["draw"] != decision.info["draw"]
    slope = jax.grad(lambda most: Coin(most=most).plan(task, state)[0].policy[0, 0, 1])(0.3)
    assert slope == pytest.approx(decision.info["draw"])
    with pytest.raises(ValueError, match=r"actions\[1\] is 2"):
        coin.update(task, state, lc.Trajectory([0, 0, 0], [0, 2]))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Coin(most=2), "most is 2; it must be at most 1"),
        (lambda: Coin().replace(most=-1), "most is -1; it must be at least 0"),
        (lambda: Coin(key=3), "key is 3; it must be a key"),
        (lambda: lc.OPSE(search="bisection"), "it must be a search"),
        (lambda: lc.OPSE(learn_payoffs="no"), "it must be True or False"),
        (lambda: Coin(most=[0.1, 0.2]).init(coin_problem().task), "needs one number for most"),
    ],
)
def test_a_setting_keeps_to_its_declaration(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_learner_inside_another_has_a_key_of_its_own():
    class Outer(Coin):
        inner: lc.Algorithm = Coin()

        def plan(self, task, played):
            own, inner = super().plan(task, played)[0], self.inner.plan(task, played)[0]
            return inner._replace(info={"own": own.info["draw"], "inner_draw": inner.info["draw"]}), played

    data = sweep(Outer(), coin_problem(), seeds=3, episodes=2)
    assert len(np.unique([data.own, data.inner_draw])) == 12


def test_the_planning_method_defined_last_is_played_at_every_level():
    class Searching(Coin):
        def attempt(self, task, tries):
            return lc.Decision(leaning(tries % 3 / 4)), tries + 1, tries % 3 == 2

        def update(self, task, tries, trajectory):
            return tries

    class Doubling:
        def plan(self, task, state):
            decision, state = super().plan(task, state)
            return decision._replace(policy=leaning(2 * decision.policy[0, 0, 1])), state

    class Doubled(Doubling, Searching):
        pass

    cmdp = coin_problem()
    for learner, chance, attempts in ((Searching(), 0.5, 6), (Doubled(), 1, 2)):
        assert learner.plan(cmdp.task, learner.init(cmdp.task))[0].policy[0, 0, 1] == chance
        history = lc.simulate(learner, cmdp, lc.run_key(0), 2)
        assert (history.reward[-1], history.attempts[-1], history.final_state) == (2 * chance, attempts, 6)


def test_a_resumed_run_is_the_uninterrupted_one():
    cmdp, keys = lc.tabular_cmdp(**reference.table(states=3, actions=2, horizon=2)), jax.random.split(jax.random.key(0))
    whole = lc.simulate(lc.BernsteinOPSE(), cmdp, keys[0], 200, record=[50, 100])
    first = lc.simulate(lc.BernsteinOPSE(), cmdp, keys[0], 100, record=[1, 50])
    longer = lc.simulate(lc.BernsteinOPSE(), cmdp, keys[0], 200, record=[], resume=jax.device_get(first))
    assert longer.episode.tolist() == [1, 50, 100, 200]
    assert whole.safe_deployments[-1] < 100
    chex.assert_trees_all_equal(*((x.regret[-3:], x.attempts[-3:], x.final_state) for x in (longer, whole)))

    def run(key, episodes, resume=None):
        return lc.simulate(Coin(), coin_problem(), key, episodes, record="all", resume=resume)

    keys = jax.random.split(keys[1], 32)
    both = jax.jit(jax.vmap(lambda key: (run(key, 7), run(key, 7, run(key, 3)))))(keys)
    chex.assert_trees_all_equal(*((x.regret, x.info, x.final_state) for x in both))


def test_a_run_that_cannot_be_resumed_is_refused():
    cmdp, key = coin_problem(), lc.run_key(0)
    history = lc.simulate(Coin(), cmdp, key, 5)
    for algorithm, episodes, resume, message in (
        (Coin(), 5, history, "so pass 10 for 5 more"),
        (Coin(), 9, history.final_state, "pass what simulate returned"),
        (Coin(), 9, jax.tree.map(lambda x: x[None], history), "map it with jax.vmap"),
        (lc.Uniform(), 9, history, "another learner or problem"),
        (lc.DOPEPlus(), 9, history, "planned_episodes=5"),
    ):
        with pytest.raises(ValueError, match=message):
            lc.simulate(algorithm, cmdp, key, episodes, resume=resume)


class Mixing(Coin):
    """Mixes always acting with never acting."""

    share: float = 0.25

    def plan(self, task, played):
        policies, weights = jnp.stack([leaning(0), leaning(1)]), jnp.stack([0.75, self.share])
        acts = jax.random.bernoulli(jax.random.fold_in(self.key, played), self.share)
        return lc.Decision(leaning(acts), mixture=(weights, policies), holds=3, info={"acts": acts}), played


def test_a_mixture_is_judged_as_a_whole():
    cmdp = coin_problem()
    data = sweep(Mixing(), cmdp, seeds=1, episodes=40, grid={"share": [0.25, 0.5]}).isel(seed=0)
    assert data.acts[0].any()
    assert data.cost[0].values.tolist() == [0.5] * len(data.episode)
    assert (data.unsafe_episodes[0, -1], data.failed.values.tolist()) == (0, [False, True])
    assert lc.evaluate(cmdp, lc.Mixture([0.5, 0.5], [leaning(0), leaning(1)])).cost == 1


def test_a_policy_that_is_no_distribution_fails_its_run_alone():
    class Skewed(Coin):
        first: float = 0.5
        second: float = 0.5

        def plan(self, task, played):
            return lc.Decision(leaning(0).at[1, 0].set([self.first, self.second])), played

    with pytest.warns(lc.SweepWarning, match="a policy that is no distribution"):
        data = sweep(Skewed(), coin_problem(), seeds=8, episodes=2, grid={"first": [0.5, -0.5], "second": [0.5, 1.5]})
    assert data.failed.all("seed").values.tolist() == [[False, True], [True, True]]
    assert data.regret.isnull().all("episode").equals(data.failed)
    assert jnp.isnan(jax.jit(lc.evaluate)(coin_problem(), 1.2 * leaning(0.5)).cost)


def test_rounding_in_a_long_row_is_not_taken_for_a_bad_policy():
    reward = np.linspace(0, 1, 30_000)[None]
    cmdp = lc.tabular_cmdp(transitions=np.ones((1, 30_000, 1)), reward=reward, cost=0 * reward, budget=1, horizon=1)
    assert lc.evaluate(cmdp, cmdp.task.uniform_policy()).reward == pytest.approx(0.5, abs=1e-3)


def test_a_single_step_from_a_fixed_start_gives_a_whole_policy():
    arrays = reference.table(horizon=1)
    history = lc.simulate(lc.Ghosh2024(kappa=1e-4), lc.tabular_cmdp(**arrays | {"threshold": 0}), lc.run_key(0), 1)
    assert history.reward[0] == pytest.approx(arrays["reward"][0, 0].max())


def test_typed_keys_in_a_state_are_saved_and_resumed(tmp_path):
    class Splitting(Coin):
        salt: jax.Array = None

        def init(self, task):
            return jax.random.fold_in(self.key, jax.random.bits(self.salt))

        def plan(self, task, key):
            key, own = jax.random.split(key)
            return lc.Decision(leaning(jax.random.uniform(own))), key

        def update(self, task, key, trajectory):
            return key

    learner = Splitting(salt=jax.random.key(4))
    sweep(learner, coin_problem(), seeds=32, episodes=3, out=tmp_path)
    longer = sweep(learner, coin_problem(), seeds=32, episodes=6, out=tmp_path)
    assert len(np.unique(longer.reward)) == 32 * 6
    assert longer.equals(sweep(learner, coin_problem(), seeds=32, episodes=6))


def test_a_name_that_could_mean_two_things_is_refused_and_can_be_spelled_out():
    class Noisy(Coin):
        noise: float = 0.0
        reward: float = 0.0

        def plan(self, task, played):
            return lc.Decision(leaning(self.noise), info={"seen": task.noise}), played

    for grid, message in (
        ({"noise": [0.1]}, "write 'algorithm.noise' or 'problem.noise'"),
        ({"reward": [0.1]}, "the results already use; write 'algorithm.reward'"),
        ({"budget": [1], "problem.budget": [2]}, "are one setting"),
    ):
        with pytest.raises(ValueError, match=message):
            sweep(Noisy(), coin_problem(), seeds=1, episodes=1, grid=grid)
    grid = {"algorithm.noise": [0.25, 0.5], "problem.noise": [1, 2]}
    data = sweep(Noisy(), coin_problem(), seeds=1, episodes=1, grid=grid).squeeze()
    assert (data.reward.values.tolist(), data.seen.values.tolist()) == ([[0.5, 0.5], [1, 1]], [[1, 2], [1, 2]])


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"regret": 1}, "the results already use"),
        ({"most": 1}, "already use for a setting"),
        ({"=A1": 1}, "is no Python identifier"),
        ({"note": "text"}, "give a real number"),
        ([1], "give a dict"),
    ],
)
def test_bad_diagnostics_are_refused_before_anything_is_saved(info, message, tmp_path):
    class Telling(Coin):
        def plan(self, task, played):
            return lc.Decision(task.safe_policy, info=info), played

    with pytest.raises(ValueError, match=message):
        sweep(Telling(), coin_problem(), seeds=1, episodes=1, out=tmp_path)
    assert not any(tmp_path.iterdir())


class Drifting(Coin):
    def update(self, task, played, trajectory):
        return played + 0.5


class Overweight(Coin):
    def plan(self, task, played):
        return lc.Decision(1.2 * task.safe_policy), played


class Fickle(Coin):
    def plan(self, task, played):
        return super().plan(task, played)[0]._replace(holds=2), played


class Cheating(Mixing):
    def plan(self, task, played):
        return super().plan(task, played)[0]._replace(policy=leaning(0.25)), played


class Recompiling(Coin):
    rule: object = lc.static(default=None)

    def __post_init__(self):
        self.__dict__["rule"] = lambda x: x


CALLS = itertools.count(1)


class Impure(Coin):
    def plan(self, task, played):
        return lc.Decision(leaning(next(CALLS) % 7 / 7)), played


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        (Drifting, r"update returned a state of .*float32"),
        (Overweight, r"policy\[0, 0\] sums to 1.2"),
        (Fickle, "changed in episode 2, but holds promised 2"),
        (Cheating, "none of those to which its mixture gives weight"),
        (Recompiling, "compiled again"),
        (Impure, "differs alone from the manual loop"),
    ],
)
def test_the_conformance_test_catches(learner, message):
    with pytest.raises(AssertionError, match=message):
        lc.testing.check_algorithm(learner(), coin_problem(), episodes=8)


def test_the_conformance_test_passes_a_mixture():
    lc.testing.check_algorithm(Mixing(), coin_problem(), episodes=20)


def test_replace_keeps_a_problem_and_its_task_consistent():
    cmdp = coin_problem(safe_policy=[[0.75, 0.25]])  # which costs 0.5
    assert cmdp.replace(budget=0.6).slack == pytest.approx(0.1)
    assert cmdp.replace(budget=0.6).threshold == pytest.approx(1.4)
    assert cmdp.replace(cost=[[0, 8]]).slack == -3
    assert cmdp.replace(safe_policy=[[1, 0]]).task.slack == 1
    assert cmdp.task.replace(budget=3).slack == 2.5
    for change, message in (
        (lambda: cmdp.replace(slack=2), "slack cannot be replaced"),
        (lambda: cmdp.replace(threshold=1), "threshold cannot be replaced"),
        (lambda: cmdp.replace(reward=[[0, np.inf]]), "must be a finite number"),
        (lambda: cmdp.task.replace(cost=[[0, 8]]), "pass slack= too"),
        (lambda: cmdp.task.replace(budget=0.25), "slack is -0.25"),
    ):
        with pytest.raises(ValueError, match=message):
            change()
