"""The NaN of a block as a sparse pattern, so that their cost follows their number."""

from typing import Any

import numpy as np

from dfactor.ops.arrays import Array, Rows, csr, divide, is_sparse, tiles, with_values
from dfactor.ops.grams import packed_size, pairs
from dfactor.ops.jit import kernel
from dfactor.ops.products import times, transposed_times

_BATCH = 128
_TILE_CELLS = 2**18
_MOST_PAIRS = 2**23
# From this share of gaps on, BLAS on their dense mask is faster than visiting each.
_MANY = 0.08


def locate_gaps(x: Rows) -> Rows:
    """A CSR array with a one for each NaN."""
    p = x.shape[1]
    if is_sparse(x):
        at = np.flatnonzero(np.isnan(x.data))
        columns, indptr = x.indices[at], np.searchsorted(at, x.indptr)
    else:
        mask, indptr = np.isnan(x, order="C"), np.zeros(len(x) + 1, np.int64)
        columns = np.empty(np.count_nonzero(mask) + 1, np.int32 if p < 2**31 else np.int64)
        _locate(mask.view(np.uint8), indptr, columns)
        columns = columns[:-1]
    index = np.int32 if max(p, len(columns)) < 2**31 else np.int64
    ones = np.ones(len(columns), x.dtype)
    return csr(ones, columns.astype(index, copy=False), indptr.astype(index), p)


def gap_rows(gaps: Rows) -> Array:
    """The row of each gap."""
    return np.repeat(np.arange(gaps.shape[0]), np.diff(gaps.indptr))


def fill_gaps(x: Rows, gaps: Rows, values: Any) -> Rows:
    """`x` with `values` in place of its NaN: one number, or one for each of its `gaps`."""
    if not gaps.nnz:
        return x
    if is_sparse(x):
        data = x.data.copy()
        data[np.isnan(data)] = values
        return with_values(x, data)
    x = x.copy("K")
    _fill(gaps.indptr, gaps.indices, np.broadcast_to(np.asarray(values, x.dtype), gaps.nnz), x)
    return x


def roughly_filled(x: Rows) -> Rows:
    """Non-negative `x`, with each gap at the level of its row times that of its column."""
    gaps = locate_gaps(x)
    if not gaps.nnz:
        return x
    observed, rows = fill_gaps(x, gaps, 0), gap_rows(gaps)
    by_row, by_column = (np.asarray(observed.sum(axis, np.float64)) for axis in (1, 0))
    seen = by_row.sum() - np.bincount(gaps.indices, by_row[rows], x.shape[1])
    shares = divide(by_column, seen)
    levels = divide(by_row, np.maximum(shares.sum() - gaps @ shares, 0.1 * shares.sum()))
    return fill_gaps(x, gaps, levels[rows] * shares[gaps.indices])


def holed_rows(gaps: Rows) -> tuple[Array, Rows]:
    """The rows that have a gap, and the pattern of those alone."""
    rows = np.flatnonzero(np.diff(gaps.indptr))
    return rows, csr(gaps.data, gaps.indices, gaps.indptr[np.append(rows, -1)], gaps.shape[1])


def in_columns(gaps: Rows, columns: Array) -> Rows:
    """The pattern of those ascending `columns` alone."""
    return gaps if len(columns) == gaps.shape[1] else gaps[:, columns]


def sums_by_row(gaps: Rows, table: Array) -> Array:
    """gaps @ table"""
    if not _are_many(gaps):
        return times(gaps, table)
    height = max(_TILE_CELLS // gaps.shape[1], 64)
    return np.concatenate([_mask(tile) @ table for tile in tiles(gaps, height)])


def sums_by_column(gaps: Rows, table: Array) -> Array:
    """gaps' @ table"""
    return transposed_times(_mask(gaps) if _are_many(gaps) else gaps, table)


def gap_grams(gaps: Rows, design: Array) -> Array:
    """What each row's gaps take from its Gram matrix: the packed sum of d d' over their rows d
    of `design`."""
    k = design.shape[1]
    if _are_many(gaps) and len(design) * packed_size(k) <= _MOST_PAIRS:
        return sums_by_row(gaps, pairs(design))
    out = np.zeros((gaps.shape[0], packed_size(k)))
    design = np.ascontiguousarray(design, np.float64)
    _gap_grams(gaps.indptr, gaps.indices, design, np.empty((k, _BATCH)), out)
    return out


def sampled_product(pattern: Rows, w: Array, ht: Array) -> Array:
    """W H at the stored cells of `pattern`, in float64."""
    out = np.empty(len(pattern.indices))
    w, ht = (np.ascontiguousarray(factor, np.float64) for factor in (w, ht))
    _sampled_product(pattern.indptr, pattern.indices, w, ht, out)
    return out


def _mask(gaps: Rows) -> Array:
    mask = np.zeros(gaps.shape)
    _fill(gaps.indptr, gaps.indices, np.broadcast_to(1.0, gaps.nnz), mask)
    return mask


def _are_many(gaps: Rows) -> bool:
    return bool(gaps.nnz > _MANY * gaps.shape[0] * gaps.shape[1])


@kernel
def _locate(mask: Array, indptr: Array, columns: Array) -> None:
    """`columns` has one place to spare, so that no cell needs a branch."""
    for i in range(len(mask)):
        row, any_gap = mask[i], np.uint8(0)
        at = np.uint64(indptr[i])
        for j in range(len(row)):
            any_gap |= row[j]
        for j in range(len(row) if any_gap else 0):
            columns[at] = j
            at += np.uint64(row[j])
        indptr[i + 1] = at


@kernel
def _fill(indptr: Array, indices: Array, values: Array, x: Array) -> None:
    for i in range(len(x)):
        for s in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            x[i, np.uint64(indices[s])] = values[s]


@kernel
def _gap_grams(indptr: Array, indices: Array, design: Array, batch: Array, out: Array) -> None:
    for i in range(len(out)):
        for first in range(indptr[i], indptr[i + 1], _BATCH):
            count = min(_BATCH, indptr[i + 1] - first)
            for j in range(count):
                for r in range(len(batch)):
                    batch[r, j] = design[indices[first + j], r]
            at = 0
            for r in range(len(batch)):
                for s in range(r + 1):
                    total = 0.0
                    for j in range(count):
                        total += batch[r, j] * batch[s, j]
                    out[i, at + s] += total
                at += r + 1


@kernel
def _sampled_product(indptr: Array, indices: Array, w: Array, h: Array, out: Array) -> None:
    for i in range(len(w)):
        for s in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            j, total = np.uint64(indices[s]), 0.0
            for r in range(w.shape[1]):
                total += w[i, r] * h[j, r]
            out[s] = total
