"""A problem's constraint, held once and in the user's units. Every other form of it is derived here."""

from typing import Any, Literal, Self

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from lcmdp_jax.core.checks import RANGE_TOLERANCE
from lcmdp_jax.core.pytree import Frozen, static

Kind = Literal["threshold", "budget", "step_limit", "none"]

_FAR_BELOW = -1e9  # any safety that a learner can estimate


class Constraint(Frozen):
    """A utility with a threshold, a cost with a budget, or a cost with a limit on each step.

    Learners, the solver and the records all work with *safety*: the payoff, negated if it is a cost, less `origin`. A
    policy is safe when its expected total safety is at least `bound`. The total is then small whenever the limit is
    close to an end of its range, so float32 resolves it; `H - cost` would round a small budget away.

    A plain MDP has the kind "none": a utility of 0, with a threshold of 0.

    Attributes:
        payoff: The utilities or costs, `[*M, H, S, A]`, where a step axis of length 1 serves every step. None if they
            are unknown, or given by a function.
        terminal: Those of the last state reached, `[*M, S]`, or None.
        limit: The threshold, budget or step limit.
        lowest: The least payoff, or 0 if none is negative.
        unit: The least power of two that covers the payoffs from `lowest` up. Dividing by it loses nothing.
        origin: The top of that range for an undiscounted threshold in its upper half, and otherwise 0.
        steps: How many payoffs an episode sums, the terminal one included.
    """

    payoff: Any
    terminal: Any
    limit: Float[Array, "*M"]
    lowest: Float[Array, "*M"]
    unit: Float[Array, "*M"]
    origin: Float[Array, "*M"]
    kind: Kind = static()
    steps: int = static()
    discounted: bool = static()

    @classmethod
    def from_payoff(
        cls,
        kind: Kind,
        payoff: Any,
        limit: Any,
        horizon: int,
        terminal: Any = None,
        discounted: bool = False,
        extremes: Any = (0.0, 1.0),
    ) -> Self:
        """Measure a constraint. A payoff that is None is taken to lie between the `extremes`."""
        limit = jnp.asarray(limit, float)
        if kind == "step_limit":
            extremes = (0.0, 1.0)
        elif payoff is not None:
            extremes = payoff.min((-3, -2, -1)), payoff.max((-3, -2, -1))
        low, high = (jnp.broadcast_to(jnp.asarray(end, float), limit.shape) for end in extremes)
        if terminal is not None:
            low, high = jnp.minimum(low, terminal.min(-1)), jnp.maximum(high, terminal.max(-1))
        lowest = jnp.minimum(low, 0)
        # A utility that rounding took just past the top of its range harms no certificate, and keeps that range.
        width = (jnp.maximum(high, 0) - lowest) * (1 - 2 * RANGE_TOLERANCE * (kind == "threshold"))
        fraction, exponent = jnp.frexp(width)
        return cls(
            payoff=payoff,
            terminal=terminal,
            limit=limit,
            lowest=lowest,
            unit=jnp.ldexp(jnp.ones_like(limit), exponent - (fraction == 0.5)),
            origin=jnp.zeros_like(limit),
            kind=kind,
            steps=horizon + (terminal is not None),
            discounted=discounted,
        ).at_limit(limit)

    def at_limit(self, limit: Any) -> Self:
        limit = jnp.broadcast_to(jnp.asarray(limit, self.limit.dtype), self.shape)
        if self.kind != "threshold" or self.discounted:
            return self.replace(limit=limit)
        is_high = limit > self.steps * (self.lowest + self.unit / 2)
        return self.replace(limit=limit, origin=jnp.where(is_high, self.lowest + self.unit, 0))

    @property
    def shape(self) -> tuple[int, ...]:
        """`(M,)` for M constraints, or `()`."""
        return self.limit.shape

    @property
    def is_cost(self) -> bool:
        return self.kind in ("budget", "step_limit")

    @property
    def payoff_name(self) -> str:
        """The constructors' name for the payoff. Their name for the limit is `kind`."""
        return "cost" if self.is_cost else "utility"

    @property
    def count(self) -> int:
        return self.limit.size

    def safety(self, payoff: Any = None) -> Array:
        """Return the safety of some payoffs `[*M, ...]`, by default the whole table, before any discount."""
        payoff = self.payoff if payoff is None else payoff
        if self.kind == "step_limit":
            return -(payoff > self.limit).astype(payoff.dtype)
        return -payoff if self.kind == "budget" else payoff - leading(self.origin, payoff)

    @property
    def terminal_safety(self) -> Float[Array, "*M S"]:
        return 0 * self.terminal if self.kind == "step_limit" else self.safety(self.terminal)

    @property
    def bound(self) -> Float[Array, "*M"]:
        """The least total safety of a safe policy."""
        if self.kind == "step_limit":
            return jnp.zeros_like(self.limit)
        return -self.limit if self.kind == "budget" else self.limit - self.steps * self.origin

    @property
    def floor(self) -> Float[Array, "*M"]:
        """One step's safety, discounted or not, lies between this and `floor + unit`."""
        return -self.lowest - self.unit if self.is_cost else self.lowest - self.origin

    @property
    def tolerance(self) -> Float[Array, "*M"]:
        """How far rounding can move a total that is near the bound: a little in the data, and some at every step."""
        # Payoffs of both signs can cancel, and leave a total far smaller than their rounding.
        size = 0 if self.kind == "step_limit" else abs(self.limit) - self.steps / 4 * self.lowest
        return jnp.finfo(self.limit.dtype).eps * (16 * size + self.steps / 2 * abs(self.bound))

    def target(self, slack: Array) -> Float[Array, "*M"]:
        """Return the total safety that a learner must certify, so that its own rounding cannot break the limit."""
        if self.kind == "none":
            return jnp.full_like(self.limit, _FAR_BELOW)
        return self.bound + jnp.clip(slack / 2, 0, self.tolerance)

    @property
    def utility_unit(self) -> Float[Array, "*M"]:
        """The papers' form of a cost is the utility `1 - (cost - lowest) / utility_unit`, which lies in [0, 1]."""
        return jnp.maximum(self.unit, 1)

    def as_utility(self, safety: Array, steps: int | Array = 1) -> Array:
        """Return the utility of some steps, given their total safety `[*M, ...]`."""
        if not self.is_cost:
            return safety + steps * leading(self.origin, safety)
        return steps + (safety + steps * leading(self.lowest, safety)) / leading(self.utility_unit, safety)

    def as_share(self, utility: Array) -> Array:
        """Bring one step's utility into [0, 1], the form in which it is learned. That of a cost already is."""
        if self.is_cost:
            return utility
        return (utility - leading(self.lowest, utility)) / leading(self.utility_unit, utility)

    def from_share(self, share: Array) -> Array:
        """Return the safety of a share."""
        lowest, unit = leading(self.lowest, share), leading(self.utility_unit, share)
        return (share - 1) * unit - lowest if self.is_cost else self.safety(share * unit + lowest)

    def totals(self, safety: Array) -> tuple[Array, Array | None]:
        """Return an episode's utility and, under a budget, its cost."""
        return self.as_utility(safety, self.steps), 0.0 - safety if self.kind == "budget" else None


def leading(values: Any, table: Any) -> Array:
    """Shape a number for each constraint to broadcast against a table `[*M, ...]`."""
    return jnp.expand_dims(values, range(jnp.ndim(values), jnp.ndim(table)))
