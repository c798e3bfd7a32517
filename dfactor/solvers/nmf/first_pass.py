"""The first pass of every fit of nearly complete data: it checks the cells, counts the gaps, and
draws a sample of the rows."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dfactor.engine import Block, Blocks
from dfactor.ops.arrays import Array
from dfactor.ops.sampling import Sample
from dfactor.solvers.nmf.problem import NMFProblem
from dfactor.solvers.screening import Survey, are_few, clean, clean_blocks, screen

_SAMPLE_ROWS = 4000
_ROWS_PER_COMPONENT = 100
_SAMPLE_CELLS = 2**20
_SLICES_PER_COMPONENT = 10


@dataclass(frozen=True)
class FirstPass:
    data: Blocks
    """Without the empty rows, with zeros in the columns that are not `present`, and divided by
    `unit`. So is the sample."""
    sample: Sample
    survey: Survey
    present: Array
    unit: float
    """A power of two, which is 1 unless the size of the data would strain float32."""

    @classmethod
    def of(cls, data: Blocks, problem: NMFProblem, rows: int = _SAMPLE_ROWS) -> "FirstPass":
        """The sample has about that many `rows`, or more for a high rank."""
        survey, sample = data.reduce(
            "sample", _draw, _sample_size(data, problem, rows), problem.seed
        )
        survey.require_values()
        if not survey.energy:
            raise ValueError("Every value of the data is zero, so it has no components")
        # In a tensor, a column without values is gaps like any others: its factors are shared.
        present, drop = survey.present | bool(problem.sizes), survey.empty_rows > 0
        data, x = clean_blocks(data, present, drop), clean(Block(0, sample.x), present, drop).x
        exponent = round(np.log2(survey.energy / survey.rows / survey.present.sum()) / 2)
        if (unit := 2.0**exponent if abs(exponent) > 12 else 1.0) != 1:
            data, x = data.with_step(partial(_divided, unit=unit)), x / unit
        return cls(data, replace(sample, x=x), survey, present, unit)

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


def _draw(block: Block, size: int, seed: int) -> tuple[Survey, Sample]:
    screened = screen(block, non_negative=True)
    mass = np.zeros(block.x.shape[0])  # A row of no mass is never drawn.
    mass[np.searchsorted(block.index, screened.block.index)] = screened.energy
    return screened.survey, Sample.draw(block.x, block.index, mass, size, seed)


def _divided(block: Block, unit: float) -> Block:
    return block.with_x(block.x / unit)
