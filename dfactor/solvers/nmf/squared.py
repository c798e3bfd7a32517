"""NMF of data with few gaps or none under the squared loss, from the first pass to the last.

The first pass checks the data and draws a sample. The default solver converges on that, and a
few passes over all the data finish the job.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from dfactor.engine import Block, Blocks, one_blas_thread
from dfactor.ops.arrays import Array, join, tiles
from dfactor.ops.cells import observed_energy
from dfactor.ops.products import tile_height
from dfactor.ops.sampling import Sample
from dfactor.solvers.loop import Outcome, Stop, iterate
from dfactor.solvers.nmf.hals import Descent, Query, descend
from dfactor.solvers.nmf.multiplicative import multiplicative
from dfactor.solvers.nmf.objective import Factor, GramSums, SquaredObjective
from dfactor.solvers.nmf.sample import SampleProblem
from dfactor.solvers.screening import GapError, Survey, are_few, clean, clean_blocks, screen

_SAMPLE_ROWS = 4000
_ROWS_PER_COMPONENT = 100
_SAMPLE_CELLS = 2**20
_SLICES_PER_COMPONENT = 10
SAMPLE_ITERATIONS = 500
_MISFIT_ROWS = 500
_START_DAMPING = 0.01


@dataclass(frozen=True)
class NMFProblem:
    components: int
    solver: Literal["hals", "mu"] = "hals"
    init: Literal["nndsvd", "random"] | Array = "nndsvd"
    """Or the H to start from."""
    restarts: int = 1
    l1_w: float = 0.0
    """In units of a typical row's length; `l1_h` likewise of a column's."""
    l1_h: float = 0.0
    l2: float = 0.0
    tol: float = 1e-4
    max_iter: int = 200
    seed: int = 0
    overlap: float = 0.0
    sizes: tuple[int, ...] = ()
    """For a tensor, of the modes that the columns flatten."""
    as_start: bool = False
    """Take any number of gaps, and return the factor of the blocks' columns as it is."""


@dataclass(frozen=True)
class Solution:
    """In the data's units, with samples as rows whichever way the passes ran."""

    factor: Factor
    """Features that were left out are NaN in H."""
    totals: Array
    """The column sums of W."""
    objective: SquaredObjective
    losses: list[float]
    error: float
    converged: bool
    samples: int
    gaps: bool = False
    long: Array | None = None
    """For a tensor: W, with NaN in the rows that were left out."""


