"""Dual ascent, which plays the multiplier that it has instead of searching for one."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from lcmdp_jax.core.pytree import static
from lcmdp_jax.core.settings import Setting
from lcmdp_jax.planning.search import Evaluate, Goal, Search, Trial


class AscentState(NamedTuple):
    multiplier: Array
    optimizer: Any


class DualAscent(Search):
    """Take one projected gradient step an episode: with an optax `optimizer`, or else a plain one of `step_size`."""

    optimizer: Any = static()
    step_size: Setting
    tightening: Setting

    handles_several_constraints = True

    def init(self, threshold: Array) -> AscentState:
        zero = jnp.zeros(threshold.shape)
        return AscentState(zero, self._optimizer().init(zero))

    def attempt(self, evaluate: Evaluate, goal: Goal, state: AscentState) -> tuple[Trial, AscentState, Array]:
        trial = evaluate(state.multiplier)
        gradient = trial.utility - (goal.threshold + self.tightening)
        change, memory = self._optimizer().update(gradient, state.optimizer, state.multiplier)
        return trial, AscentState(jnp.clip(state.multiplier + change, 0, goal.lambda_max), memory), jnp.bool(True)

    def _optimizer(self) -> Any:
        import optax  # here, so that the other learners do not wait for it to load

        return optax.sgd(self.step_size) if self.optimizer is None else self.optimizer
