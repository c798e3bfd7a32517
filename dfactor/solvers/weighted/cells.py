"""A tile of weighted cells, and sums over those cells by the index of any mode."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from math import prod
from typing import TypeAlias

import numpy as np

from dfactor.ops.arrays import (
    Array,
    Rows,
    csr,
    divide,
    is_sparse,
    with_values,
)
from dfactor.ops.jit import kernel
from dfactor.ops.products import times, transposed_times
from dfactor.ops.sampling import uniform

Factors: TypeAlias = Sequence[Array]
"""One for each mode, size x rank. The first has only the rows of the tile."""

_CACHED_CELLS = 2**16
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

    @cached_property
    def has_cells(self) -> Array:
        """For each row."""
        return (self.margin(self.a, 0) > 0) | (self.zeros is not None)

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

    def among(self, known: Sequence[Array]) -> "Cells":
        """Without the cells whose index in some mode after the first is not `known`."""
        if all(mask.all() for mask in known):
            return self
        kept = np.all([mask[own] for mask, own in zip(known, self.codes, strict=True)], axis=0)
        chosen = kept[self.pattern.indices] if is_sparse(self.pattern) else kept
        a, b = (np.where(chosen, own, 0) for own in (self.a, self.b))
        return replace(self, a=a, b=b, zeros=None if self.zeros is None else self.zeros * kept)

    def rows(self, mask: Array) -> "Cells":
        if not is_sparse(self.pattern):
            return replace(self, pattern=self.pattern[mask], a=self.a[mask], b=self.b[mask])
        chosen = np.repeat(mask, np.diff(self.pattern.indptr))
        return replace(self, pattern=self.pattern[mask], a=self.a[chosen], b=self.b[chosen])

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
            return divmod(at, int(self.a.shape[1]))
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
