"""The covariance within classes: shrunk, and whitened even where it is singular."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from dfactor.engine import one_blas_thread
from dfactor.ops.arrays import Array, divide
from dfactor.ops.moments import ClassMoments
from dfactor.ops.rounding import real_squares
from dfactor.ops.spectrum import inverse_factor

Shrinkage: TypeAlias = float | Literal["auto"] | None

_EPS = float(np.finfo(np.float64).eps)
_ROUNDING = 1000 * _EPS
# The variance given to a direction in which the classes differ but no class varies.
_PERFECT = 1e-6
_TOL = 1e-3


@dataclass(frozen=True)
class Spread:
    """Over the `live` features: those that hold values and are not constant."""

    live: Array
    covariances: list[Array]
    """Shrunk: that of each class, or one for them all."""
    amounts: Array
    """By how much each was shrunk."""
    scale: Array
    values: Array
    vectors: Array
    """The pooled covariance is S V diag(values) V' S, with S = diag(scale) and V orthonormal.
    Directions in which no sample differs from another are left out."""

    @classmethod
    def of(cls, moments: ClassMoments, shrinkage: Shrinkage, dtype: np.dtype[Any]) -> "Spread":
        """`dtype` tells the rounding of the data's own values."""
        eps = float(np.finfo(dtype).eps)
        shares = moments.counts / moments.counts.sum()
        mean = shares @ moments.means
        apart = (moments.means - mean) * np.sqrt(shares)[:, None]
        within = sum(scatter.diagonal() for scatter in moments.scatters) / moments.counts.sum()
        total = within + (apart**2).sum(axis=0)
        live = np.flatnonzero(real_squares(total, mean, 1, dtype))
        varies = (real_squares(within, mean, 1, dtype) > _ROUNDING * total)[live]

        counts = moments.counts.sum(keepdims=True) if moments.pooled else moments.counts
        covariances, amounts = [], np.zeros(len(counts))
        for i, (scatter, count) in enumerate(zip(moments.scatters, counts, strict=True)):
            covariance = (scatter if len(live) == len(mean) else scatter[np.ix_(live, live)]) / max(
                count, 1
            )
            covariance[~varies], covariance[:, ~varies] = 0, 0
            freedom = count - (np.count_nonzero(moments.counts) if moments.pooled else 1)
            amounts[i] = _shrink(covariance, shrinkage, freedom, np.where(varies, within[live], 0))
            covariances.append(covariance)
        pooled = sum(
            matrix * n for matrix, n in zip(covariances, counts / counts.sum(), strict=True)
        )

        scale = np.sqrt(np.where(np.diag(pooled) > 0, np.diag(pooled), total[live]))
        values, vectors = np.linalg.eigh(pooled / scale / scale[:, None])
        # A feature that is flat within classes was made exactly so, and has no rounding left.
        energy = varies * (total + mean**2)[live] / scale**2
        real = values > np.maximum(eps**2 * energy @ vectors**2, _ROUNDING * values.max(initial=0))
        null = vectors[:, ~real]
        _, sizes, turns = np.linalg.svd(apart[:, live] / scale @ null, full_matrices=False)
        floor = max(_PERFECT**2, eps**2 * float((energy @ null**2).sum()))
        perfect = null @ turns[sizes**2 > floor].T
        values = np.append(values[real], np.full(perfect.shape[1], _PERFECT))
        return cls(
            live, covariances, amounts, scale, values, np.hstack([vectors[:, real], perfect])
        )

    @property
    def whitener(self) -> Array:
        """(live, rank): the pooled covariance of ``x @ whitener`` is the identity."""
        return np.asarray(self.vectors / np.sqrt(self.values) / self.scale[:, None])

    def survives(self, eps: float) -> bool:
        """Whether sums taken with this rounding give every variance to a part in a thousand."""
        if len(self.values) < len(self.live) or self.scale.min(initial=1) < 1e-15:
            return False
        least = 4 * eps / _TOL
        if len(self.covariances) == 1:
            return bool(self.values.min(initial=1) > least)
        spreads = [(covariance, np.sqrt(covariance.diagonal())) for covariance in self.covariances]
        correlations = (divide(divide(covariance, s), s[:, None]) for covariance, s in spreads)
        # A matrix has a Cholesky factor only if all its eigenvalues are above zero.
        lowered = (
            correlation - least * np.eye(len(correlation))
            for correlation in correlations
            if len(correlation)
        )
        with one_blas_thread():  # The threads of NumPy's BLAS and SciPy's would contend.
            return all(inverse_factor(covariance, 0) is not None for covariance in lowered)


def _shrink(covariance: Array, shrinkage: Shrinkage, freedom: float, pooled: Array) -> float:
    """Towards the mean variance times the identity, in place. Returns by how much.

    "auto" first puts the features in units of their `pooled` variances, so that their own units
    do not matter.
    """
    if not shrinkage:
        return 0.0
    units = pooled if shrinkage == "auto" else np.ones(len(pooled))
    scaled, p = divide(divide(covariance, units**0.5), units[:, None] ** 0.5), (units > 0).sum()
    amount = _oracle_approximation(scaled, int(p), freedom) if shrinkage == "auto" else shrinkage
    covariance *= 1 - amount
    covariance[np.diag_indices(len(units))] += amount * np.trace(scaled) / max(p, 1) * units
    return float(amount)


def _oracle_approximation(covariance: Array, p: int, n: float) -> float:
    """Chen, Wiesel, Eldar and Hero (2010), equation 23.

    Unlike Ledoit and Wolf's estimate it needs no fourth moments, and so no second pass.
    """
    trace, squares = float(np.trace(covariance)), float((covariance**2).sum())
    if p < 2 or squares * p <= trace**2 * (1 + _ROUNDING):
        return 1.0
    return min(((1 - 2 / p) * squares + trace**2) / ((n + 1 - 2 / p) * (squares - trace**2 / p)), 1)
