"""How one factor is improved while the others are fixed. Its rows are then separate problems.

A rule says what to sum over the cells, and takes a step from those sums. The same rule serves the
first mode, inside a task, and the other modes, whose sums take a pass.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from dfactor.ops import grams, weighing
from dfactor.ops.arrays import Array, divide
from dfactor.ops.divergence import Divergence
from dfactor.solvers.nmf.penalty import Terms
from dfactor.solvers.nmf.weighted.cells import Cells, Factors

RuleSums: TypeAlias = tuple[Array, Array, Array]
"""Two arrays with a row for each row of the factor, and the loss of each row."""
Losses: TypeAlias = Callable[[Array], Array]
"""The loss of each row of a trial factor."""

FLOOR = 1e-12
"""The least entry of a factor, as a share of the centre, under the rules that need y > 0."""
_SWEEPS = 10
MOST_SHRINKAGE = 1e-3
"""From a prediction that has collapsed, Newton's method can only double it at each step."""
_BACKTRACKS = 25
_ARMIJO = 1e-4
_ROUNDING = 1e-12


@dataclass(frozen=True)
class LeastSquares:
    """G = sum a h h' and z = sum b h, then coordinate sweeps. The loss lacks sum a t^2 / 2."""

    def sums(self, cells: Cells, factors: Factors, mode: int) -> RuleSums:
        gram = cells.total(cells.a, factors, mode, grams.pairs)
        cross = cells.total(cells.b, factors, mode)
        return gram, cross, np.zeros(0) if mode else grams.quadratic(gram, cross, factors[0])

    def step(self, factor: Array, sums: RuleSums, terms: Terms, losses: Losses) -> Array:
        return grams.sweep_each(*terms.added(*sums[:2]), factor, _SWEEPS)


@dataclass(frozen=True)
class Newton:
    """Towards the least point of each row's quadratic model, as far as Armijo's rule allows.

    Near its ceiling a loss is far steeper in some directions than in others, and steps that follow
    the gradient stall there.
    """

    divergence: Divergence
    floor: float

    def sums(self, cells: Cells, factors: Factors, mode: int) -> RuleSums:
        y = cells.predictions(factors)
        down, up, loss = split_gradient(self.divergence, cells, factors, mode, True, y)
        convexity = cells.a * self.divergence.convexity(cells.t, y)
        return cells.total(convexity, factors, mode, grams.pairs), up - down, loss

    def step(self, factor: Array, sums: RuleSums, terms: Terms, losses: Losses) -> Array:
        hessian, gradient, loss = sums
        gram, rhs = terms.added(hessian, grams.times_each(hessian, factor) - gradient)
        goal = grams.pivot_each(gram, rhs, factor)
        goal = np.maximum(goal, np.maximum(MOST_SHRINKAGE * factor, self.floor))

        def trial(length: Array) -> Array:
            return np.asarray(factor + length * (goal - factor))

        return backtrack(factor, trial, grams.times_each(gram, factor) - rhs, loss, terms, losses)


@dataclass(frozen=True)
class Multiplicative:
    """F <- F * (down / up)^exponent, where the gradient is up - down."""

    divergence: Divergence
    floor: Array | float
    exponent: float

    def sums(self, cells: Cells, factors: Factors, mode: int) -> RuleSums:
        with_loss = mode == 0 or self.divergence.is_bounded
        return split_gradient(self.divergence, cells, factors, mode, with_loss)

    def step(self, factor: Array, sums: RuleSums, terms: Terms, losses: Losses) -> Array:
        down, up = _with_penalty(factor, sums, terms)
        ratio = divide(down, up)

        def trial(length: Array | float) -> Array:
            return np.maximum(factor * ratio ** (self.exponent * length), self.floor)

        if not self.divergence.is_bounded:
            return trial(1.0)
        return backtrack(factor, trial, up - down, sums[2], terms, losses)


@dataclass(frozen=True)
class ProjectedGradient:
    """F <- max(floor, F - step gradient), with Armijo's rule for each row's step."""

    divergence: Divergence
    floor: float

    def sums(self, cells: Cells, factors: Factors, mode: int) -> RuleSums:
        return split_gradient(self.divergence, cells, factors, mode, with_loss=True)

    def step(self, factor: Array, sums: RuleSums, terms: Terms, losses: Losses) -> Array:
        down, up = _with_penalty(factor, sums, terms)
        # The loss is steepest along about the row itself, and `up` gives its curvature there.
        first = 8 * divide((factor**2).sum(axis=1), (factor * up).sum(axis=1))[:, None]

        def trial(length: Array) -> Array:
            return np.asarray(np.maximum(factor - length * first * (up - down), self.floor))

        return backtrack(factor, trial, up - down, sums[2], terms, losses)


UpdateRule: TypeAlias = LeastSquares | Newton | Multiplicative | ProjectedGradient


def warmed(rule: UpdateRule, cells: Cells, factors: Factors, terms: Terms, steps: int) -> Array:
    """The first factor after so many steps of its own. Least squares needs its sums only once."""
    w, *others = factors
    if isinstance(rule, LeastSquares):
        gram, cross, _ = rule.sums(cells, factors, 0)
        return grams.sweep_each(*terms.added(gram, cross), w, _SWEEPS * steps)
    losses = partial(first_losses, rule.divergence, cells, others)
    for _ in range(steps):
        if rule.divergence.is_bounded:
            sums = rule.sums(cells, (w, *others), 0)
        else:
            sums = split_gradient(rule.divergence, cells, (w, *others), 0, with_loss=False)
        w = rule.step(w, sums, terms, losses)
    return w


def split_gradient(
    divergence: Divergence,
    cells: Cells,
    factors: Factors,
    mode: int,
    with_loss: bool,
    y: Array | None = None,
) -> RuleSums:
    """sum phi'' b+ h and sum phi'' (a y + b-) h"""
    y = cells.predictions(factors) if y is None else y
    if divergence.skips_zeros:
        down, up = cells.total(cells.b / y, factors, mode), cells.total_weight(factors, mode)
    else:
        terms = weighing.slopes(cells.a, cells.b, y, divergence.curvature(y))
        down, up = (cells.total(term, factors, mode) for term in terms)
    return down, up, row_losses(divergence, cells, factors, mode, y) if with_loss else np.zeros(0)


def row_losses(
    divergence: Divergence, cells: Cells, factors: Factors, mode: int, y: Array | None = None
) -> Array:
    y = cells.predictions(factors) if y is None else y
    losses = divergence.loss(cells.t, y)
    if cells.zeros is None:
        return cells.margin(losses if cells.plain else cells.a * losses, mode)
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
        loss = losses(tried) + terms.value(tried)
        accepted = waiting & (shortfall(loss, before + penalty, gradient, tried - factor) <= 0)
        best[accepted], waiting = tried[accepted], waiting & ~accepted
        length /= 3
    return best


def shortfall(loss: Array, before: Array, gradient: Array, step: Array) -> Array:
    """By how much each row's step misses Armijo's rule."""
    enough = before + _ARMIJO * np.einsum("ij,ij->i", gradient, step)
    with np.errstate(invalid="ignore"):
        return np.asarray(loss - enough)


def _with_penalty(factor: Array, sums: RuleSums, terms: Terms) -> tuple[Array, Array]:
    up = sums[1] + terms.shares * (factor @ terms.quadratic + np.maximum(terms.linear, 0))
    return sums[0] + terms.shares * np.maximum(-terms.linear, 0), up
