"""Non-negative least-squares problems that each have a whole Gram matrix of their own."""

from functools import cache

import numpy as np

from dfactor.ops.arrays import Array
from dfactor.ops.jit import inner, kernel

_TOL = 1e-11
"""A problem stops once a sweep lowers its loss by less than this share of what is fitted."""


def descend(
    grams: Array, rhs: Array, start: Array, sweeps: int, *, shuffled: bool = False
) -> Array:
    """Coordinate descent on v'Av / 2 - b'v over v >= 0. Where A_kk is 0, v_k keeps its start.

    Where all the coordinates are correlated, sweeps in one fixed order are up to k times slower
    than `shuffled` ones (Lee and Wright, 2019).
    """
    size = rhs.shape[-1]
    found = np.empty(rhs.shape)
    found[...] = start
    _descend(
        np.ascontiguousarray(grams, np.float64).reshape(-1, size, size),
        np.array(rhs, np.float64, order="C").reshape(-1, size),
        found.reshape(-1, size),
        _orders(size, sweeps, shuffled),
    )
    return found


@cache
def _orders(size: int, sweeps: int, shuffled: bool) -> Array:
    if not shuffled:
        return np.tile(np.arange(size), (sweeps, 1))
    rng = np.random.default_rng(size)
    return np.array([rng.permutation(size) for _ in range(sweeps)])


@kernel
def _descend(grams: Array, slopes: Array, found: Array, orders: Array) -> None:
    n, size = found.shape
    inverse = np.empty(size)
    for j in range(n):
        gram, slope, v = grams[j], slopes[j], found[j]
        fitted = 0.0
        for a in range(size):
            fitted += v[a] * slope[a]
        for a in range(size):
            inverse[a] = 1 / gram[a, a] if gram[a, a] > 0 else 0
            _subtract(slope, v[a], gram[a])
        for order in orders:
            fall = 0.0
            for a in order:
                step = max(slope[a] * inverse[a], -v[a])
                v[a] += step
                fall += step * step * gram[a, a]
                _subtract(slope, step, gram[a])
            if fall <= _TOL * fitted:
                break


@inner
def _subtract(total: Array, weight: float, line: Array) -> None:
    if weight != 0:
        for i in range(len(total)):
            total[i] -= weight * line[i]
