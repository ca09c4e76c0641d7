"""What a task says about the payoffs that a real system will show, and whether an episode agrees."""

from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from lcmdp_jax.core import checks
from lcmdp_jax.core.pytree import is_concrete
from lcmdp_jax.problems import tables
from lcmdp_jax.problems.records import Trajectory
from lcmdp_jax.problems.tabulated import without_lone_step
from lcmdp_jax.problems.terms import Terms

if TYPE_CHECKING:
    from lcmdp_jax.problems.task import Task

_WIDEST_NOISE = 8  # standard deviations
_ROUNDING = 1e-5


class OnTransitions(NamedTuple):
    """A task's whole payoffs `[*M, 1 or H, S, A, S]`, where they depend on the next state. Their means are unknown."""

    reward: Any
    cost: Any

    @classmethod
    def taken_from(cls, terms: Terms, reward: Any, cost: Any) -> tuple[Terms, Self | None]:
        """Check the payoffs on transitions, and move into them any that the terms have for the pair."""
        if reward is None and cost is None:
            return terms, None
        if cost is not None and terms.kind != "budget":
            raise ValueError("transition_cost counts against a budget; pass budget= too")

        def whole(name: str, value: Any, of_pair: Any, axes: tuple[int, ...]) -> Any:
            if value is None:
                return None
            table, pair = tables.within_precision(name, checks.real_array(name, value)), terms.safe_policy.shape[1:]
            shapes = [(*axes, *steps, *pair, pair[0]) for steps in ((terms.horizon,), ())]
            if table.shape not in shapes:
                raise ValueError(f"{name} has shape {table.shape}, but needs {shapes[0]}, or {shapes[1]} if stationary")
            return table.reshape(*axes, -1, *pair, pair[0]) + (0 if of_pair is None else of_pair[..., None])

        own = cls(
            whole("transition_reward", reward, terms.reward, ()),
            whole("transition_cost", cost, terms.payoff, terms.limit.shape),
        )
        unknown = {name: None for name, table in zip(("reward", "payoff"), own, strict=True) if table is not None}
        return terms.replace(**unknown), own

    def arguments(self) -> dict[str, Any]:
        return {f"transition_{name}": without_lone_step(x, -4) for name, x in self._asdict().items() if x is not None}

    def added_to(self, trajectory: Trajectory) -> Trajectory:
        """Fill in the payoffs that an episode's transitions determine, unless they were observed."""
        states, steps = trajectory.states, np.arange(len(trajectory.actions))
        for name, table in (("rewards", self.reward), ("costs", self.cost)):
            if table is not None and getattr(trajectory, name) is None:
                paid = table[..., steps % table.shape[-4], states[:-1], trajectory.actions, states[1:]]
                trajectory = trajectory._replace(**{name: paid})
        return trajectory


def stated_extremes(terms: Terms, on_transitions: OnTransitions | None, max_cost: Any, reward_range: Any) -> list[Any]:
    """Check `max_cost`. Return it, and the least and greatest reward and cost of a step, for where they are unknown."""
    rewards, costs = (0.0, 1.0), (0.0, 1.0)
    if reward_range is not None:
        rewards = tables.within_precision("reward_range", checks.real_array("reward_range", reward_range))
        if np.shape(rewards) != (2,) or (is_concrete(rewards) and rewards[0] > rewards[1]):
            raise ValueError(f"reward_range is {reward_range!r}; give the least reward and then the greatest")
    if max_cost is not None:
        if terms.kind != "budget":
            raise ValueError("max_cost bounds the cost that a budget limits; pass budget= too")
        max_cost = tables.for_each_constraint("max_cost", max_cost, terms.limit.shape)
        costs = (0.0, max_cost)
    if on_transitions is not None:
        axes = (-4, -3, -2, -1)
        rewards, costs = (
            stated if table is None else (table.min(axes), table.max(axes))
            for stated, table in zip((rewards, costs), on_transitions, strict=True)
        )
    return [max_cost, rewards, costs]


def check_episode(task: "Task", trajectory: Trajectory) -> None:
    """Raise if an episode shows that the task is wrong, which would void a certificate."""
    is_bounded = task.available is not None or task.max_cost is not None or not task.knows_payoffs
    if not is_bounded or not is_concrete(trajectory, task):
        return
    own, objective, states = task.constraint, task.objective, trajectory.states
    taken = np.arange(task.horizon), states[:-1], trajectory.actions

    def read(table: Any) -> np.ndarray:
        return np.asarray(table)[..., taken[0] % table.shape[-3], *taken[1:]]

    def check_range(name: str, low: Any, width: Any, fix: str) -> None:
        if (seen := getattr(trajectory, name)) is not None:
            seen, low, width = np.asarray(seen), np.asarray(low)[..., None], np.asarray(width)[..., None]
            beyond = abs(seen - low - width / 2) > width * (0.5 + _ROUNDING) + _WIDEST_NOISE * float(task.noise)
            checks.refuse_where(beyond, f"trajectory.{name}", seen, f"that is outside the task's range; {fix}")

    if task.available is not None:
        checks.refuse_where(
            ~read(task.available), "trajectory.actions", trajectory.actions, "it is not available there"
        )
    if objective.payoff is None:
        check_range("rewards", objective.floor, objective.unit, "pass reward_range=")
    costs = read(own.payoff) if trajectory.costs is None and own.payoff is not None else trajectory.costs
    if task.max_cost is not None and costs is not None:
        if task.terminal_cost is not None:
            costs = np.append(costs, np.asarray(task.terminal_cost)[..., states[-1:]], -1)
        total = np.asarray(costs) @ (1.0 if task.discount is None else float(task.discount)) ** np.arange(task.depth)
        fix = f"max_cost says that no episode costs more than {task.max_cost}, so raise it and start again"
        checks.refuse_where(total > np.asarray(task.max_cost) * (1 + _ROUNDING), "the episode", total, fix, "costs")
    if own.payoff is None and own.kind == "budget":
        check_range("costs", own.lowest, own.utility_unit, "pass max_cost=")
