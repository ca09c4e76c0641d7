"""Reading transitions, and payoffs that fall on them, in the layouts that users have."""

import math
import sys
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from lcmdp_jax.core import checks, rounding
from lcmdp_jax.core.horizon import LONGEST_WITHOUT_DRIFT
from lcmdp_jax.core.pytree import in_float64, is_concrete
from lcmdp_jax.problems import tables
from lcmdp_jax.problems.kernels import Kernel, TableKernel
from lcmdp_jax.problems.sparse import SparseKernel

_FEWEST_FOR_SPARSE = 2**18  # entries of a full table; a smaller one stays in the cache
_DENSEST_FOR_SPARSE = 0.2


class Rows(NamedTuple):
    """A number for each state, action and next state, and perhaps for each step."""

    name: str
    table: Any  # an array `[*shape, S]`, or a SciPy CSR matrix with a row for each entry of `shape`
    shape: tuple[int, ...]  # `(S, A)`, or `(H, S, A)`
    by_action: bool = False  # whether the user's array had the action before the state

    @property
    def steps(self) -> int | None:
        return self.shape[0] if len(self.shape) == 3 else None

    def sparse(self) -> Self:
        from scipy.sparse import csr_array  # here, so that problems without it do not wait for it to load

        if is_sparse(self.table):
            return self
        flat, (*_, states) = self.table.ravel(), self.table.shape
        places = np.flatnonzero(flat != 0)
        starts = np.searchsorted(places, np.arange(0, flat.size + 1, states))
        return self._replace(table=csr_array((flat[places], places % states, starts), (len(starts) - 1, states)))

    def in_best_form(self) -> Self:
        """Hold a large table of mostly zeros as a sparse matrix, and any other in full."""
        size = math.prod(self.shape) * self.shape[-2]
        if size >= _FEWEST_FOR_SPARSE and self._count_entries() <= _DENSEST_FOR_SPARSE * size:
            return self.sparse()
        return self._replace(table=self.table.toarray().reshape(*self.shape, -1)) if is_sparse(self.table) else self

    def _count_entries(self) -> int:
        return self.table.nnz if is_sparse(self.table) else int(np.count_nonzero(self.table != 0))

    def refuse_where(self, wrong: Any, values: Any, fix: str, verb: str = "is", rows: Any = None) -> None:
        """Raise for the first row that is `wrong`, or given the `rows` of some entries, for the first such entry."""
        if np.any(wrong):
            first = int(np.argmax(wrong))
            *step, state, action = np.unravel_index(first if rows is None else rows[first], self.shape)
            place = ", ".join(map(str, [*step, *((action, state) if self.by_action else (state, action))]))
            raise ValueError(f"{self.name}[{place}] {verb} {np.ravel(values)[first]:.7g}; {fix}")


def is_sparse(value: Any) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(value)


def read_rows(name: str, value: Any, by_action: bool = False, like: Rows | None = None) -> Rows:
    """Read an array, a sparse `[S * A, S]`, a list of A sparse `[S, S]`, or a list of H of either sparse form.

    A payoff must have the states and actions of the transitions that it is `like`.
    """
    rows = _read_sparse(name, value, by_action) if _holds_sparse(value) else _read_dense(name, value, by_action)
    if like is not None and rows.shape[-2:] != like.shape[-2:]:
        raise ValueError(
            "{} has {} states and {} actions, but {} has {} and {}; give both in one layout".format(
                name, *rows.shape[-2:], like.name, *like.shape[-2:]
            )
        )
    return rows


def by_step(matrix: Any, steps: int) -> Any:
    """Cut a sparse `[H * S * A, S]` into the form that `read_rows` takes. One step is a stationary problem."""
    pairs = matrix.shape[0] // steps
    return matrix if steps == 1 else [[matrix[h * pairs : (h + 1) * pairs]] for h in range(steps)]


def _is_listing(value: Any) -> bool:
    return isinstance(value, list | tuple) or (
        isinstance(value, np.ndarray) and value.dtype == object and value.ndim > 0
    )


def _holds_sparse(value: Any) -> bool:
    return is_sparse(value) or (_is_listing(value) and len(value) > 0 and _holds_sparse(value[0]))


