"""The ratio R = X / (W H) and its products R H' and R'W, from one read of the non-zeros."""

import numpy as np

from dfactor.ops.arrays import Array, Rows, is_sparse, row_range
from dfactor.ops.jit import kernel
from dfactor.ops.products import from_panels, to_panels
from dfactor.ops.simd import add_scaled, aligned_zeros, dot, load, store, zero

_TILE_CELLS = 2**17
_LEAST_ROWS = 32


def ratio_products(
    x: Rows, w: Array, ht: Array, *, rows_only: bool = False
) -> tuple[Array, Array, float]:
    """R H', R'W and the sum of x log R, in the float type of the factors, which are positive.

    With `rows_only`, the last two are left at zero.
    """
    tiny, entropy = np.finfo(w.dtype).tiny, 0.0
    if not is_sparse(x):
        by_row, by_column = np.empty_like(w), np.zeros(ht.shape[::-1])
        height = max(_TILE_CELLS // len(ht), _LEAST_ROWS)
        for start in range(0, len(w), height):
            rows = slice(start, start + height)
            ratio = w[rows] @ ht.T
            np.divide(x[rows], ratio, out=ratio)
            by_row[rows] = ratio @ ht
            if not rows_only:
                by_column += w[rows].T @ ratio
                ratio += tiny
                entropy += float(np.vdot(x[rows], np.log(ratio, out=ratio)))
        return by_row, by_column.T, entropy

    factors = to_panels(w), to_panels(ht)
    by_row, by_column = (aligned_zeros(panels.shape, w.dtype) for panels in factors)
    cuts = np.searchsorted(x.indptr, np.arange(_TILE_CELLS, x.indptr[-1], _TILE_CELLS)).tolist()
    for start, stop in zip([0, *cuts], [*cuts, len(w)], strict=True):
        tile = row_range(x, start, stop)
        ratio, stored = np.zeros(len(tile.data), w.dtype), (tile.data, tile.indices, tile.indptr)
        _fused(*stored, start, *factors, ratio, by_row, by_column, not rows_only)
        if not rows_only:
            ratio += tiny
            entropy += float(tile.data @ np.log(ratio, out=ratio))
    k = w.shape[1]
    return from_panels(by_row, k), from_panels(by_column, k).astype(np.float64), entropy


@kernel
def _fused(
    data: Array,
    indices: Array,
    indptr: Array,
    first: int,
    w: Array,
    ht: Array,
    ratio: Array,
    by_row: Array,
    by_column: Array,
    both: bool,
) -> None:
    """Each of a row's loops is short, so that the CPU can work on many of its steps at once."""
    for i in range(len(indptr) - 1):
        stored = range(np.uint64(indptr[i]), np.uint64(indptr[i + 1]))
        for panel in range(len(w)):
            row, h = load(w[panel], first + i), ht[panel]
            for s in stored:
                ratio[s] += dot(row, load(h, indices[s]))
        for s in stored:
            ratio[s] = data[s] / ratio[s]
        for panel in range(len(w)):
            row, h, sums, total = load(w[panel], first + i), ht[panel], by_column[panel], zero(w)
            for s in stored:
                total = add_scaled(total, ratio[s], load(h, indices[s]))
            store(by_row[panel], first + i, total)
            if both:
                for s in stored:
                    store(sums, indices[s], add_scaled(load(sums, indices[s]), ratio[s], row))
