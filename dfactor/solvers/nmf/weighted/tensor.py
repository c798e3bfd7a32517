"""The first pass: check the cells, and measure what scales the start and the penalties."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from dfactor.engine import Block, Blocks
from dfactor.ops.arrays import Array
from dfactor.ops.divergence import Divergence
from dfactor.solvers.nmf.weighted.cells import Cells
from dfactor.solvers.nmf.weighted.layout import CellLayout
from dfactor.solvers.screening import are_few


@dataclass(frozen=True, eq=False)
class Tensor:
    data: Blocks
    layout: CellLayout
    divergence: Divergence
    rows: int
    """Those that have a cell."""
    present: tuple[Array, ...]
    """For each mode after the first, which indices have a cell."""
    cells: int
    weight: float
    """sum a"""
    weight_squares: float
    total: float
    """sum b"""
    energy: float
    """sum a t^2"""
    gaps: bool
    """Whether a cell is missing, outside the slices that are wholly so."""
    emptiest: float
    """The largest share of any slice's cells that is missing."""
    zero: tuple[Array, ...]
    """For each mode after the first, the indices whose every cell is 0."""
    share: float = 1.0
    """If these rows stand for more: their share of those, and so of the other modes' ridge."""

    @classmethod
    def of(
        cls, data: Blocks, layout: CellLayout, divergence: Divergence, *, clip: bool = False
    ) -> "Tensor":
        layout = replace(within_memory(layout, data), clip=(divergence, 0.0) if clip else None)
        sums, fewest, *margins = data.reduce("survey", _survey, layout, divergence)
        rows, cells, weight, squares, total, energy = map(float, sums)
        if not cells:
            raise ValueError("Every value of the data is NaN, or has no weight")
        if total <= 0:
            raise ValueError("Every value of the data is zero, so it has no components")
        if not np.isfinite(energy):
            raise ValueError("The data has values too large to square in float64")
        present = tuple(counts > 0 for counts, _ in margins)
        zero = tuple((counts > 0) & (mass == 0) for counts, mass in margins)
        shape = [rows, *(int(mask.sum()) for mask in present)]
        least = [min(fewest), *(counts[counts > 0].min() for counts, _ in margins)]
        gaps, emptiest = cells < prod(shape), 1 - min(np.multiply(least, shape)) / prod(shape)
        layout = replace(layout, clip=(divergence, total / weight) if clip else None)
        measures = int(cells), weight, squares, total, energy
        return cls(data, layout, divergence, int(rows), present, *measures, gaps, emptiest, zero)

    @property
    def shape(self) -> tuple[int, ...]:
        """Counting only the indices that have a cell."""
        return self.rows, *(int(mask.sum()) for mask in self.present)

    @property
    def density(self) -> float:
        return self.cells / prod(self.shape)

    def few_gaps(self, rank: int) -> bool:
        side = min(self.shape) if len(self.shape) == 2 else prod(self.shape[1:])
        return not self.gaps or are_few(1 - self.density, self.emptiest, rank, side)

    @property
    def mean(self) -> float:
        """M, kept far enough below the loss's ceiling that any start is inside its domain."""
        return min(self.total / self.weight, (1 - 1e-6) * self.divergence.ceiling)

    def centre(self, rank: int) -> float:
        return float((self.mean / rank) ** (1 / len(self.shape)))


def within_memory(layout: CellLayout, data: Blocks) -> CellLayout:
    while layout.room > 2**12 and not data.fits(64 * layout.room):
        layout = replace(layout, room=layout.room // 2)
    return layout


def check(block: Block, rows: slice, cells: Cells, divergence: Divergence | None) -> None:
    """Refuse the first bad weight, infinity, or value outside the domain of `divergence`."""

    def refuse(bad: Array, cause: str, values: Array) -> None:
        if bad.any():
            at = int(bad.argmax())
            i, j = cells.position(at)
            raise block.error(cause.format(f"{values.flat[at]:.6g}"), rows.start + i, j)

    a = cells.a
    refuse((a < 0) | np.isinf(a), "weights must be finite and not negative, unlike {}", a)
    refuse(np.isinf(cells.b), "The data contains infinity", a)
    if divergence is not None:
        refuse(cells.t < 0, "Negative values in data, such as {}", cells.t)
        refuse(divergence.outside(cells.t) & (a > 0), divergence.domain + ", not {}", cells.t)


def _survey(block: Block, layout: CellLayout, divergence: Divergence) -> tuple[Any, ...]:
    """The totals; the fewest cells of any row; and each other index's cells and sum of |b|."""
    sums, margins = np.zeros(6), [np.zeros((2, size)) for size in layout.sizes]
    fewest = np.inf
    for rows, cells in layout.tiles(block):
        check(block, rows, cells, None if layout.clip else divergence)
        a, height = cells.a, rows.stop - rows.start
        seen = (a > 0).astype(np.float64)
        if cells.zeros is None:
            by_row = cells.margin(seen, 0)
            sums[:4] += np.count_nonzero(by_row), by_row.sum(), a.sum(), np.vdot(a, a)
        else:
            a = cells.zeros
            by_row = np.full(height, np.count_nonzero(a))
            sums[:4] += height * np.array([1, np.count_nonzero(a), a.sum(), a @ a])
        sums[4:] += cells.b.sum(), np.vdot(cells.b, cells.t)
        fewest = min([fewest, *np.sort(by_row[by_row > 0])[:1]])
        for mode, (counts, mass) in enumerate(margins, 1):
            mass += cells.margin(abs(cells.b), mode)
            if cells.zeros is None:
                counts += cells.margin(seen, mode)
            else:
                counts += height * np.bincount(cells.codes[mode - 1], a > 0)
    return sums, [fewest], *margins
