"""A whole fit: choose the ridge on held-out cells, then descend from each start.

The search for the ridge and the way to a start take most of the iterations. So on large data they
get a sample of the rows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from math import prod
from typing import Literal, TypeAlias

import numpy as np

from dfactor.engine import Block, Blocks, Run, one_blas_thread
from dfactor.ops.arrays import Array
from dfactor.ops.divergence import SQUARED, Divergence
from dfactor.ops.grams import packed_size
from dfactor.solvers.loop import Stop, iterate
from dfactor.solvers.nmf.weighted.descent import CPPoint, FirstFactors, Setting, descend
from dfactor.solvers.nmf.weighted.layout import CellLayout
from dfactor.solvers.nmf.weighted.penalty import Penalty, Terms
from dfactor.solvers.nmf.weighted.rules import (
    LeastSquares,
    Multiplicative,
    Newton,
    ProjectedGradient,
    UpdateRule,
)
from dfactor.solvers.nmf.weighted.sample import at_hand, sampled
from dfactor.solvers.nmf.weighted.tensor import Tensor

FLOOR = 1e-12
"""The least entry of a factor, as a share of the centre, under the rules that need y > 0."""
Start: TypeAlias = tuple[Array, ...] | None

# On a sample the ridge must also steady the other factors, and too much of it does more harm than
# too little.
_MORE_ROWS = 0.7
_TRIALS, _PATIENCE = 24, 5
_LEAST_SQUARES_TRIAL = 12
_MULTIPLICATIVE_TRIAL = 30
_JITTER = 0.1
_HEADROOMS, _BARRIER_TOL = (1e-1, 1e-2), 1e-4
_SQUARED_START, _START_RIDGE = 15, 0.03
_SAMPLE_TOL, _SAMPLE_ITERATIONS = 1e-3, 100
_LIFT = 0.05
"""The share of its mean that a factor from least squares gains, before it is multiplied."""


@dataclass(frozen=True)
class Guess:
    """The factors after the first, to start from."""

    others: tuple[Array, ...]
    fitted: bool
    """Whether they are a least-squares fit already."""


@dataclass(frozen=True, eq=False)
class WeightedProblem:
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
    guess: Callable[[Tensor, Tensor, int, int | None], Guess | None] | None = None
    """Without a `start`: from the data, a sample of it, the number of the restart, and the seed of
    any cells that are held out."""


@dataclass(frozen=True, eq=False)
class WeightedResult:
    tensor: Tensor
    point: CPPoint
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
        tensor = self.tensor
        masks = zip(tensor.present, tensor.zero, self.point.others, strict=True)
        # What held only zeros has no more than a floor or the ridge gave it.
        return [np.where(at[:, None], own * ~zero[:, None], fill) for at, zero, own in masks]

    def factors(self, fill: float = np.nan) -> list[Array]:
        """Every factor. Collecting the first is a pass, so the run must still be open."""
        parts = self.tensor.data.reduce_with_state("factor", _first_factor, self.point.state, fill)
        parts.sort(key=lambda part: part[0])
        return [np.concatenate([rows for _, rows in parts]), *self.others(fill)]


def solve(tensor: Tensor, problem: WeightedProblem) -> WeightedResult:
    if problem.solver == "als" and tensor.divergence != SQUARED:
        raise ValueError("Least squares can minimise only loss='frobenius'. Use solver='auto'")
    with one_blas_thread(), Run(tensor.data.run.method) as run:
        small, ridge, found = None, problem.ridge, []
        seeks_start = problem.solver == "auto" and problem.start is None
        if (seeks_start or ridge == "auto") and not tensor.layout.trailing:
            small = sampled(tensor, problem.components, problem.seed, run)
        # The ridge has to outweigh the noise's largest singular value, and grows in proportion.
        growth = _noise_edge(tensor) / _noise_edge(small or tensor)
        for restart in range(problem.restarts):
            own, guess = replace(problem, seed=problem.seed + restart), None
            if problem.guess:
                holdout = problem.seed if ridge == "auto" and tensor.density < 0.9 else None
                guess = problem.guess(tensor, small or tensor, restart, holdout)
            if ridge == "auto":
                trial = small or (tensor if tensor.layout.trailing else at_hand(tensor, run))
                ridge, tuned = _tuned(trial, problem, guess)
                ridge *= growth * _MORE_ROWS if small else 1
                guess = tuned if seeks_start and not (guess and guess.fitted) else guess
            if seeks_start:
                own = replace(
                    own, start=_start(small or tensor, own, guess, ridge / growth, bool(small))
                )
            elif guess:
                own = replace(own, start=_lifted(guess.others))
            found.append(_descend(tensor, own, ridge))
    return min(found, key=lambda solution: solution.losses[-1])


def require_room(
    data: Blocks, layout: CellLayout, divergence: Divergence, rank: int, solver: str
) -> None:
    size = _size_of_sums(layout, divergence, rank, solver)
    data.require(size, "the sums for one factor", "Ask for fewer components")
    data.require_state(3 * 8 * rank)


def _descend(tensor: Tensor, problem: WeightedProblem, ridge: float) -> WeightedResult:
    penalty, accelerate = _in_units(tensor, problem, ridge), problem.solver == "auto"
    setting = _setting(tensor, problem, penalty)
    scale = tensor.weight * tensor.mean**2 * tensor.divergence.curvature(tensor.mean)
    stop = Stop(problem.tol, problem.max_iter, 1e-13 * scale, problem.patience if accelerate else 1)
    steps = descend(tensor, setting, penalty, accelerate=accelerate, start=problem.start)
    found = iterate(_while_moving(steps, problem.change_tol), stop, tensor.data.report)
    return WeightedResult(tensor, found.model, penalty, found.losses, found.converged)


def _start(
    tensor: Tensor, problem: WeightedProblem, guess: Guess | None, ridge: float, is_sample: bool
) -> Start:
    """Least squares leaves a poor start in far fewer iterations than the other rules."""
    divergence, start = tensor.divergence, guess.others if guess else None
    if guess and guess.fitted:  # And the sample may lack a group of rows that it has found.
        start = guess.others if divergence == SQUARED else _lifted(guess.others)
        is_sample = False
    elif divergence != SQUARED:
        start = start and _lifted(start)
        squared, in_units = replace(tensor, divergence=SQUARED), divergence.curvature(tensor.mean)
        size = _size_of_sums(tensor.layout, SQUARED, problem.components, "als")
        if not tensor.layout.sparse_zeros and tensor.data.fits(size):
            first = replace(problem, tol=_SAMPLE_TOL, max_iter=_SQUARED_START, start=start)
            # Some ridge keeps a component from dying in the first steps.
            gentle = max(
                ridge / in_units, _START_RIDGE * _flattening_ridge(squared, problem.components)
            )
            start = _lifted(_others(_descend(squared, replace(first, centred=True), gentle)))
    rough = replace(problem, tol=_SAMPLE_TOL, max_iter=_SAMPLE_ITERATIONS, start=start)
    if divergence.ceiling < np.inf:  # Wide barriers first, as in an interior-point method.
        for share in _HEADROOMS:
            layout = replace(tensor.layout, headroom=share * (divergence.ceiling - tensor.mean))
            rough = replace(rough, tol=max(problem.tol, _BARRIER_TOL), start=start)
            start = _others(_descend(replace(tensor, layout=layout), rough, ridge))
        return start
    return _others(_descend(tensor, rough, ridge)) if is_sample else start


def _lifted(others: tuple[Array, ...]) -> tuple[Array, ...]:
    """Under a rule that multiplies, a zero would stay zero for ever."""
    return tuple(own + _LIFT * own.mean() for own in others)


def _others(found: WeightedResult) -> tuple[Array, ...]:
    return tuple(found.others(fill=found.centre))


def _noise_edge(tensor: Tensor) -> float:
    return float(np.sqrt(tensor.weight_squares) * sum(size**-0.5 for size in tensor.shape))


def _flattening_ridge(tensor: Tensor, rank: int) -> float:
    """Twice the largest singular value that the targets would have if they were all noise."""
    spread = np.sqrt(max(tensor.energy / tensor.weight - (tensor.total / tensor.weight) ** 2, 0))
    # These are 1 for a matrix under the squared loss, and free the others of the data's units.
    unit = tensor.divergence.curvature(tensor.mean) * tensor.centre(rank) ** (len(tensor.shape) - 2)
    return float(2 * spread * _noise_edge(tensor) * unit)


def _tuned(tensor: Tensor, problem: WeightedProblem, guess: Guess | None) -> tuple[float, Guess]:
    """Lower the ridge from where it flattens noise, until it is past the best. Also the best fit.

    No trial starts cold, or its luck would count for more than its ridge: each starts from a
    guess that is a fit, or else from the trial before it.
    """
    # Cells are held out, and zeros are cells too.
    tensor = replace(tensor, layout=replace(tensor.layout, sparse_zeros=False))
    ridge = _flattening_ridge(tensor, problem.components)
    squared = tensor.divergence == SQUARED
    stop = Stop(0, _LEAST_SQUARES_TRIAL if squared else _MULTIPLICATIVE_TRIAL)
    start = guess.others if guess else None
    start = start if squared or start is None else _lifted(start)
    rng, centre = np.random.default_rng(problem.seed), tensor.centre(problem.components)
    trials: list[tuple[float, float, tuple[Array, ...]]] = []
    for number in range(_TRIALS):
        own = replace(problem, solver="auto", start=start)
        penalty = _in_units(tensor, own, ridge)
        setting = replace(_setting(tensor, own, penalty), holdout=problem.seed)
        steps = descend(tensor, setting, penalty, accelerate=True, start=start)
        point = iterate(steps, stop).model
        score = tensor.data.reduce_with_state(
            "score", _held_out_error, point.state, setting, point.others
        )
        tensor.data.report(score, "held-out error")
        others = tuple(
            np.where(at[:, None], f, centre)
            for at, f in zip(tensor.present, point.others, strict=True)
        )
        trials.append((score, ridge, others))
        scores = [trial[0] for trial in trials]
        if _is_past_the_best(scores):
            break
        if not (guess and guess.fitted):  # Components that a ridge has made alike must part again.
            start = tuple(f + _JITTER * centre * rng.random(f.shape) for f in others)
        # Far above the best ridge, the error falls as fast as it does.
        steep = number > 0 and score < 0.7 * scores[-2]
        ridge /= 2 if steep or not squared else np.sqrt(2)
    _, ridge, others = min(trials, key=lambda trial: trial[:2])
    return float(ridge), Guess(others, False)


def _is_past_the_best(scores: list[float]) -> bool:
    """While the ridge flattens components the scores barely differ, and may rise by chance."""
    since = len(scores) - 1 - int(np.argmax(np.array(scores) <= 1.0005 * min(scores)))
    clearly_worse = since >= 2 and min(scores[-2:]) > 1.05 * min(scores)
    return clearly_worse or (since >= _PATIENCE and max(scores) > 1.001 * min(scores))


def _setting(tensor: Tensor, problem: WeightedProblem, penalty: Penalty) -> Setting:
    divergence, rank, layout = tensor.divergence, problem.components, tensor.layout
    centre = tensor.centre(rank)
    rule: UpdateRule
    if problem.solver == "pg":
        rule = ProjectedGradient(divergence, FLOOR * centre)
    elif problem.solver == "auto" and divergence.ceiling < np.inf:
        rule = Newton(divergence, FLOOR * centre)
    elif problem.solver == "mu" or divergence != SQUARED:
        rule = Multiplicative(divergence, FLOOR * centre, divergence.exponent(penalty.active))
    else:
        rule = LeastSquares()
    require_room(tensor.data, layout, divergence, rank, problem.solver)
    # Entries reach 1.5 times their scale, and no prediction may start at the ceiling.
    scale = min(centre, (divergence.ceiling / rank) ** (1 / len(tensor.shape)) / 1.51)
    if problem.start is not None and not layout.trailing:
        highest = np.prod([own.max(axis=0) for own in problem.start], axis=0).sum()
        scale = min(scale, divergence.ceiling / highest / 1.51)
    layout = replace(layout, depth=_depth(divergence, rank, problem.solver))
    fits_first = problem.solver == "auto" and problem.start is not None and not layout.trailing
    return Setting(layout, divergence, rule, rank, scale, problem.seed, fits_first=fits_first)


def _depth(divergence: Divergence, rank: int, solver: str) -> int:
    by_grams = solver not in ("mu", "pg") and (divergence == SQUARED or divergence.ceiling < np.inf)
    return rank + (packed_size(rank) if by_grams else rank)


def _size_of_sums(layout: CellLayout, divergence: Divergence, rank: int, solver: str) -> int:
    sizes = layout.sizes
    return 8 * _depth(divergence, rank, solver) * (max(sizes) if layout.listed else prod(sizes))


def _in_units(tensor: Tensor, problem: WeightedProblem, ridge: float) -> Penalty:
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
    steps: Iterator[tuple[CPPoint, float]], change_tol: float
) -> Iterator[tuple[CPPoint, float]]:
    for point, loss in steps:
        yield point, loss
        if point.change < change_tol:
            return


def _held_out_error(
    block: Block, held: FirstFactors, setting: Setting, others: tuple[Array, ...]
) -> float:
    total, index = 0.0, block.index
    for rows, cells in setting.layout.tiles(block):
        y = cells.predictions((held.scored[rows], *others))
        chosen = cells.held_out(index[rows], setting.holdout or 0)
        total += float(np.vdot(cells.a * chosen, (cells.t - y) ** 2))
    return total


def _first_factor(block: Block, held: FirstFactors, fill: float) -> list[tuple[int, Array]]:
    return [(block.start, np.where(held.present[:, None], held.scored, fill))]
