"""The best row of the first factor for each new row, by Newton's method, one row at a time."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dfactor.engine import Block
from dfactor.ops import grams
from dfactor.ops.arrays import Array, divide
from dfactor.ops.divergence import SQUARED, Divergence
from dfactor.solvers.weighted.cells import Cells
from dfactor.solvers.weighted.layout import Layout
from dfactor.solvers.weighted.penalty import Terms
from dfactor.solvers.weighted.rules import Multiplicative, backtrack, first_losses, split_gradient
from dfactor.solvers.weighted.solving import FLOOR
from dfactor.solvers.weighted.tensor import check

_WARM_UP = 5
_NEWTON_STEPS = 60
_SWEEPS = 100
_TOL = 1e-6


@dataclass(frozen=True, eq=False)
class RowProblem:
    layout: Layout
    divergence: Divergence
    others: tuple[Array, ...]
    """The factors after the first. Cells where one is NaN are ignored."""
    terms: Terms


def best_rows(block: Block, problem: RowProblem) -> Array:
    """NaN for a row that has no cell. Each row stops by itself, whatever its neighbours do."""
    rank = problem.others[0].shape[1]
    known = tuple(~np.isnan(factor[:, 0]) for factor in problem.others)
    layout = replace(problem.layout, depth=rank + grams.packed_size(rank))
    others = tuple(np.nan_to_num(factor).astype(np.float64) for factor in problem.others)
    if problem.divergence != SQUARED:
        others = tuple(np.maximum(factor, FLOOR * factor.max()) for factor in others)
    problem = replace(problem, others=others)
    w = np.full((block.x.shape[0], rank), np.nan)
    for rows, tile in layout.tiles(block):
        cells = tile.among(known)
        check(block, rows, cells, problem.divergence)
        if problem.divergence == SQUARED:
            found = _least_squares(cells, problem)
        else:
            found = _newton(cells, problem)
        w[rows] = np.where(cells.has_cells[:, None], found, np.nan)
    return w.astype(block.x.dtype)


def _least_squares(cells: Cells, problem: RowProblem) -> Array:
    factors = (np.empty(0), *problem.others)
    gram = cells.total(cells.a, factors, 0, grams.pairs) + grams.packed(problem.terms.quadratic)
    rhs = cells.total(cells.b, factors, 0) - problem.terms.linear
    return grams.solve_each(gram, rhs)


def _newton(cells: Cells, problem: RowProblem) -> Array:
    divergence, others, terms = problem.divergence, problem.others, problem.terms
    w = _level_start(cells, problem)
    floor = FLOOR * w[:, :1]
    rule = Multiplicative(divergence, floor, divergence.exponent(bool(terms.quadratic.any())))
    for _ in range(_WARM_UP):
        losses = partial(first_losses, divergence, cells, others)
        w = rule.step(w, rule.sums(cells, (w, *others), 0), terms, losses)
    moving = np.arange(len(w))
    for _ in range(_NEWTON_STEPS):
        before = w[moving]
        w[moving] = after = _newton_step(cells, problem, before, floor[moving])
        still = np.abs(after - before).max(axis=1) > _TOL * after.max(axis=1)
        if not still.any():
            break
        moving, cells = moving[still], cells.rows(still)
    return np.where(w > floor, w, 0)


def _newton_step(cells: Cells, problem: RowProblem, w: Array, floor: Array) -> Array:
    divergence, terms, factors = problem.divergence, problem.terms, (w, *problem.others)
    down, up, loss = split_gradient(divergence, cells, factors, 0, with_loss=True)
    gradient = up - down + w @ terms.quadratic + terms.linear
    convexity = cells.a * divergence.convexity(cells.t, cells.predictions(factors))
    hessian = cells.total(convexity, factors, 0, grams.pairs) + grams.packed(terms.quadratic)
    rhs = np.einsum("irs,is->ir", grams.unpacked(hessian), w) - gradient
    # Without curvature, as in a row of zeros, the gradient alone says that a score is not needed.
    start = np.where(hessian.any(axis=1, keepdims=True), w, 0)
    goal = grams.sweep_each(hessian, rhs, start, _SWEEPS, _TOL / 10)

    def trial(length: Array) -> Array:
        return np.asarray(np.maximum(w + length * (goal - w), floor))

    losses = partial(first_losses, divergence, cells, problem.others)
    return backtrack(w, trial, gradient, loss, terms, losses)


def _level_start(cells: Cells, problem: RowProblem) -> Array:
    """Equal scores that give each row its total, or less where that would pass the ceiling."""
    ones = np.ones((cells.pattern.shape[0], problem.others[0].shape[1]))
    reach = cells.total_weight((ones, *problem.others), 0).sum(axis=1)
    level = divide(cells.margin(cells.b, 0), reach)
    highest = np.prod([factor.max(axis=0) for factor in problem.others], axis=0).sum()
    level = np.minimum(
        np.where(level > 0, level, 1 / highest), 0.9 * problem.divergence.ceiling / highest
    )
    return np.asarray(ones * level[:, None])