def _read_dense(name: str, value: Any, by_action: bool) -> Rows:
    table = checks.numbers_in(name, value)
    if table.ndim in (3, 4) and table.size and table.shape[-1] == table.shape[-2 if by_action else -3]:
        table = table.swapaxes(-2, -3) if by_action else table
        return Rows(name, table, table.shape[:-1], by_action)
    hint, layout = "", "A, S, S" if by_action else "S, A, S"
    if table.ndim in (3, 4) and table.shape[-1] in table.shape[-3:-1]:
        other, argument = ("S, A, S", "transitions") if by_action else ("A, S, S", "transitions_by_action")
        fix = f"pass it as {argument}=" if name.startswith("transitions") else "lay it out as the transitions are"
        hint = f"; it looks like [{other}], so {fix}"
    elif table.ndim == 3 and table.shape[0] == table.shape[1]:
        hint = "; it looks like [S, S, A], so swap its last two axes"
    elif table.ndim == 2 and table.size and len(table) % table.shape[1] == 0:
        hint = f"; reshape a full [S * A, S] to ({table.shape[1]}, -1, {table.shape[1]})"
    raise ValueError(f"{name} has shape {table.shape}, but needs (H, {layout}), or ({layout}) if stationary{hint}")


def _read_sparse(name: str, value: Any, by_action: bool) -> Rows:
    from scipy.sparse import csr_array, vstack

    if is_sparse(value):
        count, states = value.shape if value.ndim == 2 else (0, 0)
        if not count or not states or count % states or value.dtype.kind not in "biuf":
            raise ValueError(
                f"{name} is a sparse matrix of {value.dtype} with shape {value.shape}, but needs real numbers and "
                "shape (S * A, S), where state s and action a have row s * A + a"
            )
        matrix, actions = csr_array(value, dtype=float, copy=True), count // states
        matrix.sum_duplicates()
        if by_action:
            matrix = matrix[np.arange(count).reshape(actions, states).T.ravel()]
        return Rows(name, matrix, (states, actions), by_action)
    for index, part in enumerate(value):
        if not _holds_sparse(part):
            raise ValueError(f"{name}[{index}] is not sparse, but {name}[0] is; make them all sparse, or none")
    parts = [_read_sparse(f"{name}[{index}]", part, by_action) for index, part in enumerate(value)]
    for part in parts:
        if part.shape != parts[0].shape or part.steps:
            raise ValueError(f"{part.name} has {part.shape} states and actions; give every matrix of {name} one shape")
    if len(parts) == 1 and is_sparse(value[0]):
        return parts[0]._replace(name=name)
    joined = vstack([part.table for part in parts], "csr")
    if is_sparse(value[0]) and parts[0].shape[1] == 1:  # a square matrix for each action
        return _read_sparse(name, joined, by_action=True)
    return Rows(name, joined, (len(parts), *parts[0].shape), parts[0].by_action)


def as_distributions(rows: Rows, available: Any) -> Rows:
    """Check the rows of the available actions, and remove their rounding."""
    rows = rows.in_best_form() if is_concrete(rows.table) else rows
    table, has_steps = rows.table, rows.steps is not None
    if not is_sparse(table) and not is_concrete(table, available):
        return rows._replace(table=tables.with_stand_ins(table, available, has_steps))
    used = np.broadcast_to(
        True if available is None else tables.ever_available(np.asarray(available), has_steps), rows.shape
    )
    if is_sparse(rows.table):
        return _sparse_distributions(rows, used.ravel())
    order = (lambda x: x.swapaxes(-2, -3)) if rows.by_action else (lambda x: x)
    checks.finite(rows.name, order(table), order(used[..., None]))
    checks.non_negative(rows.name, order(table if available is None else np.where(used[..., None], table, 0)))
    table = np.maximum(tables.with_stand_ins(table, available, has_steps), 0)
    sums = table.sum(-1)
    is_wrong = (abs(sums - 1) > checks.ROW_SUM_TOLERANCE) & used & ~checks.is_rounded_distribution(table)
    _refuse_sums(rows, is_wrong, sums, lambda: table.sum(-3))
    return rows._replace(table=table / sums[..., None])


