"""Which solver takes which non-negative fit.

==========  ================  ====================  ======================================
Solver      Loss              Data                  Options
==========  ================  ====================  ======================================
`squared`   squared           few gaps or none      any but a ridge; "mu" takes no gaps
`poisson`   Kullback-Leibler  few gaps or none      the default solver, without penalties
`weighted`  any               any                   any
==========  ================  ====================  ======================================

The first two take weights by feature, but none by cell and no table of cells. `squared` also takes
tensors, unless they have weights or "mu" is asked for. The first pass counts the gaps.
"""

from dataclasses import replace
from functools import partial
from types import ModuleType

import numpy as np

from dfactor.engine import Block, Blocks, one_blas_thread
from dfactor.ops.arrays import Array, scale_columns, scale_rows
from dfactor.solvers.nmf import poisson, squared, starts, weighted
from dfactor.solvers.nmf.first_pass import FirstPass
from dfactor.solvers.nmf.problem import NMFProblem, NMFResult

_FAINTEST = 1e-16


def solve(data: Blocks, problem: NMFProblem) -> NMFResult:
    if problem.sizes:
        size = 16 * problem.components * data.shape[0]
        data.require_whole(size, "the long factor, and a copy of it,", "Ask for fewer components")
    if solver := _for_few_gaps(data, problem):
        scales = _feature_scales(problem)
        first = solver.begin(
            data if problem.feature_weights is None else _scaled(data, scales), problem
        )
        if _are_gaps_few(first, problem):
            given = problem.given_h
            with one_blas_thread():
                result: NMFResult = solver.solve(
                    first, problem if given is None else replace(problem, init=given * scales)
                )
            return replace(result, h=result.h / np.where(scales > 0, scales, np.nan))
    return _solve_weighted(data, problem)


def _for_few_gaps(data: Blocks, problem: NMFProblem) -> ModuleType | None:
    """The solver that takes this fit, unless the data turns out to have many gaps."""
    divergence, default = problem.divergence, problem.solver == "auto"
    if problem.listed or "weights" in data.aux_names or problem.ridge not in ("auto", 0):
        return None
    if problem.sizes:
        plain = default and problem.feature_weights is None
        return squared if divergence.is_quadratic and plain else None
    if divergence.is_quadratic:
        return squared
    return poisson if divergence.skips_zeros and default and not problem.penalty.active else None


def _are_gaps_few(first: FirstPass, problem: NMFProblem) -> bool:
    return not first.has_gaps if problem.solver == "mu" else first.has_few_gaps(problem)


def _feature_scales(problem: NMFProblem) -> Array:
    """Both fast losses are homogeneous, so a feature's weight is a scaling of its values."""
    if problem.feature_weights is None:
        return np.ones(1)
    scales: Array = problem.feature_weights ** (1 / problem.divergence.degree)
    if problem.units is not None:
        return scales
    # It has no weight either way, and so stays within reach of float32.
    return np.where(scales > 0, np.maximum(scales, _FAINTEST * scales.max()), 0)


def _solve_weighted(data: Blocks, problem: NMFProblem) -> NMFResult:
    """The ridge is tuned only if there are enough gaps to overfit around."""
    divergence, weights, units = problem.divergence, problem.feature_weights, np.ones(1)
    if problem.units is not None and weights is not None and divergence.degree > 0:
        # The ridge pulls every feature towards one constant, so they must share a unit.
        units = problem.units
        data, weights = _scaled(data, 1 / units), weights * units**divergence.degree
    by_row = "weights" in data.aux_names or (data.transposed and weights is not None)
    layout = weighted.CellLayout(
        problem.sizes or (data.shape[1],),
        problem.listed,
        weights,
        sparse_zeros=divergence.skips_zeros and not by_row,
        ceiling=np.inf if problem.solver == "mu" else divergence.ceiling,
    )
    weighted.require_room(data, layout, divergence, problem.components, problem.solver)
    data.announce("weighted cells", "1, then one an iteration for each mode but the first")
    tensor = weighted.Tensor.of(data, layout, divergence)
    if problem.ridge == "auto" and tensor.few_gaps(problem.components):
        problem = replace(problem, ridge=0.0)
    if data.transposed:
        problem = replace(problem, penalty=problem.penalty.transposed())
    fit = weighted.solve(tensor, problem, starts.guess)

    samples, factors = int(data.transposed), fit.factors() if problem.sizes else []
    h = fit.factors()[0] if data.transposed else fit.others()[0]
    size = fit.point.sizes[samples]
    return NMFResult(
        np.empty((problem.components, 0)) if problem.sizes else h.T * units,
        size.lengths,
        size.total,
        fit.terms(samples),
        fit.losses,
        float(np.sqrt(2 * fit.point.misfit)),
        fit.converged,
        tensor.shape[samples],
        gaps=tensor.gaps,
        ridge=fit.ridge,
        centre=fit.centre,
        factors=tuple(factors),
    )


def _scaled(data: Blocks, scales: Array) -> Blocks:
    return data.with_step(partial(_scale_features, scales=scales))


def _scale_features(block: Block, scales: Array) -> Block:
    if block.transposed:
        return block.with_x(scale_rows(block.x, scales[block.index]))
    return block.with_x(scale_columns(block.x, scales))
