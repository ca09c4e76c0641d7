"""What a task and a problem with listed states have in common."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from lcmdp_jax.core.horizon import Step, backward
from lcmdp_jax.core.numerics import pick
from lcmdp_jax.core.products import inner
from lcmdp_jax.core.pytree import Frozen, is_concrete, static
from lcmdp_jax.problems.constraint import Constraint
from lcmdp_jax.problems.objective import Objective
from lcmdp_jax.problems.protocols import Values


class Tabulated(Frozen):
    """A table that holds at every step is stored once. Reading it by the constructor's name gives every step.

    A problem stated with costs has a `utility` and a `threshold` too.

    Attributes:
        available: Which actions can be taken, `[1 or H, S, A]`. None if all can.
        discount: None if there is none.
    """

    objective: Objective
    constraint: Constraint
    available: Any
    discount: Any
    initial_state: Any
    slack: Any
    noise: Any
    ridge: Any
    horizon: int = static()

    @property
    def reward(self) -> Any:
        return self._at_every_step(self.objective.payoff)

    @property
    def utility(self) -> Any:
        own = self.constraint
        is_derived = own.is_cost and own.payoff is not None
        return self._at_every_step(own.as_utility(own.safety()) if is_derived else own.payoff)

    @property
    def threshold(self) -> Float[Array, "*M"]:
        own = self.constraint
        return own.as_utility(own.bound, own.steps) if own.is_cost else own.limit

    @property
    def cost(self) -> Any:
        return self._at_every_step(self.constraint.payoff) if self.constraint.is_cost else None

    @property
    def budget(self) -> Any:
        return self.constraint.limit if self.constraint.kind == "budget" else None

    @property
    def step_limit(self) -> Any:
        return self.constraint.limit if self.constraint.kind == "step_limit" else None

    @property
    def terminal_reward(self) -> Any:
        return self.objective.terminal

    @property
    def terminal_cost(self) -> Any:
        return self.constraint.terminal if self.constraint.kind == "budget" else None

    def _at_every_step(self, table: Any) -> Any:
        if table is None or table.shape[-3] == self.horizon:
            return table
        return jnp.repeat(table, self.horizon, -3)

    def arguments(self) -> dict[str, Any]:
        """Return the constructor's arguments that both have, with no step axis where one step serves for all."""
        own = self.constraint
        tables = {"reward": self.objective.payoff, "available": self.available, own.payoff_name: own.payoff}
        found = {name: without_lone_step(table) for name, table in tables.items()} | {own.kind: own.limit}
        for name in ("terminal_reward", "terminal_cost", "discount", "initial_state", "noise", "horizon"):
            found[name] = getattr(self, name)
        return {name: x for name, x in found.items() if own.kind != "none" or name not in ("none", "utility")}

    @property
    def depth(self) -> int:
        """How many payoffs an episode sums. Terminal ones count as one more step, on which no action is taken."""
        return self.constraint.steps

    def backward_from_start(
        self, backup: Callable[[Step, Values], tuple[Values, Any]], terminal: Values
    ) -> tuple[Values, Any]:
        """Run `backward`, and return its values at the start with every step's output.

        A simulation evaluates the first step only where it can be reached, so at a fixed start that step has one row.
        """
        values, outputs = self.backward(backup, terminal, self._first_row)
        return jax.tree.map(self.at_start, values), outputs

    def backward(
        self, backup: Callable[[Step, Values], tuple[Values, Any]], terminal: Values, start: Array | None = None
    ) -> tuple[Values, Any]:
        """`lc.backward` over the horizon. Where there are terminal payoffs, no step is `is_last`."""
        if (ending := self.terminal_reward) is not None:
            terminal = jax.tree.map(lambda x: jnp.broadcast_to(x, (*x.shape[:-1], len(ending))), terminal)
        return backward(
            lambda step, values: backup(step._replace(horizon=self.depth), values), self.horizon, terminal, start
        )

    @property
    def _first_row(self) -> Array | None:
        return None

    @property
    def fixed_start(self) -> Array | None:
        return None if self.initial_state.ndim else self.initial_state

    def at_start(self, values: Float[Array, "*M S"]) -> Float[Array, "*M"]:
        """Average the first step's values over the start."""
        if self.initial_state.ndim:
            return inner(values, self.initial_state)
        return pick(values, 0 if values.shape[-1] == 1 else self.initial_state, -1)


def without_lone_step(table: Any, axis: int = -3) -> Any:
    return (
        table
        if table is None or table.shape[axis] > 1
        else (np.asarray(table) if is_concrete(table) else table).squeeze(axis)
    )
