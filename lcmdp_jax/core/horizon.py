"""The loops over the steps of an episode. Short horizons are unrolled; long ones compile in constant time."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from lcmdp_jax.core import checks
from lcmdp_jax.core.numerics import entry, pick
from lcmdp_jax.core.pytree import is_concrete

Carry = TypeVar("Carry")
_LONGEST_UNROLLED = 4
LONGEST_WITHOUT_DRIFT = 100  # steps, over which a bias of one rounding in each stays near a millionth


class Step(NamedTuple):
    """A step of an episode, and the states at which it is being evaluated."""

    number: int | Array  # counted from 0
    horizon: int  # terminal payoffs count as one more step
    only_state: Array | None = None  # None stands for every state

    @property
    def remaining(self) -> int | Array:
        """The number of steps after this one."""
        return self.horizon - 1 - self.number

    @property
    def is_first(self) -> bool:
        """Whether this is known, while tracing, to be the first step."""
        return isinstance(self.number, int) and self.number == 0

    @property
    def is_last(self) -> bool:
        """Whether this is known, while tracing, to be the last step."""
        return isinstance(self.number, int) and self.number == self.horizon - 1

    def take_step(self, table: Array, axis: int = 0) -> Array:
        """Take this step from the step axis of a table. An axis of length 1 serves every step."""
        return pick(table, 0 if table.shape[axis] == 1 else self.number, axis)

    def entry(self, table: Array, *indices: Array) -> Array:
        """Return `take_step(table)[indices]`, without first copying the step out of the table."""
        if isinstance(self.number, int) or len(table) == 1:
            return entry(self.take_step(table), *indices)
        return entry(table, self.number, *indices)

    def take_states(self, table: Array, axis: int = 0) -> Array:
        """Narrow the state axis of a table to the states being evaluated."""
        return table if self.only_state is None else jnp.expand_dims(pick(table, self.only_state, axis), axis)

    def take_step_and_states(self, table: Array) -> Array:
        """Take this step and these states from a table `[..., H, S, A]`."""
        return self.take_states(self.take_step(table, -3), -2)


def as_step(step: Step | int | Array, horizon: int, depth: int) -> Step:
    """Accept a step's number for the step itself. The depth counts terminal payoffs as one more step."""
    if isinstance(step, Step):
        return step
    return Step(checks.count("step", step, least=0, most=horizon - 1) if is_concrete(step) else step, depth)


def backward(
    backup: Callable[[Step, Carry], tuple[Carry, Any]], horizon: int, terminal: Carry, start: Array | None = None
) -> tuple[Carry, Any]:
    """Run backward induction. Return the values of the first step, and every step's output, stacked.

    `backup(step, following)` turns the values of the next step into this step's values and an output, such as its
    policy. If `start` is given, the first step is evaluated at that state alone, whose output stands for all.
    """
    values, outputs = terminal, []
    if horizon > 1:
        values, output = backup(Step(horizon - 1, horizon), values)
        values, middle = _steps(backup, values, range(1, horizon - 1), horizon, reverse=True)
        outputs = [*middle, _lift(output)]
    values, output = backup(Step(0, horizon, start), values)
    if outputs or start is not None:
        whole = outputs[-1] if outputs else jax.eval_shape(lambda: _lift(backup(Step(0, horizon), terminal)[1]))
        output = jax.tree.map(lambda first, last: jnp.broadcast_to(first, last.shape[1:]), output, whole)
    return values, _join([_lift(output), *outputs])


def forward(advance: Callable[[Step, Carry], tuple[Carry, Any]], horizon: int, initial: Carry) -> tuple[Carry, Any]:
    """Apply `advance(step, carry) -> (carry, output)` at each step in turn, and stack the outputs."""
    final, outputs = _steps(advance, initial, range(horizon), horizon, reverse=False)
    return final, _join(outputs)


def _steps(
    body: Callable[[Step, Carry], tuple[Carry, Any]], carry: Carry, indices: range, horizon: int, reverse: bool
) -> tuple[Carry, list[Any]]:
    if horizon > _LONGEST_UNROLLED:
        steps = jnp.arange(indices.start, indices.stop)
        carry, stacked = lax.scan(lambda carry, index: body(Step(index, horizon), carry), carry, steps, reverse=reverse)
        return carry, [stacked]
    outputs = {}
    for index in reversed(indices) if reverse else indices:
        carry, outputs[index] = body(Step(index, horizon), carry)
    return carry, [_lift(outputs[index]) for index in indices]


def _lift(output: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[None], output)


def _join(pieces: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *pieces)
