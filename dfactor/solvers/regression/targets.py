"""Which values of Y a loss can use.

The squared loss takes negative values. One or two whole ones, such as -1 or -999, are codes for
gaps, and are refused. Without an intercept, so are any that are all whole: they are no noise.
"""

from dataclasses import dataclass, replace

import numpy as np

from dfactor.engine import Block, CellError
from dfactor.ops.arrays import Array, Rows, dense, is_sparse
from dfactor.ops.cells import first_cell
from dfactor.ops.divergence import SQUARED, Divergence
from dfactor.solvers.screening import Screened, screen

_CODES = 2


class TargetError(CellError):
    """A cell of Y, not of X, that the method cannot use."""


@dataclass(frozen=True)
class Negatives:
    count: int
    whole: bool
    levels: Array
    """Some of the distinct values."""
    lowest: float
    row: int
    column: int
    targets: Array
    """Those that have any."""

    def __add__(self, other: "Negatives") -> "Negatives":
        lower = min(
            self, other, key=lambda negative: (negative.lowest, negative.row, negative.column)
        )
        count, whole = self.count + other.count, self.whole and other.whole
        targets = np.union1d(self.targets, other.targets)
        levels = np.union1d(self.levels, other.levels)[: _CODES + 1]
        return replace(lower, count=count, whole=whole, levels=levels, targets=targets)

    def require_noise(self, *, signed: bool) -> None:
        if self.whole and not (signed and len(self.levels) > _CODES):
            cause = (
                f"Negative values in data, such as {self.lowest:.6g}. If it marks a gap, use NaN"
            )
            raise TargetError(cause, self.row, self.column)


def screen_targets(block: Block, loss: Divergence) -> tuple[Array, Rows | None, Negatives | None]:
    """The energy of each row, then the mask of the gaps and the negative values, if any."""
    y = block.x
    try:
        screened, negatives = _screen(block, signed=loss == SQUARED)
        bounded = loss.outside(np.array([0.0, 2.0])).any()  # Else the screen has seen to it.
        if bounded and (cell := _first_outside(y, loss)):
            raise block.error(f"{loss.domain}, not {y[cell]:.6g}", *cell)
    except CellError as error:
        raise TargetError(error.cause, error.row, error.column) from None
    return screened.energy, None if screened.survey.gaps is None else y != y, negatives


def _screen(block: Block, signed: bool) -> tuple[Screened, Negatives | None]:
    try:
        return screen(block, non_negative=True, keep_empty=True), None
    except CellError:
        if not signed:
            raise
    screened = screen(block, keep_empty=True)
    values = block.x.data if is_sparse(block.x) else block.x
    below = values[values < 0]
    lowest, whole = below.min(), bool((below == np.round(below)).all())
    at = block.error("", *(first_cell(block.x, lambda v: v == lowest) or (0, 0)))
    levels = np.unique(below if whole else lowest)[: _CODES + 1]
    by_target = np.flatnonzero((block.x < 0).sum(axis=int(block.transposed)))
    targets = block.index[by_target] if block.transposed else by_target
    return screened, Negatives(len(below), whole, levels, float(lowest), at.row, at.column, targets)


def _first_outside(y: Rows, loss: Divergence) -> tuple[int, int] | None:
    if is_sparse(y) and loss.outside(np.zeros(1)).any():
        rows = np.flatnonzero(np.diff(y.indptr) < y.shape[1])[:1]
        if len(rows):
            return int(rows[0]), int(loss.outside(dense(y[rows])).argmax())
    return first_cell(y, loss.outside)
