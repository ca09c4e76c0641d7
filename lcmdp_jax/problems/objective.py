"""A problem's reward, in the user's units, and the form in [0, 1] that learners are given."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from lcmdp_jax.core.checks import RANGE_TOLERANCE
from lcmdp_jax.core.pytree import Frozen

_FAINTEST = 0.01  # the searches' tolerances suit rewards in [0, 1] whose greatest is at least this


class Objective(Frozen):
    """Learners see `(reward - floor) / unit`, which has the same best policy. Nothing else reads that form.

    Attributes:
        payoff: The rewards, `[H, S, A]`, where a step axis of length 1 serves every step. None if they are unknown.
        terminal: The reward of the last state reached, `[S]`, or None.
        floor: 0 for rewards that already suit the papers' range, and otherwise the least.
        unit: Likewise 1, or the width of their range.
    """

    payoff: Any
    terminal: Any
    floor: Array
    unit: Array

    @classmethod
    def from_payoff(cls, payoff: Any, terminal: Any = None, extremes: Any = (0.0, 1.0)) -> Self:
        """Measure a reward. One that is None is taken to lie between the `extremes`."""
        known = jnp.asarray(extremes, float) if payoff is None else payoff
        low, high, at_end = known.min(), known.max(), 0 if terminal is None else jnp.ptp(terminal)
        top = jnp.maximum(high, at_end)
        fits = (low >= -RANGE_TOLERANCE * top) & (top <= 1 + RANGE_TOLERANCE) & (top >= _FAINTEST)
        width = jnp.maximum(high - low, at_end)
        floor, unit = jnp.where(fits, 0, low), jnp.where(fits | (width == 0), 1, width)
        return cls(payoff=payoff, terminal=terminal, floor=floor, unit=unit)

    def scaled(self, reward: Array) -> Array:
        return (reward - self.floor) * (1 / self.unit)

    @property
    def scaled_terminal(self) -> Array:
        return (self.terminal - self.terminal.min()) / self.unit
