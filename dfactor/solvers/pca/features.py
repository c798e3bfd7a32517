"""Blocks of whole features, each of which can centre and scale itself."""

from dataclasses import dataclass

import numpy as np

from dfactor.engine import Block
from dfactor.ops.arrays import Array, Rows, dense, is_sparse, scale_rows, with_values
from dfactor.ops.cells import row_energy
from dfactor.ops.gaps import fill_gaps, gap_rows, locate_gaps
from dfactor.ops.moments import rough_mean
from dfactor.ops.rounding import real_squares
from dfactor.solvers.pca.problem import PCAProblem
from dfactor.solvers.screening import Survey, screen


@dataclass(frozen=True)
class Features:
    """Those that hold a value. ``block.x - rest`` is scaled and centred, with 0 in each gap."""

    block: Block
    rest: Array
    """What is left of the centring, which would make sparse data dense."""
    gaps: Rows | None
    survey: Survey
    mean: Array
    scale: Array
    squares: Array
    """Of each feature, as it is centred and scaled."""
    energy: Array
    """The same without the centring: what the data's own rounding is relative to."""
    counts: Array

    @classmethod
    def of(cls, block: Block, problem: PCAProblem) -> "Features":
        screened = screen(block)
        kept, raw = screened.block, screened.block.x
        x, gaps, n = raw, None, raw.shape[1]
        counts = np.full(raw.shape[0], n)
        if screened.survey.gaps is not None:
            x = block.select(np.isin(block.index, kept.index)).x
            gaps = locate_gaps(x)
            counts -= np.diff(gaps.indptr)
            x = fill_gaps(x, gaps, (raw.sum(axis=1, dtype=np.float64) / counts)[gap_rows(gaps)])
        shifted, shift = _shift_rows(x)
        rest = shifted.sum(axis=1, dtype=np.float64) / n
        squares = row_energy(shifted)[0] - n * rest**2
        squares = real_squares(squares, shift + rest, counts, raw.dtype)
        scale = problem.scale(squares, counts)
        x, squares = (shifted, squares) if problem.center else (raw, screened.energy)
        factor = problem.factor(scale, kept.index)
        # A feature that is exactly constant is zero already.
        if (flat := (squares == 0) & (factor > 0)).any() and row_energy(x[flat])[0].any():
            factor = factor * ~flat
        return cls(
            kept.with_x(scale_rows(x, factor) if (factor != 1).any() else x),
            rest * factor * problem.center,
            gaps,
            screened.survey,
            (shift + rest) * problem.center,
            scale,
            squares * factor**2,
            screened.energy * (squares > 0) * factor**2,
            counts,
        )

    def table(self, block: Block, values: Array) -> Array:
        """For each feature of `block`: its mean, its scale and its `values`, or else NaN."""
        out = np.full((block.x.shape[0], 2 + values.shape[1]), np.nan)
        out[self.block.index - block.start] = np.column_stack([self.mean, self.scale, values])
        return out


def _shift_rows(x: Rows) -> tuple[Rows, Array]:
    """`x` less a rough mean of each row (of each full row, if sparse), and those means."""
    if not x.shape[0]:
        return x, np.zeros(0)
    shift = rough_mean(dense(x[:, :: max(x.shape[1] // 32, 1)]).T)
    if not is_sparse(x):
        return x - shift[:, None], shift.astype(np.float64)
    stored = np.diff(x.indptr)
    shift *= stored == x.shape[1]
    return with_values(x, x.data - np.repeat(shift, stored)), shift.astype(np.float64)
