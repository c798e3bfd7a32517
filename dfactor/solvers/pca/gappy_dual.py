"""EM over blocks of features: a pass finds their loadings, and the driver the samples' scores."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dfactor.engine import Block, Blocks, one_blas_thread
from dfactor.ops import grams
from dfactor.ops.arrays import Array, csr, divide, row_range
from dfactor.ops.gaps import holed_rows, in_columns, sums_by_column, sums_by_row
from dfactor.ops.products import times, transposed_times
from dfactor.solvers.loop import extrapolated
from dfactor.solvers.pca import em
from dfactor.solvers.pca.eigen import Eigen
from dfactor.solvers.pca.features import Features
from dfactor.solvers.pca.problem import Components, PCAProblem
from dfactor.solvers.screening import Survey

_TILE_CELLS = 2**20


@dataclass(frozen=True)
class _Scores:
    scores: em.Posterior
    """Of the samples that hold a value."""
    variances: Array
    noise: float


def gappy_dual(
    data: Blocks, problem: PCAProblem, survey: Survey, totals: em.Totals, start: Eigen
) -> Components:
    """`start` has the scores of the data with means in its gaps."""
    assert survey.gaps is not None
    n, present = totals.samples, survey.present
    k = min(len(start.values), totals.live, n - problem.center)
    if not k:
        raise ValueError("Every feature is constant, so nothing can be said of the gaps")
    holed = np.flatnonzero(survey.gaps[present])
    size = grams.packed_size(k + 1)
    data.require(8 * size * len(holed), "the sums of each sample that has gaps", "Ask for fewer")
    with one_blas_thread():
        noise, variances = totals.first_noise(start.values[:k]), start.values[:k] / n
        # An axis of no length would stay so.
        jitter = np.random.default_rng(problem.seed).standard_normal((n, k))
        means = np.where(variances > 0, start.vectors[:k, present].T * np.sqrt(n), jitter)
        doubt = np.append(np.minimum(noise / np.maximum(variances, noise), 0.99), 0)
        means = np.column_stack([means, np.ones(n)]) * np.sqrt(1 - doubt)
        covariances = np.tile(grams.packed(np.diag(doubt)), (len(holed), 1))
        scores = em.Posterior(means, n * np.diag(doubt), holed, covariances)
        step = partial(_step, data, problem, present, totals)
        steps = extrapolated(step, _Scores(scores, variances, noise), _ahead)
        before = np.append(np.maximum(variances, noise), noise)
        model, converged = em.converge(steps, before, problem, totals, data.report)
    scores = _whitened(model.scores, problem.center)
    table = data.collect("axes", _table, problem, present, scores, last=True)
    eps = float(np.finfo(data.dtype).eps)
    return em.components(problem, totals, table, model.noise, eps, converged)


def _ahead(new: _Scores, old: _Scores, momentum: float) -> _Scores:
    means = new.scores.means + momentum * (new.scores.means - old.scores.means)
    return replace(new, scores=replace(new.scores, means=means))


def _step(
    data: Blocks, problem: PCAProblem, present: Array, totals: em.Totals, model: _Scores
) -> tuple[_Scores, float, _Scores]:
    scores = _whitened(model.scores, problem.center)
    gram, cross, lost, residual = data.reduce("em", _sums, problem, present, scores)
    noise = totals.noise(residual)
    loadings, parts = em.posterior(gram, cross[present], scores.holed, lost, noise)
    following = _Scores(loadings, em.variances_of(gram, noise), noise)
    return following, em.loss(parts, noise, len(gram) - 1, totals), following


def _whitened(scores: em.Posterior, center: bool) -> em.Posterior:
    back = np.linalg.inv(em.folding(scores.moments, center))
    covariances = grams.packed(back @ grams.unpacked(scores.covariances) @ back.T)
    spread = back @ scores.spread @ back.T
    return em.Posterior(scores.means @ back.T, spread, scores.holed, covariances)


def _loadings(
    features: Features, center: bool, present: Array, scores: em.Posterior
) -> tuple[Array, Array, Array]:
    """[W, offset], the features' products with the scores, and what each holed sample lacks of
    the former's Gram matrix."""
    x, means = features.block.x, np.zeros((len(present), len(scores.spread)))
    means[present] = scores.means
    cross = times(x, means) - np.outer(features.rest, means.sum(axis=0))
    cross[features.squares == 0] = 0
    gaps = features.gaps
    if gaps is None:
        gaps = csr(
            np.zeros(0), np.zeros(0, np.int32), np.zeros(len(cross) + 1, np.int32), len(means)
        )
    gaps = in_columns(gaps, np.flatnonzero(present)[scores.holed])
    moments, table, solved = scores.moments, scores.holed_moments, np.empty(cross.shape)
    height, lost = max(_TILE_CELLS // table.shape[1], 1), np.zeros(table.shape)
    for start in range(0, len(cross), height):
        rows = slice(start, start + height)
        holed, row_gaps = holed_rows(row_range(gaps, start, start + height))
        solved[rows] = em.regression(
            moments, cross[rows], holed, sums_by_row(row_gaps, table), center
        )
        lost += sums_by_column(row_gaps, grams.pairs(solved[rows][holed]))
    return solved, cross, lost


def _sums(block: Block, problem: PCAProblem, present: Array, scores: em.Posterior) -> Any:
    """The sums for `em.posterior`, and the squares that the loadings leave."""
    features = Features.of(block, problem)
    solved, cross, lost = _loadings(features, problem.center, present, scores)
    products = transposed_times(features.block.x, solved) - features.rest @ solved
    return solved.T @ solved, products, lost, em.residual(features.squares, solved, cross)


def _table(block: Block, problem: PCAProblem, present: Array, scores: em.Posterior) -> Array:
    features = Features.of(block, problem)
    solved = _loadings(features, problem.center, present, scores)[0]
    factor = problem.factor(features.scale, features.block.index)
    mean = features.mean + divide(solved[:, -1], factor)
    return replace(features, mean=mean).table(block, solved[:, :-1])
