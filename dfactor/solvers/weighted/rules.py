"""How one factor is improved while the others are fixed. Its rows are then separate problems.

A rule says what to sum over the cells, and takes a step from those sums. The same rule serves the
first mode, inside a task, and the other modes, whose sums take a pass.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from dfactor.ops import grams
from dfactor.ops.arrays import Array, divide
from dfactor.ops.divergence import KULLBACK_LEIBLER, Divergence
from dfactor.solvers.weighted.cells import Cells, Factors
from dfactor.solvers.weighted.penalty import Terms

Sums: TypeAlias = tuple[Array, Array, Array]
"""Two arrays with a row for each row of the factor, and the loss of each row."""
Losses: TypeAlias = Callable[[Array], Array]
"""The loss of each row of a trial factor."""

_SWEEPS = 10
_BACKTRACKS = 25
_ARMIJO = 1e-4
_ROUNDING = 1e-12


@dataclass(frozen=True)
class LeastSquares:
    """G = sum a h h' and z = sum b h, then coordinate sweeps. The loss lacks sum a t^2 / 2."""

    def sums(self, cells: Cells, factors: Factors, mode: int) -> Sums:
        gram = cells.total(cells.a, factors, mode, grams.pairs)
        cross = cells.total(cells.b, factors, mode)
        return gram, cross, np.zeros(0) if mode else grams.quadratic(gram, cross, factors[0])

    def step(self, factor: Array, sums: Sums, terms: Terms, losses: Losses) -> Array:
        gram = sums[0] + grams.packed(terms.quadratic)
        return grams.sweep_each(gram, sums[1] - terms.linear, factor, _SWEEPS)


@dataclass(frozen=True)
class Multiplicative:
    """F <- F * (down / up)^exponent, where the gradient is up - down."""

    divergence: Divergence
    floor: Array | float
    exponent: float

    def sums(self, cells: Cells, factors: Factors, mode: int) -> Sums:
        with_loss = mode == 0 or self.divergence.ceiling < np.inf
        return split_gradient(self.divergence, cells, factors, mode, with_loss)

    def step(self, factor: Array, sums: Sums, terms: Terms, losses: Losses) -> Array:
        down, up = _with_penalty(factor, sums, terms)
        ratio = divide(down, up)

        def trial(length: Array | float) -> Array:
            return np.maximum(factor * ratio ** (self.exponent * length), self.floor)

        if self.divergence.ceiling == np.inf:
            return trial(1.0)
        return backtrack(factor, trial, up - down, sums[2], terms, losses)


@dataclass(frozen=True)
class ProjectedGradient:
    """F <- max(floor, F - step gradient), with Armijo's rule for each row's step."""

    divergence: Divergence
    floor: float

    def sums(self, cells: Cells, factors: Factors, mode: int) -> Sums:
        return split_gradient(self.divergence, cells, factors, mode, with_loss=True)

    def step(self, factor: Array, sums: Sums, terms: Terms, losses: Losses) -> Array:
        down, up = _with_penalty(factor, sums, terms)
        # The loss is steepest along about the row itself, and `up` gives its curvature there.
        first = 8 * divide((factor**2).sum(axis=1), (factor * up).sum(axis=1))[:, None]

        def trial(length: Array) -> Array:
            return np.asarray(np.maximum(factor - length * first * (up - down), self.floor))

        return backtrack(factor, trial, up - down, sums[2], terms, losses)


Rule: TypeAlias = LeastSquares | Multiplicative | ProjectedGradient


def split_gradient(
    divergence: Divergence, cells: Cells, factors: Factors, mode: int, with_loss: bool
) -> Sums:
    """sum phi'' b+ h and sum phi'' (a y + b-) h"""
    y = cells.predictions(factors)
    curvature, positive = divergence.curvature(y), np.maximum(cells.b, 0)
    down = cells.total(curvature * positive, factors, mode)
    if divergence == KULLBACK_LEIBLER:
        up = cells.total_weight(factors, mode)
    else:
        up = cells.total(curvature * (cells.a * y + (positive - cells.b)), factors, mode)
    return down, up, row_losses(divergence, cells, factors, mode, y) if with_loss else np.zeros(0)


def row_losses(
    divergence: Divergence, cells: Cells, factors: Factors, mode: int, y: Array | None = None
) -> Array:
    y = cells.predictions(factors) if y is None else y
    # A gap's target of 0 would make some losses infinite, and no weight cancels that.
    losses = divergence.loss(cells.t if cells.whole else np.where(cells.a > 0, cells.t, y), y)
    if cells.zeros is None:
        return cells.margin(cells.a * losses, mode)
    every_y = np.einsum("ij,ij->i", factors[mode], cells.total_weight(factors, mode))
    return np.asarray(cells.margin(cells.a * (losses - y), mode) + every_y)


def first_losses(divergence: Divergence, cells: Cells, others: Factors, trial: Array) -> Array:
    return row_losses(divergence, cells, (trial, *others), 0)


def backtrack(
    factor: Array,
    trial: Callable[[Array], Array],
    gradient: Array,
    before: Array,
    terms: Terms,
    losses: Losses,
) -> Array:
    """Shorten each row's step until its loss has fallen by enough. A row that never does stays."""
    penalty = terms.value(factor)
    noise = _ROUNDING * (np.abs(before) + np.abs(penalty))
    best, length = factor.copy(), np.ones((len(factor), 1))
    waiting = np.isfinite(before)
    for _ in range(_BACKTRACKS):
        tried = np.where(waiting[:, None], trial(length), best)
        promised = np.einsum("ij,ij->i", gradient, tried - factor)
        waiting &= promised < -noise
        if not waiting.any():
            break
        enough = before + penalty + _ARMIJO * promised
        accepted = waiting & (losses(tried) + terms.value(tried) <= enough)
        best[accepted], waiting = tried[accepted], waiting & ~accepted
        length /= 3
    return best


def _with_penalty(factor: Array, sums: Sums, terms: Terms) -> tuple[Array, Array]:
    up = sums[1] + factor @ terms.quadratic + np.maximum(terms.linear, 0)
    return sums[0] + np.maximum(-terms.linear, 0), up
