"""NMF of data with few gaps or none under the squared loss.

The default solver converges on the sample that the first pass drew, and a few passes over all the
data finish the job.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from dfactor.engine import Block, Blocks
from dfactor.ops.arrays import Array, join, tiles
from dfactor.ops.cells import observed_energy
from dfactor.ops.products import tile_height
from dfactor.ops.sampling import Sample
from dfactor.solvers.loop import Outcome, Stop, iterate
from dfactor.solvers.nmf import outer
from dfactor.solvers.nmf.first_pass import FirstPass
from dfactor.solvers.nmf.hals import Descent, Query, descend
from dfactor.solvers.nmf.multiplicative import multiplicative
from dfactor.solvers.nmf.objective import Factor, GramSums, SquaredObjective
from dfactor.solvers.nmf.problem import NMFProblem, NMFResult
from dfactor.solvers.nmf.sample import SampleProblem

SAMPLE_ITERATIONS = 500
_MISFIT_ROWS = 500
_START_DAMPING = 0.01


def begin(data: Blocks, problem: NMFProblem) -> FirstPass:
    require_room(data, problem)
    if problem.solver == "mu":
        data.require_state(problem.components * data.dtype.itemsize * problem.restarts)
        data.announce("mu", "1, then one an iteration; more if the first finds many gaps")
    else:
        data.announce("hals", "1, then mostly 3 to 10; more if the first finds many gaps")
    return FirstPass.of(data, problem)


def solve(first: FirstPass, problem: NMFProblem) -> NMFResult:
    data, unit = first.data, first.unit
    penalty = problem.penalty.transposed() if data.transposed else problem.penalty
    objective = SquaredObjective(
        first.energy, penalty.in_units(first.energy, first.shape), problem.sizes
    )
    outcome = _descend(first, problem, objective)
    factor, totals, factors = outcome.model.best, outcome.model.totals, []
    if problem.sizes:
        others = (vectors.T for vectors in outer.margins(factor.h, problem.sizes))
        factors = [_long_rows(data, factor, objective) * unit, *others]
    if data.transposed:
        factor, totals = _long_factor(data, factor, objective)
        objective = replace(objective, penalty=objective.penalty.transposed())
    else:
        factor = replace(factor, h=np.where(first.present, factor.h, np.nan))
    terms = objective.terms_for_w(replace(factor, h=np.nan_to_num(factor.h)))
    return NMFResult(
        factor.h,
        factor.lengths * unit,
        totals * unit,
        replace(terms, linear=terms.linear * unit),
        [loss * unit**2 for loss in outcome.losses],
        float(np.sqrt(outcome.model.error) * unit),
        outcome.converged,
        first.shape[data.transposed],
        first.has_gaps,
        factors=tuple(factors),
    )


def rough_fit(first: FirstPass, problem: NMFProblem) -> tuple[Factor, Array]:
    """A start for another solver, whatever the gaps: the factor of the blocks' columns, with zeros
    for those that have no value, and the totals of the other factor."""
    objective = SquaredObjective(first.energy, sizes=problem.sizes)
    objective = replace(objective, damping=_START_DAMPING * first.survey.share + objective.damping)
    descent = _descend(first, problem, objective).model
    h = np.where(first.present, descent.best.h, 0)
    return Factor(h, descent.best.lengths * first.unit), descent.totals * first.unit


def require_room(data: Blocks, problem: NMFProblem) -> None:
    k, (n, p) = problem.components, data.shape
    data.require(
        16 * k * p * problem.restarts, "the components", "Ask for fewer, or fewer restarts"
    )
    if data.transposed:
        data.require(2 * k * n, "a quarter of the components", "Ask for fewer")


def _descend(first: FirstPass, problem: NMFProblem, objective: SquaredObjective) -> Outcome[Any]:
    data, sample, given = first.data, first.sample, problem.given_h
    stop = Stop(problem.tol, problem.max_iter, noise=1e-14 * first.energy)

    def report(loss: float) -> None:
        data.report(loss * first.unit**2)

    small = SampleProblem(sample.x, sample.weights, objective)
    if given is None:
        starts = small.starts(str(problem.init), problem.components, problem.restarts, problem.seed)
    else:
        starts = [Factor.of(given)]

    if problem.solver == "mu":
        # A zero would stay zero for ever.
        rows = [start.h + 0.1 * start.h.mean(axis=0) + 0.01 * start.h.mean() for start in starts]
        steps = multiplicative(data, objective, rows if given is None else [given / first.unit])
        return iterate(steps, stop, report)

    if given is None:
        starts = [small.eased(start) for start in starts]
    if not sample.threshold:  # The sample is all the data.
        outcomes = [small.search(start, replace(stop, patience=3), report) for start in starts]
        return min(outcomes, key=lambda outcome: outcome.losses[-1])
    if given is None:
        rough = Stop(problem.tol or 1e-4, SAMPLE_ITERATIONS, stop.noise, patience=3)
        fits = [small.search(start, rough).model for start in starts]
        descents = [Descent(fit.best, objective, fit.dtype) for fit in fits]
    else:
        descents = [Descent(starts[0], objective, data.dtype)]
    passes = descend(descents, _FullData(data, sample, descents, problem.seed).evaluate)
    return iterate(passes, stop, report)


class _FullData:
    """Passes over all rows. The first also looks for structure that the sample missed."""

    def __init__(self, data: Blocks, sample: Sample, descents: list[Descent], seed: int) -> None:
        self._data, self._sample, self._descents, self._seed = data, sample, descents, seed
        self._searching = True

    def evaluate(self, queries: list[Query]) -> list[GramSums]:
        while self._searching:
            size = min(_MISFIT_ROWS, self._sample.size)
            sums, misfits = self._data.reduce(
                "misfits", _sums_and_misfits, queries, size, self._seed
            )
            if not self._reseed(misfits):
                return list(sums)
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
        reseeded = both.search(swapped, stop).model
        if (
            both.holed
            and reseeded.loss
            > (1 - 10 * stop.tol) * iterate(both.steps(first.best), stop).losses[-1]
        ):
            return False
        self._descents.append(Descent(reseeded.best, first.objective, reseeded.dtype))
        return True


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
    rows = data.collect("long factor", _exact_rows, query, last=True)
    w = np.full((data.shape[0], len(factor.h)), np.nan)
    w[rows[:, 0].astype(np.intp)] = rows[:, 1:]
    return w


def _exact_rows(block: Block, query: Query) -> Array:
    height, rows = tile_height(block.x), [np.zeros((0, len(query.gram)))]
    rows += [query.solve(tile, exact=True)[0] for tile in tiles(block.x, height)]
    return np.column_stack([block.index, np.concatenate(rows)])
