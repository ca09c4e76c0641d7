"""Whether samples show that a mean is below a limit, with no assumption on their distribution but a ceiling."""

import math

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

FALSE_ALARM = 2e-8  # for one verdict, so that long sweeps raise none
_BETS = (0.999, 0.75, 0.5, 0.25, 0.1, 0.04, 0.016, 0.006)


def mean_is_below(samples: Array, limit: Float[Array, "*M"], ceiling: Array) -> Bool[Array, "*M"]:
    """Test independent samples, none above `ceiling`, by betting that each falls short of the limit.

    If their mean is at least the limit, no bet gains on average, so Markov's inequality bounds the chance that one
    multiplies its stake many times. Unlike a standard error, this holds when the mean rests on an event too rare to
    have been sampled.
    """
    headroom = jnp.maximum(ceiling - limit, 1e-30)
    returns = jnp.maximum((limit - samples) / headroom[None], -1)
    wealth = jnp.stack([jnp.log1p(bet * returns).sum(0) for bet in _BETS]).max(0)
    return (wealth > math.log(len(_BETS) / FALSE_ALARM)) | (ceiling < limit)
