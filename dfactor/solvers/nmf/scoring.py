"""The scores of new samples under a fitted NMF or NTF."""

from collections.abc import Callable
from functools import partial

import numpy as np

from dfactor.engine import Block
from dfactor.ops import grams, nnls
from dfactor.ops.arrays import Array
from dfactor.solvers.nmf import outer
from dfactor.solvers.nmf.weighted.scores import RowProblem, best_rows, with_gap_prior
from dfactor.solvers.projection import Gaps, Projection, scores

# A Gram matrix that is found by subtraction holds rounding where it should be zero.
_DAMPING = 1e-10


def scorer(problem: RowProblem, cell_weights: bool) -> Callable[[Block], Array]:
    if shares_gram(problem, cell_weights):
        return partial(scores, projection=projection(problem))
    return partial(best_rows, problem=problem)


def shares_gram(problem: RowProblem, cell_weights: bool) -> bool:
    """Whether all complete samples have one Gram matrix."""
    return problem.divergence.is_quadratic and not (problem.layout.listed or cell_weights)


def projection(problem: RowProblem) -> Projection:
    weights, terms = problem.layout.feature_weights, problem.terms
    roots = 1.0 if weights is None else np.sqrt(weights)[:, None]
    design = outer.flattened([factor.T.astype(np.float64) for factor in problem.others]).T * roots
    gram = np.nan_to_num(design).T @ np.nan_to_num(design) + terms.quadratic
    finish = partial(_complete, gram=gram, linear=terms.linear)
    gaps = Gaps(design, partial(_holed, gram=gram, linear=terms.linear, prior=problem.gap_prior))
    return Projection(design * roots, finish=finish, non_negative=True, gaps=gaps)


def _complete(cross: Array, gram: Array, linear: Array) -> Array:
    return nnls.exact(gram, cross - linear if linear.any() else cross)


def _holed(
    cross: Array, lost: Array, gram: Array, linear: Array, prior: tuple[float, Array] | None
) -> Array:
    whole = grams.packed(gram + _DAMPING * np.diag(np.diag(gram)))
    system = whole - lost, cross - linear
    return grams.solve_each(*(with_gap_prior(*system, lost, *prior) if prior else system))
