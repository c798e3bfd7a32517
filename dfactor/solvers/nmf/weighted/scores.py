"""The best row of the first factor for each new row, by Newton's method, one row at a time."""

from dataclasses import dataclass, replace

import numpy as np

from dfactor.engine import Block
from dfactor.ops import grams
from dfactor.ops.arrays import Array, Rows, divide, row_range, scale_columns
from dfactor.ops.divergence import Divergence
from dfactor.ops.gaps import fill_gaps, locate_gaps
from dfactor.solvers.nmf.penalty import Terms
from dfactor.solvers.nmf.poisson_rows import first_scores
from dfactor.solvers.nmf.weighted.cells import Cells
from dfactor.solvers.nmf.weighted.layout import CellLayout
from dfactor.solvers.nmf.weighted.rules import (
    FLOOR,
    MOST_SHRINKAGE,
    Multiplicative,
    shortfall,
    split_gradient,
    warmed,
)
from dfactor.solvers.nmf.weighted.tensor import check

_WARM_UP, _EM_STEPS = 3, 15
_NEWTON_STEPS = 100
_SWEEPS = 100
_STUCK = 1e-8
_HEADROOMS, _ROUGH = (2e-2, 2e-4), 1e-3
# Of every component's total: a feature under this held only zeros, and was fitted at a floor.
_UNSEEN = 2e-10
_TOL = {4: 1e-4, 8: 1e-7}
"""The relative error of a row's scores, by the bytes of the data's type."""


@dataclass(frozen=True, eq=False)
class RowProblem:
    layout: CellLayout
    divergence: Divergence
    others: tuple[Array, ...]
    """The factors after the first. Cells where one is NaN are ignored."""
    terms: Terms
    gap_prior: tuple[float, Array] | None = None
    """Under the squared loss: a gap counts as a cell of this weight, holding what these scores
    predict."""


def best_rows(block: Block, problem: RowProblem) -> Array:
    """NaN for a row that has no cell. Each row stops by itself, whatever its neighbours do."""
    rank = problem.others[0].shape[1]
    known = _known(problem)
    layout = replace(problem.layout, depth=rank + grams.packed_size(rank))
    others = tuple(np.nan_to_num(factor).astype(np.float64) for factor in problem.others)
    if not problem.divergence.is_quadratic:
        others = tuple(np.maximum(factor, FLOOR * factor.max()) for factor in others)
    problem = replace(problem, others=others)
    w = np.full((block.x.shape[0], rank), np.nan)
    for rows, tile in layout.tiles(block):
        cells = tile.among(known)
        check(block, rows, cells, problem.divergence)
        if problem.divergence.is_quadratic:
            scores = _least_squares(cells, problem)
        else:
            start = _by_em(row_range(block.x, rows.start, rows.stop), problem, known)
            scores = _by_barriers(cells, problem, start, _TOL[block.x.dtype.itemsize])
        w[rows] = np.where(cells.has_cells[:, None], scores, np.nan)
    return w.astype(block.x.dtype)


def _known(problem: RowProblem) -> tuple[Array, ...]:
    """Which indices say something of a row's scores. A count where no component has any mass
    could only be met by raising them all."""
    beta, weights = problem.divergence.degree, problem.layout.feature_weights
    beta = 1 if problem.divergence.is_bounded else beta  # Near 0, it is the loss of counts.
    if not 0 < beta < 2:
        return tuple(~np.isnan(factor[:, 0]) for factor in problem.others)
    scales = 1 if weights is None or len(problem.others) > 1 else weights[:, None] ** (1 / beta)
    masses = (np.nan_to_num(factor) * scales for factor in problem.others)
    return tuple((mass > _UNSEEN * mass.sum(axis=0)).any(axis=1) for mass in masses)


def _least_squares(cells: Cells, problem: RowProblem) -> Array:
    factors = (np.empty(0), *problem.others)
    gram, rhs = cells.total(cells.a, factors, 0, grams.pairs), cells.total(cells.b, factors, 0)
    if problem.gap_prior and problem.layout.listed and len(problem.others) == 1:
        seen = cells.total((cells.a > 0) * 1.0, factors, 0, grams.pairs)
        lost = grams.packed(factors[1].T @ factors[1]) - seen
        gram, rhs = with_gap_prior(gram, rhs, lost, *problem.gap_prior)
    return grams.solve_each(*problem.terms.added(gram, rhs))


def with_gap_prior(
    gram: Array, rhs: Array, lost: Array, weight: float, usual: Array
) -> tuple[Array, Array]:
    pull = grams.times_each(lost, np.tile(usual.astype(np.float64), (len(lost), 1)))
    return gram + weight * lost, rhs + weight * pull


