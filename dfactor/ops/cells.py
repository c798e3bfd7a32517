"""What the cells of a block hold: the energy of each row, and where the odd values are."""

from collections.abc import Callable

import numpy as np

from dfactor.ops.arrays import Array, Rows, by_column, is_sparse, tiles, with_values
from dfactor.ops.jit import inner, kernel

_TILE_CELLS = 2**17


def row_energy(x: Rows) -> tuple[Array, int]:
    """The sum of squares of each row, in float64, and the number of negative cells.

    A row with a NaN or an infinity has no finite energy, so this one read screens the block.
    """
    energy = np.zeros(x.shape[0])
    if is_sparse(x):
        return energy, _energy_sparse(x.data, x.indptr, energy)
    if x.flags.c_contiguous:
        return energy, _energy_by_row(x, energy)
    if by_column(x):
        lines = map(np.ascontiguousarray, tiles(x.T, max(_TILE_CELLS // len(x), 1)))
        return energy, sum(_energy_by_column(line, energy) for line in lines)
    height = max(_TILE_CELLS // x.shape[1], 1)
    parts = zip(tiles(x, height), tiles(energy, height), strict=True)
    return energy, sum(_energy_by_row(np.ascontiguousarray(rows), out) for rows, out in parts)


def observed_energy(x: Rows) -> Array:
    """The sum of squares of each row, without its gaps."""
    energy = row_energy(x)[0]
    if len(holed := np.flatnonzero(np.isnan(energy))):
        energy[holed] = row_energy(split_gaps(x[holed])[0])[0]
    return energy


def first_cell(x: Rows, test: Callable[[Array], Array]) -> tuple[int, int] | None:
    """The first stored cell whose value passes `test`."""
    hits = test(x.data if is_sparse(x) else x)
    if not hits.any():
        return None
    at = int(hits.argmax())
    if is_sparse(x):
        return int(np.searchsorted(x.indptr, at, "right")) - 1, int(x.indices[at])
    return divmod(at, int(x.shape[1]))


def split_gaps(x: Rows) -> tuple[Rows, Rows]:
    """`x` with zeros for its NaN, and the mask of those cells in the same form."""
    if is_sparse(x):
        gaps = np.isnan(x.data)
        return with_values(x, np.where(gaps, 0, x.data)), with_values(x, gaps)
    # np.where branches on each cell, which is several times slower where gaps are scattered.
    values = np.fmax(x, 0)
    values += np.fmin(x, 0)
    return values, np.isnan(x)


@inner
def _energy_of(line: Array) -> tuple[float, int]:
    total, negatives = 0.0, 0
    for j in range(len(line)):
        total += np.float64(line[j]) ** 2
        negatives += line[j] < 0
    return total, negatives


@kernel
def _energy_by_row(x: Array, energy: Array) -> int:
    negatives = 0
    for i in range(len(x)):
        energy[i], count = _energy_of(x[i])
        negatives += count
    return negatives


@kernel
def _energy_sparse(data: Array, indptr: Array, energy: Array) -> int:
    negatives = 0
    for i in range(len(energy)):
        energy[i], count = _energy_of(data[indptr[i] : indptr[i + 1]])
        negatives += count
    return negatives


@kernel
def _energy_by_column(columns: Array, energy: Array) -> int:
    negatives = 0
    for j in range(len(columns)):
        column = columns[j]
        for i in range(len(column)):
            energy[i] += np.float64(column[i]) ** 2
            negatives += column[i] < 0
    return negatives
