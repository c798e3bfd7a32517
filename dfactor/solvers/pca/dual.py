"""PCA over blocks of features, for data with few samples.

A block holds whole features, so it can centre and scale them by itself. The eigenvectors of the
samples' Gram matrix are the scores, and a last pass turns those into axes.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from dfactor.engine import Block, Blocks
from dfactor.ops.arrays import Array, Rows, dense, divide, is_sparse, scale_rows, with_values
from dfactor.ops.cells import row_energy
from dfactor.ops.moments import Moments, rough_mean
from dfactor.ops.products import times
from dfactor.ops.spectrum import signs
from dfactor.solvers.pca.eigen import Scatter, by_krylov, by_matrix, start_width
from dfactor.solvers.pca.krylov import KRYLOV_PASSES
from dfactor.solvers.pca.problem import Components, Problem
from dfactor.solvers.screening import Survey, screen


@dataclass(frozen=True)
class _Features:
    block: Block
    """Scaled, and centred where that keeps it sparse. The rest of the centring is implicit."""
    survey: Survey
    mean: Array
    scale: Array
    total: float
    energy: float


def dual(data: Blocks, problem: Problem, *, by_gram: bool) -> Components:
    p, n = data.shape
    if by_gram:
        data.require(8 * n**2, f"a {n} x {n} Gram matrix", "Use solver='randomized'")
    else:
        data.require(16 * n * start_width(problem, data), "a block of scores", "Ask for fewer")
    data.require(2 * p * (problem.count or 1), "a quarter of the components", "Ask for fewer")
    data.announce(*(("gram", "2") if by_gram else ("randomized", KRYLOV_PASSES)))
    name = "gram" if by_gram else "moments"
    moments, survey, total, energy = data.reduce(name, _first_pass, problem, by_gram)
    survey.require_complete(data.run.method)
    present = survey.present
    count = int(present.sum())
    problem.check_size(count, survey.rows)

    scatter = Scatter(
        data.through(partial(_standardized, problem=problem)),
        centre=np.zeros(n),
        factor=present * float(total > 0),
        energy=present * energy / count,
        total=total,
        rank=min(count - problem.center, survey.rows) * (total > 0),
        samples=count,
        removed=present / np.sqrt(count) if problem.center else None,
    )
    if by_gram:
        eps = float(np.finfo(data.dtype).eps)
        found = by_matrix(scatter, moments.about(scatter.centre), problem, eps)
    else:
        found = by_krylov(scatter, problem)
    found = scatter.finish(found, problem, problem.count or min(count, survey.rows))

    thin = divide(found.vectors.T, np.sqrt(found.values))
    smallest = found.values[found.values > 0].min(initial=np.inf)
    thin = thin.astype(data.dtype if smallest > 1e-5 * total else np.float64)
    columns = data.collect("axes", _axes, problem, thin, last=True)
    axes = columns[:, 2:].T
    axes *= divide(signs(np.nan_to_num(axes)), np.sqrt(np.nansum(axes**2, axis=1)))[:, None]
    return Components(
        count, columns[:, 0], columns[:, 1], axes, found.values, total, found.converged
    )


def _first_pass(block: Block, problem: Problem, full: bool) -> tuple[Moments, Survey, float, float]:
    features = _features(block, problem)
    moments = Moments.of(features.block.x, full=full)
    return moments, features.survey, features.total, features.energy


def _standardized(block: Block, problem: Problem) -> Block:
    return _features(block, problem).block


def _axes(block: Block, problem: Problem, thin: Array) -> Array:
    """For each feature: its mean, its scale, and its loading on each axis."""
    features = _features(block, problem)
    out = np.full((block.x.shape[0], 2 + thin.shape[1]), np.nan)
    found = np.column_stack([features.mean, features.scale, times(features.block.x, thin)])
    out[features.block.index - block.start] = found
    return out


def _features(block: Block, problem: Problem) -> _Features:
    screened = screen(block)
    raw, present = screened.block.x, screened.survey.present
    n = max(int(present.sum()), 1)
    shifted, shift = _shift_rows(raw, present)
    offset = shifted.sum(axis=1, dtype=np.float64) / n
    squares = np.maximum(row_energy(shifted)[0] - n * offset**2, 0)
    scale = problem.scale(squares, n)
    factor = problem.factor(scale, screened.block.index)
    x = shifted if problem.center else raw
    return _Features(
        screened.block.with_x(scale_rows(x, factor) if (factor != 1).any() else x),
        screened.survey,
        (shift + offset) * problem.center,
        scale,
        total=float((squares if problem.center else screened.energy) @ factor**2),
        energy=float((screened.energy * ((squares > 0) | (not problem.center))) @ factor**2),
    )


def _shift_rows(x: Rows, present: Array) -> tuple[Rows, Array]:
    """`x` less a rough mean of each row (of each full row, if sparse), and those means."""
    columns = np.flatnonzero(present)
    if not x.shape[0]:
        return x, np.zeros(0)
    shift = rough_mean(dense(x[:, columns[:: max(len(columns) // 32, 1)]]).T)
    if is_sparse(x):
        own = present[x.indices]
        shift *= with_values(x, own).sum(axis=1) == len(columns)
        shifted = with_values(x, x.data - np.repeat(shift, np.diff(x.indptr)) * own)
    else:
        shifted = x - shift[:, None]
        shifted[:, ~present] = 0
    return shifted, shift.astype(np.float64)
