"""Reading transitions, and payoffs that fall on them, in the layouts that users have."""

import math
import sys
from typing import Any, NamedTuple, Self

import numpy as np

from lcmdp_jax.core import checks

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
    # The inner lists keep the square matrices of a single action from being read as one for each action.
    return matrix if steps == 1 else [[matrix[h * pairs : (h + 1) * pairs]] for h in range(steps)]


def _is_listing(value: Any) -> bool:
    """A toolbox may hold its matrices in an array of objects."""
    is_objects = isinstance(value, np.ndarray) and value.dtype == object and value.ndim > 0
    return is_objects or isinstance(value, list | tuple)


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
