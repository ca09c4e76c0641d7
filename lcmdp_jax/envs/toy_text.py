"""Problems from Gymnasium environments that publish their transition table."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lcmdp_jax.construct.listed import tabular_cmdp
from lcmdp_jax.core import checks
from lcmdp_jax.envs.wrappers import Model, model_of
from lcmdp_jax.problems import tables
from lcmdp_jax.problems.cmdp import CMDP


def from_gymnasium(
    env: Any,
    *,
    horizon: int,
    cost: Callable[[int, int, int, float, bool], Any] | None = None,
    budget: Any = None,
    terminal_reward: Any = None,
    terminal_cost: Any = None,
    discount: Any = None,
    available: Any = None,
    safe_policy: Any = None,
    initial_state: Any = None,
) -> CMDP:
    """Build a problem from an environment with a table `P[state][action]`, such as FrozenLake, CliffWalking or Taxi.

    One state is added, last: a sink, entered on termination, where nothing more is earned or spent. Arrays may
    leave it out. Rewards and costs keep their units, and the other arguments are those of `tabular_cmdp`.

    A wrapper that changes rewards by a function is applied, and one with its own `P` is taken at its word. Any other
    that may change an episode is refused. In arrays, states and actions count from 0, whatever their spaces' `start`.

    Args:
        cost: `cost(state, action, next_state, reward, terminated)`: a number, or one for each constraint.
            Without it, the problem is a plain MDP.
        budget: The greatest expected total cost.
        initial_state: A state, or a distribution. By default, the environment's own distribution.
    """
    from scipy.sparse import csr_array

    if not callable(cost) and (cost is not None or budget is not None):
        raise ValueError("cost must be a function (state, action, next_state, reward, terminated) -> number")
    if cost is not None and budget is None:
        raise ValueError("cost was given without its limit; pass budget= too")
    horizon, limits = checks.count("horizon", horizon), () if cost is None else tables.limit("budget", budget).shape
    model = model_of(env, horizon)
    sink, actions = len(model.states), len(model.actions)
    rewards, costs = np.zeros((sink + 1, actions)), np.zeros((*limits, sink + 1, actions))
    entries = [(1.0, sink * actions + action, sink) for action in range(actions)]
    for (state, action), outcomes in model.outcomes.items():
        row, column = model.states.index(state), model.actions.index(action)
        total = sum(chance for chance, *_ in outcomes) or 1  # as the transitions are, if rounding explains it
        for chance, arrived, reward, terminated in outcomes:
            outcome = (state, action, arrived, reward, terminated)
            spent = checks.real_array(f"cost{outcome}", 0 if cost is None else cost(*outcome))
            if spent.shape != limits:
                raise ValueError(f"cost returns shape {spent.shape}, but budget has {limits}; make them agree")
            entries.append((chance, row * actions + column, sink if terminated else model.states.index(arrived)))
            rewards[row, column] += chance / total * reward
            costs[..., row, column] += chance / total * spent

    def with_sink(table: Any) -> Any:
        is_short = np.shape(table)[-2:] == (sink, actions)
        return np.concatenate([table, np.asarray(table)[..., :1, :]], -2) if is_short else table

    def ending(payoffs: Any) -> Any:
        return np.insert(payoffs, sink, 0, -1) if np.shape(payoffs)[-1:] == (sink,) else payoffs

    chances, *places = zip(*entries, strict=True)
    return tabular_cmdp(
        transitions=csr_array((chances, places), ((sink + 1) * actions, sink + 1)),
        reward=rewards,
        cost=None if cost is None else costs,
        budget=budget,
        terminal_reward=ending(terminal_reward),
        terminal_cost=ending(terminal_cost),
        discount=discount,
        available=with_sink(available),
        initial_state=_start(model, initial_state),
        safe_policy=with_sink(safe_policy),
        horizon=horizon,
    )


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
