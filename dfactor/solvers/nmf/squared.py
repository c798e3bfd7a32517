"""NMF of data with few gaps or none under the squared loss.

The default solver converges on the samples that the first pass drew. A pass or two over all the
data then finish the job, and check that it is done.
"""

from collections.abc import Iterator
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
from dfactor.solvers.nmf.hals import PIVOTS, W_SWEEPS, Descent, Query, descend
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
        data.announce("hals", "1, then mostly 2 to 6; more if the first finds many gaps")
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

    sketch = None
    if given is None:
        starts = [small.eased(start) for start in starts]
        sketch = small.sketch(problem.components, problem.seed)
    if not sample.threshold:  # The sample is all the data.
        stop = replace(stop, patience=3)
        outcomes = [small.search(start, stop, report, sketch) for start in starts]
        return min(outcomes, key=lambda outcome: outcome.losses[-1])
    if given is None:
        rough = on_sample(stop)
        fits = [small.search(start, rough, sketch=sketch).model for start in starts]
        if first.large:
            large = SampleProblem(first.large.x, first.large.weights, objective)
            fits = [refined(large, fit.best, rough) for fit in fits]
        descents = [onward(fit, small, first, first.on_passes(stop)) for fit in fits]
    else:
        descents = [Descent(starts[0], objective, data.dtype)]
    stop = first.on_passes(stop)
    return iterate(_FullData(first, descents, problem.seed, stop).steps(), stop, report)


def on_sample(stop: Stop) -> Stop:
    return Stop(stop.tol or 1e-4, SAMPLE_ITERATIONS, stop.noise, patience=3)


def refined(large: SampleProblem, start: Factor, stop: Stop) -> Descent:
    return iterate(large.steps(start, near=True), replace(stop, tol=2 * stop.tol, patience=2)).model


def onward(fit: Descent, small: SampleProblem, first: FirstPass, stop: Stop) -> Descent:
    """A descent over all the rows, from a fit to some of them."""
    sweeps = small.sweeps_for(fit.best, stop.tol / 2) if stop.tol else W_SWEEPS
    descent = Descent(fit.best, replace(fit.objective, energy=first.energy), fit.dtype, sweeps)
    descent.balance(small.work(len(fit.best.h)) * first.survey.rows / len(small.scale))
    return descent


class _FullData:
    """Passes over all rows. The first also looks for structure that the sample missed."""

    def __init__(self, first: FirstPass, descents: list[Descent], seed: int, stop: Stop) -> None:
        self._first, self._descents, self._seed, self._stop = first, descents, seed, stop
        self._searching, self._before = True, np.inf

    def steps(self) -> Iterator[tuple[Descent, float]]:
        """From a large sample's fit, one pass can tell by itself that another would gain little:
        W would gain about as much as H just has."""
        for descent, loss in descend(self._descents, self._evaluate):
            yield descent, loss
            if self._stop.tol and 2 * (self._before - loss) <= self._stop.tol * loss:
                return
            self._before = np.inf

    def _evaluate(self, queries: list[Query]) -> list[GramSums]:
        first, checks = self._first, self._searching and self._first.large is not None
        if self._searching:
            size, self._searching = min(_MISFIT_ROWS, first.sample.size), False
            sums, misfits = first.data.reduce(
                "misfits", _sums_and_misfits, queries, size, self._seed
            )
            if rival := self._reseeded(misfits):
                (its,) = first.data.reduce("hals", block_sums, [rival.ask()])
                if rival.loss_at_trial(its) < self._descents[0].loss_at_trial(sums[0]):
                    self._descents[0], sums = rival, (its, *sums[1:])
        else:
            sums = first.data.reduce("hals", block_sums, queries)
        if checks:
            self._before = min(map(Descent.loss_at_trial, self._descents, sums))
        return list(sums)

    def _reseeded(self, misfits: Sample) -> Descent | None:
        """A start that also covers the rows fitted worst, if they are worth a component."""
        first, fit = self._first, self._descents[0]
        both = _with_misfits(first.sample, misfits, fit.objective)
        swapped = both.swap(fit.best, fit.dtype, least=1.0)
        if swapped is None:
            return None
        stop = Stop(1e-4, SAMPLE_ITERATIONS, patience=3)
        reseeded, judge = both.search(swapped, stop).model, both
        if first.large:
            judge = _with_misfits(first.large, misfits, fit.objective)
            reseeded = refined(judge, reseeded.best, stop)
        if first.large or both.holed:
            kept = (
                refined(judge, fit.best, stop)
                if first.large
                else iterate(both.steps(fit.best), stop).model
            )
            if reseeded.loss > (1 - 10 * stop.tol) * kept.loss:
                return None
        return onward(reseeded, both, first, self._stop)


def _with_misfits(sample: Sample, misfits: Sample, objective: SquaredObjective) -> SampleProblem:
    """Either sample alone stands for all the data, so together each has half the weight. A row
    that was certain to be a misfit is counted once, there, and in full."""
    certain = misfits.weights == 1
    again = np.isin(sample.index, misfits.index[certain])
    weights = np.concatenate([sample.weights * ~again, misfits.weights + certain]) / 2
    return SampleProblem(join([sample.x, misfits.x]), weights, objective)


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
    query = Query.of(factor, objective, data.dtype, PIVOTS)
    rows = data.collect("long factor", _exact_rows, query, last=True)
    w = np.full((data.shape[0], len(factor.h)), np.nan)
    w[rows[:, 0].astype(np.intp)] = rows[:, 1:]
    return w


def _exact_rows(block: Block, query: Query) -> Array:
    height, rows = tile_height(block.x), [np.zeros((0, len(query.gram)))]
    rows += [query.solve(tile, exact=True)[0] for tile in tiles(block.x, height)]
    return np.column_stack([block.index, np.concatenate(rows)])
