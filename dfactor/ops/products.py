"""Products of a block, dense or CSR, with a thin dense matrix.

They are taken in the float type of the thin matrix. Those that sum over rows do so a tile at a
time and return float64, so their error does not grow with the block.
"""

import numpy as np

from dfactor.ops.arrays import Array, Rows, is_sparse, tiles
from dfactor.ops.jit import kernel
from dfactor.ops.simd import WIDTH, add_scaled, aligned_zeros, load, store, zero

_SPARSE_TILE = 16384
_CACHED_CELLS = 2**16


def tile_height(x: Rows) -> int:
    """Rows of a tile that stays in cache between two products, yet is worth a call to BLAS."""
    if is_sparse(x):
        return max(_SPARSE_TILE, 2 * int(x.shape[1]))
    return int(min(max(2**20 // max(x.shape[1], 1), 1024), 8192))


def times(x: Rows, b: Array) -> Array:
    """x b"""
    if not is_sparse(x):
        if x.dtype == b.dtype or not len(x):
            return np.asarray(x @ b)
        return np.concatenate([tile.astype(b.dtype) @ b for tile in tiles(x, tile_height(x))])
    return times_panels(x, to_panels(b), b.shape[1])


def times_panels(x: Rows, panels: Array, width: int) -> Array:
    """x b for a sparse x, from `to_panels(b)`."""
    out = aligned_zeros((len(panels), x.shape[0], WIDTH), panels.dtype)
    for panel, result in zip(panels, out, strict=True):
        _gather(x.data, x.indices, x.indptr, panel, result)
    return from_panels(out, width)


def centred_times(x: Rows, centre: Array | None, basis: Array) -> Array:
    """(x - centre) basis, without losing digits to a large centre or making sparse `x` dense."""
    if centre is None or not x.shape[0]:
        return times(x, basis.astype(x.dtype, copy=False))
    if is_sparse(x):
        return np.asarray(times(x, basis) - centre @ basis)
    rough, cast_basis = centre.astype(x.dtype), np.ascontiguousarray(basis, x.dtype)
    height = max(_CACHED_CELLS // x.shape[1], 4 * cast_basis.shape[1], 64)
    out, buffer = np.empty((len(x), cast_basis.shape[1]), x.dtype), np.empty_like(x[:height])
    for tile, result in zip(tiles(x, height), tiles(out, height), strict=True):
        np.matmul(np.subtract(tile, rough, out=buffer[: len(tile)]), cast_basis, out=result)
    if rough.dtype != centre.dtype:
        out -= ((centre - rough) @ basis).astype(x.dtype)
    return out


def transposed_times(x: Rows, y: Array) -> Array:
    """x' y"""
    height = tile_height(x)
    if is_sparse(x):
        return _sparse_transposed_times(x, y)
    if len(x) <= height:
        return np.asarray(y.T @ x.astype(y.dtype, copy=False), np.float64).T
    # Laid out as each term comes, since adding across layouts costs as much as a thin product.
    total = np.zeros((x.shape[1], y.shape[1]), order="F")
    for tile, part in zip(tiles(x, height), tiles(y, height), strict=True):
        total += (part.T @ tile.astype(y.dtype, copy=False)).T
    return total


def _sparse_transposed_times(x: Rows, y: Array) -> Array:
    """One panel of sums at a time, so that it stays in cache and is paged in once."""
    total, out = np.zeros((x.shape[1], y.shape[1])), aligned_zeros((x.shape[1], WIDTH), y.dtype)
    height = tile_height(x)
    for tile, part in zip(tiles(x, height), tiles(y, height), strict=True):
        for first, panel in zip(range(0, y.shape[1], WIDTH), to_panels(part), strict=True):
            _scatter(tile.data, tile.indices, tile.indptr, panel, out, total, first)
    return total


def to_panels(b: Array) -> Array:
    """Columns in zero-padded groups of WIDTH: each group alone is small enough for the cache."""
    panels = aligned_zeros((-(-b.shape[1] // WIDTH), len(b), WIDTH), b.dtype)
    for index, panel in enumerate(panels):
        columns = b[:, index * WIDTH : (index + 1) * WIDTH]
        panel[:, : columns.shape[1]] = columns
    return panels


def from_panels(panels: Array, width: int) -> Array:
    if len(panels) == 1:
        return np.asarray(panels[0, :, :width])
    return np.concatenate([*panels[:-1], panels[-1, :, : width - WIDTH * (len(panels) - 1)]], 1)


@kernel
def _gather(data: Array, indices: Array, indptr: Array, b: Array, out: Array) -> None:
    for i in range(len(indptr) - 1):
        total = zero(b)
        for s in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            total = add_scaled(total, data[s], load(b, indices[s]))
        store(out, i, total)


@kernel
def _scatter(
    data: Array, indices: Array, indptr: Array, y: Array, out: Array, total: Array, first: int
) -> None:
    """Adds to the columns of `total` from `first` on. `out` is zero before and after."""
    for i in range(len(indptr) - 1):
        row = load(y, i)
        for s in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            j = indices[s]
            store(out, j, add_scaled(load(out, j), data[s], row))
    width = np.uint64(min(WIDTH, total.shape[1] - first))
    for column in range(len(out)):
        for r in range(width):
            total[column, np.uint64(first) + r] += out[column, r]
        store(out, column, zero(out))