def _sparse_distributions(rows: Rows, used: np.ndarray) -> Rows:
    """The matrix is our own copy, so it is changed in place. Rows that are not used become empty."""
    matrix, (states, actions) = rows.table, rows.shape[-2:]
    if not used.all():
        matrix.data[np.repeat(~used, np.diff(matrix.indptr))] = 0
    if not (matrix.data.min(initial=0) >= -checks.RANGE_TOLERANCE and matrix.data.max(initial=0) < np.inf):
        is_wrong = ~np.isfinite(matrix.data) | (matrix.data < -checks.RANGE_TOLERANCE)
        rows.refuse_where(
            is_wrong, matrix.data, "a probability is finite, and not negative", "holds", matrix.tocoo().row
        )
    matrix.data.clip(0, out=matrix.data)
    matrix.eliminate_zeros()
    sums, lengths = matrix @ np.ones(states), np.diff(matrix.indptr)
    is_wrong = (abs(sums - 1) > checks.ROW_SUM_TOLERANCE) & used
    if is_wrong.any():
        doubtful = matrix[is_wrong].tocoo()
        is_wrong[is_wrong.copy()] = ~rounding.explains_sums(doubtful.data, doubtful.row, states - lengths[is_wrong])

    def column_sums() -> np.ndarray:
        entries = matrix.tocoo()
        return np.bincount(entries.row % actions * states + entries.col, entries.data) * states * actions / len(sums)

    _refuse_sums(rows, is_wrong, sums, column_sums)
    matrix.data /= np.repeat(sums, lengths)
    return rows


def _refuse_sums(rows: Rows, is_wrong: np.ndarray, sums: np.ndarray, column_sums: Any) -> None:
    if not is_wrong.any():
        return
    fix = "normalise each row to sum to 1"
    if np.allclose(column_sums(), 1, atol=1e-3):
        fix = "its columns do sum to 1, so swap its states and next states"
    elif sums.ravel()[is_wrong.argmax()] == 0:
        fix = "if that action cannot be taken there, say so with available="
    rows.refuse_where(is_wrong, sums, fix, "sums to")


def kernel_of(rows: Rows, horizon: int) -> Kernel:
    if horizon > LONGEST_WITHOUT_DRIFT and is_concrete(rows.table) and not in_float64():
        matrix = rows.sparse().table
        _round_to_whole_sums(matrix)
        rows = rows._replace(table=matrix if is_sparse(rows.table) else matrix.toarray().reshape(rows.table.shape))
    if is_sparse(rows.table):
        return SparseKernel.from_rows(rows.table, rows.shape[-1])
    return TableKernel(rows.table.reshape(-1, *rows.table.shape[-3:]))


def _round_to_whole_sums(matrix: Any) -> None:
    """Round to float32, and let one entry of each row take up what its sum gains. That gain compounds at every step."""
    lengths = np.diff(matrix.indptr)
    starts, lengths = matrix.indptr[:-1][lengths > 0], lengths[lengths > 0]
    chances = matrix.data.astype(np.float32).astype(float)
    # The smallest has the finest digits, but a rare outcome must keep its own.
    eligible = np.where(16 * chances >= np.repeat(np.maximum.reduceat(chances, starts), lengths), chances, np.inf)
    smallest = np.flatnonzero(eligible == np.repeat(np.minimum.reduceat(eligible, starts), lengths))
    chances[smallest[np.searchsorted(smallest, starts)]] += 1 - np.add.reduceat(chances, starts)
    matrix.data = chances


def mean_payoff(moves: Rows, payoff: Rows, available: Any) -> Any:
    """Average a payoff over the next state. It need not be finite where a transition cannot happen."""
    shape = max(moves.shape, payoff.shape, key=len)
    if not is_sparse(moves.table) and not is_sparse(payoff.table):
        library: Any = np if is_concrete(moves.table, payoff.table) else jnp
        chances, paid = library.broadcast_arrays(moves.table, payoff.table)
        means = (chances * library.where(chances > 0, paid, 0)).sum(-1)
    else:
        entries, count = moves.sparse().table.tocoo(), np.prod(shape)
        repeats = np.arange(0, count, entries.shape[0])
        row, column = (repeats[:, None] + entries.row).ravel(), np.tile(entries.col, len(repeats))
        table = payoff.table if is_sparse(payoff.table) else payoff.table.reshape(-1, entries.shape[1])
        paid = np.asarray(table[row % table.shape[0], column]).ravel()
        means = np.bincount(row, np.tile(entries.data, len(repeats)) * paid, count).reshape(shape)
    if is_concrete(means, available):
        used = True if available is None else tables.ever_available(available, len(shape) == 3)
        fix = "it must be finite wherever a transition can happen"
        payoff._replace(shape=shape).refuse_where(~np.isfinite(means) & used, means, fix, "has the mean")
    return means
