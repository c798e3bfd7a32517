"""Each location's coefficients, from the products of its [features, factors, target].

The forecast is U a + (X W) d, with a and d non-negative. The penalty

    0.1 sum_m |U_m|^2 (a_m - pooled_m)^2

draws a location's own terms toward the fit that all locations share.
"""

import numpy as np

from dfactor.ops import grams
from dfactor.ops.arrays import Array
from dfactor.ops.small_nnls import descend

FACTOR_SHARE = 0.2
"""How much of the forecast the factors carry at the start."""
RIDGE = 1e-3
_SHRINKAGE = 0.1
_SWEEPS = 100


def pooled_fit(sums: Array) -> Array:
    """One fit on the features alone, from their products summed over locations."""
    width = sums.shape[-1] - 1
    gram = sums[..., :-1, :-1] * (1 + RIDGE * np.eye(width))
    return descend(gram, sums[..., :-1, -1], np.full(width, 1 / width), 20 * _SWEEPS)


def solve(sums: Array, pooled: Array, start: Array, sweeps: int = _SWEEPS) -> Array:
    """(a, d) side by side. The factors come after the features that `pooled` has."""
    own, every = pooled.shape[-1], np.arange(sums.shape[-1] - 1)
    gram, rhs = sums[..., :-1, :-1].copy(), sums[..., :-1, -1].copy()
    penalty = gram[..., every, every] * np.where(every < own, _SHRINKAGE, RIDGE)
    gram[..., every, every] += penalty
    rhs[..., :own] += penalty[..., :own] * pooled
    return descend(gram, rhs, start, sweeps)


def collapsed(sums: Array, loadings: Array) -> Array:
    """The products of [features, factors @ loadings, target], as a packed triangle.

    This is what a location keeps: at rank 8, it is two fifths of the full triangle.
    """
    own = sums.shape[-1] - loadings.shape[-1] - 1
    kept = np.r_[: own + 1, -1]
    mixed = np.einsum("...c,...cf->...f", loadings, sums[..., own:-1, :])
    small = sums[..., kept[:, None], kept]
    small[..., own, :] = small[..., :, own] = mixed[..., kept]
    small[..., own, own] = np.einsum("...c,...c->...", loadings, mixed[..., own:-1])
    return grams.packed(small)


def collapsed_size(own: int) -> int:
    return grams.packed_size(own + 2)
