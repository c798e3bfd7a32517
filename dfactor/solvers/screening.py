"""Checks for NaN, infinity and sign as part of a pass, and the rule for what is left out.

A row or column that is wholly NaN is left out. Any other NaN is a scattered gap.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from dfactor.engine import Block, Blocks, CellError
from dfactor.ops.arrays import Array, is_sparse, with_values
from dfactor.ops.cells import first_cell, row_energy, split_gaps
from dfactor.ops.moments import Moments, probe

_FEW, _VERY_FEW = 0.12, 0.002
# For each of a row's scores. With fewer cells than that, fewer gaps are enough to overfit.
_CELLS_TO_SPARE = 6
_NOWHERE = np.iinfo(np.int64).max


class GapError(CellError):
    """Scattered gaps, met by a method that needs complete data."""


@dataclass(frozen=True)
class Survey:
    width: int
    rows: int
    """Those that hold a value."""
    empty_rows: int
    energy: float
    """The sum of squares."""
    gaps: Array | None = None
    """The NaN of each column, outside the empty rows."""
    first_gap: Array | None = None
    transposed: bool = False
    most_gaps: int = 0
    """In any one row that holds a value."""

    def __add__(self, other: "Survey") -> "Survey":
        gaps, first = (self.gaps, self.first_gap) if other.gaps is None else (None, None)
        if other.gaps is not None and other.first_gap is not None:
            gaps = other.gaps + (0 if self.gaps is None else self.gaps)
            earlier = _NOWHERE if self.first_gap is None else self.first_gap
            first = np.minimum(other.first_gap, earlier)
        return Survey(
            self.width,
            self.rows + other.rows,
            self.empty_rows + other.empty_rows,
            self.energy + other.energy,
            gaps,
            first,
            self.transposed,
            max(self.most_gaps, other.most_gaps),
        )

    @property
    def present(self) -> Array:
        """Which columns hold a value."""
        return np.ones(self.width, bool) if self.gaps is None else self.gaps < self.rows

    @property
    def scattered(self) -> int:
        return 0 if self.gaps is None else int(self.gaps[self.present].sum())

    @property
    def share(self) -> float:
        """Of the cells that are scattered gaps."""
        return self.scattered / max(self.rows * int(self.present.sum()), 1)

    def few_gaps(self, rank: int) -> bool:
        """Whether `are_few` says so of the scattered gaps."""
        if self.gaps is None or not self.scattered:
            return True
        columns = int(self.present.sum())
        in_a_row = (self.most_gaps - (self.width - columns)) / columns
        worst = max(in_a_row, self.gaps[self.present].max() / self.rows)
        return are_few(self.share, worst, rank, min(self.rows, columns))

    def require_values(self) -> None:
        if not self.rows:
            raise ValueError("Every value of the data is NaN")

    def require_complete(self, method: str) -> None:
        self.require_values()
        if self.scattered and self.first_gap is not None:
            column = int(np.where(self.present, self.first_gap, _NOWHERE).argmin())
            row = int(self.first_gap[column])
            raise GapError(
                f"{method} cannot use scattered gaps, and the data has {self.scattered} NaN "
                "outside the samples and features that are wholly NaN. Fill or drop them",
                *((column, row) if self.transposed else (row, column)),
            )

    def cleaned(self, data: Blocks) -> Blocks:
        """For the later passes: without its empty rows, and with zeros in its empty columns."""
        return clean_blocks(data, self.present, drop=self.empty_rows > 0)


@dataclass(frozen=True)
class Screened:
    block: Block
    """Without its empty rows, and with zeros for other NaN."""
    survey: Survey
    energy: Array
    """Of each row that is left."""


def are_few(share: float, worst: float, rank: int, side: int) -> bool:
    """Whether a fit of that rank can treat its data as complete, with no ridge against overfitting.

    `share` of the cells are gaps, and `worst` of the emptiest row or column. `side` is the length
    of the shorter of those.
    """
    spare = min(max(side - rank, 0) / rank / _CELLS_TO_SPARE, 1)
    return worst <= 0.5 and share <= max(_FEW * spare**2, _VERY_FEW)


def screen(block: Block, *, non_negative: bool = False, keep_empty: bool = False) -> Screened:
    """With `keep_empty`, a row that is wholly NaN stays, and its cells count as gaps."""
    (n, p), gaps, first, most = block.x.shape, None, None, 0
    energy, negatives = row_energy(block.x)
    if negatives and non_negative and (cell := first_cell(block.x, lambda v: v < 0)):
        raise block.error(f"Negative values in data, such as {block.x[cell]:.6g}", *cell)
    if not np.isfinite(energy).all():
        x, missing = split_gaps(block.x)
        energy = row_energy(x)[0]
        if not np.isfinite(energy).all():
            _refuse_infinity(block.with_x(x), energy)
        by_row = missing.sum(axis=1)
        kept = (by_row < p) | keep_empty
        most = int(by_row[kept].max(initial=0))
        block, energy = block.with_x(x).select(kept), energy[kept]
        missing = missing if kept.all() else missing[kept]
        if (counts := missing.sum(axis=0)).any():
            earliest = missing.tocsc().argmax(axis=0) if is_sparse(x) else missing.argmax(axis=0)
            gaps, first = counts, np.where(counts, block.index[earliest], _NOWHERE)
    rows = len(energy)
    survey = Survey(p, rows, n - rows, float(energy.sum()), gaps, first, block.transposed, most)
    return Screened(block, survey, energy)


def screened_moments(block: Block, *, full: bool) -> tuple[Block, Survey, Moments]:
    """As `screen` and then `Moments.of`, which mostly tell by themselves that all is finite."""
    x, (n, p) = block.x, block.x.shape
    if n and not is_sparse(x) and np.isfinite(probe(x)).all():
        with np.errstate(over="ignore", invalid="ignore"):
            moments = Moments.of(x, full=full)
            energy = float(moments.diagonal.sum() + n * moments.mean @ moments.mean)
        if np.isfinite(energy):
            return block, Survey(p, n, 0, energy, transposed=block.transposed), moments
    screened = screen(block)
    return screened.block, screened.survey, Moments.of(screened.block.x, full=full)


def clean_blocks(data: Blocks, present: Array, drop: bool) -> Blocks:
    """Through `clean`, unless that would change nothing."""
    if present.all() and not drop:
        return data
    return data.with_step(partial(clean, present=present, drop=drop))


def clean(block: Block, present: Array, drop: bool) -> Block:
    """With zeros in the columns that are not `present`; with `drop`, without the empty rows."""
    if drop:
        x = block.x
        gaps = with_values(x, np.isnan(x.data)) if is_sparse(x) else np.isnan(x)
        block = block.select(gaps.sum(axis=1) < x.shape[1])
    if present.all():
        return block
    x = block.x
    if is_sparse(x):
        return block.with_x(with_values(x, np.where(present[x.indices], x.data, 0)))
    return block.with_x(np.where(present, x, 0))


def _refuse_infinity(block: Block, energy: Array) -> None:
    if cell := first_cell(block.x, np.isinf):
        raise block.error("The data contains infinity", *cell)
    row = int(np.isinf(energy).argmax())
    column = int(abs(block.x[row : row + 1]).argmax())
    raise block.error("The data has values too large to square in float64", row, column)
