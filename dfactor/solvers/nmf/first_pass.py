"""The first pass of every fit of nearly complete data: it checks the cells, counts the gaps, and
draws two samples of the rows.

A solver finds its way on the small sample, and converges on the large one. What is then left for
the passes is the error of sampling, whose share of the loss is about components / rows.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dfactor.engine import Block, Blocks
from dfactor.ops.arrays import Array
from dfactor.ops.sampling import Sample
from dfactor.solvers.loop import Stop
from dfactor.solvers.nmf.problem import NMFProblem
from dfactor.solvers.screening import Survey, are_few, clean, clean_blocks, screen

_SAMPLE_ROWS = 4000
_ROWS_PER_COMPONENT = 100
_LARGE_SHARE, _LARGEST_SHARE = 0.1, 0.3
_LARGE_ROWS, _LARGE_ROWS_PER_COMPONENT = 30_000, 600
_LEAST_GROWTH = 2.5
_DEAREST_PASS = 10
_SAMPLE_CELLS = 2**20
_SLICES_PER_COMPONENT = 10


@dataclass(frozen=True)
class FirstPass:
    data: Blocks
    """Without the empty rows, with zeros in the columns that are not `present`, and divided by
    `unit`. So are the samples."""
    sample: Sample
    large: Sample | None
    """Unless the data is not much larger than it would be, or there is no room."""
    survey: Survey
    present: Array
    unit: float
    """A power of two, which is 1 unless the size of the data would strain float32."""

    @classmethod
    def of(cls, data: Blocks, problem: NMFProblem, rows: int = _SAMPLE_ROWS) -> "FirstPass":
        """The sample has about that many `rows`, or more for a high rank."""
        size = _sample_size(data, problem, rows)
        data.make_way(size * data.row_bytes * (size < data.shape[0]))
        share = large_share(data, problem, size)
        survey, sample, parts = data.reduce("sample", _draw, size, share, problem.seed)
        is_large = sample.threshold and sum(part.size for part in parts) > 1.4 * size
        large = sample.widened(parts, problem.seed) if is_large else None  # Most rows may be empty.
        del parts
        survey.require_values()
        if not survey.energy:
            raise ValueError("Every value of the data is zero, so it has no components")
        # In a tensor, a column without values is gaps like any others: its factors are shared.
        present, drop = survey.present | bool(problem.sizes), survey.empty_rows > 0
        data = clean_blocks(data, present, drop)
        exponent = round(np.log2(survey.energy / survey.rows / survey.present.sum()) / 2)
        if (unit := 2.0**exponent if abs(exponent) > 12 else 1.0) != 1:
            data = data.with_step(partial(_divided, unit=unit))

        def ready(drawn: Sample) -> Sample:
            x = clean(Block(0, drawn.x), present, drop=False).x
            return replace(drawn, x=x if unit == 1 else x / unit)

        return cls(data, ready(sample), large and ready(large), survey, present, unit)

    def on_passes(self, stop: Stop) -> Stop:
        return on_passes(stop, self.large.share) if self.large else stop

    @property
    def shape(self) -> tuple[int, int]:
        """Counting only the rows and columns that hold a value."""
        return self.survey.rows, int(self.survey.present.sum())

    @property
    def energy(self) -> float:
        return self.survey.energy / self.unit**2

    @property
    def has_gaps(self) -> bool:
        return bool(self.survey.scattered or (self.present != self.survey.present).any())

    def has_few_gaps(self, problem: NMFProblem) -> bool:
        survey = self.survey
        if not problem.sizes or survey.gaps is None:
            return survey.few_gaps(problem.components)
        by_cell, axes = survey.gaps.reshape(problem.sizes) / survey.rows, range(len(problem.sizes))
        slices = [by_cell.mean(tuple(a for a in axes if a != axis)).max() for axis in axes]
        worst = max(*slices, survey.most_gaps / survey.width)
        return are_few(by_cell.mean(), worst, problem.components, survey.width)


def _sample_size(data: Blocks, problem: NMFProblem, rows: int) -> int:
    k, (n, p) = problem.components, data.shape
    if problem.sizes:  # Each slice says much more about factors that are so short.
        wanted = int(np.clip(_SAMPLE_CELLS // p, _SLICES_PER_COMPONENT * k, rows))
    else:
        wanted = max(rows, _ROWS_PER_COMPONENT * k)
    if n <= 1.5 * wanted:
        wanted = n
    while not data.fits(2 * wanted * data.row_bytes) and wanted > 2 * k:
        wanted //= 2
    return wanted


def on_passes(stop: Stop, share: float) -> Stop:
    """A pass costs many iterations on that share of the rows, and must gain as much to go on."""
    return replace(stop, tol=stop.tol * min(1 / share, _DEAREST_PASS), patience=1)


def large_share(data: Blocks, problem: NMFProblem, small: int = _SAMPLE_ROWS) -> float:
    """Of the rows, for a sample to follow one of `small` rows; 0 if none is worth drawing."""
    n, least = data.shape[0], _LEAST_GROWTH * small
    if problem.solver != "auto" or problem.given_h is not None or least > _LARGEST_SHARE * n:
        return 0.0
    most = max(_LARGE_ROWS, _LARGE_ROWS_PER_COMPONENT * problem.components)
    wanted = max(min(_LARGE_SHARE * n, most), least)
    rows = data.room_on_driver(wanted * data.row_bytes) / data.row_bytes
    return rows / n if rows > 1.5 * small else 0.0


def _draw(block: Block, size: int, share: float, seed: int) -> tuple[Survey, Sample, list[Sample]]:
    screened = screen(block, non_negative=True)
    mass = np.zeros(block.x.shape[0])  # A row of no mass is never drawn.
    mass[np.searchsorted(block.index, screened.block.index)] = screened.energy
    rows = block.x, block.index, mass
    parts = [Sample.even(*rows, share, seed)] if share else []
    return screened.survey, Sample.draw(*rows, size, seed), parts


def _divided(block: Block, unit: float) -> Block:
    return block.with_x(block.x / unit)
