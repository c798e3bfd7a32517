"""EM over blocks of samples: a pass finds their scores, and the driver the features' loadings."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dfactor.engine import Block, Blocks, one_blas_thread
from dfactor.engine.partition import merge
from dfactor.ops import grams
from dfactor.ops.arrays import Array, Rows, dense, divide, is_sparse, tiles, with_values
from dfactor.ops.gaps import (
    fill_gaps,
    gap_grams,
    holed_rows,
    in_columns,
    locate_gaps,
    sums_by_column,
)
from dfactor.ops.moments import Moments
from dfactor.ops.products import times, transposed_times
from dfactor.ops.rounding import real_squares
from dfactor.solvers.loop import extrapolated
from dfactor.solvers.pca import em
from dfactor.solvers.pca.primal import complete
from dfactor.solvers.pca.problem import Components, PCAProblem
from dfactor.solvers.screening import clean_blocks

_TILE_CELLS = 2**18
_JITTER = 0.01


@dataclass(frozen=True)
class _Columns:
    """z = (x - centre) * factor. Features whose factor is 0 are ignored."""

    centre: Array
    factor: Array
    holed: Array
    squares: Array


@dataclass(frozen=True)
class _Loadings:
    loadings: Array
    """[W, offset]"""
    noise: float

    @property
    def variances(self) -> Array:
        return em.variances_of(self.loadings.T @ self.loadings, self.noise)


def gappy(data: Blocks, problem: PCAProblem) -> Components:
    spread, n = data.reduce("spread", _spread)
    present = spread.count > 0
    problem.check_size(n, int(present.sum()))
    data = clean_blocks(data, present, drop=n < data.shape[0])
    squares = real_squares(spread.scatter, spread.mean, spread.count, data.dtype)
    scale, energy = problem.scale(squares, spread.count), squares + spread.count * spread.mean**2
    squares = squares if problem.center else energy
    factor, blank = problem.factor(scale) * (squares > 0), np.where(present, 0, np.nan)
    live, mean = factor > 0, spread.mean * problem.center
    squares = squares * factor**2
    sums = spread.count @ live, squares.sum(), np.log(squares[live]).sum()
    totals = em.Totals(n, int(present.sum()), int(live.sum()), *map(float, sums))
    columns = _Columns(mean, factor, np.flatnonzero(live & (spread.count < n)), squares)
    rough = em.start_problem(problem, 1 - totals.cells / n / max(totals.live, 1))
    filled = data.with_step(partial(_with_means, mean=spread.mean))
    start = complete(filled, replace(rough, standardize=False, weights=factor**2))
    if not (k := min(len(start.squares), totals.features, totals.live, n - problem.center)):
        axes = start.axes[: totals.features] + blank
        return Components(
            n, mean + blank, scale + blank, axes, np.zeros(len(axes)), 0.0, True, True
        )
    size = 8 * grams.packed_size(k + 1) * len(columns.holed)
    data.require(size, "the sums of each feature that has gaps", "Ask for fewer components")
    with one_blas_thread():
        first = _first_model(start, k, totals, live, problem.seed)
        step = partial(_step, data, columns, totals, problem.center)
        before = np.append(first.variances, first.noise)
        steps = extrapolated(step, first, _ahead)
        model, converged = em.converge(steps, before, problem, totals, data.report)
    mean = mean + divide(model.loadings[:, k], factor)
    table = np.column_stack([mean + blank, scale + blank, model.loadings[:, :k]])
    eps = float(np.finfo(data.dtype).eps)
    return em.components(problem, totals, table, model.noise, eps, converged)


def _first_model(start: Components, k: int, totals: em.Totals, live: Array, seed: int) -> _Loadings:
    noise, variances = totals.first_noise(start.squares[:k]), start.squares[:k] / totals.samples
    loadings = start.axes[:k].T * np.sqrt(np.maximum(variances - noise, _JITTER * variances))
    loadings *= totals.samples * totals.live / totals.cells  # The means in the gaps shrank them.
    # An axis of no length would stay so.
    jitter = np.random.default_rng(seed).standard_normal((len(live), k)) * np.sqrt(_JITTER * noise)
    loadings = np.where(variances > 0, loadings, jitter * live[:, None])
    return _Loadings(np.pad(loadings, ((0, 0), (0, 1))), noise)


def _ahead(new: _Loadings, old: _Loadings, momentum: float) -> _Loadings:
    return replace(new, loadings=new.loadings + momentum * (new.loadings - old.loadings))


def _step(
    data: Blocks, columns: _Columns, totals: em.Totals, center: bool, model: _Loadings
) -> tuple[_Loadings, float, _Loadings]:
    """The next model, which is at least as likely as this one, whose loss stands for it."""
    moments, cross, lost, parts = data.reduce("em", _expectations, columns, model)
    solved = em.regression(moments, cross, columns.holed, lost, center)
    noise = totals.noise(em.residual(columns.squares, solved, cross))
    following = _Loadings(solved @ em.folding(moments, center), noise)
    return following, em.loss(parts, model.noise, len(moments) - 1, totals), following


def _expectations(block: Block, columns: _Columns, model: _Loadings) -> Any:
    """The sums for `em.regression`, and these samples' part of the loss."""
    loadings, total = model.loadings, None
    gram, scaled = loadings.T @ loadings, loadings * columns.factor[:, None]
    width = max(block.x.nnz // max(block.x.shape[0], 1), 1) if is_sparse(block.x) else len(scaled)
    for tile in tiles(block.x, max(_TILE_CELLS // max(width, len(gram) ** 2 // 2), 256)):
        gaps = locate_gaps(tile)
        x, centre = _centred(tile, gaps, columns.centre)
        holed, gaps = holed_rows(gaps)
        cross = times(x, scaled) - centre @ scaled
        scores, part = em.posterior(gram, cross, holed, gap_grams(gaps, loadings), model.noise)
        cross = transposed_times(x, scores.means) - np.outer(centre, scores.means.sum(axis=0))
        lost = sums_by_column(in_columns(gaps, columns.holed), scores.holed_moments)
        total = merge(total, (scores.moments, cross * columns.factor[:, None], lost, part))
    return total


def _centred(x: Rows, gaps: Rows, centre: Array) -> tuple[Rows, Array]:
    """In float64 and with the centre in its gaps; less the centre, unless that is returned."""
    if is_sparse(x):
        return fill_gaps(x, gaps, 0) + with_values(gaps, centre[gaps.indices]), centre
    return fill_gaps(x - centre, gaps, 0), np.zeros(len(centre))


def _with_means(block: Block, mean: Array) -> Block:
    gaps = locate_gaps(block.x)
    return block.with_x(fill_gaps(block.x, gaps, mean[gaps.indices]))


def _spread(block: Block) -> tuple[Moments, int]:
    """The moments of each feature's observed cells, and the number of rows that hold a value."""
    x, (n, p) = block.x, block.x.shape
    total = Moments(np.zeros(p, int), np.zeros(p), np.zeros(p))
    for tile in [x] if is_sparse(x) else tiles(x, max(2 * _TILE_CELLS // p, 64)):
        gaps = locate_gaps(tile)
        n -= int((np.diff(gaps.indptr) == p).sum())
        count = tile.shape[0] - np.bincount(gaps.indices, minlength=p)
        if gaps.nnz:  # A gap that holds the mean adds nothing to the squares.
            tile = tile.astype(np.float64, copy=False)
            sums = dense(fill_gaps(tile, gaps, 0).sum(axis=0))
            tile = fill_gaps(tile, gaps, divide(sums, count)[gaps.indices])
        total += replace(Moments.of(tile, full=False), count=count)
    return total, n
