"""Which solver takes which non-negative fit."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from dfactor.engine import Block, Blocks
from dfactor.ops.arrays import Array, divide, scale_columns, scale_rows
from dfactor.ops.divergence import KULLBACK_LEIBLER, SQUARED, Divergence
from dfactor.solvers.nmf import outer, poisson, squared, starts, weighted
from dfactor.solvers.nmf.objective import Factor
from dfactor.solvers.screening import GapError

_FAINTEST = 1e-16


@dataclass(frozen=True, eq=False)
class Request:
    problem: squared.NMFProblem
    divergence: Divergence
    ridge: float | Literal["auto"]
    layout: weighted.CellLayout
    cell_weights: bool = False
    """Whether they, or a table's sums of them, ride with the blocks."""
    start_rides: bool = False
    units: Array | None = None
    """If the features' weights are there to even out their units: what each is measured in."""

    @property
    def may_be_complete(self) -> bool:
        """Whether only gaps could keep it from the solvers of complete data."""
        return not (self.layout.listed or self.cell_weights) and self.ridge in ("auto", 0)


@dataclass(frozen=True, eq=False)
class Found:
    """In the data's units, with samples as rows whichever way the passes ran."""

    h: Array
    """Features that were left out are NaN."""
    lengths: Array
    """Of the columns of W; `totals` are their sums."""
    totals: Array
    linear: Array
    """A sample's penalty is ``linear @ w + quadratic @ w**2 / 2``."""
    quadratic: Array
    losses: list[float]
    error: float
    converged: bool
    samples: int
    ridge: float = 0.0
    gaps: bool = False

    def gap_weight(self, feature_weights: Array | None) -> float:
        """The variance of the noise over that of the predictions: the weight with which a
        feature's mean says what its gap holds."""
        squares = np.nansum(self.h**2 * (1 if feature_weights is None else feature_weights), axis=1)
        explained = squares @ np.maximum(self.lengths**2 - self.totals**2 / self.samples, 0)
        return min(float(divide(self.error**2, explained)), 1.0)


def solve(data: Blocks, request: Request) -> Found:
    problem, divergence = request.problem, request.divergence
    penalised = problem.l1_w or problem.l1_h or problem.l2 or problem.overlap
    with suppress(GapError):
        if request.may_be_complete and divergence == SQUARED:
            return _complete(data, request, power=0.5)
        plain = not penalised and problem.solver != "mu"
        if request.may_be_complete and divergence == KULLBACK_LEIBLER and plain:
            return _complete(data, request, power=1.0)
    units = np.ones(1)
    if request.units is not None and (beta := getattr(divergence, "beta", 0)) > 0:
        # The ridge pulls every feature towards one constant, so they must share a unit.
        units, weights = request.units, request.layout.feature_weights
        data = data.with_step(partial(_scaled, scales=1 / units))
        request = replace(
            request, layout=replace(request.layout, feature_weights=weights * units**beta)
        )
    found = solve_weighted(data, request)
    tensor, samples = found.tensor, int(data.transposed)
    h = found.factors()[0] if data.transposed else found.others()[0]
    size, terms = found.point.sizes[samples], found.terms(samples)
    return Found(
        h.T * units,
        *(size.lengths, size.total, terms.linear, np.diag(terms.quadratic)),
        *(found.losses, float(np.sqrt(2 * found.point.misfit)), found.converged),
        tensor.shape[samples],
        ridge=found.ridge,
        gaps=tensor.gaps,
    )


def solve_weighted(data: Blocks, request: Request) -> weighted.WeightedResult:
    """The general solver. The ridge is tuned only if there are enough gaps to overfit around."""
    problem, layout, order = request.problem, request.layout, -1 if data.transposed else 1
    by_row = request.cell_weights or (data.transposed and layout.feature_weights is not None)
    layout = replace(
        layout,
        sizes=problem.sizes or (data.shape[1],),
        sparse_zeros=request.divergence == KULLBACK_LEIBLER and not by_row,
        ceiling=np.inf if problem.solver == "mu" else request.divergence.ceiling,
        trailing=int(request.start_rides),
    )
    weighted.require_room(data, layout, request.divergence, problem.components, problem.solver)
    data.announce("weighted cells", "1, then one an iteration for each mode but the first")
    tensor = weighted.Tensor.of(data, layout, request.divergence)
    l1 = () if problem.sizes else (problem.l1_w, problem.l1_h)[::order]
    given = not isinstance(problem.init, str)
    few = tensor.few_gaps(problem.components)
    general = weighted.WeightedProblem(
        problem.components,
        solver="mu" if problem.solver == "mu" else "auto",
        ridge=0.0 if request.ridge == "auto" and few else request.ridge,
        penalty=weighted.Penalty(l1, problem.l2, problem.overlap, int(not data.transposed)),
        tol=problem.tol,
        max_iter=problem.max_iter,
        restarts=problem.restarts,
        seed=problem.seed,
        start=(np.nan_to_num(problem.init).T,) if given else None,
        guess=None if given else partial(starts.guess, problem),
    )
    return weighted.solve(tensor, general)


def _complete(data: Blocks, request: Request, power: float) -> Found:
    """Both losses are homogeneous, so a feature's weight is a scaling of its values."""
    problem, weights = request.problem, request.layout.feature_weights
    scales = np.ones(1) if weights is None else weights**power
    if request.units is None:  # It has no weight either way, and so stays within reach of float32.
        scales = np.where(scales > 0, np.maximum(scales, _FAINTEST * scales.max()), 0)
    if weights is not None:
        data = data.with_step(partial(_scaled, scales=scales))
    if not isinstance(problem.init, str):
        problem = replace(problem, init=problem.init * scales)
    found = (poisson if power == 1 else squared).solve(data, problem)
    factor = Factor(np.nan_to_num(found.factor.h), found.factor.lengths)
    return Found(
        found.factor.h / np.where(scales > 0, scales, np.nan),
        *(factor.lengths, found.totals),
        *(np.full(len(factor.h), found.objective.l1_w), found.objective.ridge_for_w(factor)),
        *(found.losses, found.error, found.converged, found.samples),
        gaps=found.gaps,
    )


def _scaled(block: Block, scales: Array) -> Block:
    if block.transposed:
        return block.with_x(scale_rows(block.x, scales[block.index]))
    return block.with_x(scale_columns(block.x, scales))


@dataclass(frozen=True, eq=False)
class Decomposed:
    factors: list[Array]
    """Each size x rank, with NaN in the rows that have no cell."""
    losses: list[float]
    error: float
    converged: bool
    ridge: float = 0.0
    centre: float = 0.0
    gaps: bool = False


def solve_tensor(data: Blocks, request: Request) -> Decomposed:
    problem = request.problem
    size = 16 * problem.components * data.shape[0]
    data.require_whole(size, "the long factor, and a copy of it,", "Ask for fewer components")
    plain = request.divergence == SQUARED and request.layout.feature_weights is None
    if request.may_be_complete and plain and problem.solver != "mu":
        with suppress(GapError):
            found = squared.solve(data, problem)
            others = [vectors.T for vectors in outer.margins(found.factor.h, problem.sizes)]
            assert found.long is not None
            ended = found.losses, found.error, found.converged
            return Decomposed([found.long, *others], *ended, gaps=found.gaps)
    general = solve_weighted(data, request)
    return Decomposed(
        general.factors(),
        general.losses,
        float(np.sqrt(2 * general.point.misfit)),
        general.converged,
        general.ridge,
        general.centre,
        general.tensor.gaps,
    )
