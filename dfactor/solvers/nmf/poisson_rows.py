"""Rows of W under the Kullback-Leibler loss, for an H whose rows sum to one."""

import numpy as np

from dfactor.ops import nnls
from dfactor.ops.arrays import Array, Rows, divide
from dfactor.ops.products import times, transposed_times
from dfactor.ops.ratios import ratio_products
from dfactor.solvers.loop import momentum_after, pushed

# Of the row's total. Its product with H's floor is far from the subnormal numbers, which are slow.
FLOOR = 1e-10
_SWEEPS = 30
_LIFT = 0.03


def first_scores(x: Rows, ht: Array, steps: int, gaps: Rows | None = None) -> Array:
    """Least squares, with each feature's noise evened out, and then so many steps of EM.

    `x` has zeros in its `gaps`.
    """
    evened = ht / ht.sum(axis=1, keepdims=True)
    cross = times(x, evened)
    sizes = cross.sum(axis=1, keepdims=True)
    w = nnls.approximate(ht.T @ evened, cross, _SWEEPS) + sizes * (_LIFT / ht.shape[1])
    now = before = w * divide(sizes, w.sum(axis=1, keepdims=True)).astype(w.dtype)
    for step in range(steps):
        w = ahead(now, before, momentum_after(max(step - 1, 0)))
        before, now = now, w * gradients(x, gaps, w, ht, rows_only=True)[0]
    return np.asarray(now)


def ahead(now: Array, before: Array, momentum: float) -> Array:
    """Further along the last step, with the same totals: an update leaves each row of W with the
    total of its row of X."""
    ones = np.ones(now.shape[1], now.dtype)
    sizes = (now @ ones)[:, None]
    floor = FLOOR * np.where(sizes > 0, sizes, 1)
    w: Array = np.maximum(pushed(now, before, momentum, floor), floor)
    w *= np.maximum(sizes, floor) / (w @ ones)[:, None]
    return w


def gradients(
    x: Rows, gaps: Rows | None, w: Array, ht: Array, *, rows_only: bool = False
) -> tuple[Array, Array, float]:
    """As `ratio_products`, with a ratio of 1 in the gaps."""
    by_row, by_column, entropy = ratio_products(x, w, ht, rows_only=rows_only)
    if gaps is not None and gaps.nnz:
        counted = by_row.any(axis=1, keepdims=True)  # Any other would shrink without end.
        by_row = by_row + times(gaps, ht) * counted
        by_column = by_column if rows_only else by_column + transposed_times(gaps, w)
    return by_row, by_column, entropy
