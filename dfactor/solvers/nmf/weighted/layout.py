"""How a block of values, or of listed cells, is cut into tiles of weighted cells."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod

import numpy as np

from dfactor.engine import Block
from dfactor.ops.arrays import Array, Rows, as_rows, csr, dense, is_sparse, row_range
from dfactor.ops.divergence import Divergence
from dfactor.ops.gaps import holed_rows, locate_gaps
from dfactor.ops.weighing import weighed
from dfactor.solvers.nmf.weighted.cells import Cells

_CACHED_CELLS = 2**16
_DENSE_ROWS = 128
_FAINT = 0.1
_HOLED_ROWS = 100


@dataclass(frozen=True, eq=False)
class CellLayout:
    """How to read a block as cells. The package's docstring has the two forms."""

    sizes: tuple[int, ...]
    """Of the modes after the first."""
    listed: bool = False
    feature_weights: Array | None = None
    """Multiplies the weights of values: by column, or by row if the block is transposed."""
    sparse_zeros: bool = False
    """Leave the zeros of complete CSR values unvisited, as only Kullback-Leibler can."""
    clip: tuple[Divergence, float] | None = None
    """The loss into whose domain the targets are moved, and their typical size."""
    ceiling: float = np.inf
    headroom: float = 1e-6
    """Targets are kept this far under the ceiling, which makes that a barrier. Without one, a
    prediction that touches the ceiling blocks every step of its row."""
    room: int = 2**20
    """The most numbers in any one working array."""
    depth: int = 1
    """How many numbers are summed for each row or column."""

    @property
    def penalty_shares(self) -> Array | None:
        """A feature of almost no weight bears as little of the penalties, or they would rule it."""
        weights = self.feature_weights
        if weights is None or len(self.sizes) > 1:
            return None
        shares = np.minimum(weights / (_FAINT * np.median(weights[weights > 0])), 1)
        return None if (shares == 1).all() else shares[:, None]

    def tiles(self, block: Block) -> Iterator[tuple[slice, Cells]]:
        x, width = block.x, prod(self.sizes)
        holed = np.zeros(0, np.intp)
        if stays_sparse := self.sparse_zeros and is_sparse(x) and not self.listed:
            holed = holed_rows(locate_gaps(x))[0]  # Each of a few is a dense tile of its own.
        stays_sparse = self.listed or (stays_sparse and len(holed) <= x.shape[0] // _HOLED_ROWS + 1)
        given = [x, block.aux["weights"]] if "weights" in block.aux else [x]
        height = max(self.room // self.depth, 1)
        if stays_sparse:
            cells = height if len(self.sizes) > 1 else self.room
            cuts = np.searchsorted(x.indptr, np.arange(cells, x.indptr[-1], cells)).tolist()
            cuts += [*holed.tolist(), *(holed + 1).tolist()]
        else:
            cuts, cells = [], min(max(_CACHED_CELLS, _DENSE_ROWS * width), self.room)
            height = min(height, max(cells // width, 1))
        for start, stop in pairwise(sorted({*cuts, *range(0, x.shape[0], height), x.shape[0]})):
            arrays = [row_range(array, start, stop) for array in given]
            if self.listed:
                tile = self._listed(*arrays)
            elif stays_sparse and start not in holed:
                tile = self._non_zeros(arrays[0])
            else:
                tile = self._values(arrays, block.index[start:stop] if block.transposed else None)
            if self.clip:
                tile = replace(tile, b=tile.a * self.clip[0].clip(tile.t, self.clip[1]))
            if self.ceiling < np.inf:
                tile = tile.capped(self.ceiling - self.headroom, self.ceiling)
            yield slice(start, stop), tile

    def _listed(self, b: Rows, a: Rows | None = None) -> Cells:
        weights = np.ones(len(b.data)) if a is None else np.asarray(a.data, np.float64)
        sums = np.asarray(b.data if weights.all() else np.where(weights, b.data, 0), np.float64)
        if len(self.sizes) == 1:
            return Cells(b, weights, sums, self.sizes, plain=a is None)
        positions = np.arange(len(sums), dtype=b.indptr.dtype)  # A column for each cell.
        return Cells(
            csr(sums, positions, b.indptr, len(positions)), weights, sums, self.sizes, b.indices
        )

    def _non_zeros(self, x: Rows) -> Cells:
        weights = np.ones(x.shape[1]) if self.feature_weights is None else self.feature_weights
        a = weights[x.indices]
        return Cells(x, a, np.where(a, a * x.data, 0), self.sizes, zeros=weights)

    def _values(self, arrays: list[Rows], features: Array | None) -> Cells:
        x, weights = dense(arrays[0]), dense(as_rows(arrays[1])) if len(arrays) > 1 else None
        if self.feature_weights is not None:
            column_weights = (
                self.feature_weights if features is None else self.feature_weights[features, None]
            )
            weights = (
                np.broadcast_to(column_weights, x.shape)
                if weights is None
                else weights * column_weights
            )
        if weights is None and not np.isnan(x.max(initial=0)):
            b = np.ascontiguousarray(x, np.float64)
            return Cells(b, np.ones(b.shape), b, self.sizes, plain=True)
        a, b = weighed(x, weights)
        return Cells(b, a, b, self.sizes)
