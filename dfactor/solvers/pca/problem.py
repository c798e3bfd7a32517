"""What a PCA is asked for, and what it finds."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from dfactor.ops.arrays import Array, divide
from dfactor.ops.spectrum import count_for_share, minka_rank


@dataclass(frozen=True)
class PCAProblem:
    components: int | float | Literal["mle"] | None
    """A count, a share of the variance, Minka's estimate, or all."""
    center: bool = True
    standardize: bool = False
    weights: Array | None = None
    tol: float = 1e-3
    seed: int = 0

    @property
    def count(self) -> int | None:
        """The number of components, if it is known before the spectrum."""
        return self.components if isinstance(self.components, int) else None

    def keep(self, values: Array, total: float, n: int) -> int:
        """How many of these leading eigenvalues to keep."""
        if self.components == "mle":
            return minka_rank(values, n)
        if isinstance(self.components, float):
            wanted = count_for_share(values, self.components * total)
            return max(min(wanted, int(np.count_nonzero(values))), 1)
        return self.components or len(values)

    def check_size(self, n: int, p: int) -> None:
        if self.center and n < 2:
            raise ValueError("PCA needs at least 2 samples to centre, but the data has 1 sample")
        if self.count and self.count > min(n, p):
            raise ValueError(
                f"n_components={self.count} is more than the data can give: it has {n} sample(s) "
                f"and {p} feature(s) that hold values"
            )
        if self.components == "mle" and n < p:
            raise ValueError(
                f"n_components='mle' needs at least as many samples ({n}) as features ({p})"
            )

    def scale(self, squares: Array, n: int | Array) -> Array:
        """What each feature is divided by, from its sum of squares about the mean."""
        if not self.standardize:
            return np.ones(len(squares))
        return np.where(squares > 0, np.sqrt(squares / np.maximum(n - 1, 1)), 1)

    def factor(self, scale: Array, index: Array | slice = slice(None)) -> Array:
        """What each feature is multiplied by."""
        return divide(1 if self.weights is None else np.sqrt(self.weights[index]), scale)


@dataclass(frozen=True)
class Components:
    """Features that were left out are NaN in each array. A null component is all zeros."""

    count: int
    mean: Array
    scale: Array
    axes: Array
    """Orthonormal rows, in the space of the scaled and weighted features."""
    squares: Array
    """The sum of squares along each axis."""
    total: float
    converged: bool = True
    had_gaps: bool = False
