"""The ratio R = X / (W H) and its products R H' and R'W, from one read of the non-zeros."""

import numpy as np

from dfactor.ops.arrays import Array, Rows, is_sparse, row_range
from dfactor.ops.jit import kernel
from dfactor.ops.products import from_panels, to_panels
from dfactor.ops.simd import add_scaled, aligned_zeros, dot, load, store, zero

_TILE_CELLS = 2**17
_LEAST_ROWS = 32


def ratio_products(x: Rows, w: Array, ht: Array) -> tuple[Array, Array, float]:
    """R H', R'W and the sum of x log R, in the float type of the factors, which are positive."""
    tiny, entropy = np.finfo(w.dtype).tiny, 0.0
    if not is_sparse(x):
        by_row, by_column = np.empty_like(w), np.zeros(ht.shape[::-1])
        height = max(_TILE_CELLS // len(ht), _LEAST_ROWS)
        for start in range(0, len(w), height):
            rows = slice(start, start + height)
            ratio = w[rows] @ ht.T
            np.divide(x[rows], ratio, out=ratio)
            by_row[rows] = ratio @ ht
            by_column += w[rows].T @ ratio
            ratio += tiny
            entropy += float(np.vdot(x[rows], np.log(ratio, out=ratio)))
        return by_row, by_column.T, entropy

    w_panels, other = to_panels(w), to_panels(ht)
    by_row, by_column = aligned_zeros(w_panels.shape, w.dtype), aligned_zeros(other.shape, w.dtype)
    cuts = np.searchsorted(x.indptr, np.arange(_TILE_CELLS, x.indptr[-1], _TILE_CELLS)).tolist()
    for start, stop in zip([0, *cuts], [*cuts, len(w)], strict=True):
        tile = row_range(x, start, stop)
        ratio = np.zeros(len(tile.data), w.dtype)
        _fused(
            tile.data, tile.indices, tile.indptr, start, w_panels, other, ratio, by_row, by_column
        )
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
) -> None:
    # Up to WIDTH components, only the middle loop runs. Beyond, `ratio` first gathers the part
    # of W H that the other panels hold.
    h, out = ht[0], by_column[0]
    for i in range(len(indptr) - 1):
        stored = range(np.uint64(indptr[i]), np.uint64(indptr[i + 1]))
        for panel in range(1, len(w)):
            row, of_panel = load(w[panel], first + i), ht[panel]
            for s in stored:
                ratio[s] += dot(row, load(of_panel, indices[s]))
        row, total = load(w[0], first + i), zero(h)
        for s in stored:
            j = indices[s]
            column = load(h, j)
            ratio[s] = quotient = data[s] / (ratio[s] + dot(row, column))
            total = add_scaled(total, quotient, column)
            store(out, j, add_scaled(load(out, j), quotient, row))
        store(by_row[0], first + i, total)
        for panel in range(1, len(w)):
            row, total = load(w[panel], first + i), zero(h)
            of_panel, sums = ht[panel], by_column[panel]
            for s in stored:
                j = indices[s]
                total = add_scaled(total, ratio[s], load(of_panel, j))
                store(sums, j, add_scaled(load(sums, j), ratio[s], row))
            store(by_row[panel], first + i, total)
