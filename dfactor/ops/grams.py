"""Least squares for rows that each have a Gram matrix of their own, packed as a triangle."""

import numpy as np

from dfactor.ops.arrays import Array
from dfactor.ops.jit import kernel

_EXACT_SWEEPS = 20_000
_EXACT_TOL = 1e-11


def pairs(rows: Array) -> Array:
    """The packed outer product of each row with itself."""
    out = np.empty((len(rows), packed_size(rows.shape[1])))
    _pairs(np.ascontiguousarray(rows, np.float64), out)
    return out


def packed_size(k: int) -> int:
    return k * (k + 1) // 2


def packed(matrices: Array) -> Array:
    rows, columns = np.tril_indices(matrices.shape[-1])
    return matrices[..., rows, columns]


def unpacked(grams: Array) -> Array:
    k = int(np.sqrt(2 * grams.shape[-1]))
    high, low = np.maximum(*np.indices((k, k))), np.minimum(*np.indices((k, k)))
    return grams[..., high * (high + 1) // 2 + low]


def quadratic(grams: Array, rhs: Array, w: Array) -> Array:
    """w'Gw / 2 - b'w, for each row."""
    halves = packed(1 - np.eye(w.shape[1]) / 2)
    return np.asarray((pairs(w) * grams) @ halves - np.einsum("ij,ij->i", rhs, w))


def sweep_each(grams: Array, rhs: Array, start: Array, sweeps: int, tol: float = 0.0) -> Array:
    """Lower `quadratic` over w >= 0 by coordinates. A row stops once it moves by under `tol`."""
    w = np.array(start, np.float64, order="C")
    _sweep_each(np.ascontiguousarray(grams), np.ascontiguousarray(rhs), w, sweeps, tol)
    return w


def solve_each(grams: Array, rhs: Array) -> Array:
    """The w >= 0 that minimises `quadratic`."""
    return sweep_each(grams, rhs, np.zeros(rhs.shape), _EXACT_SWEEPS, _EXACT_TOL)


@kernel
def _pairs(rows: Array, out: Array) -> None:
    for i in range(len(rows)):
        at = 0
        for r in range(rows.shape[1]):
            for s in range(r + 1):
                out[i, at + s] = rows[i, r] * rows[i, s]
            at += r + 1


@kernel
def _sweep_each(grams: Array, rhs: Array, w: Array, sweeps: int, tol: float) -> None:
    k = w.shape[1]
    gram, inverse, slope = np.empty((k, k)), np.empty(k), np.empty(k)
    for i in range(len(w)):
        for r in range(k):
            for s in range(r + 1):
                gram[r, s] = gram[s, r] = grams[i, r * (r + 1) // 2 + s]
            inverse[r] = 1 / gram[r, r] if gram[r, r] > 0 else 0.0
        for r in range(k):
            slope[r] = -rhs[i, r]
            for s in range(k):
                slope[r] += gram[r, s] * w[i, s]
        for _ in range(sweeps):
            moved = size = 0.0
            for r in range(k):
                step = max(-w[i, r], -slope[r] * inverse[r])
                if step != 0:
                    w[i, r] += step
                    for s in range(k):
                        slope[s] += step * gram[r, s]
                moved += step * step * gram[r, r]
                size += w[i, r] * w[i, r] * gram[r, r]
            if moved <= tol * tol * size:
                break
