"""A block as tiles of weighted cells, and sums over those cells by the index of any mode."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import pairwise
from math import prod
from typing import TypeAlias

import numpy as np

from dfactor.engine import Block
from dfactor.ops.arrays import (
    Array,
    Rows,
    as_rows,
    csr,
    dense,
    divide,
    is_sparse,
    row_range,
    with_values,
)
from dfactor.ops.divergence import Divergence
from dfactor.ops.jit import kernel
from dfactor.ops.products import times, transposed_times
from dfactor.ops.sampling import uniform

Factors: TypeAlias = Sequence[Array]
"""One for each mode, size x rank. The first has only the rows of the tile."""

_CACHED_CELLS = 2**16
_DENSE_ROWS = 128
_HELD_OUT = 0.1


@dataclass(frozen=True, eq=False)
class Cells:
    """Some rows of the unfolded tensor. `a` and `b` have an entry for each cell of `pattern`."""

    pattern: Rows
    a: Array
    b: Array
    """0 wherever `a` is."""
    sizes: tuple[int, ...]
    """Of the modes after the first."""
    columns: Array | None = None
    """If the pattern has its own columns, the flattened index of each."""
    zeros: Array | None = None
    """If the cells that are not stored are observed zeros, the weight of each column."""

    @cached_property
    def t(self) -> Array:
        return divide(self.b, self.a)

    @cached_property
    def codes(self) -> tuple[Array, ...]:
        """Each column's index in each mode after the first."""
        flat = np.arange(self.pattern.shape[1]) if self.columns is None else self.columns
        return np.unravel_index(flat, self.sizes)

    def predictions(self, factors: Factors) -> Array:
        """y. Where a is 0 it is a number that every loss can take."""
        design = self._product(factors, skip=0)
        if is_sparse(self.pattern):
            y = np.empty(len(self.a))
            w, h = np.ascontiguousarray(factors[0]), np.ascontiguousarray(design)
            _sampled_product(self.pattern.indptr, self.pattern.indices, w, h, y)
        else:
            y = factors[0] @ design.T
        return y if self.whole else np.where(self.a > 0, y, 0.5)

    def total(
        self,
        values: Array,
        factors: Factors,
        mode: int,
        lift: Callable[[Array], Array] = np.asarray,
    ) -> Array:
        """For each index of `mode`, the sum over its cells of ``values * lift(h)``.

        h is the product of the cell's rows in the other factors. `lift` must commute with that.
        """
        matrix = with_values(self.pattern, values) if is_sparse(self.pattern) else values
        if mode == 0:
            return times(matrix, lift(self._product(factors, skip=0)))
        return self._grouped(transposed_times(matrix, lift(factors[0])), factors, mode, lift)

    def total_weight(self, factors: Factors, mode: int) -> Array:
        """``total(a, ...)``, with the zeros that are not stored."""
        if self.zeros is None:
            return self.total(self.a, factors, mode)
        if mode == 0:
            return np.tile(self.zeros @ self._product(factors, skip=0), (len(factors[0]), 1))
        return self._grouped(np.outer(self.zeros, factors[0].sum(0)), factors, mode, np.asarray)

    def margin(self, values: Array, mode: int) -> Array:
        """For each index of `mode`, the sum of its cells' `values`."""
        matrix = with_values(self.pattern, values) if is_sparse(self.pattern) else values
        sums: Array = matrix.sum(axis=int(mode == 0))
        return sums if mode == 0 else np.bincount(self.codes[mode - 1], sums, self.sizes[mode - 1])

    def only(self, chosen: Array) -> "Cells":
        return replace(self, a=self.a * chosen, b=self.b * chosen)

    def held_out(self, rows: Array, seed: int) -> Array:
        """A tenth of the cells, by their position in the tensor alone."""
        keys = (uniform(seed + 1, rows) * 2.0**53).astype(np.uint64)
        if not is_sparse(self.pattern):
            keys, flat = np.repeat(keys, prod(self.sizes)), np.indices(self.a.shape)[1].ravel()
        else:
            keys = np.repeat(keys, np.diff(self.pattern.indptr))
            flat = self.pattern.indices if self.columns is None else self.columns
        keys += flat.astype(np.uint64)
        keys *= np.uint64(0x9E3779B97F4A7C15)
        keys ^= keys >> np.uint64(32)
        keys *= np.uint64(0xBF58476D1CE4E5B9)
        return (keys < np.uint64(_HELD_OUT * 2**64)).reshape(self.a.shape)

    def position(self, at: int) -> tuple[int, int]:
        """The row and flattened column of ``a.flat[at]``."""
        if not is_sparse(self.pattern):
            return divmod(at, self.a.shape[1])
        flat = self.pattern.indices if self.columns is None else self.columns
        return int(np.searchsorted(self.pattern.indptr, at, "right")) - 1, int(flat[at])

    @cached_property
    def whole(self) -> bool:
        return bool(self.a.all())

    def _product(self, factors: Factors, skip: int) -> Array:
        if len(self.sizes) == 1:
            return factors[1]
        modes = [mode for mode in range(1, len(factors)) if mode != skip]
        return predict_terms([factors[m] for m in modes], [self.codes[m - 1] for m in modes])

    def _grouped(
        self, by_column: Array, factors: Factors, mode: int, lift: Callable[[Array], Array]
    ) -> Array:
        if len(self.sizes) == 1:
            return by_column
        count, size = len(by_column), self.sizes[mode - 1]
        members = csr(np.ones(count), self.codes[mode - 1].copy(), np.arange(count + 1), size)
        return np.asarray(members.T @ (by_column * lift(self._product(factors, skip=mode))))


