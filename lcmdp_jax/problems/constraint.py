"""A problem's constraint, held once and in the user's units. Every other form of it is derived here."""

from typing import Any, Literal, Self

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from lcmdp_jax.core.pytree import Frozen, static

Kind = Literal["threshold", "budget", "step_limit"]


class Constraint(Frozen):
    """A utility with a threshold, a cost with a budget, or a cost with a limit on each step.

    Learners, the solver and the records all work with *safety*: the payoff, negated if it is a cost, less `origin`. A
    policy is safe when its expected total safety is at least `bound`. The total is then small whenever the limit is
    close to an end of its range, so float32 resolves it; `H - cost` would round a small budget away.

    Attributes:
        payoff: The utilities or costs, `[*M, H, S, A]`. None if they are unknown, or given by a function.
        limit: The threshold, budget or step limit.
        unit: The least power of two that no payoff exceeds. Dividing by it loses nothing.
        origin: `unit` for a threshold in the upper half of its range, and otherwise 0.
    """

    payoff: Any
    limit: Float[Array, "*M"]
    unit: Float[Array, "*M"]
    origin: Float[Array, "*M"]
    kind: Kind = static()
    horizon: int = static()

    @classmethod
    def from_payoff(cls, kind: Kind, payoff: Any, limit: Any, horizon: int) -> Self:
        """Measure a constraint. A payoff that is None is taken to lie in [0, 1]."""
        limit = jnp.asarray(limit, float)
        payoff = None if payoff is None else jnp.asarray(payoff, float)
        unit = jnp.ones_like(limit)
        if payoff is not None and kind != "step_limit":
            fraction, exponent = jnp.frexp(payoff.max((-3, -2, -1)))
            unit = jnp.ldexp(unit, exponent - (fraction == 0.5))
        return cls(payoff=payoff, limit=limit, unit=unit, origin=0 * unit, kind=kind, horizon=horizon).at_limit(limit)

    def at_limit(self, limit: Any) -> Self:
        limit = jnp.broadcast_to(jnp.asarray(limit, self.limit.dtype), self.shape)
        if self.kind != "threshold":
            return self.replace(limit=limit)
        return self.replace(limit=limit, origin=jnp.where(2 * limit > self.horizon * self.unit, self.unit, 0))

    @property
    def shape(self) -> tuple[int, ...]:
        """`(M,)` for M constraints, or `()`."""
        return self.limit.shape

    @property
    def payoff_name(self) -> str:
        """The constructors' name for the payoff. Their name for the limit is `kind`."""
        return "utility" if self.kind == "threshold" else "cost"

    @property
    def count(self) -> int:
        return self.limit.size

    def safety(self, payoff: Any = None) -> Array:
        """Return the safety of some payoffs `[*M, ...]`, by default the whole table."""
        payoff = self.payoff if payoff is None else payoff
        if self.kind == "step_limit":
            return -(payoff > self.limit).astype(payoff.dtype)
        return -payoff if self.kind == "budget" else payoff - leading(self.origin, payoff)

    @property
    def bound(self) -> Float[Array, "*M"]:
        """The least total safety of a safe policy."""
        if self.kind == "step_limit":
            return jnp.zeros_like(self.limit)
        return -self.limit if self.kind == "budget" else self.limit - self.horizon * self.origin

    @property
    def floor(self) -> Float[Array, "*M"]:
        """One step's safety lies between this and `floor + unit`."""
        return -self.origin if self.kind == "threshold" else -self.unit

    @property
    def tolerance(self) -> Float[Array, "*M"]:
        """How far rounding can move a total that is near the bound: a little in the data, and some at every step."""
        size = 0 if self.kind == "step_limit" else abs(self.limit)
        return jnp.finfo(self.limit.dtype).eps * (16 * size + self.horizon / 2 * abs(self.bound))

    def target(self, slack: Array) -> Float[Array, "*M"]:
        """Return the total safety that a learner must certify, so that its own rounding cannot break the limit."""
        return self.bound + jnp.clip(slack / 2, 0, self.tolerance)

    @property
    def utility_unit(self) -> Float[Array, "*M"]:
        """The papers' form of a cost is the utility `1 - cost / utility_unit`, which lies in [0, 1]."""
        return jnp.maximum(self.unit, 1)

    def as_utility(self, safety: Array, steps: int | Array = 1) -> Array:
        """Return the utility of some steps, given their total safety `[*M, ...]`."""
        if self.kind == "threshold":
            return safety + steps * leading(self.origin, safety)
        return steps + safety / leading(self.utility_unit, safety)

    def from_utility(self, utility: Array) -> Array:
        """Undo `as_utility` for one step."""
        if self.kind == "threshold":
            return self.safety(utility)
        return (utility - 1) * leading(self.utility_unit, utility)

    def totals(self, safety: Array) -> tuple[Array, Array | None]:
        """Return an episode's utility and, under a budget, its cost."""
        return self.as_utility(safety, self.horizon), 0.0 - safety if self.kind == "budget" else None


def leading(values: Any, table: Any) -> Array:
    """Shape a number for each constraint to broadcast against a table `[*M, ...]`."""
    return jnp.expand_dims(values, range(jnp.ndim(values), jnp.ndim(table)))


class Constrained:
    """The parts of a `constraint` by the names that the constructors take. Costs have a utility and threshold too."""

    constraint: Constraint

    @property
    def utility(self) -> Any:
        own = self.constraint
        return own.payoff if own.kind == "threshold" or own.payoff is None else own.as_utility(own.safety())

    @property
    def threshold(self) -> Float[Array, "*M"]:
        own = self.constraint
        return own.limit if own.kind == "threshold" else own.as_utility(own.bound, own.horizon)

    @property
    def cost(self) -> Any:
        return None if self.constraint.kind == "threshold" else self.constraint.payoff

    @property
    def budget(self) -> Any:
        return self.constraint.limit if self.constraint.kind == "budget" else None

    @property
    def step_limit(self) -> Any:
        return self.constraint.limit if self.constraint.kind == "step_limit" else None
