"""What a non-negative fit is asked for, and what it finds, whichever solver takes it."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from dfactor.ops.arrays import Array, divide
from dfactor.ops.divergence import SQUARED, Divergence
from dfactor.solvers.nmf.penalty import Penalty, Terms


@dataclass(frozen=True, eq=False)
class NMFProblem:
    """Weights by cell, and a start for W, are the blocks' auxiliary `weights` and `start`."""

    components: int
    divergence: Divergence = SQUARED
    solver: Literal["auto", "als", "mu", "pg"] = "auto"
    """The default adds momentum to "als" under the squared loss, and to "mu" under any other."""
    init: Literal["nndsvd", "random"] | Array = "nndsvd"
    """Or the H to start from."""
    restarts: int = 1
    penalty: Penalty = field(default_factory=Penalty)
    """Free of the data's units, with the samples' mode first."""
    ridge: float | Literal["auto"] = 0.0
    centred: bool = True
    """Whether the ridge pulls towards the constant that predicts the mean, or towards 0."""
    tol: float = 1e-4
    """The relative fall in loss at which to stop."""
    change_tol: float = 0.0
    """The weighted solver also stops once no entry of a factor moves by more."""
    max_iter: int = 200
    seed: int = 0
    sizes: tuple[int, ...] = ()
    """For a tensor, of the modes that the columns flatten."""
    listed: bool = False
    """Whether only the stored cells exist."""
    feature_weights: Array | None = None
    units: Array | None = None
    """If the features' weights are there to even out their units: what each is measured in."""

    @property
    def given_h(self) -> Array | None:
        return None if isinstance(self.init, str) else np.nan_to_num(self.init)


@dataclass(frozen=True, eq=False)
class NMFResult:
    """In the data's units, with samples as rows whichever way the passes ran."""

    h: Array
    """k x p. Features that were left out are NaN."""
    lengths: Array
    """Of the columns of W; `totals` are their sums."""
    totals: Array
    terms: Terms
    """The penalty on one more sample's scores."""
    losses: list[float]
    error: float
    converged: bool
    samples: int
    gaps: bool = False
    ridge: float = 0.0
    centre: float = 0.0
    """Of the ridge."""
    factors: tuple[Array, ...] = ()
    """For a tensor, in place of `h`: one for each mode, with NaN in rows that have no cell."""

    def gap_weight(self, feature_weights: Array | None) -> float:
        """The variance of the noise over that of the predictions: the weight with which a
        feature's mean says what its gap holds."""
        squares = np.nansum(self.h**2 * (1 if feature_weights is None else feature_weights), axis=1)
        explained = squares @ np.maximum(self.lengths**2 - self.totals**2 / self.samples, 0)
        return min(float(divide(self.error**2, explained)), 1.0)
