"""Which route to the components is expected to finish first."""

from typing import Literal, TypeAlias

from dfactor.engine import Blocks
from dfactor.ops.moments import SCATTER_COST
from dfactor.solvers.pca.eigen import start_width
from dfactor.solvers.pca.problem import Problem

Solver: TypeAlias = Literal["covariance", "gram", "randomized"]

# Costs are in units of one dense flop, on one core.
_EIGEN = 25
_READ_BYTE = 300
_SPARSE_FLOP = 3.5
_SPARSE_ITEM = 8
_KRYLOV_PASSES = 8
_SMALL = 64


def choose_solver(data: Blocks, problem: Problem, can_transpose: bool) -> Solver:
    n, p = data.shape
    by_gram = can_transpose and p > max(n, _SMALL) and problem.components != "mle"
    short = n if by_gram else p
    direct: Solver = "gram" if by_gram else "covariance"
    if problem.components in (None, "mle") or short <= _SMALL:
        return direct
    if not data.fits(8 * short**2):
        return "randomized"
    density = min(data.row_bytes / _SPARSE_ITEM / p, 1) if data.sparse else 1
    matrix = n * p * short * min(1, density**2 * SCATTER_COST) + _EIGEN * short**3
    krylov = 4 * n * p * start_width(problem, data) * (density * _SPARSE_FLOP if data.sparse else 1)
    if not data.resident:
        krylov += _READ_BYTE * n * data.row_bytes
    return direct if matrix <= _KRYLOV_PASSES * krylov else "randomized"
