"""A whole fit: choose the ridge on held-out cells, then descend from each start."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from math import prod
from typing import Literal

import numpy as np

from dfactor.engine import Block, one_blas_thread
from dfactor.ops.arrays import Array
from dfactor.ops.divergence import SQUARED
from dfactor.ops.grams import packed_size
from dfactor.solvers.loop import Stop, iterate
from dfactor.solvers.weighted.descent import Held, Point, Setting, descend
from dfactor.solvers.weighted.penalty import Penalty, Terms
from dfactor.solvers.weighted.rules import LeastSquares, Multiplicative, ProjectedGradient, Rule
from dfactor.solvers.weighted.tensor import Tensor

FLOOR = 1e-12
"""The least entry of a factor, as a share of the centre, under the rules that need y > 0."""
_TRIALS = 20
_LEAST_SQUARES_TRIAL = 15
_MULTIPLICATIVE_TRIAL = 30


@dataclass(frozen=True, eq=False)
class Problem:
    components: int
    solver: Literal["auto", "als", "mu", "pg"] = "auto"
    """The default adds momentum to "als" under the squared loss, and to "mu" under any other."""
    ridge: float | Literal["auto"] = 0.0
    centred: bool = True
    """Without it, c is 0."""
    penalty: Penalty = field(default_factory=Penalty)
    """Free of the data's units: see `_in_units`."""
    tol: float = 1e-4
    """The relative fall in loss at which to stop."""
    change_tol: float = 0.0
    """Stop too once no entry of a factor moves by more."""
    max_iter: int = 200
    restarts: int = 1
    seed: int = 0
    start: tuple[Array, ...] | None = None
    """The factors after the first, whose own start may ride with the blocks."""


@dataclass(frozen=True, eq=False)
class Solution:
    tensor: Tensor
    point: Point
    penalty: Penalty
    losses: list[float]
    """With the penalties, after each iteration."""
    converged: bool
    trials: dict[float, float]
    """The held-out sum of a (t - y)^2 for each ridge that was tried."""

    @property
    def ridge(self) -> float:
        return self.penalty.ridge

    @property
    def centre(self) -> float:
        """The entry at which every prediction is the mean, whether or not the ridge is centred."""
        return self.tensor.centre(self.point.others[0].shape[1])

    def terms(self, mode: int) -> Terms:
        """The penalty on one more row of that mode's factor."""
        return self.penalty.terms(self.point.sizes, mode)

    def others(self, fill: float = np.nan) -> list[Array]:
        """The factors after the first, with `fill` in the rows that have no cell."""
        masks = zip(self.tensor.present, self.point.others, strict=True)
        return [np.where(mask[:, None], factor, fill) for mask, factor in masks]

    def factors(self, fill: float = np.nan) -> list[Array]:
        """Every factor. Collecting the first is a pass, so the run must still be open."""
        parts = self.tensor.data.consult("factor", _first_factor, self.point.state, fill)
        parts.sort(key=lambda part: part[0])
        return [np.concatenate([rows for _, rows in parts]), *self.others(fill)]


def solve(tensor: Tensor, problem: Problem) -> Solution:
    if problem.solver == "als" and tensor.divergence != SQUARED:
        raise ValueError("Least squares can minimise only loss='frobenius'. Use solver='auto'")
    with one_blas_thread():
        trials = _tune(tensor, problem) if problem.ridge == "auto" else {}
        ridge = (
            problem.ridge
            if problem.ridge != "auto"
            else min(reversed(trials), key=trials.__getitem__)
        )
        penalty, found = _in_units(tensor, problem, ridge), []
        accelerate = problem.solver == "auto"
        stop = Stop(problem.tol, problem.max_iter, patience=5 if accelerate else 1)
        scale = tensor.weight * tensor.mean**2 * tensor.divergence.curvature(tensor.mean)
        for restart in range(problem.restarts):
            setting = replace(_setting(tensor, problem, penalty), seed=problem.seed + restart)
            steps = descend(tensor, setting, penalty, accelerate=accelerate, start=problem.start)
            steps = _while_moving(steps, problem.change_tol)
            found.append(iterate(steps, replace(stop, noise=1e-13 * scale), tensor.data.report))
    best = min(found, key=lambda outcome: outcome.losses[-1])
    return Solution(tensor, best.model, penalty, best.losses, best.converged, trials)


