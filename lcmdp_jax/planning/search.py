"""Searches for the multiplier of one constraint, one attempt at a time.

The certified utility need not rise with the multiplier, so a search only ever ends on a multiplier that it has just
evaluated: one that was certified, or `lambda_max`.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from lcmdp_jax.core.numerics import pick
from lcmdp_jax.core.pytree import Frozen, select
from lcmdp_jax.core.settings import Setting, setting, size

_LEAST_MULTIPLIER = 0.05  # below this, steps and tolerances stop shrinking with the multiplier


class Trial(NamedTuple):
    """What a search learns from one multiplier."""

    multiplier: Array
    policy: Any
    utility: Array  # the learner's own figure, at the start


class Goal(NamedTuple):
    """A search looks for a multiplier, up to `lambda_max`, whose trial has a utility of at least `threshold`."""

    threshold: Array
    lambda_max: Array
    episode: Array  # how many have been played
    grain: Any = 1.0  # the size of the changes in each utility that matter


Evaluate = Callable[[Array], Trial]


class Search(Frozen):
    """A search returns to a fresh state whenever it ends, so the next episode needs no reset."""

    handles_several_constraints: ClassVar[bool] = False

    def init(self, threshold: Array) -> Any:
        raise NotImplementedError

    def attempt(self, evaluate: Evaluate, goal: Goal, state: Any) -> tuple[Trial, Any, Array]:
        """Call `evaluate` once. Return its trial, the next state, and whether the search has ended."""
        raise NotImplementedError


class Secant(NamedTuple):
    """The state of a `WarmStart`. It is held as one array, which crosses `jax.jit` faster than seven."""

    multiplier: Any  # the next to try
    slope: Any  # of the certified utility, kept from one episode to the next
    low: Any  # the greatest multiplier that failed in this episode, or -1
    high: Any  # the least that was certified, or infinity
    last_multiplier: Any
    last_margin: Any
    tried: Any


_FRESH = Secant(0.0, 1.0, -1.0, math.inf, 0.0, 0.0, 0.0)


class WarmStart(Search):
    """Start from the last episode's answer, and take secant steps inside a bracket.

    It ends once `margin >= 0` and `multiplier * margin <= tolerance / sqrt(k)` in episode k. Safety needs only the
    first, and the regret argument uses the search only for the second.
    """

    tolerance: Setting = setting(0.1, at_least=0)

    def init(self, threshold: Array) -> Array:
        return jnp.array(_FRESH)

    def attempt(self, evaluate: Evaluate, goal: Goal, packed: Array) -> tuple[Trial, Array, Array]:
        state = Secant(*jnp.unstack(packed))
        multiplier = jnp.minimum(state.multiplier, goal.lambda_max)
        trial = evaluate(multiplier)
        margin = (trial.utility - goal.threshold).reshape(())
        certified = margin >= 0
        low, high = jnp.where(certified, state.low, multiplier), jnp.where(certified, multiplier, state.high)

        waste = self.tolerance * jax.lax.rsqrt(goal.episode.astype(float) + 1)
        resolution = 8 * jnp.finfo(margin.dtype).eps * abs(goal.threshold).reshape(())
        collapsed = (high - low <= 2.0**-18 * high + 2.0**-22) & (high < jnp.inf)
        tight = (multiplier * margin <= waste) | (margin <= resolution)
        done = jnp.where(certified, tight | collapsed, multiplier >= goal.lambda_max)

        moved = multiplier - state.last_multiplier
        secant = (margin - state.last_margin) / jnp.where(moved == 0, 1, moved)
        slope = jnp.where(state.tried == 0, state.slope, jnp.where(secant > 0, secant, state.slope / 4))
        # A coarse slope is enough, and it keeps the search from magnifying differences in rounding between devices.
        slope = jax.lax.reduce_precision(jnp.clip(slope, 1e-9, 1e9), exponent_bits=8, mantissa_bits=3)
        # Aim at the middle of the margins that would end the search, even after it has ended: new data moves them.
        scale = jnp.maximum(multiplier, _LEAST_MULTIPLIER)
        wanted = jnp.maximum(waste / scale, resolution) / 2
        longest = jnp.where(state.tried == 0, scale / 2, jnp.maximum(scale, 8 * abs(moved)))
        shortest = jnp.where(done, 0, 2.0**-20 * scale * jnp.exp2(state.tried))
        stride = jnp.clip(abs(wanted - margin) / slope, shortest, longest)
        guess = jnp.clip(multiplier + jnp.where(margin < wanted, stride, -stride), 0, goal.lambda_max)
        # Every third step inside a bracket halves it, which bounds the search where secants crawl.
        bracketed = (low >= 0) & (high < jnp.inf)
        halve = bracketed & ((guess <= low) | (guess >= high) | (state.tried % 3 == 2))
        following = jnp.where(collapsed, high, jnp.where(halve, (low + high) / 2, guess))

        going = Secant(following, slope, low, high, multiplier, margin, state.tried + 1)
        rested = _FRESH._replace(multiplier=jnp.where(tight, guess, multiplier), slope=slope)
        return trial, jnp.stack(select(done, rested, going)), done


class Bracket(NamedTuple):
    """Shares of `lambda_max`."""

    low: Array
    high: Array
    tried: Array

    @classmethod
    def whole(cls) -> "Bracket":
        return cls(jnp.zeros((), float), jnp.ones((), float), jnp.int32(0))


class Bisection(Search):
    """The paper's search: test `lambda_max`, test 0, halve `steps` times, and play the certified end."""

    steps: int = size(20, at_least=0, at_most=64)

    def init(self, threshold: Array) -> Bracket:
        return Bracket.whole()

    def attempt(self, evaluate: Evaluate, goal: Goal, state: Bracket) -> tuple[Trial, Bracket, Array]:
        low, high, tried = state
        final = tried == self.steps + 2
        share = jnp.where((tried == 0) | final, high, jnp.where(tried == 1, low, (low + high) / 2))
        trial = evaluate(share * goal.lambda_max)
        certified = (trial.utility >= goal.threshold).all()
        done = final | jnp.where(certified, tried == 1, tried == 0)
        going = Bracket(jnp.where(certified, low, share), jnp.where(certified, share, high), tried + 1)
        return trial, select(done, Bracket.whole(), going), done


class ParallelBisection(Search):
    """Bisection that tries `width` multipliers in one vmapped pass, for a device with lanes to spare.

    Each of the `rounds` divides the bracket by `width - 1`.
    """

    width: int = size(17, at_least=3, at_most=4096)
    rounds: int = size(5, at_most=64)

    def init(self, threshold: Array) -> Bracket:
        return Bracket.whole()

    def attempt(self, evaluate: Evaluate, goal: Goal, state: Bracket) -> tuple[Trial, Bracket, Array]:
        shares = jnp.linspace(state.low, state.high, self.width)
        trials = jax.vmap(evaluate)(shares * goal.lambda_max)
        certified = (trials.utility >= goal.threshold.reshape(())).reshape(self.width)
        first = jnp.where(certified[-1], certified.argmax(), self.width - 1)
        done = ~certified[-1] | (first == 0) | (state.tried == self.rounds - 1)
        going = Bracket(pick(shares, jnp.maximum(first - 1, 0)), pick(shares, first), state.tried + 1)
        return jax.tree.map(lambda leaf: pick(leaf, first), trials), select(done, Bracket.whole(), going), done
