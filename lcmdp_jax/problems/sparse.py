"""Transitions held in memory proportional to their entries.

Each row is cut into segments of one short width, so that a few gathers over all the segments give `P V`. The first
segments of the rows lie in order of action and then state. A longer row's others lie in groups of 1, 2, 4, ...
segments, by the binary digits of their number, so that one long row pads no other.
"""

import functools
from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int32

from lcmdp_jax._xla.compiler import store
from lcmdp_jax._xla.folds import reduced
from lcmdp_jax.core import memory, random
from lcmdp_jax.core.horizon import Step
from lcmdp_jax.core.numerics import pick
from lcmdp_jax.core.pytree import Frozen, static

_WIDEST = 8  # XLA stops vectorising a longer sum of gathers
_IN_RANGE: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
_SCATTER_COST = 6  # of adding a group to its row, in gathers


class SparseKernel(Frozen):
    """A step axis of length 1 serves every step. Padding has probability 0."""

    arrivals: Int32[Array, "H width segments"]
    chances: Float[Array, "H width segments"]
    owners: tuple[Int32[Array, "H groups"], ...]  # the row of each group, for each size of group
    sizes: tuple[int, ...] = static()
    states: int = static()
    actions: int = static()

    features = None

    @classmethod
    def from_rows(cls, rows: Any, actions: int) -> Self:
        """Lay out a SciPy CSR matrix `[H * S * A, S]`."""
        states = rows.shape[1]
        pairs, by_action = states * actions, (-1, states, actions)
        starts, lengths = (
            x.reshape(by_action).swapaxes(1, 2).ravel() for x in (rows.indptr[:-1], np.diff(rows.indptr))
        )
        steps, width = len(lengths) // pairs, _best_width(lengths)
        more = np.maximum(lengths - 1, 0) // width
        sizes = [2**bit for bit in range(int(more.max()).bit_length()) if (more & 2**bit).any()]
        # For each segment: its first entry in the matrix, and the end of its row.
        firsts, ends, owners = [starts.reshape(steps, -1)], [(starts + lengths).reshape(steps, -1)], []
        for size in sizes:
            has = (more & size).reshape(steps, pairs) > 0
            owner = np.argsort(~has, 1, kind="stable")[:, : has.sum(1).max()]
            row = owner + pairs * np.arange(steps)[:, None]
            segments = 1 + (more[row] % size)[:, None] + np.arange(size)[:, None]
            firsts.append((starts[row][:, None] + width * segments).reshape(steps, -1))
            ends.append(np.tile(np.where(has.ravel()[row], starts[row] + lengths[row], 0), size))
            owners.append(owner.astype(np.int32))
        first, end = np.concatenate(firsts, 1), np.concatenate(ends, 1)
        shape = (steps, width, first.shape[1])
        arrivals, chances = np.empty(shape, np.int32), np.empty(shape, jnp.result_type(float))
        for place in range(width):
            arrivals[:, place] = rows.indices.take(first + place, mode="clip")
            chances[:, place] = rows.data.take(first + place, mode="clip") * (first + place < end)
        arrays: Any = jax.device_put({"arrivals": arrivals, "chances": chances, "owners": tuple(owners)})
        return cls(**arrays, sizes=tuple(sizes), states=states, actions=actions)

    @property
    def steps(self) -> int:
        return self.chances.shape[-3]

    @property
    def mu(self) -> Float[Array, "H d S"]:
        shape = (self.steps, self.actions, self.states, self.states)
        memory.require(12 * np.prod(shape, dtype=float), "these transitions as a full table", "keep them sparse")
        place = jnp.arange(self.steps)[:, None, None], self._row_of_each_segment()[:, None], self.arrivals
        table = jnp.zeros((self.steps, self.actions * self.states, self.states)).at[place].add(self.chances)
        return table.reshape(shape).swapaxes(1, 2).reshape(table.shape)

    def entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the row in `[H * S * A, S]`, the column and the probability of each entry that is not zero."""
        chances = np.asarray(self.chances)
        step, _, segment = place = np.nonzero(chances)
        action, state = np.divmod(np.asarray(self._row_of_each_segment())[step, segment], self.states)
        return (step * self.states + state) * self.actions + action, np.asarray(self.arrivals)[place], chances[place]

    def _row_of_each_segment(self) -> Int32[Array, "H segments"]:
        first = jnp.tile(jnp.arange(self.actions * self.states, dtype=jnp.int32), (self.steps, 1))
        return jnp.concatenate([first, *map(jnp.tile, self.owners, self.sizes)], 1)

    def _groups(self, step: Step, segments: Array) -> Iterator[tuple[Array, Float[Array, "... size groups"]]]:
        """Cut an array that has a number for each segment into the groups, and yield them with their rows."""
        start = self.actions * self.states
        for size, owners in zip(self.sizes, self.owners, strict=True):
            stop = start + size * owners.shape[-1]
            yield step.take_step(owners), segments[..., start:stop].reshape(*segments.shape[:-1], size, -1)
            start = stop

    def expect(self, step: Step, values: Float[Array, "*M S"]) -> Float[Array, "*M S A"]:
        arrivals, chances = step.take_step(self.arrivals), step.take_step(self.chances)

        def of_segments(values: Array) -> Array:
            terms = (values.at[i].get(**_IN_RANGE) * p for i, p in zip(arrivals, chances, strict=True))
            return functools.reduce(jnp.add, terms)

        sums = jnp.vectorize(of_segments, signature="(s)->(n)")(values)
        sums = store(sums) if self.sizes else sums
        means = sums[..., : self.actions * self.states]
        for rows, group in self._groups(step, sums):
            means = means.at[..., rows].add(reduced(jnp.add, group, -2)[..., 0, :], **_IN_RANGE)
        return step.take_states(means.reshape(*values.shape[:-1], self.actions, self.states).swapaxes(-1, -2), -2)

    def push(self, step: Step, occupancy: Float[Array, "S A"]) -> Float[Array, " S"]:
        flat = occupancy.T.ravel()
        rest = (jnp.tile(flat[step.take_step(rows)], size) for rows, size in zip(self.owners, self.sizes, strict=True))
        flows = step.take_step(self.chances) * store(jnp.concatenate([flat, *rest]))[None]
        return jnp.zeros(self.states).at[step.take_step(self.arrivals).ravel()].add(flows.ravel(), **_IN_RANGE)

    def draw(self, step: Step, state: Array, action: Array, uniform: Array) -> Array:
        row = action * self.states + state

        def of_row(table: Array) -> Array:
            table = step.take_step(table)
            parts = [pick(table, row, 1)]
            for rows, group in self._groups(step, table):
                parts.append(pick(group, (rows == row).argmax(), 2).T.ravel() * (rows == row).any())
            return jnp.concatenate(parts)

        return pick(of_row(self.arrivals), random.categorical(of_row(self.chances), uniform))


def _best_width(lengths: np.ndarray) -> int:
    """Return the width of segment that makes `P V` cheapest."""
    counts = np.bincount(lengths)

    def work(width: int) -> float:
        more = np.maximum(np.arange(len(counts)) - 1, 0) // width
        return counts @ ((width + 1) * (1 + more) + _SCATTER_COST * np.bitwise_count(more))

    return min(range(1, _WIDEST + 1), key=work)
