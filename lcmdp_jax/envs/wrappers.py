"""Finding the transition table that describes a Gymnasium environment, wrappers included."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

Outcome = tuple[float, int, float, bool]  # its probability, the next state, the reward, and whether the episode ends

# These watch or check an environment, and change nothing that a learner sees.
_PASSIVE = {
    "AddWhiteNoise",
    "HumanRendering",
    "ObstructView",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
    "Wrapper",
}
_TRIAL_STEPS = 5000


class Model(NamedTuple):
    """An environment, with states and actions by its own numbers."""

    states: range
    actions: range
    outcomes: dict[tuple[int, int], list[Outcome]]
    start: Any  # its distribution, or None


def model_of(env: Any, horizon: int) -> Model:
    """Read the outermost table, and apply the wrappers around it. Raise for one whose effect is unknown."""
    layers = list(_layers(env))
    for layer in layers:
        if "TimeLimit" in map(_stock_name, type(layer).__mro__) and (steps := layer._max_episode_steps) < horizon:
            raise ValueError(
                f"TimeLimit ends an episode after {steps} steps, but horizon is {horizon}; "
                f"pass horizon={steps}, or make the environment with max_episode_steps={horizon}"
            )
    depth = next((depth for depth, layer in enumerate(layers) if hasattr(layer, "P")), None)
    if depth is None:
        name = type(layers[-1]).__name__
        raise ValueError(f"{name} has no transition table P; describe it with function_cmdp instead")
    if getattr(layers[depth], "fickle_passenger", False):
        raise ValueError("Taxi's fickle passenger is not in its transition table; make it with fickle_passenger=False")
    start = next((each.initial_state_distrib for each in layers if hasattr(each, "initial_state_distrib")), None)
    model = _read_table(layers[depth], start)
    if depth == len(layers) - 1:
        _check_subclass(layers[depth], model)
    for wrapper in reversed(layers[:depth]):
        if change := _reward_change(wrapper, model):
            changed = {pair: [(p, t, change(r), end) for p, t, r, end in row] for pair, row in model.outcomes.items()}
            model = model._replace(outcomes=changed)
    return model


def _layers(env: Any) -> Iterator[Any]:
    yield env
    if getattr(env, "unwrapped", env) is not env:
        yield from _layers(env.env)


def _stock_name(definition: Any) -> str | None:
    """Return the name of the Gymnasium class that this is, or that defines this method."""
    stock = getattr(definition, "__module__", "").startswith("gymnasium.")
    return definition.__qualname__.partition(".")[0] if stock else None


def _read_table(owner: Any, start: Any) -> Model:
    name = type(owner).__name__
    rows = _numbered(owner.P, getattr(owner, "observation_space", None), f"{name}.P")
    space = getattr(owner, "action_space", None)
    table = {state: _numbered(row, space, f"{name}.P[{state}]") for state, row in rows.items()}
    states, actions = (range(min(each), max(each) + 1) for each in (table, table[min(table)]))
    outcomes = {}
    for state in states:
        if table[state].keys() != set(actions):
            raise ValueError(f"{name}.P[{state}] has other actions than the first state; give every state the same")
        for action in actions:
            outcomes[state, action] = [(p, int(t), r, bool(ended)) for p, t, r, ended in table[state][action]]
            if stray := [t for _, t, _, ended in outcomes[state, action] if t not in states and not ended]:
                raise ValueError(f"{name}.P[{state}][{action}] leads to state {stray[0]}, which has no row; add one")
    return Model(states, actions, outcomes, start)


def _numbered(entries: Any, space: Any, name: str) -> dict[int, Any]:
    """Return a dict's entries by their keys, or a list's by the numbers of a `Discrete` space."""
    first = int(getattr(space, "start", 0))
    numbered = dict(entries if isinstance(entries, Mapping) else enumerate(entries, first))
    count = int(getattr(space, "n", len(numbered)))
    if not numbered or numbered.keys() != set(range(first, first + count)):
        raise ValueError(f"{name} must have an entry for each of {first} to {first + count - 1}, as its space does")
    return numbered


def _reward_change(wrapper: Any, model: Model) -> Callable[[float], float] | None:
    """Return what a wrapper does to a reward, or None if it changes nothing at all."""
    name = type(wrapper).__name__
    step, reset = _stock_name(wrapper.step), _stock_name(wrapper.reset)
    if step in _PASSIVE and reset in _PASSIVE:
        return None
    if (step, reset) == ("RewardWrapper", "Wrapper") and _stock_name(wrapper.reward) == "TransformReward":
        rewards = sorted({outcome[2] for row in model.outcomes.values() for outcome in row})
        changed = {reward: float(wrapper.reward(reward)) for reward in rewards}
        repeats = all(wrapper.reward(reward) == changed[reward] for reward in rewards[::-1] * 64)
        if repeats and not _reads_environment(wrapper.func):
            return changed.__getitem__
        raise ValueError(f"{name}'s function depends on more than the reward; give the wrapper a table P of its own")
    raise ValueError(
        f"the wrapper {name} may change the rewards, actions, observations or start, which the transition table does "
        "not show; leave it out, or give it a table P of its own"
    )


def _reads_environment(function: Any) -> bool:
    used = [getattr(function, "__self__", None), *getattr(function, "args", ())]
    if inspect.isfunction(function):
        found = inspect.getclosurevars(function)
        used += [*found.nonlocals.values(), *found.globals.values(), *(function.__defaults__ or ())]
    return any(hasattr(each, "unwrapped") for each in used)


def _check_subclass(env: Any, model: Model) -> None:
    """A subclass of a stock environment inherits its table, whatever its own methods do. Try a copy against it."""
    inherits = any(base.__module__.startswith("gymnasium.envs.") for base in type(env).__mro__)
    if not inherits or (_stock_name(env.step) and _stock_name(env.reset)):
        return
    trial, name, rng = copy.deepcopy(env), type(env).__name__, np.random.default_rng(0)
    trial.render_mode, ended, state = None, True, 0
    for action in rng.choice(model.actions, _TRIAL_STEPS).tolist():
        if ended:
            state = trial.reset(seed=int(rng.integers(2**31)))[0]
            if model.start is not None and not model.start[model.states.index(state)] > 0:
                raise ValueError(f"{name} starts in state {state}, which initial_state_distrib rules out; update it")
        arrived, reward, ended, truncated, _ = trial.step(action)
        listed = [outcome[1:] for outcome in model.outcomes[state, action] if outcome[0] > 0]
        if truncated or (arrived, reward, ended) not in listed:
            raise ValueError(f"{name}.step does what P[{state}][{action}] does not list; put the change in the table")
        state = arrived
