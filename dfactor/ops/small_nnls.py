"""Many small non-negative least-squares problems, each with a Gram matrix of its own."""

import numpy as np

from dfactor.ops.arrays import Array
from dfactor.ops.jit import kernel

_TOL = 1e-11
"""A problem stops once a sweep lowers its loss by less than this share of what is fitted."""


def descend(grams: Array, rhs: Array, start: Array, sweeps: int) -> Array:
    """Coordinate descent on v'Av / 2 - b'v over v >= 0. Where A_kk is 0, v_k keeps its start."""
    size = rhs.shape[-1]
    found = np.array(np.broadcast_to(start, rhs.shape), np.float64, order="C")
    _descend(
        np.ascontiguousarray(grams, np.float64).reshape(-1, size, size),
        np.array(rhs, np.float64, order="C").reshape(-1, size),
        found.reshape(-1, size),
        sweeps,
    )
    return found


@kernel
def _descend(grams: Array, slopes: Array, found: Array, sweeps: int) -> None:
    n, size = found.shape
    inverse = np.empty(size)
    for j in range(n):
        gram, slope, v = grams[j], slopes[j], found[j]
        fitted = 0.0
        for a in range(size):
            fitted += v[a] * slope[a]
        for a in range(size):
            inverse[a] = 1 / gram[a, a] if gram[a, a] > 0 else 0
            for b in range(size):
                slope[a] -= gram[a, b] * v[b]
        for _ in range(sweeps):
            fall = 0.0
            for a in range(size):
                step = max(slope[a] * inverse[a], -v[a])
                if step != 0:
                    v[a] += step
                    fall += step * step * gram[a, a]
                    for b in range(size):
                        slope[b] -= step * gram[a, b]
            if fall <= _TOL * fitted:
                break
