"""PCA over blocks of features, for data with few samples.

A block holds whole features, so it can centre and scale them by itself. The eigenvectors of the
samples' Gram matrix are the scores, and a last pass turns those into axes.
"""

from functools import partial

import numpy as np

from dfactor.engine import Block, Blocks
from dfactor.ops.arrays import Array, divide
from dfactor.ops.moments import Moments
from dfactor.ops.products import times
from dfactor.ops.spectrum import orthonormal_in_order
from dfactor.solvers.pca.eigen import Scatter, by_krylov, by_matrix, start_width
from dfactor.solvers.pca.em import Totals, start_problem
from dfactor.solvers.pca.features import Features
from dfactor.solvers.pca.gappy_dual import gappy_dual
from dfactor.solvers.pca.krylov import KRYLOV_PASSES
from dfactor.solvers.pca.problem import Components, PCAProblem
from dfactor.solvers.screening import Survey


def dual(data: Blocks, problem: PCAProblem, *, by_gram: bool) -> Components:
    p, n = data.shape
    if by_gram:
        data.require(8 * n**2, f"a {n} x {n} Gram matrix", "Use solver='randomized'")
    else:
        data.require(16 * n * start_width(problem, data), "a block of scores", "Ask for fewer")
    data.require(2 * p * (problem.count or 1), "a quarter of the components", "Ask for fewer")
    data.announce(*(("gram", "2") if by_gram else ("randomized", KRYLOV_PASSES)))
    name = "gram" if by_gram else "moments"
    moments, survey, sums = data.reduce(name, _first_pass, problem, by_gram)
    total, energy, cells, live, logs = sums
    survey.require_values()
    present = survey.present
    count = int(present.sum())
    problem.check_size(count, survey.rows)

    scatter = Scatter(
        data.with_step(partial(_standardized, problem=problem)),
        centre=np.zeros(n),
        factor=present * float(total > 0),
        energy=present * energy / count,
        total=total,
        rank=min(count - problem.center, survey.rows) * (total > 0),
        samples=count,
        removed=present / np.sqrt(count) if problem.center else None,
    )
    asked, problem = problem, start_problem(problem, survey.share) if survey.scattered else problem
    if by_gram:
        eps = float(np.finfo(data.dtype).eps)
        eigen = by_matrix(scatter, moments.about(scatter.centre), problem, eps)
    else:
        eigen = by_krylov(scatter, problem)
    eigen = scatter.finish(eigen, problem, problem.count or min(count, survey.rows))

    if survey.scattered:
        totals = Totals(count, survey.rows, int(live), cells, total, logs)
        return gappy_dual(data, asked, survey, totals, eigen)
    thin = divide(eigen.vectors.T, np.sqrt(eigen.values))
    smallest = eigen.values[eigen.values > 0].min(initial=np.inf)
    thin = thin.astype(data.dtype if smallest > 1e-5 * total else np.float64)
    columns = data.collect("axes", _axes, problem, thin, last=True)
    axes = orthonormal_in_order(np.nan_to_num(columns[:, 3:].T))
    # Only the axes tell which features' rounding a component could be.
    noise = np.einsum("kj,kj,j->k", axes, axes, np.nan_to_num(columns[:, 2]))
    values = np.where(eigen.values > np.finfo(data.dtype).eps ** 2 * noise, eigen.values, 0)
    if (values != eigen.values).any():
        order = np.argsort(values == 0, kind="stable")
        values, axes = values[order], (axes * (values > 0)[:, None])[order]
    axes[:, np.isnan(columns[:, 0])] = np.nan
    return Components(count, columns[:, 0], columns[:, 1], axes, values, total, eigen.converged)


def _first_pass(block: Block, problem: PCAProblem, full: bool) -> tuple[Moments, Survey, Array]:
    """With the sums of squares, centred and not, and the rest of `Totals`."""
    features = Features.of(block, problem)
    live = features.squares > 0
    sums = features.squares.sum(), features.energy.sum(), features.counts @ live, live.sum()
    logs = np.log(features.squares[live]).sum()
    return Moments.of(features.block.x, full=full), features.survey, np.array([*sums, logs])


def _standardized(block: Block, problem: PCAProblem) -> Block:
    return Features.of(block, problem).block


def _axes(block: Block, problem: PCAProblem, thin: Array) -> Array:
    features = Features.of(block, problem)
    loadings = times(features.block.x, thin) - np.outer(features.rest, thin.sum(0, np.float64))
    loadings[features.squares == 0] = 0
    return features.table(block, np.column_stack([features.energy, loadings]))
