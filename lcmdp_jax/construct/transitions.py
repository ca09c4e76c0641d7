"""Checking transitions, and making a kernel of them."""

from typing import Any

import numpy as np

from lcmdp_jax.construct.layouts import Rows, is_sparse
from lcmdp_jax.core import checks, rounding
from lcmdp_jax.core.horizon import LONGEST_WITHOUT_DRIFT
from lcmdp_jax.core.pytree import in_float64, is_concrete
from lcmdp_jax.problems import tables
from lcmdp_jax.problems.kernels import Kernel, TableKernel
from lcmdp_jax.problems.sparse import SparseKernel


def as_distributions(rows: Rows, available: Any) -> Rows:
    """Check the rows of the available actions, and remove their rounding."""
    rows = rows.in_best_form() if is_concrete(rows.table) else rows
    table, has_steps = rows.table, rows.steps is not None
    if not is_sparse(table) and not is_concrete(table, available):
        return rows._replace(table=tables.with_stand_ins(table, available, has_steps))
    mask = True if available is None else tables.ever_available(np.asarray(available), has_steps)
    used = np.broadcast_to(mask, rows.shape)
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
        fix = "a probability is finite, and not negative"
        rows.refuse_where(is_wrong, matrix.data, fix, "holds", matrix.tocoo().row)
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
