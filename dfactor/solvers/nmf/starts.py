"""Starts for the weighted solver, from the solver of nearly complete data."""

from dataclasses import replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from dfactor.engine import Block
from dfactor.ops.arrays import (
    Array,
    Rows,
    divide,
    is_sparse,
    join,
    scale_columns,
    scale_rows,
    with_values,
)
from dfactor.ops.gaps import gap_rows
from dfactor.solvers.nmf import outer, squared, weighted
from dfactor.solvers.nmf.first_pass import FirstPass
from dfactor.solvers.nmf.objective import SquaredObjective
from dfactor.solvers.nmf.problem import NMFProblem
from dfactor.solvers.nmf.sample import SampleProblem

_LEAST_DENSITY = 0.35
_TOL = 1e-4
_UNEVEN = 100


def guess(
    problem: NMFProblem,
    tensor: weighted.Tensor,
    sample: weighted.Tensor,
    restart: int,
    holdout: int | None,
) -> weighted.Guess | None:
    """By `problem.init`, unless that leaves it to chance. Cells that `holdout` picks are not used.

    Where enough cells are observed, it is a whole fit with its search for rare groups of rows.
    """
    assert isinstance(problem.init, str)
    init = "random" if restart else problem.init
    dense_enough = tensor.density >= _LEAST_DENSITY
    searches = tensor.divergence.is_quadratic or not tensor.few_gaps(problem.components)
    if searches and dense_enough and problem.solver != "mu":
        plain = NMFProblem(problem.components, init=init, tol=_TOL, sizes=problem.sizes)
        plain = replace(plain, max_iter=squared.SAMPLE_ITERATIONS, seed=problem.seed + restart)
        step = partial(_values, layout=tensor.layout, holdout=holdout, gap=np.nan)
        factor, totals = squared.rough_fit(squared.begin(tensor.data.with_step(step), plain), plain)
        return weighted.Guess(_balanced(tensor, factor.h, (factor.lengths, totals)), True)
    if init == "random" or (problem.sizes and (tensor.layout.listed or not dense_enough)):
        return None
    gap = np.nan if dense_enough else 0.0
    data = sample.data.with_step(partial(_values, layout=sample.layout, holdout=holdout, gap=gap))
    rows = FirstPass.of(data, replace(problem, sizes=())).sample
    small = SampleProblem(rows.x, rows.weights, SquaredObjective(0.0))
    h = small.starts(init, problem.components, 1, problem.seed)[0].h
    return weighted.Guess(_balanced(tensor, h, None), False)


def _balanced(
    tensor: weighted.Tensor, h: Array, first: tuple[Array, Array] | None
) -> tuple[Array, ...]:
    """The factors after the first. Given that one's lengths and totals, each component is scaled
    to lie nearest to the ridge's centre, where iterations would take it only slowly."""
    centre, sizes = tensor.centre(len(h)), tensor.layout.sizes
    if not tensor.data.transposed and (roots := _roots(tensor.layout)) is not None:
        h = divide(h, roots)
    vectors = outer.margins(h, sizes)
    if first is None:
        return tuple(vector.T * centre * np.sqrt(vector.shape[1]) for vector in vectors)
    scales = centre * np.geomspace(1e-4, 1e4, 400)[:, None] * np.sqrt(max(sizes))
    shrink = np.linalg.norm(h, axis=1) / scales ** len(sizes)
    distance = (first[0] * shrink) ** 2 - 2 * centre * first[1] * shrink
    distance += sum(scales**2 - 2 * centre * scales * vector.sum(axis=1) for vector in vectors)
    return tuple(vector.T * scales[distance.argmin(axis=0), 0] for vector in vectors)


def _roots(layout: weighted.CellLayout) -> Array | None:
    """What the values are multiplied by, where their features' weights differ greatly."""
    weights = layout.feature_weights
    if (
        weights is None
        or len(layout.sizes) > 1
        or weights.max() < _UNEVEN * weights[weights > 0].min()
    ):
        return None
    return np.asarray(np.sqrt(weights / weights.max()))


def _values(block: Block, layout: weighted.CellLayout, holdout: int | None, gap: float) -> Block:
    """The targets as a matrix, with `gap` in the cells that have no weight or are held out."""
    parts, roots, index = [], _roots(layout), block.index
    layout = layout if holdout is None else replace(layout, sparse_zeros=False)
    for rows, cells in layout.tiles(block):
        seen = cells.a > 0
        if holdout is not None:
            seen &= ~cells.held_out(index[rows], holdout)
        values: Rows = np.where(seen, cells.t, gap).astype(block.x.dtype)
        if is_sparse(cells.pattern):
            values = with_values(block.x[rows], values)
            if layout.listed and np.isnan(gap):
                values, listed = np.full(values.shape, gap, values.dtype), values
                values[gap_rows(listed), listed.indices] = listed.data
        elif is_sparse(block.x):
            values = sp.csr_array(values)
        parts.append(values)
    x = join(parts) if parts else block.x
    if roots is not None:
        x = scale_rows(x, roots[index]) if block.transposed else scale_columns(x, roots)
    return replace(block, x=x, aux={})
