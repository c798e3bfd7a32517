"""Principal components by the covariance, the Gram matrix or block Krylov."""

from dfactor.solvers.pca.choice import choose_solver
from dfactor.solvers.pca.dual import dual
from dfactor.solvers.pca.primal import covariance, from_moments, moments_of, randomized
from dfactor.solvers.pca.problem import Components, Problem

__all__ = [
    "Components",
    "Problem",
    "choose_solver",
    "covariance",
    "dual",
    "from_moments",
    "moments_of",
    "randomized",
]
