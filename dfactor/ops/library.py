"""Library sizes (the totals of rows), and the work on a block that is fused with them."""

import numpy as np

from dfactor.ops.arrays import Array, Rows, csr, is_sparse, scale_rows
from dfactor.ops.jit import kernel
from dfactor.ops.moments import Moments

# Raw float64 sums leave about this share of a constant column's squares as its scatter.
_ROUNDING = 1e-13


def row_totals(x: Rows) -> tuple[Array, bool]:
    """The sum of each row in float64, and whether every cell is finite and not negative."""
    if is_sparse(x):
        totals = np.empty(x.shape[0])
        negatives = _totals(x.data, x.indptr, totals)
    else:
        with np.errstate(invalid="ignore"):
            totals, negatives = x.sum(axis=1, dtype=np.float64), x.min(initial=0) < 0
    return totals, not negatives and bool(np.isfinite(totals).all())


def scaled_moments(x: Rows, factors: Array) -> tuple[Moments, Array]:
    """Of each column of ``factors[:, None] * x``: its moments, and its stored cells."""
    n, p = x.shape
    if not is_sparse(x):
        return Moments.of(scale_rows(x, factors), full=False), np.full(p, float(n))
    sums = np.zeros((p, 4))  # Padded, so that no column's sums straddle two cache lines.
    _add_scaled(x.data, x.indices, x.indptr, factors, sums)
    mean = sums[:, 1] / max(n, 1)
    scatter = sums[:, 2] - n * mean**2
    return Moments(n, mean, scatter * (scatter > _ROUNDING * sums[:, 2])), sums[:, 0].copy()


def pick_scaled(x: Rows, columns: Array, factors: Array) -> Rows:
    """``factors[:, None] * x[:, columns]``, in new memory."""
    if not is_sparse(x):
        picked = x.take(columns, axis=1)
        picked *= factors.astype(x.dtype)[:, None]
        return picked
    place = np.full(x.shape[1], -1, np.int32)
    place[columns] = np.arange(len(columns))
    data, indices = np.empty(len(x.data) + 1, x.dtype), np.empty(len(x.data) + 1, x.indices.dtype)
    indptr = np.zeros(len(x.indptr), indices.dtype)
    _pick(x.data, x.indices, x.indptr, place, factors.astype(x.dtype), data, indices, indptr)
    picked = csr(data[: indptr[-1]].copy(), indices[: indptr[-1]].copy(), indptr, len(columns))
    if (np.diff(columns) < 0).any():
        picked.sort_indices()
    return picked


@kernel
def _totals(data: Array, indptr: Array, totals: Array) -> int:
    negatives = 0
    for i in range(len(totals)):
        line, total = data[indptr[i] : indptr[i + 1]], 0.0
        for s in range(len(line)):
            total += np.float64(line[s])
            negatives += line[s] < 0
        totals[i] = total
    return negatives


@kernel
def _add_scaled(data: Array, indices: Array, indptr: Array, factors: Array, sums: Array) -> None:
    for i in range(len(factors)):
        factor = factors[i]
        for s in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            j, value = np.uint64(indices[s]), factor * data[s]
            sums[j, 0] += 1
            sums[j, 1] += value
            sums[j, 2] += value * value


@kernel
def _pick(
    data: Array,
    indices: Array,
    indptr: Array,
    place: Array,
    factors: Array,
    new_data: Array,
    new_indices: Array,
    new_indptr: Array,
) -> None:
    # Every cell is written and only the wanted ones advance: a branch here cannot be predicted.
    end = np.uint64(0)
    for i in range(len(factors)):
        factor = factors[i]
        for s in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            column = place[np.uint64(indices[s])]
            new_data[end], new_indices[end] = factor * data[s], column
            end += np.uint64(column >= 0)
        new_indptr[i + 1] = end
