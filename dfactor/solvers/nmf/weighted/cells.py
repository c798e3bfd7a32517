"""A tile of weighted cells, and sums over those cells by the index of any mode."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from math import prod
from typing import TypeAlias

import numpy as np

from dfactor.ops import weighing
from dfactor.ops.arrays import Array, Rows, csr, is_sparse, with_values
from dfactor.ops.gaps import sampled_product
from dfactor.ops.products import times, transposed_times
from dfactor.ops.sampling import mix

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
    plain: bool = False
    """Whether every `a` is known to be 1."""

    @cached_property
    def t(self) -> Array:
        return self.b if self.plain else weighing.targets(self.a, self.b)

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
            y = sampled_product(self.pattern, factors[0], design)
        else:
            y = factors[0] @ design.T
        if not self.plain:
            weighing.make_harmless(self.a, y)
        return y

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
        zeros = self.zeros
        if self.plain and not is_sparse(self.pattern):
            zeros = np.ones(self.a.shape[1])
        if zeros is None:
            return self.total(self.a, factors, mode)
        if mode == 0:
            return np.tile(zeros @ self._product(factors, skip=0), (len(factors[0]), 1))
        return self._grouped(np.outer(zeros, factors[0].sum(0)), factors, mode, np.asarray)

    def margin(self, values: Array, mode: int) -> Array:
        """For each index of `mode`, the sum of its cells' `values`."""
        matrix = with_values(self.pattern, values) if is_sparse(self.pattern) else values
        matrix = matrix.T if mode else matrix
        sums: Array = matrix @ np.ones(matrix.shape[1])
        return sums if mode == 0 else np.bincount(self.codes[mode - 1], sums, self.sizes[mode - 1])

    def only(self, chosen: Array) -> "Cells":
        kept = chosen.astype(np.float64)
        return replace(self, a=self.a * kept, b=np.multiply(self.b, kept, out=kept), plain=False)

    def capped(self, most: float, ceiling: float) -> "Cells":
        """With the targets from `most` up to the `ceiling` at `most`."""
        return replace(
            self, b=np.where(self.t <= ceiling, np.minimum(self.b, most * self.a), self.b)
        )

    def among(self, known: Sequence[Array]) -> "Cells":
        """Without the cells whose index in some mode after the first is not `known`."""
        if all(mask.all() for mask in known):
            return self
        kept = np.all([mask[at] for mask, at in zip(known, self.codes, strict=True)], axis=0)
        chosen = kept[self.pattern.indices] if is_sparse(self.pattern) else kept
        a, b = (np.where(chosen, array, 0) for array in (self.a, self.b))
        zeros = None if self.zeros is None else self.zeros * kept
        return replace(self, a=a, b=b, zeros=zeros, plain=False)

    def rows(self, mask: Array) -> "Cells":
        if not is_sparse(self.pattern):
            return replace(self, pattern=(b := self.b[mask]), a=self.a[mask], b=b)
        chosen = np.repeat(mask, np.diff(self.pattern.indptr))
        return replace(self, pattern=self.pattern[mask], a=self.a[chosen], b=self.b[chosen])

    def held_out(self, rows: Array, seed: int) -> Array:
        """A tenth of the cells, by their position in the tensor alone."""
        if is_sparse(self.pattern):
            indptr = self.pattern.indptr
            flat = self.pattern.indices if self.columns is None else self.columns
        else:
            indptr, flat = np.arange(len(rows) + 1) * prod(self.sizes), np.arange(prod(self.sizes))
        return weighing.drawn(mix(rows, seed + 1), indptr, flat, _HELD_OUT).reshape(self.a.shape)

    def position(self, at: int) -> tuple[int, int]:
        """The row and flattened column of ``a.flat[at]``."""
        if not is_sparse(self.pattern):
            return divmod(at, int(self.a.shape[1]))
        flat = self.pattern.indices if self.columns is None else self.columns
        return int(np.searchsorted(self.pattern.indptr, at, "right")) - 1, int(flat[at])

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
    rows = (factor.take(at, axis=0) for factor, at in zip(factors, codes, strict=True))
    return np.asarray(reduce(np.multiply, rows))


def predict(factors: Factors, codes: Sequence[Array]) -> Array:
    """y at the cells that have the index ``codes[m]`` in each mode m."""
    y = np.empty(len(codes[0]))
    for start in range(0, len(y), _CACHED_CELLS):
        part = slice(start, start + _CACHED_CELLS)
        y[part] = predict_terms(factors, [code[part] for code in codes]).sum(axis=1)
    return y