def _by_em(x: Rows, problem: RowProblem, known: tuple[Array, ...]) -> Array | None:
    """A start for plain counts, from steps that cost a tenth of Newton's."""
    layout = problem.layout
    plain = layout.sparse_zeros and not layout.listed and layout.feature_weights is None
    if not plain or len(known) > 1:
        return None
    totals = problem.others[0].sum(axis=0)
    x = fill_gaps(x, gaps := locate_gaps(x), 0)
    x = x if known[0].all() else scale_columns(x, known[0])
    return np.asarray(
        first_scores(x, (problem.others[0] / totals).astype(x.dtype), _EM_STEPS, gaps) / totals
    )


def _by_barriers(cells: Cells, problem: RowProblem, start: Array | None, tol: float) -> Array:
    """Under a ceiling, wide barriers come first, as in an interior-point method."""
    ceiling = problem.divergence.ceiling
    for room in _HEADROOMS if ceiling < np.inf else ():
        start = _newton(cells.capped(ceiling - room, ceiling), problem, start, _ROUGH)
    return _newton(cells, problem, start, tol)


def _newton(cells: Cells, problem: RowProblem, start: Array | None, tol: float) -> Array:
    """Each look at the cells both judges a row's last step, and gives its next one."""
    divergence, others, terms = problem.divergence, problem.others, problem.terms
    w = _level_start(cells, problem)
    floor = FLOOR * w[:, :1]
    if start is None:
        rule = Multiplicative(divergence, floor, divergence.exponent(bool(terms.quadratic.any())))
        trial = warmed(rule, cells, (w, *others), terms, _WARM_UP)
    else:
        trial = np.maximum(start, floor)
    # Under the exact Hessian, the error after a step is about the square of that step.
    last_step = tol**0.75 if divergence.convex and not divergence.is_bounded else tol
    moving, losses, slopes = np.arange(len(w)), np.full(len(w), np.inf), np.zeros(w.shape)
    for _ in range(_NEWTON_STEPS):
        loss, gradient, goal, size = _newton_step(cells, problem, trial, tol)
        good = shortfall(loss, losses[moving], slopes[moving], trial - w[moving]) <= 0
        accepted = moving[good]
        w[accepted], losses[accepted], slopes[accepted] = trial[good], loss[good], gradient[good]
        now = w[moving]
        shorter = now + (trial - now) / 3
        trial = np.where(good[:, None], np.maximum(goal, MOST_SHRINKAGE * now), shorter)
        trial = np.maximum(trial, floor[moving])
        ends = good & (size <= last_step)
        # A step that is not checked may only move away from a ceiling.
        w[moving[ends]] = (goal if not divergence.is_bounded else now * (goal > 0))[ends]
        stuck = ~good & (np.abs(trial - now).max(axis=1) <= _STUCK * now.max(axis=1))
        if not (still := ~ends & ~stuck).any():
            break
        if not still.all():
            moving, trial, cells = moving[still], trial[still], cells.rows(still)
    return np.where(w > floor, w, 0)


def _newton_step(cells: Cells, problem: RowProblem, w: Array, tol: float) -> tuple[Array, ...]:
    """Each row's loss and gradient, and the least point of its quadratic model, and the relative
    length of the step to there."""
    divergence, terms, factors = problem.divergence, problem.terms, (w, *problem.others)
    y = cells.predictions(factors)
    down, up, loss = split_gradient(divergence, cells, factors, 0, with_loss=True, y=y)
    gradient = up - down + w @ terms.quadratic + terms.linear
    convexity = divergence.convexity(cells.t, y)
    hessian = cells.total(
        convexity if cells.plain else cells.a * convexity, factors, 0, grams.pairs
    )
    hessian += grams.packed(terms.quadratic)
    # Without curvature, as in a row of zeros, the gradient alone says that a score is not needed.
    start = w * hessian.any(axis=1, keepdims=True)
    rhs = grams.times_each(hessian, w) - gradient
    if divergence.is_bounded:
        goal = grams.pivot_each(hessian, rhs, start)
    else:
        goal = grams.sweep_each(hessian, rhs, start, _SWEEPS, tol / 10)
    step = goal - w
    squares = [np.einsum("ij,ij->i", grams.times_each(hessian, v), v) for v in (step, w)]
    size = np.maximum(np.abs(step).max(axis=1) / w.max(axis=1), np.sqrt(np.abs(divide(*squares))))
    return loss + terms.value(w), gradient, goal, size * goal.any(axis=1)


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
