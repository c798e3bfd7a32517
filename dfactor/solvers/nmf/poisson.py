"""NMF of data with few gaps or none under the Kullback-Leibler loss, by EM with momentum.

With rows of H that sum to one, and R = X / (W H), both factors move at once (Hofmann, 1999):

    W <- W * (R H'),    H <- H * (W'R), normalised

So an iteration reads each non-zero once, and cannot raise the loss. Both factors are then pushed
further along their last step, in logarithms, until that would raise it. In a gap, R is 1.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from dfactor.engine import Block, Blocks, Run
from dfactor.ops.arrays import Array, Rows, divide, scale_columns, scale_rows
from dfactor.ops.gaps import fill_gaps, locate_gaps, roughly_filled
from dfactor.ops.sampling import Sample
from dfactor.solvers.loop import Stop, iterate, momentum_after, pushed
from dfactor.solvers.nmf import squared
from dfactor.solvers.nmf.first_pass import FirstPass
from dfactor.solvers.nmf.objective import SquaredObjective
from dfactor.solvers.nmf.penalty import Terms
from dfactor.solvers.nmf.poisson_rows import FLOOR, ahead, first_scores, gradients
from dfactor.solvers.nmf.problem import NMFProblem, NMFResult
from dfactor.solvers.nmf.sample import SampleProblem

ScoreHistory: TypeAlias = tuple[Array, Array, Array]
"""A block's W: where the loss was taken, after its update, and after the update before."""
OnePass: TypeAlias = Callable[..., tuple[Any, Any]]

_SAMPLE_ROWS = 3000
_SQUARED_START = Stop(1e-3, 20)
_BLURRING = 0.005
_ON_SAMPLE = Stop(3e-4, 150, patience=3)
_SAMPLE_PAYS = 5
# How much of the mean profile a fit to a sample takes on: its zeros may be there by chance.
_SMALL_BLUR, _LARGE_BLUR = 0.02, 0.001
# Columns scaled by their mean to the power -1/2 have equal noise, but rare ones then mislead.
_EVEN = 0.25
_ON_LARGE_SAMPLE = 300
_TRIED_ROWS, _TRIED_STEPS = 300, (5, 10, 20, 40, 80)
_FAINT, _LOWEST = 1e-3, 1e-22
# Below this share of the data's total, float32 cannot tell one loss from the next.
_FLOAT32_LOSS = 1e-4


@dataclass(frozen=True)
class _Point:
    ht: Array
    state: Any
    totals: Array
    squares: Array


def begin(data: Blocks, problem: NMFProblem) -> FirstPass:
    squared.require_room(data, problem)
    data.require_state(3 * problem.components * data.dtype.itemsize * problem.restarts)
    data.announce(
        "EM with momentum", "1, then one an iteration: 2 to 5 on tall data, else 20 to 60"
    )
    return FirstPass.of(data, problem, _SAMPLE_ROWS)


def solve(first: FirstPass, problem: NMFProblem) -> NMFResult:
    data, sample, survey, unit = first.data, first.sample, first.survey, first.unit
    k, holed = problem.components, first.has_gaps
    total = float((roughly_filled(sample.x) if holed else sample.x).sum(axis=1) @ sample.weights)
    stop = Stop(problem.tol, problem.max_iter, noise=1e-12 * total, patience=3)
    starts = _starts(sample, problem, holed)
    if problem.given_h is None and survey.rows > _SAMPLE_PAYS * sample.size:
        starts = _refined(starts, sample, holed, _ON_SAMPLE, _SMALL_BLUR)
    if survey.share > _BLURRING and problem.given_h is None:
        # A rare group of rows no longer shows among the singular vectors: search for it.
        search = replace(problem, restarts=1, tol=_SQUARED_START.tol)
        ht = _normalised(squared.rough_fit(first, search)[0].h.T)
        starts.append(_normalised(ht + 0.05 * ht.mean(axis=1, keepdims=True)))
    warm_up = 0
    if first.large:
        rough = replace(stop, tol=problem.tol or 1e-4, max_iter=_ON_LARGE_SAMPLE)
        starts = _refined(starts, first.large, holed, rough, _LARGE_BLUR)
        stop = first.on_passes(stop)
        warm_up = _steps_for(sample, starts[0], holed, stop.tol / 2)
    step = partial(_step, holed=holed, warm_up=warm_up)
    one_pass = partial(data.update, "poisson", step)
    steps = _descend(one_pass, starts, data.dtype)
    outcome = iterate(steps, stop, lambda loss: data.report(loss * unit))
    point, leader = outcome.model
    if data.transposed:
        parts = data.reduce_with_state("components", _long_factor, point.state, leader)
        h = np.full((k, data.shape[0]), np.nan)
        for index, w in parts:
            h[:, index] = w.T
        lengths, totals = np.linalg.norm(point.ht, axis=0), np.ones(k)
    else:
        h = np.where(survey.present, point.ht.T, np.nan)
        lengths, totals = np.sqrt(point.squares), point.totals
    norms = np.sqrt(np.nansum(h**2, axis=1))
    losses = [max(loss, 0) * unit for loss in outcome.losses]
    return NMFResult(
        h / norms[:, None],
        lengths * norms * unit,
        totals * norms * unit,
        Terms(np.zeros((k, k)), np.zeros(k)),
        losses,
        float(np.sqrt(2 * losses[-1])),
        outcome.converged,
        first.shape[data.transposed],
        holed,
    )


