"""One descent of the weighted solver, from a given start and under a given ridge."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import TypeAlias

import numpy as np

from dfactor.engine import Block, Blocks
from dfactor.ops.arrays import Array
from dfactor.ops.divergence import Divergence
from dfactor.ops.grams import packed_size
from dfactor.solvers.loop import Stop, iterate
from dfactor.solvers.nmf.first_pass import on_passes
from dfactor.solvers.nmf.penalty import Penalty, Terms
from dfactor.solvers.nmf.problem import NMFProblem
from dfactor.solvers.nmf.weighted.descent import CPPoint, FirstFactors, Setting, descend
from dfactor.solvers.nmf.weighted.layout import CellLayout
from dfactor.solvers.nmf.weighted.rules import (
    FLOOR,
    LeastSquares,
    Multiplicative,
    Newton,
    ProjectedGradient,
    UpdateRule,
)
from dfactor.solvers.nmf.weighted.tensor import Tensor

Start: TypeAlias = tuple[Array, ...] | None
"""The factors after the first. That one's own start may be the blocks' auxiliary `start`."""

_PATIENCE = 5
"""Over how many iterations with momentum the fall in loss is taken."""
_LIFT = 0.05
"""The share of its mean that a factor from least squares gains, before it is multiplied."""


@dataclass(frozen=True)
class Guess:
    """The factors after the first, to start from."""

    others: tuple[Array, ...]
    fitted: bool
    """Whether they are a least-squares fit already."""


@dataclass(frozen=True, eq=False)
class WeightedFit:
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
        return [np.where(at[:, None], factor * ~zero[:, None], fill) for at, zero, factor in masks]

    def factors(self, fill: float = np.nan) -> list[Array]:
        """Every factor. Collecting the first is a pass, so the run must still be open."""
        parts = self.tensor.data.reduce_with_state("factor", _first_factor, self.point.state, fill)
        parts.sort(key=lambda part: part[0])
        return [np.concatenate([rows for _, rows in parts]), *self.others(fill)]


def fit_from(
    tensor: Tensor, problem: NMFProblem, start: Start, ridge: float, share: float = 0.0
) -> WeightedFit:
    """`share` is that of a large sample on which `start` has converged."""
    penalty, accelerate = penalty_for(tensor, problem, ridge), problem.solver == "auto"
    setting = setting_for(tensor, problem, start, penalty)
    scale = tensor.weight * tensor.mean**2 * tensor.divergence.curvature(tensor.mean)
    stop = Stop(problem.tol, problem.max_iter, 1e-13 * scale, _PATIENCE if accelerate else 1)
    stop = replace(on_passes(stop, share), patience=2) if share else stop
    steps = descend(tensor, setting, penalty, accelerate=accelerate, start=start)
    outcome = iterate(_while_moving(steps, problem.change_tol), stop, tensor.data.report)
    return WeightedFit(tensor, outcome.model, penalty, outcome.losses, outcome.converged)


def penalty_for(tensor: Tensor, problem: NMFProblem, ridge: float) -> Penalty:
    """As if the loss were the squared one that has its curvature at the mean."""
    cells = prod(tensor.shape)
    curvature = tensor.divergence.curvature(tensor.mean) * tensor.weight / cells
    penalty = problem.penalty.in_units(
        tensor.energy / tensor.weight * cells, tensor.shape, curvature
    )
    centre = tensor.centre(problem.components) if problem.centred else 0.0
    return replace(penalty, ridge=ridge, centre=centre)


def setting_for(tensor: Tensor, problem: NMFProblem, start: Start, penalty: Penalty) -> Setting:
    divergence, rank, layout = tensor.divergence, problem.components, tensor.layout
    centre = tensor.centre(rank)
    rule: UpdateRule
    if problem.solver == "pg":
        rule = ProjectedGradient(divergence, FLOOR * centre)
    elif problem.solver == "auto" and divergence.is_bounded:
        rule = Newton(divergence, FLOOR * centre)
    elif problem.solver == "mu" or not divergence.is_quadratic:
        rule = Multiplicative(divergence, FLOOR * centre, divergence.exponent(penalty.active))
    else:
        rule = LeastSquares()
    require_room(tensor.data, layout, divergence, rank, problem.solver)
    # Entries reach 1.5 times their scale, and no prediction may start at the ceiling.
    scale = min(centre, (divergence.ceiling / rank) ** (1 / len(tensor.shape)) / 1.51)
    first_is_free = start is not None and "start" not in tensor.data.aux_names
    if start and first_is_free:
        highest = np.prod([factor.max(axis=0) for factor in start], axis=0).sum()
        scale = min(scale, divergence.ceiling / highest / 1.51)
    layout = replace(layout, depth=_depth(divergence, rank, problem.solver))
    fits_first = problem.solver == "auto" and first_is_free
    return Setting(layout, divergence, rule, rank, scale, problem.seed, fits_first=fits_first)


def require_room(
    data: Blocks, layout: CellLayout, divergence: Divergence, rank: int, solver: str
) -> None:
    size = size_of_sums(layout, divergence, rank, solver)
    data.require(size, "the sums for one factor", "Ask for fewer components")
    data.require_state(3 * 8 * rank)


def size_of_sums(layout: CellLayout, divergence: Divergence, rank: int, solver: str) -> int:
    sizes = layout.sizes
    return 8 * _depth(divergence, rank, solver) * (max(sizes) if layout.listed else prod(sizes))


def lifted(others: tuple[Array, ...]) -> tuple[Array, ...]:
    """Under a rule that multiplies, a zero would stay zero for ever."""
    return tuple(factor + _LIFT * factor.mean() for factor in others)


def _depth(divergence: Divergence, rank: int, solver: str) -> int:
    by_grams = solver not in ("mu", "pg") and (divergence.is_quadratic or divergence.is_bounded)
    return rank + (packed_size(rank) if by_grams else rank)


def _while_moving(
    steps: Iterator[tuple[CPPoint, float]], change_tol: float
) -> Iterator[tuple[CPPoint, float]]:
    for point, loss in steps:
        yield point, loss
        if point.change < change_tol:
            return


def _first_factor(block: Block, held: FirstFactors, fill: float) -> list[tuple[int, Array]]:
    return [(block.start, np.where(held.present[:, None], held.scored, fill))]
