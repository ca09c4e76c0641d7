"""Whether samples show that a mean is below a limit, with no assumption on their distribution but a ceiling."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

FALSE_ALARM = 2e-8  # for one verdict, so that long sweeps raise none
_BETS = (0.999, 0.75, 0.5, 0.25, 0.1, 0.04, 0.016, 0.006)


class Evidence(NamedTuple):
    """Bets that each of some independent samples falls short of a limit.

    If their mean is at least the limit, no bet gains on average, so Ville's inequality bounds the chance that one ever
    multiplies its stake many times, however the number of samples is chosen. Unlike a standard error, this holds when
    the mean rests on an event too rare to have been sampled.
    """

    log_wealth: Array  # of each bet, `[bets, *M]`
    samples: Array  # how many
    shortfall: Float[Array, "*M"]  # the total over the samples
    squares: Float[Array, "*M"]

    @classmethod
    def from_samples(cls, samples: Array, limit: Float[Array, "*M"], ceiling: Array) -> Self:
        """Weigh some samples, none of which could have exceeded `ceiling`."""
        shortfalls = limit[None] - samples
        returns = jnp.maximum(shortfalls / jnp.maximum(ceiling - limit, 1e-30)[None], -1)
        log_wealth = jnp.stack([jnp.log1p(bet * returns).sum(0) for bet in _BETS])
        return cls(log_wealth, jnp.asarray(len(samples), float), shortfalls.sum(0), jnp.square(shortfalls).sum(0))

    def joined(self, other: Self) -> Self:
        return jax.tree.map(jnp.add, self, other)

    @property
    def is_conclusive(self) -> Bool[Array, "*M"]:
        """Whether the mean is below the limit."""
        return self.log_wealth.max(0) > math.log(len(_BETS) / FALSE_ALARM)

    @property
    def needs_more(self) -> Bool[Array, ""]:
        """Whether some mean looks two standard errors below its limit, but is not yet shown to be."""
        spread = jnp.sqrt(jnp.maximum(self.squares - jnp.square(self.shortfall) / self.samples, 0))
        return ((self.shortfall > 2 * spread) & ~self.is_conclusive).any()
