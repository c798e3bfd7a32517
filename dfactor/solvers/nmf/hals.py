"""Alternating non-negative least squares, with H extrapolated (after Ang and Gillis, 2019).

An iteration is one pass: each block solves its rows of W afresh and returns W'X and W'W. The
driver updates H and takes the loss from the same sums. No W is kept between passes; on a
sample, `KeptScores` keeps it where solving afresh would be dear.

A row with gaps is solved from its other cells, and then enters the sums with W H in its gaps. That
bounds the loss from above, as in EM, and costs nothing where there is no gap.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add
from typing import Any, TypeVar

import numpy as np

from dfactor.engine import spread
from dfactor.engine.partition import merge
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
from dfactor.ops.products import tile_height, times, times_panels, to_panels, transposed_times
from dfactor.solvers.loop import momentum_after
from dfactor.solvers.nmf import outer
from dfactor.solvers.nmf.objective import Factor, GramSums, SquaredObjective

T = TypeVar("T")

W_SWEEPS = 10
PIVOTS = 0
"""In place of a number of sweeps: solve exactly."""
_MOST_W_SWEEPS = 40
_FEWEST_H_SWEEPS, _MOST_H_SWEEPS = 2, 10
# A larger H is updated a slab of columns at a time, on threads, and is kept in the data's type.
_SLAB_CELLS = 2**17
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
        self,
        x: Rows,
        scale: Array | None = None,
        start: Array | None = None,
        *,
        exact: bool = False,
    ) -> tuple[Array, Rows, Array, Array]:
        """For rows that were multiplied by `scale`: W, X with W H in its gaps, X H', and the sum
        of squares of what each row was filled with."""
        cross, filled = self._cross(x), np.zeros(x.shape[0])
        if not np.isnan(cross[:, 0].sum()):
            return self._complete(self._rhs(cross, scale), start, exact), x, cross, filled
        gaps = locate_gaps(x)
        holed, row_gaps = holed_rows(gaps)
        observed = fill_gaps(x, gaps, 0)
        cross[holed] = times(observed if len(holed) == len(cross) else observed[holed], self.ht)
        rhs = self._rhs(cross, scale)
        w, lost = self._complete(rhs, start, exact), gap_grams(row_gaps, self.ht)
        kept = grams.packed(self.gram) - lost * grams.packed(1 - self.damping * np.eye(w.shape[1]))
        rhs, start = rhs[holed].astype(np.float64), (w if start is None else start)[holed]
        if exact:
            w[holed] = grams.solve_each(kept, rhs)
        else:
            sweeps = _GAP_SWEEPS * max(self.sweeps or 4 * _MOST_W_SWEEPS, W_SWEEPS)
            w[holed] = grams.sweep_each(kept, rhs, start, sweeps, _GAP_TOL)
        values = sampled_product(gaps, w, self.ht).astype(x.dtype)
        cross[holed] += grams.times_each(lost, w[holed].astype(np.float64))
        filled = np.bincount(gap_rows(gaps), values.astype(np.float64) ** 2, len(w))
        return w, fill_gaps(x, gaps, values), cross, filled

    def _cross(self, x: Rows) -> Array:
        return times_panels(x, self.panels, len(self.gram)) if is_sparse(x) else times(x, self.ht)

    @cached_property
    def panels(self) -> Array:
        return to_panels(self.ht)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "panels"}

    def _rhs(self, cross: Array, scale: Array | None) -> Array:
        if not self.l1:
            return cross
        l1 = self.l1 if scale is None else (self.l1 * scale).astype(cross.dtype)[:, None]
        return np.asarray(cross - l1)

    def _complete(self, rhs: Array, start: Array | None, exact: bool) -> Array:
        if exact:
            return nnls.exact(self.gram, rhs)
        if self.sweeps == PIVOTS:
            return nnls.pivoted(self.gram, rhs, self.inverse).astype(rhs.dtype, copy=False)
        if start is None:
            return nnls.approximate(self.gram, rhs, self.sweeps, self.inverse)
        return nnls.sweep(self.gram, rhs, start, self.sweeps)

    def sums(
        self,
        x: Rows,
        scale: Array | None = None,
        start: Array | None = None,
        scores: Array | None = None,
        fits: list[Array] | None = None,
    ) -> GramSums:
        """`scores` gets W. `fits` collects, for each row, how far W H lowers its squared error."""
        k, p = self.ht.shape[::-1]
        parts, height = [], tile_height(x)
        for number, tile in enumerate(tiles(x, height)):
            tile = tile if is_sparse(tile) else tile.astype(self.ht.dtype, copy=False)
            rows = slice(number * height, (number + 1) * height)
            tile_scale, tile_start = (None if a is None else a[rows] for a in (scale, start))
            w, tile, cross, filled = self.solve(tile, tile_scale, tile_start)
            if scores is not None:
                scores[rows] = w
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

    def __init__(
        self, start: Factor, objective: SquaredObjective, dtype: Any, sweeps: int = W_SWEEPS
    ) -> None:
        self.best, self.loss, self.error = start, np.inf, np.inf
        self.totals = np.zeros(len(start.h))
        self.objective, self.dtype = objective, np.dtype(dtype)
        self.sweeps, self.h_sweeps = sweeps, _MOST_H_SWEEPS
        self.momentum, self.norms = 0.0, np.ones(len(start.h))
        """Of the trial; and what the rows of the best H were divided by."""
        self._trial, self._streak = start, 0

    def balance(self, work: float) -> None:
        """Let the sweeps on H cost less than the rows, which take so many multiply-adds."""
        sweeps = work / (2 * self.best.h.size * len(self.best.h))
        self.h_sweeps = int(np.clip(sweeps, _FEWEST_H_SWEEPS, _MOST_H_SWEEPS))

    def ask(self) -> Query:
        return Query.of(self._trial, self.objective, self.dtype, self.sweeps)

    def loss_at_trial(self, sums: GramSums) -> float:
        h = self._trial.h
        return self.objective.squared_error(sums, h) / 2 + self.objective.cost(sums, h)

    def tell(self, sums: GramSums) -> bool:
        """Update H. False if the trial overshot, and so said nothing about convergence."""
        h, h_gram, inner = self._improved(sums)
        error = self.objective.error_of(sums, h_gram, inner)
        loss = error / 2 + self.objective.cost(sums, h)
        if loss > self.loss:
            overshot, self._trial, self._streak, self.momentum = self._streak > 1, self.best, 0, 0.0
            rounding = np.finfo(self.dtype).eps * self.objective.energy
            if not overshot and loss - self.loss > rounding and self.sweeps != PIVOTS:
                # W was not solved well enough.
                self.sweeps = 2 * self.sweeps if self.sweeps < _MOST_W_SWEEPS else PIVOTS
                return False
            return not overshot

        self.momentum, self._streak = momentum_after(self._streak, lag=2), self._streak + 1
        self.norms, self.error, self.loss = np.sqrt(h_gram.diagonal()), error, loss
        self.totals = sums.total * self.norms * (sums.lengths > 0)
        self._move_to(h, sums.lengths * self.norms)
        if self.dtype == np.float32 and loss < _FLOAT32_LOSS * self.objective.energy:
            self.dtype, self.loss = np.dtype(np.float64), np.inf
            return False
        return True

    def _improved(self, sums: GramSums) -> tuple[Array, Array, float]:
        """The next H, H H', and the inner product of H with W'X."""
        gram, l1 = self.objective.problem_for_h(sums)
        if sizes := self.objective.sizes:
            h = outer.improved(gram, sums.cross, self._trial.h, sizes)
            return h, h @ h.T, float(np.vdot(h, sums.cross))
        start, cross = self._trial.h.T, sums.cross.T
        ht = np.empty(start.shape, self.dtype if start.size > _SLAB_CELLS else np.float64)

        def improve(rows: slice) -> tuple[Array, float]:
            rhs = np.subtract(cross[rows], l1, dtype=self.dtype, order="C")
            ht[rows] = nnls.sweep(gram, rhs, start[rows], self.h_sweeps)
            part = ht[rows]
            return (part.T @ part).astype(np.float64), float(np.vecdot(part, cross[rows]).sum())

        h_gram, inner = merge(*_by_slab(improve, ht))
        return ht.T, h_gram, inner

    def _move_to(self, h: Array, lengths: Array) -> None:
        """Take on `h`, with rows of unit length, and put the trial beyond it."""
        ht, before, dead = h.T, self.best.h.T, np.flatnonzero(lengths == 0)
        ahead, scale = np.empty_like(ht), divide(1.0, self.norms).astype(ht.dtype)

        def move(rows: slice) -> Array:
            now, out = ht[rows], ahead[rows]
            now *= scale
            if len(dead):  # A later W may yet find a use for it.
                now[:, dead] = self._trial.h.T[rows, dead]
            np.subtract(now, before[rows], out=out)
            out *= self.momentum
            out += now
            return np.asarray(np.einsum("ij,ij->j", np.maximum(out, 0, out=out), out))

        squares = sum(_by_slab(move, ht))
        if sizes := self.objective.sizes:
            ahead = Factor.of(outer.nearest(ahead.T, sizes)).h.T
        else:
            ahead *= divide(1.0, np.sqrt(squares)).astype(ht.dtype)
        self.best, self._trial = Factor(h, lengths), Factor(ahead.T, lengths)


def _by_slab(function: Callable[[slice], T], rows: Array) -> list[T]:
    height = max(_SLAB_CELLS // rows.shape[1], 1)
    return spread(function, [slice(i, i + height) for i in range(0, len(rows), height)])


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
