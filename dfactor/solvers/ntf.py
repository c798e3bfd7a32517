"""Non-negative CP. Complete data under the squared loss is NMF whose components are outer
products, a pass for each iteration. All else is the weighted solver's, a pass for each mode."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from dfactor.engine import Blocks
from dfactor.ops.arrays import Array
from dfactor.ops.divergence import SQUARED
from dfactor.solvers.nmf import outer, squared
from dfactor.solvers.nmf.routes import Request, solve_weighted
from dfactor.solvers.screening import GapError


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


def solve(data: Blocks, request: Request) -> Decomposed:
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