def solve(data: Blocks, problem: NMFProblem) -> Solution:
    k, p = problem.components, data.shape[1]
    require_room(data, problem)
    if data.transposed:
        problem = replace(problem, l1_w=problem.l1_h, l1_h=problem.l1_w)
    wanted = None
    if problem.sizes:  # Each slice says much more about factors that are so short.
        wanted = int(np.clip(_SAMPLE_CELLS // p, _SLICES_PER_COMPONENT * k, _SAMPLE_ROWS))
    if problem.solver == "mu":
        data.require_state(k * data.dtype.itemsize * problem.restarts)
    passes = "1, then one an iteration" if problem.solver == "mu" else "1, then mostly 3 to 10"
    data.announce(problem.solver, f"{passes}; more if the first finds many gaps")
    survey, sample = surveyed(data, wanted, k, problem.seed)
    if not problem.as_start:
        require_few_gaps(survey, problem)
    rows, columns = survey.rows, int(survey.present.sum())
    unit = working_unit(survey.energy / rows / columns)
    energy = survey.energy / unit**2
    l1_w, l1_h = problem.l1_w * np.sqrt(energy / rows), problem.l1_h * np.sqrt(energy / columns)
    objective = SquaredObjective(
        energy, float(l1_w), float(l1_h), problem.l2, problem.overlap, problem.sizes
    )
    if problem.as_start:
        objective = replace(objective, damping=_START_DAMPING * survey.share + objective.damping)
    # In a tensor, a column without values is gaps like any others: its factors are shared.
    present = survey.present | bool(problem.sizes)
    data, sample = cleaned(data, sample, survey, present)
    if unit != 1:
        data, sample = in_unit(data, sample, unit)

    stop = Stop(problem.tol, problem.max_iter, noise=1e-14 * energy)
    with one_blas_thread():
        outcome = _descend(data, sample, problem, objective, stop, unit)
    factor, totals = outcome.model.best, outcome.model.totals
    long = (
        _long_rows(data, factor, objective) * unit
        if problem.sizes and not problem.as_start
        else None
    )
    if data.transposed and not problem.as_start:
        factor, totals = _long_factor(data, factor, objective)
        objective = replace(objective, l1_w=objective.l1_h, l1_h=objective.l1_w)
    else:
        factor = replace(factor, h=np.where(present, factor.h, np.nan))
    return Solution(
        replace(factor, lengths=factor.lengths * unit),
        totals * unit,
        replace(objective, l1_w=objective.l1_w * unit, l1_h=objective.l1_h * unit),
        [loss * unit**2 for loss in outcome.losses],
        float(np.sqrt(outcome.model.error) * unit),
        outcome.converged,
        columns if data.transposed else rows,
        bool(survey.scattered or (present != survey.present).any()),
        long,
    )


def require_room(data: Blocks, problem: NMFProblem) -> None:
    k, (n, p) = problem.components, data.shape
    data.require(
        16 * k * p * problem.restarts, "the components", "Ask for fewer, or fewer restarts"
    )
    if data.transposed:
        data.require(2 * k * n, "a quarter of the components", "Ask for fewer")


def surveyed(data: Blocks, rows: int | None, k: int, seed: int) -> tuple[Survey, Sample]:
    """The first pass: refuse what is negative, and draw about `rows` rows, with their gaps."""
    survey, sample = data.reduce("sample", _first_pass, _sample_size(data, k, rows), seed)
    survey.require_values()
    if not survey.energy:
        raise ValueError("Every value of the data is zero, so it has no components")
    return survey, sample


def require_few_gaps(survey: Survey, problem: NMFProblem) -> None:
    few = survey.few_gaps(problem.components) and not (problem.solver == "mu" and survey.scattered)
    if problem.sizes and survey.gaps is not None:
        by_cell, axes = survey.gaps.reshape(problem.sizes) / survey.rows, range(len(problem.sizes))
        slices = [by_cell.mean(tuple(a for a in axes if a != axis)).max() for axis in axes]
        worst = max(*slices, survey.most_gaps / survey.width)
        few = are_few(by_cell.mean(), worst, problem.components, survey.width)
    if not few:
        raise GapError("The data has too many gaps for this solver", 0, 0)


def cleaned(data: Blocks, sample: Sample, survey: Survey, present: Array) -> tuple[Blocks, Sample]:
    """Without the empty rows, and with zeros in the columns that are not `present`."""
    drop = survey.empty_rows > 0
    x = clean(Block(0, (sample.x,)), present, drop).x
    return clean_blocks(data, present, drop), replace(sample, x=x)


def in_unit(data: Blocks, sample: Sample, unit: float) -> tuple[Blocks, Sample]:
    return data.with_step(partial(_rescaled, unit=unit)), replace(sample, x=sample.x / unit)


def working_unit(mean_square: float) -> float:
    """A power of two to divide the data by, where its size would strain float32."""
    exponent = round(np.log2(mean_square) / 2)
    return 2.0**exponent if abs(exponent) > 12 else 1.0


def _descend(
    data: Blocks,
    sample: Sample,
    problem: NMFProblem,
    objective: SquaredObjective,
    stop: Stop,
    unit: float,
) -> Outcome[Any]:
    def report(loss: float) -> None:
        data.report(loss * unit**2)

    small = SampleProblem(sample.x, sample.weights, objective)
    if isinstance(problem.init, str):
        starts = small.starts(problem.init, problem.components, problem.restarts, problem.seed)
    else:
        starts = [Factor.of(np.nan_to_num(problem.init))]

    if problem.solver == "mu":
        # A zero would stay zero for ever.
        rows = [start.h + 0.1 * start.h.mean(axis=0) + 0.01 * start.h.mean() for start in starts]
        given = rows if isinstance(problem.init, str) else [np.nan_to_num(problem.init) / unit]
        return iterate(multiplicative(data, objective, given), stop, report)

    if isinstance(problem.init, str):
        starts = [small.eased(start) for start in starts]
    stop = replace(stop, patience=3)
    if not sample.threshold:  # The sample is all the data.
        outcomes = [small.search(start, stop, report) for start in starts]
        return min(outcomes, key=lambda outcome: outcome.losses[-1])
    if isinstance(problem.init, str):
        rough = Stop(problem.tol or 1e-4, SAMPLE_ITERATIONS, stop.noise, patience=3)
        found = [small.search(start, rough).model for start in starts]
        descents = [Descent(each.best, objective, each.dtype) for each in found]
    else:
        descents = [Descent(starts[0], objective, data.dtype)]
    steps = descend(descents, _FullData(data, sample, descents, problem.seed).evaluate)
    return iterate(steps, replace(stop, patience=1), report)


class _FullData:
    """Passes over all rows. The first also looks for structure that the sample missed."""

    def __init__(self, data: Blocks, sample: Sample, descents: list[Descent], seed: int) -> None:
        self._data, self._sample, self._descents, self._seed = data, sample, descents, seed
        self._searching = True

    def evaluate(self, queries: list[Query]) -> list[GramSums]:
        while self._searching:
            size = min(_MISFIT_ROWS, self._sample.size)
            found, misfits = self._data.reduce(
                "misfits", _sums_and_misfits, queries, size, self._seed
            )
            if not self._reseed(misfits):
                return list(found)
            queries = [descent.ask() for descent in self._descents]
        return list(self._data.reduce("hals", block_sums, queries))

    def _reseed(self, misfits: Sample) -> bool:
        """Add a start that also covers the rows fitted worst, if they are worth a component."""
        self._searching, first = False, self._descents[0]
        # Either sample alone stands for all the data, so together each has half the weight.
        # A row that was certain to be a misfit is counted once, there, and in full.
        certain = misfits.weights == 1
        again = np.isin(self._sample.index, misfits.index[certain])
        weights = np.concatenate([self._sample.weights * ~again, misfits.weights + certain]) / 2
        both = SampleProblem(join([self._sample.x, misfits.x]), weights, first.objective)
        swapped = both.swap(first.best, first.dtype, least=1.0)
        if swapped is None:
            return False
        stop = Stop(1e-4, SAMPLE_ITERATIONS, patience=3)
        found = both.search(swapped, stop).model
        if (
            both.holed
            and found.loss > (1 - 10 * stop.tol) * iterate(both.steps(first.best), stop).losses[-1]
        ):
            return False
        self._descents.append(Descent(found.best, first.objective, found.dtype))
        return True


def _sample_size(data: Blocks, k: int, wanted: int | None = None) -> int:
    wanted = wanted or max(_SAMPLE_ROWS, _ROWS_PER_COMPONENT * k)
    if data.shape[0] <= 1.5 * wanted:
        wanted = data.shape[0]
    while not data.fits(2 * wanted * data.row_bytes) and wanted > 2 * k:
        wanted //= 2
    return wanted


def _first_pass(block: Block, size: int, seed: int) -> tuple[Survey, Sample]:
    screened = screen(block, non_negative=True)
    mass = np.zeros(block.x.shape[0])  # A row of no mass is never drawn.
    mass[np.searchsorted(block.index, screened.block.index)] = screened.energy
    return screened.survey, Sample.draw(block.x, block.index, mass, size, seed)


def _rescaled(block: Block, unit: float) -> Block:
    return block.with_x(block.x / unit)


def block_sums(block: Block, queries: list[Query]) -> tuple[GramSums, ...]:
    return tuple(query.sums(block.x) for query in queries)


def _sums_and_misfits(
    block: Block, queries: list[Query], size: int, seed: int
) -> tuple[tuple[GramSums, ...], Sample]:
    fits: list[Array] = [np.zeros(0)]
    first = queries[0].sums(block.x, fits=fits)
    misfit = np.maximum(observed_energy(block.x) - np.concatenate(fits), 0)
    return (first, *block_sums(block, queries[1:])), Sample.draw(
        block.x, block.index, misfit, size, seed + 1
    )


def _long_factor(data: Blocks, factor: Factor, objective: SquaredObjective) -> tuple[Factor, Array]:
    """On the transpose, the components are the long factor: one more pass solves for them."""
    w = _long_rows(data, factor, objective)
    lengths = np.sqrt(np.nansum(w**2, axis=0))
    return Factor(w.T / np.where(lengths, lengths, 1)[:, None], lengths), factor.h.sum(1) * lengths


def _long_rows(data: Blocks, factor: Factor, objective: SquaredObjective) -> Array:
    """One pass: the best W for this H, with NaN in the rows that were left out."""
    query = Query.of(factor, objective, data.dtype, 0)
    found = data.collect("long factor", _exact_rows, query, last=True)
    w = np.full((data.shape[0], len(factor.h)), np.nan)
    w[found[:, 0].astype(np.intp)] = found[:, 1:]
    return w


def _exact_rows(block: Block, query: Query) -> Array:
    height, found = tile_height(block.x), [np.zeros((0, len(query.gram)))]
    found += [query.solve(tile, exact=True)[0] for tile in tiles(block.x, height)]
    return np.column_stack([block.index, np.concatenate(found)])