def _starts(sample: Sample, problem: NMFProblem, holed: bool) -> list[Array]:
    """Each H' comes from the squared loss, after evening out the Poisson noise of the sample."""
    x, by_row, profile = _weighted(sample, holed)
    if not isinstance(problem.init, str):
        return [_normalised(_normalised(np.nan_to_num(problem.init).T) + 1e-3 * profile)]
    even = scale_columns(scale_rows(x, by_row**-0.5), (profile[:, 0] * len(profile)) ** -_EVEN)
    small = SampleProblem(even, np.ones(len(by_row)), SquaredObjective(0.0))
    starts = []
    for start in small.starts(problem.init, problem.components, problem.restarts, problem.seed):
        h = iterate(small.steps(start), _SQUARED_START).model.best.h
        # A zero would stay zero for ever.
        starts.append(_normalised(_normalised(h.T * profile**_EVEN) + 0.1 * profile))
    return starts


def _weighted(sample: Sample, holed: bool) -> tuple[Rows, Array, Array]:
    """The rows times their weights, their totals, and the share of each feature."""
    x = scale_rows(sample.x, sample.weights)
    filled = roughly_filled(x) if holed else x
    by_row, by_column = (np.asarray(filled.sum(axis=axis, dtype=np.float64)) for axis in (1, 0))
    return x, by_row, (by_column / by_column.sum() + 0.01 / len(by_column))[:, None]


def _refined(
    starts: list[Array], sample: Sample, holed: bool, stop: Stop, blur: float
) -> list[Array]:
    x, _, profile = _weighted(sample, holed)
    with Run("NMF") as run:
        one_pass = partial(Blocks(run, x).update, "sample", partial(_step, holed=holed, warm_up=2))
        fits = (iterate(_descend(one_pass, [ht], x.dtype), stop) for ht in starts)
        return [_normalised(fit.model[0].ht + blur * profile) for fit in fits]


def _steps_for(sample: Sample, ht: Array, holed: bool, tol: float) -> int:
    """The fewest that bring new rows of W so far that twice as many gain less than `tol`."""
    block = Block(0, sample.x[:: max(len(sample.index) // _TRIED_ROWS, 1)])
    queries = [(ht.astype(block.x.dtype), 0.0, False)]
    losses = (_step(block, None, queries, holed, steps)[1][1][0][0] for steps in _TRIED_STEPS)
    pairs = zip(_TRIED_STEPS, pairwise(losses), strict=False)
    return next((n for n, (now, later) in pairs if now <= (1 + tol) * later), _TRIED_STEPS[-1])


def _descend(
    one_pass: OnePass, starts: list[Array], dtype: Any
) -> Iterator[tuple[tuple[_Point, int], float]]:
    """Move all the starts with shared passes, yielding the best and its number."""
    now, before, state = list(starts), list(starts), None
    losses, streaks = np.full(len(starts), np.inf), np.zeros(len(starts))
    rejected = np.zeros(len(starts), bool)
    while True:
        momenta = momentum_after(np.maximum(streaks - 1, 0))
        trials = [
            _normalised(pushed(*pair, _LOWEST)) for pair in zip(now, before, momenta, strict=True)
        ]
        queries = zip(trials, momenta.tolist(), rejected.tolist(), strict=True)
        state, (total, sums) = one_pass(state, [(ht.astype(dtype), *rest) for ht, *rest in queries])
        for number, (loss, by_column, _, _) in enumerate(sums):
            rejected[number] = momenta[number] and not loss <= losses[number]
            streaks[number] = 0 if rejected[number] else streaks[number] + 1
            if not rejected[number]:
                losses[number], before[number] = loss, now[number]
                now[number] = _normalised(trials[number] * by_column)
        leader = int(losses.argmin())
        if dtype == np.float32 and losses[leader] < _FLOAT32_LOSS * total:
            dtype, losses[:] = np.float64, np.inf
        elif not rejected[leader]:
            yield (_Point(trials[leader], state, *sums[leader][2:]), leader), float(losses[leader])


def _step(
    block: Block,
    state: list[ScoreHistory] | None,
    queries: list[tuple[Array, float, bool]],
    holed: bool,
    warm_up: int,
) -> tuple[list[ScoreHistory], Any]:
    x, gaps, updated, sums = block.x, None, [], []
    if holed:
        x = fill_gaps(x, gaps := locate_gaps(x), 0)
    for number, (ht, momentum, rejected) in enumerate(queries):
        if state is None:
            now = before = first_scores(x, ht, warm_up, gaps)
        else:
            now = state[number][2 if rejected else 1].astype(ht.dtype, copy=False)
            before = state[number][2]
        w = ahead(now, before, momentum)
        by_row, by_column, entropy = gradients(x, gaps, w, ht)
        updated.append((w, w * by_row, now))
        totals, total = w.sum(axis=0, dtype=np.float64), updated[-1][1].sum(dtype=np.float64)
        squares = np.einsum("ij,ij->j", w, w).astype(np.float64)
        sums.append((entropy + float(totals.sum() - total), by_column, totals, squares))
    return updated, (float(total), tuple(sums))


def _long_factor(block: Block, state: list[ScoreHistory], leader: int) -> list[Any]:
    return [(block.index, state[leader][0])]


def _normalised(ht: Array) -> Array:
    ht = divide(ht, ht.sum(axis=0))
    # A feature in small units, or of little weight, must not be lifted to the floor of the rest.
    ht = np.maximum(ht, np.clip(_FAINT * ht.max(axis=1, keepdims=True), _LOWEST, FLOOR))
    return np.asarray(ht / ht.sum(axis=0))