def _tune(tensor: Tensor, problem: Problem) -> dict[float, float]:
    """Lower the ridge from above the noise's largest singular value, until it fails twice."""
    order, rank = len(tensor.shape), problem.components
    spread = np.sqrt(max(tensor.energy / tensor.weight - (tensor.total / tensor.weight) ** 2, 0))
    ridge = 2 * spread * np.sqrt(tensor.weight_squares) * sum(n**-0.5 for n in tensor.shape)
    # These are 1 for a matrix under the squared loss, and free the others of the data's units.
    ridge *= tensor.divergence.curvature(tensor.mean) * tensor.centre(rank) ** (order - 2)
    squared = tensor.divergence == SQUARED
    problem = replace(problem, solver="auto")
    stop = Stop(0, _LEAST_SQUARES_TRIAL if squared else _MULTIPLICATIVE_TRIAL)
    scores: list[float] = []
    # Other losses are far from their curvature at the mean, so they search a wider range.
    ridges = [float(ridge / (np.sqrt(2) if squared else 2) ** number) for number in range(_TRIALS)]
    for ridge in ridges:
        penalty = _in_units(tensor, problem, ridge)
        setting = replace(_setting(tensor, problem, penalty), holdout=problem.seed)
        steps = descend(tensor, setting, penalty, accelerate=not squared or order > 2)
        point = iterate(steps, stop).model
        score = tensor.data.consult("score", _held_out_error, point.state, setting, point.others)
        tensor.data.report(score, "held-out error")
        scores.append(score)
        # While the ridge flattens every component the scores barely differ, and may rise.
        if len(scores) > 2 and min(scores[-2:]) > min(scores) and _has_moved(scores):
            break
    return dict(zip(ridges, scores, strict=False))


def _has_moved(scores: list[float]) -> bool:
    return max(scores) > 1.001 * min(scores)


def _setting(tensor: Tensor, problem: Problem, penalty: Penalty) -> Setting:
    divergence, rank, layout = tensor.divergence, problem.components, tensor.layout
    centre = tensor.centre(rank)
    rule: Rule
    if problem.solver == "pg":
        rule = ProjectedGradient(divergence, FLOOR * centre)
    elif problem.solver == "mu" or divergence != SQUARED:
        rule = Multiplicative(divergence, FLOOR * centre, divergence.exponent(penalty.active))
    else:
        rule = LeastSquares()
    depth = rank + (packed_size(rank) if isinstance(rule, LeastSquares) else rank)
    width = max(layout.sizes) if layout.listed else prod(layout.sizes)
    tensor.data.require(8 * depth * width, "the sums for one factor", "Ask for fewer components")
    # Entries reach 1.5 times their scale, and no prediction may start at the ceiling.
    scale = min(centre, (divergence.ceiling / rank) ** (1 / len(tensor.shape)) / 1.51)
    layout = replace(layout, depth=depth)
    return Setting(layout, divergence, rule, rank, scale, problem.seed)


def _in_units(tensor: Tensor, problem: Problem, ridge: float) -> Penalty:
    """The penalties as if the loss were the squared one that has its curvature at the mean.

    An L1 penalty is in units of the length of a typical slice of its mode.
    """
    given, cells = problem.penalty, prod(tensor.shape)
    unit = tensor.divergence.curvature(tensor.mean) * tensor.weight / cells
    energy = tensor.energy / tensor.weight * cells
    l1 = (unit * own * (energy / n) ** 0.5 for own, n in zip(given.l1, tensor.shape, strict=False))
    centre = tensor.centre(problem.components) if problem.centred else 0.0
    return Penalty(
        tuple(l1), unit * given.l2, unit * given.overlap, given.overlap_mode, ridge, centre
    )


def _while_moving(
    steps: Iterator[tuple[Point, float]], change_tol: float
) -> Iterator[tuple[Point, float]]:
    for point, loss in steps:
        yield point, loss
        if point.change < change_tol:
            return


def _held_out_error(block: Block, held: Held, setting: Setting, others: tuple[Array, ...]) -> float:
    total, index = 0.0, block.index
    for rows, cells in setting.layout.tiles(block):
        y = cells.predictions((held.scored[rows], *others))
        chosen = cells.held_out(index[rows], setting.holdout or 0)
        total += float(np.vdot(cells.a * chosen, (cells.t - y) ** 2))
    return total


def _first_factor(block: Block, held: Held, fill: float) -> list[tuple[int, Array]]:
    return [(block.start, np.where(held.present[:, None], held.scored, fill))]