@dataclass(frozen=True, eq=False)
class Layout:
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
    room: int = 2**20
    """The most numbers in any one working array."""
    depth: int = 1
    """How many numbers are summed for each row or column."""

    def tiles(self, block: Block) -> Iterator[tuple[slice, Cells]]:
        x, width = block.x, prod(self.sizes)
        stays_sparse = self.listed or (self.sparse_zeros and is_sparse(x))
        height = max(self.room // self.depth, 1)
        if stays_sparse:
            cells = height if len(self.sizes) > 1 else self.room
            cuts = np.searchsorted(x.indptr, np.arange(cells, x.indptr[-1], cells)).tolist()
        else:
            cuts, cells = [], min(max(_CACHED_CELLS, _DENSE_ROWS * width), self.room)
            height = min(height, max(cells // width, 1))
        for start, stop in pairwise(sorted({*cuts, *range(0, x.shape[0], height), x.shape[0]})):
            arrays = [row_range(array, start, stop) for array in block.arrays]
            if self.listed:
                tile = self._listed(*arrays)
            elif stays_sparse:
                tile = self._non_zeros(arrays[0])
            else:
                tile = self._values(arrays, block.index[start:stop] if block.transposed else None)
            if self.clip:
                tile = replace(tile, b=tile.a * self.clip[0].clip(tile.t, self.clip[1]))
            yield slice(start, stop), tile

    def _listed(self, b: Rows, a: Rows) -> Cells:
        weights = np.asarray(a.data, np.float64)
        sums = np.asarray(b.data if weights.all() else np.where(weights, b.data, 0), np.float64)
        if len(self.sizes) == 1:
            return Cells(b, weights, sums, self.sizes)
        own = np.arange(len(sums), dtype=b.indptr.dtype)  # A column for each cell.
        return Cells(csr(sums, own, b.indptr, len(own)), weights, sums, self.sizes, b.indices)

    def _non_zeros(self, x: Rows) -> Cells:
        weights = np.ones(x.shape[1]) if self.feature_weights is None else self.feature_weights
        a = weights[x.indices]
        return Cells(x, a, np.where(a, a * x.data, 0), self.sizes, zeros=weights)

    def _values(self, arrays: list[Rows], features: Array | None) -> Cells:
        b = np.array(dense(arrays[0]), np.float64, order="C")
        a = (b == b).astype(np.float64)
        if len(arrays) > 1:
            weights = dense(as_rows(arrays[1]))
            a = np.where((a > 0) & (weights == weights), weights, np.float64(0))
        if self.feature_weights is not None:
            a *= self.feature_weights if features is None else self.feature_weights[features, None]
        b = np.where(a > 0, b, 0)
        if len(arrays) > 1 or self.feature_weights is not None:
            b *= np.where(np.isinf(a), 0, a)  # An infinite weight is for the survey to refuse.
        return Cells(b, a, b, self.sizes)


def predict_terms(factors: Factors, codes: Sequence[Array]) -> Array:
    """What each component adds to the cells with these indices."""
    rows = (factor.take(own, axis=0) for factor, own in zip(factors, codes, strict=True))
    return np.asarray(reduce(np.multiply, rows))


def predict(factors: Factors, codes: Sequence[Array]) -> Array:
    """y at the cells that have the index ``codes[m]`` in each mode m."""
    y = np.empty(len(codes[0]))
    for start in range(0, len(y), _CACHED_CELLS):
        part = slice(start, start + _CACHED_CELLS)
        y[part] = predict_terms(factors, [own[part] for own in codes]).sum(axis=1)
    return y


@kernel
def _sampled_product(indptr: Array, indices: Array, w: Array, h: Array, out: Array) -> None:
    for i in range(len(w)):
        for s in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            j, total = np.uint64(indices[s]), 0.0
            for r in range(w.shape[1]):
                total += w[i, r] * h[j, r]
            out[s] = total
