"""Whether probabilities miss a sum of 1 only because someone rounded them."""

import numpy as np

_DECIMALS = range(6, 1, -1)  # one decimal would explain a missing outcome as well as a rounded one
_STORAGE = 2e-7  # relative: a decimal number that was then held in float32
_WIDEST_GAP = 0.1
_MOST_ZEROS = 2  # that are taken for small probabilities; all those of a long row would explain any sum


def explains_sums(entries: np.ndarray, rows: np.ndarray, zeros: np.ndarray) -> np.ndarray:
    """Say for each row whether its entries are all visibly rounded, and by enough to explain their sum.

    Args:
        entries: Those that are not zero, of all the rows.
        rows: The row of each.
        zeros: How many zeros each row has besides.
    """

    def total(terms: np.ndarray | None) -> np.ndarray:
        return np.bincount(rows, terms, len(zeros))

    gap, halves = total(entries) - 1, np.minimum(abs(entries), 2).astype(np.float16)
    allowed = np.where(total(halves != entries) == 0, total(np.spacing(halves) / 2), 0)
    for decimals in _DECIMALS:
        digits = entries * 10**decimals
        is_rounded = total(abs(digits - digits.round()) > _STORAGE * digits) == 0
        # An entry that shows as 0 was less than half a digit, so it never quite explains that much.
        count = total(None) + (gap < 0) * 0.99 * np.minimum(zeros, _MOST_ZEROS)
        allowed = np.where(is_rounded, np.maximum(allowed, count * 0.5 * 10.0**-decimals), allowed)
    return abs(gap) <= np.minimum(allowed + 4 * _STORAGE, 0.999 * _WIDEST_GAP)
