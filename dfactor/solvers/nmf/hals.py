"""Alternating non-negative least squares, with H extrapolated (after Ang and Gillis, 2019).

An iteration is one pass: each block solves its rows of W afresh and returns W'X and W'W. The
driver updates H and takes the loss from the same sums. No W is kept between passes.

A row with gaps is solved from its other cells, and then enters the sums with W H in its gaps. That
bounds the loss from above, as in EM, and costs nothing where there is no gap.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from dfactor.ops import grams, nnls
from dfactor.ops.arrays import Array, Rows, divide, is_sparse, tiles
from dfactor.ops.gaps import (
    fill_gaps,
    gap_grams,
    gap_rows,
    holed_rows,
    locate_gaps,
    sampled_product,
)
from dfactor.ops.products import tile_height, times, transposed_times
from dfactor.solvers.loop import momentum_after
from dfactor.solvers.nmf import outer
from dfactor.solvers.nmf.objective import Factor, GramSums, SquaredObjective

_W_SWEEPS = 10
_MOST_W_SWEEPS = 200
_H_SWEEPS = 10
# A row with gaps starts further from its solution.
_GAP_SWEEPS, _GAP_TOL = 5, 1e-6
# Below this share of the data's energy, float32 sums cannot tell one loss from the next.
_FLOAT32_LOSS = 1e-4


@dataclass(frozen=True)
class Query:
    """The problem that every row of W solves."""

    ht: Array
    gram: Array
    inverse: Array
    l1: float
    sweeps: int
    damping: float

    @classmethod
    def of(cls, factor: Factor, objective: SquaredObjective, dtype: Any, sweeps: int) -> "Query":
        gram = objective.gram_for_w(factor)
        ht = np.ascontiguousarray(factor.h.T, dtype)
        return cls(
            ht, gram, nnls.start_inverse(gram, dtype), objective.l1_w, sweeps, objective.damping
        )

    def solve(
        self, x: Rows, scale: Array | None = None, *, exact: bool = False
    ) -> tuple[Array, Rows, Array, Array]:
        """For rows that were multiplied by `scale`: W, X with W H in its gaps, X H', and the sum
        of squares of what each row was filled with."""
        cross, filled = times(x, self.ht), np.zeros(x.shape[0])
        if not np.isnan(cross[:, 0].sum()):
            return self._complete(self._rhs(cross, scale), exact), x, cross, filled
        gaps = locate_gaps(x)
        holed, row_gaps = holed_rows(gaps)
        observed = fill_gaps(x, gaps, 0)
        cross[holed] = times(observed if len(holed) == len(cross) else observed[holed], self.ht)
        rhs = self._rhs(cross, scale)
        w, lost = self._complete(rhs, exact), gap_grams(row_gaps, self.ht)
        kept = grams.packed(self.gram) - lost * grams.packed(1 - self.damping * np.eye(w.shape[1]))
        rhs, start = rhs[holed].astype(np.float64), w[holed]
        if exact:
            w[holed] = grams.solve_each(kept, rhs)
        else:
            w[holed] = grams.sweep_each(kept, rhs, start, _GAP_SWEEPS * self.sweeps, _GAP_TOL)
        values = sampled_product(gaps, w, self.ht).astype(x.dtype)
        cross[holed] += grams.times_each(lost, w[holed].astype(np.float64))
        filled = np.bincount(gap_rows(gaps), values.astype(np.float64) ** 2, len(w))
        return w, fill_gaps(x, gaps, values), cross, filled

    def _rhs(self, cross: Array, scale: Array | None) -> Array:
        if not self.l1:
            return cross
        l1 = self.l1 if scale is None else (self.l1 * scale).astype(cross.dtype)[:, None]
        return np.asarray(cross - l1)

    def _complete(self, rhs: Array, exact: bool) -> Array:
        if exact:
            return nnls.exact(self.gram, rhs)
        return nnls.approximate(self.gram, rhs, self.sweeps, self.inverse)

    def sums(
        self, x: Rows, scale: Array | None = None, fits: list[Array] | None = None
    ) -> GramSums:
        """`fits` collects, for each row, how far W H lowers its squared error."""
        k, p = self.ht.shape[::-1]
        parts, height = [], tile_height(x)
        for number, tile in enumerate(tiles(x, height)):
            tile = tile if is_sparse(tile) else tile.astype(self.ht.dtype, copy=False)
            tile_scale = None if scale is None else scale[number * height : (number + 1) * height]
            w, tile, cross, filled = self.solve(tile, tile_scale)
            total = (np.ones(len(w)) if tile_scale is None else tile_scale).astype(w.dtype) @ w
            gram = (w.T @ w).astype(np.float64)
            products = transposed_times(tile, w).T
            parts.append(GramSums(products, gram, total.astype(np.float64), float(filled.sum())))
            parts = [reduce(add, parts)]
            if fits is not None:
                gain = np.einsum("ij,ij->i", w, 2 * cross - w @ self.gram.astype(w.dtype))
                fits.append(gain - filled)
        return parts[0] if parts else GramSums(np.zeros((k, p)), np.zeros((k, k)), np.zeros(k))


class Descent:
    """One start on its way down. It asks for the sums at a trial point, and is told them."""

    def __init__(self, start: Factor, objective: SquaredObjective, dtype: Any) -> None:
        self.best, self.loss, self.error = start, np.inf, np.inf
        self.totals = np.zeros(len(start.h))
        self.objective, self.dtype = objective, np.dtype(dtype)
        self._trial, self._streak, self._sweeps = start, 0, _W_SWEEPS

    def ask(self) -> Query:
        return Query.of(self._trial, self.objective, self.dtype, self._sweeps)

    def tell(self, sums: GramSums) -> bool:
        """Update H. False if the trial overshot, and so said nothing about convergence."""
        gram, l1 = self.objective.problem_for_h(sums)
        if sizes := self.objective.sizes:
            h = outer.improved(gram, sums.cross, self._trial.h, sizes)
        else:
            h = nnls.sweep(gram, sums.cross.T - l1, self._trial.h.T, _H_SWEEPS).T
        error = self.objective.squared_error(sums, h)
        loss = error / 2 + self.objective.cost(sums, h)
        if loss > self.loss:
            overshot, self._trial, self._streak = self._streak > 1, self.best, 0
            rounding = np.finfo(self.dtype).eps * self.objective.energy
            if not overshot and loss - self.loss > rounding and self._sweeps < _MOST_W_SWEEPS:
                # W was not solved well enough.
                self._sweeps *= 2
                return False
            return not overshot

        factor, self.error = Factor.of(h, lengths := sums.lengths), error
        self.totals = sums.total * divide(factor.lengths, lengths)
        if not factor.lengths.all():
            dead = factor.lengths == 0
            factor.h[dead] = self._trial.h[dead]  # A later W may yet find a use for it.
        momentum, self._streak = momentum_after(self._streak, lag=2), self._streak + 1
        ahead = np.maximum(factor.h + momentum * (factor.h - self.best.h), 0)
        self._trial = Factor(Factor.of(outer.nearest(ahead, sizes)).h, factor.lengths)
        self.best, self.loss = factor, loss
        if self.dtype == np.float32 and loss < _FLOAT32_LOSS * self.objective.energy:
            self.dtype, self.loss = np.dtype(np.float64), np.inf
            return False
        return True


def descend(
    descents: Sequence[Descent], evaluate: Callable[[list[Query]], Sequence[GramSums]]
) -> Iterator[tuple[Descent, float]]:
    """Move all the starts with shared passes, yielding the best after each iteration."""
    while True:
        evaluated = evaluate([descent.ask() for descent in descents])
        moved = [descent.tell(sums) for descent, sums in zip(descents, evaluated, strict=True)]
        losses = [descent.loss for descent in descents]
        leader = int(np.argmin(losses))
        if moved[leader] and np.isfinite(losses).all():
            yield descents[leader], losses[leader]
