"""Gymnasium environments: their tables, and their wrappers."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.envs.toy_text import FrozenLakeEnv

import lcmdp_jax as lc


def fell(state, action, arrived, reward, terminated):
    return terminated and reward == 0


ENVIRONMENTS = {
    "FrozenLake-v1": (20, fell, 0.05),
    "CliffWalkingSlippery-v1": (12, lambda s, a, t, reward, done: 5.0 * (reward == -100) + (s < 24), 3.0),
    "Taxi-v4": (16, lambda s, action, t, reward, done: action < 4, 8.0),
}


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_gymnasium_problems_match_the_real_environments(name, tmp_path):
    (horizon, cost, budget), rng = ENVIRONMENTS[name], np.random.default_rng(0)
    env = gymnasium.make(name if name in gymnasium.registry else "Taxi-v3")
    lc.save_problem(lc.from_gymnasium(env, horizon=horizon, cost=cost, budget=budget), tmp_path / "problem.npz")
    cmdp = lc.load_problem(tmp_path / "problem.npz")
    best = lc.solve(cmdp)
    assert best.cost <= budget + 1e-4
    policy = 0.95 * np.asarray(best.policy, float) + 0.05 / cmdp.actions
    edges, totals = np.cumsum(policy, -1)[..., :-1], np.zeros((3000, 2))
    env.reset(seed=0)
    for total in totals:
        state, _ = env.reset()
        for step in range(horizon):
            action = int(np.searchsorted(edges[step, state], rng.random()))
            arrived, reward, terminated, _, _ = env.step(action)
            total += reward, cost(state, action, arrived, reward, terminated)
            if terminated:
                break
            state = arrived
    value = lc.evaluate(cmdp, policy)
    expected = np.array([value.reward, value.cost])
    assert (abs(totals.mean(0) - expected) < 4 * totals.std(0) / np.sqrt(len(totals))).all()


def test_an_environment_without_a_table_is_refused():
    with pytest.raises(ValueError, match="no transition table"):
        lc.from_gymnasium(gymnasium.make("CartPole-v1"), horizon=5, cost=fell, budget=1)


def lake(**options):
    return gymnasium.make("FrozenLake-v1", **options)


def best_return(env, horizon=8, **options):
    return lc.solve(lc.from_gymnasium(env, horizon=horizon, **options)).reward


def test_a_function_of_the_reward_is_applied():
    # Six steps reach the goal, and no hole is so near that falling in would be better.
    tolled = wrappers.TransformReward(lake(is_slippery=False), lambda reward: reward - 0.02)
    assert best_return(tolled) == pytest.approx(1 - 6 * 0.02, abs=1e-5)
    clipped = wrappers.ClipReward(wrappers.RecordEpisodeStatistics(tolled), max_reward=0.5)
    assert best_return(clipped) == pytest.approx(0.5 - 5 * 0.02, abs=1e-5)


class Shy(gymnasium.ActionWrapper):
    def action(self, action):
        return 0


class Tolled(FrozenLakeEnv):
    def step(self, action):
        state, reward, *rest = super().step(action)
        return state, reward - 1, *rest


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: wrappers.StickyAction(lake(), 0.5), "the wrapper StickyAction"),
        (lambda: wrappers.NormalizeReward(lake()), "the wrapper NormalizeReward"),
        (lambda: wrappers.Autoreset(lake()), "the wrapper Autoreset"),
        (lambda: wrappers.RecordEpisodeStatistics(Shy(lake())), "the wrapper Shy"),
        (lambda: wrappers.TransformObservation(lake(), lambda s: 15 - s, None), "the wrapper TransformObservation"),
        (lambda: wrappers.TransformReward(lake(), np.random.default_rng(0).normal), "more than the reward"),
        (lambda: wrappers.TransformReward(env := lake(), lambda r: r * hasattr(env, "s")), "more than the reward"),
        (lambda: lake(max_episode_steps=7), "TimeLimit ends an episode after 7 steps, but horizon is 8"),
        (Tolled, "Tolled.step does what P"),
    ],
)
def test_a_change_that_the_table_does_not_show_is_refused_by_name(build, message):
    with pytest.raises(ValueError, match=message):
        best_return(build())


def test_a_table_that_a_wrapper_supplies_is_the_one_read():
    wrapped = Shy(lake(is_slippery=False))
    wrapped.P = {state: dict.fromkeys(row, row[0]) for state, row in wrapped.unwrapped.P.items()}
    assert (best_return(wrapped), best_return(wrapped.env)) == (0, 1)


class Corridor(gymnasium.Env):
    """States 1 to 3 and actions 5 and 6. Action 6 moves on, and pays a tenth of the state that it leaves."""

    def __init__(self):
        self.observation_space, self.action_space = spaces.Discrete(3, start=1), spaces.Discrete(2, start=5)
        self.initial_state_distrib = [0, 1, 0]
        self.P = {s: {5: [(1.0, s, 0, False)], 6: [(1.0, min(s + 1, 3), s / 10, s == 3)]} for s in (1, 2, 3)}


def test_states_and_actions_keep_the_numbers_of_their_spaces():
    assert (best_return(Corridor()), best_return(Corridor(), initial_state=1)) == pytest.approx((0.5, 0.6))
    cmdp = lc.from_gymnasium(Corridor(), horizon=4, cost=lambda s, a, *rest: 10 * (s == 3 and a == 6), budget=5)
    assert (lc.solve(cmdp).reward, lc.solve(cmdp).cost) == pytest.approx((0.2 + 0.3 / 2, 5))
