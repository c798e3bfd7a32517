"""A whole fit: choose the ridge on held-out cells, then descend from each start.

The search for the ridge and the way to a start take most of the iterations. So on large data they
get a sample of the rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from math import prod
from typing import Literal, TypeAlias

import numpy as np

from dfactor.engine import Block, Run, one_blas_thread
from dfactor.ops.arrays import Array
from dfactor.ops.divergence import SQUARED
from dfactor.ops.grams import packed_size
from dfactor.solvers.loop import Stop, iterate
from dfactor.solvers.weighted.descent import Held, Point, Setting, descend
from dfactor.solvers.weighted.penalty import Penalty, Terms
from dfactor.solvers.weighted.rules import LeastSquares, Multiplicative, ProjectedGradient, Rule
from dfactor.solvers.weighted.sample import at_hand, sampled
from dfactor.solvers.weighted.tensor import Tensor

FLOOR = 1e-12
"""The least entry of a factor, as a share of the centre, under the rules that need y > 0."""
Start: TypeAlias = tuple[Array, ...] | None

# On a sample the ridge must also steady the other factors, and too much of it does more harm than
# too little.
_MORE_ROWS = 0.7
_TRIALS = 20
_LEAST_SQUARES_TRIAL = 15
_MULTIPLICATIVE_TRIAL = 30
_SQUARED_START, _START_RIDGE = 15, 0.03
_SAMPLE_TOL, _SAMPLE_ITERATIONS = 1e-3, 100
_LIFT = 0.05
"""The share of its mean that a factor from least squares gains, before it is multiplied."""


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
    patience: int = 5
    """Over how many iterations that fall is taken, if they have momentum."""
    change_tol: float = 0.0
    """Stop too once no entry of a factor moves by more."""
    max_iter: int = 200
    restarts: int = 1
    seed: int = 0
    start: Start = None
    """The factors after the first, whose own start may ride with the blocks."""


@dataclass(frozen=True, eq=False)
class Solution:
    tensor: Tensor
    point: Point
    penalty: Penalty
    losses: list[float]
    """With the penalties, after each iteration."""
    converged: bool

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
    with one_blas_thread(), Run(tensor.data.run.method) as run:
        small, ridge, found = None, problem.ridge, []
        seeks_start = problem.solver == "auto" and problem.start is None
        if (seeks_start or ridge == "auto") and not tensor.layout.trailing:
            small = sampled(tensor, problem.components, problem.seed, run)
        # The ridge has to outweigh the noise's largest singular value, and grows in proportion.
        growth = _noise_edge(tensor) / _noise_edge(small or tensor)
        if ridge == "auto" and small:
            ridge = _tuned(small, problem) * growth * _MORE_ROWS
        elif ridge == "auto":
            ridge = _tuned(tensor if tensor.layout.trailing else at_hand(tensor, run), problem)
        for restart in range(problem.restarts):
            own = replace(problem, seed=problem.seed + restart)
            if seeks_start:
                own = replace(own, start=_start(small or tensor, own, ridge / growth, bool(small)))
            found.append(_descend(tensor, own, ridge))
    return min(found, key=lambda solution: solution.losses[-1])


def _descend(tensor: Tensor, problem: Problem, ridge: float) -> Solution:
    penalty, accelerate = _in_units(tensor, problem, ridge), problem.solver == "auto"
    setting = _setting(tensor, problem, penalty)
    scale = tensor.weight * tensor.mean**2 * tensor.divergence.curvature(tensor.mean)
    stop = Stop(problem.tol, problem.max_iter, 1e-13 * scale, problem.patience if accelerate else 1)
    steps = descend(tensor, setting, penalty, accelerate=accelerate, start=problem.start)
    found = iterate(_while_moving(steps, problem.change_tol), stop, tensor.data.report)
    return Solution(tensor, found.model, penalty, found.losses, found.converged)


def _start(tensor: Tensor, problem: Problem, ridge: float, is_sample: bool) -> Start:
    """Least squares leaves a random start in far fewer iterations than the rules that multiply."""
    divergence = tensor.divergence
    if divergence != SQUARED and divergence.ceiling == np.inf and not tensor.layout.sparse_zeros:
        squared, in_units = replace(tensor, divergence=SQUARED), divergence.curvature(tensor.mean)
        first = replace(problem, tol=_SAMPLE_TOL, max_iter=_SQUARED_START)
        if tensor.data.fits(_size_of_sums(squared, problem)):
            # Some ridge keeps a component from dying in the first steps.
            gentle = max(
                ridge / in_units, _START_RIDGE * _flattening_ridge(squared, problem.components)
            )
            others = _others(_descend(squared, replace(first, centred=True), gentle))
            # A zero would stay zero for ever.
            problem = replace(problem, start=tuple(own + _LIFT * own.mean() for own in others))
    if not is_sample:
        return problem.start
    rough = replace(problem, tol=_SAMPLE_TOL, max_iter=_SAMPLE_ITERATIONS)
    return _others(_descend(tensor, rough, ridge)) if divergence.ceiling == np.inf else None


def _others(found: Solution) -> tuple[Array, ...]:
    return tuple(found.others(fill=found.centre))


def _noise_edge(tensor: Tensor) -> float:
    return float(np.sqrt(tensor.weight_squares) * sum(size**-0.5 for size in tensor.shape))


def _flattening_ridge(tensor: Tensor, rank: int) -> float:
    """Twice the largest singular value that the targets would have if they were all noise."""
    spread = np.sqrt(max(tensor.energy / tensor.weight - (tensor.total / tensor.weight) ** 2, 0))
    # These are 1 for a matrix under the squared loss, and free the others of the data's units.
    unit = tensor.divergence.curvature(tensor.mean) * tensor.centre(rank) ** (len(tensor.shape) - 2)
    return float(2 * spread * _noise_edge(tensor) * unit)


def _tuned(tensor: Tensor, problem: Problem) -> float:
    """Lower the ridge from where it flattens noise, until it fails twice."""
    order, ridge = len(tensor.shape), _flattening_ridge(tensor, problem.components)
    squared = tensor.divergence == SQUARED
    problem = replace(problem, solver="auto", start=None)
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
    return ridges[len(scores) - 1 - int(np.argmin(scores[::-1]))]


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
    tensor.data.require(
        _size_of_sums(tensor, problem), "the sums for one factor", "Ask for fewer components"
    )
    # Entries reach 1.5 times their scale, and no prediction may start at the ceiling.
    scale = min(centre, (divergence.ceiling / rank) ** (1 / len(tensor.shape)) / 1.51)
    layout = replace(layout, depth=_depth(tensor, problem))
    fits_first = problem.solver == "auto" and problem.start is not None and not layout.trailing
    return Setting(layout, divergence, rule, rank, scale, problem.seed, fits_first=fits_first)


def _depth(tensor: Tensor, problem: Problem) -> int:
    rank, by_grams = problem.components, problem.solver in ("auto", "als")
    return rank + (packed_size(rank) if by_grams and tensor.divergence == SQUARED else rank)


def _size_of_sums(tensor: Tensor, problem: Problem) -> int:
    sizes = tensor.layout.sizes
    return 8 * _depth(tensor, problem) * (max(sizes) if tensor.layout.listed else prod(sizes))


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
