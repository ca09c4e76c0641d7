"""Problems from Gymnasium environments that publish their transition table."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lcmdp_jax.construct.listed import in_units, tabular_cmdp
from lcmdp_jax.core import checks
from lcmdp_jax.envs.wrappers import Model, model_of
from lcmdp_jax.problems import tables
from lcmdp_jax.problems.cmdp import CMDP, Units


def from_gymnasium(
    env: Any,
    *,
    horizon: int,
    cost: Callable[[int, int, int, float, bool], Any],
    budget: Any,
    safe_policy: Any = None,
    initial_state: Any = None,
) -> CMDP:
    """Build a problem from an environment with a table `P[state][action]`, such as FrozenLake, CliffWalking or Taxi.

    One state is added, last: a sink, entered on termination, where nothing more is earned or spent. Rewards outside
    [0, 1] are shifted and scaled, the sink's too, which leaves the optimal policy as it was. A return in the
    environment's units is `units.reward_scale * reward + horizon * units.reward_offset`. Costs keep their units.

    A wrapper that changes rewards by a function is applied, and one with its own `P` is taken at its word. Any other
    that may change an episode is refused. In arrays, states and actions count from 0, whatever their spaces' `start`.

    Args:
        cost: `cost(state, action, next_state, reward, terminated)`: a non-negative number, or one for each constraint.
        budget: The greatest expected total cost.
        safe_policy: By default, the policy of least cost. It may leave out the sink.
        initial_state: A state, or a distribution. By default, the environment's own distribution.
    """
    if not callable(cost):
        raise ValueError("cost must be a function (state, action, next_state, reward, terminated) -> number")
    horizon, limit = checks.count("horizon", horizon), tables.limit("budget", budget)
    model = model_of(env, horizon)
    sink, actions = len(model.states), len(model.actions)
    tables.refuse_if_too_large((horizon, sink + 1, actions), limit.size, 4 * actions * (sink + 1) ** 2)
    moves, rewards = np.zeros((sink + 1, actions, sink + 1)), np.zeros((sink + 1, actions))
    costs = np.zeros((*limit.shape, sink + 1, actions))
    moves[sink, :, sink] = 1
    for (state, action), outcomes in model.outcomes.items():
        row, column = model.states.index(state), model.actions.index(action)
        for chance, arrived, reward, terminated in outcomes:
            outcome = (state, action, arrived, reward, terminated)
            spent = np.asarray(checks.setting(f"cost{outcome}", np.asarray(cost(*outcome))))
            if spent.shape != limit.shape:
                raise ValueError(f"cost returns shape {spent.shape}, but budget has {limit.shape}; make them agree")
            moves[row, column, sink if terminated else model.states.index(arrived)] += chance
            rewards[row, column] += chance * reward
            costs[..., row, column] += chance * spent

    fits = rewards.min() >= 0 and rewards.max() <= 1
    units = Units(1.0 if fits else np.ptp(rewards), rewards.min())
    if np.shape(safe_policy)[-2:] == (sink, actions):
        safe_policy = np.concatenate([safe_policy, np.asarray(safe_policy)[..., :1, :]], -2)
    cmdp = tabular_cmdp(
        transitions=moves,
        reward=(rewards - units.reward_offset) / units.reward_scale,
        cost=costs,
        budget=limit,
        initial_state=_start(model, initial_state),
        safe_policy=safe_policy,
        horizon=horizon,
    )
    return in_units(cmdp, units)


def _start(model: Model, given: Any) -> Any:
    """Return the start as an index, or as a distribution that includes the sink."""
    if given is None and model.start is None:
        raise ValueError("the environment has no initial_state_distrib; pass initial_state=")
    name, start = ("initial_state_distrib", model.start) if given is None else ("initial_state", given)
    start, states = checks.real_array(name, start), model.states
    if start.ndim == 0:
        checks.refuse_where(start.item() not in states, name, start, f"the states are {states[0]} to {states[-1]}")
        return states.index(start.item())
    if start.shape != (len(states),):
        if given is None:
            raise ValueError(f"{name} has shape {start.shape}, but P has {len(states)} states; pass initial_state=")
        return start
    start = checks.distributions(name, start)
    return start.argmax() if given is None and start.max() == 1 else np.append(start, 0)
