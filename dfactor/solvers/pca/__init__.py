"""Principal components by the covariance, the Gram matrix or block Krylov; with gaps, by EM."""

from dfactor.solvers.pca.dual import dual
from dfactor.solvers.pca.em import expected_scores, signal_share
from dfactor.solvers.pca.gappy import gappy
from dfactor.solvers.pca.primal import (
    choose_solver,
    complete,
    covariance,
    from_moments,
    moments_of,
    randomized,
)
from dfactor.solvers.pca.problem import Components, PCAProblem

__all__ = [
    "Components",
    "PCAProblem",
    "choose_solver",
    "complete",
    "covariance",
    "dual",
    "expected_scores",
    "from_moments",
    "gappy",
    "moments_of",
    "randomized",
    "signal_share",
]
