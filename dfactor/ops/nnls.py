"""Non-negative least squares for many rows that share one Gram matrix.

Each row w minimises w'Gw / 2 - b'w over w >= 0. The solvers see only G and the rows b.
"""

from typing import Any

import numpy as np
import scipy.optimize

from dfactor.ops.arrays import Array, divide
from dfactor.ops.jit import kernel
from dfactor.ops.lanes import WIDTH, add_scaled, load, non_negative, store

_TILE = 4 * WIDTH
_EXACT_ROUNDS = (20, 40, 120, 400)
_EXACT_TOL = 1e-10


def sweep(gram: Array, rhs: Array, start: Array, sweeps: int) -> Array:
    """Improve `start` by a fixed number of HALS sweeps (Cichocki and Phan, 2009)."""
    inverse = divide(1.0, np.diag(gram))
    coupling = -gram * inverse[:, None]
    np.fill_diagonal(coupling, 0)
    out = np.array(start, rhs.dtype, order="C")
    _sweep(
        np.ascontiguousarray(coupling, rhs.dtype),
        inverse.astype(rhs.dtype),
        np.ascontiguousarray(rhs),
        out,
        sweeps,
    )
    return out


def start_inverse(gram: Array, dtype: np.dtype[Any]) -> Array:
    """The inverse of G, damped where `dtype` could not resolve it."""
    damping = np.trace(gram) * np.finfo(dtype).eps or 1.0
    return np.linalg.inv(gram + damping * np.eye(len(gram))).astype(dtype)


def approximate(gram: Array, rhs: Array, sweeps: int, inverse: Array | None = None) -> Array:
    """Sweeps from the clipped unconstrained solution, which is exact where no bound binds."""
    start = rhs @ (start_inverse(gram, rhs.dtype) if inverse is None else inverse)
    np.maximum(start, 0, out=start)
    # Clipping overshoots when G is ill-conditioned. The best multiple is never worse than zero.
    curvature = np.einsum("ij,ij->i", start @ gram.astype(rhs.dtype), start)
    start *= np.maximum(divide(np.einsum("ij,ij->i", start, rhs), curvature), 0)[:, None]
    return sweep(gram, rhs, start, sweeps)


def exact(gram: Array, rhs: Array) -> Array:
    """The solution in float64. Each row stops by itself, so its neighbours do not change it."""
    rhs = np.asarray(rhs, np.float64)
    w = approximate(gram, rhs, _EXACT_ROUNDS[0])
    rows = _unsolved(gram, rhs, w)
    for sweeps in _EXACT_ROUNDS[1:]:
        w[rows] = sweep(gram, rhs[rows], w[rows], sweeps)
        rows = rows[_unsolved(gram, rhs[rows], w[rows])]
    if len(rows):
        values, vectors = np.linalg.eigh(gram)
        keep = values > values[-1] * 1e-14
        roots, vectors = np.sqrt(values[keep]), vectors[:, keep]
        root = (vectors * roots).T
        for row, target in zip(rows, rhs[rows] @ vectors / roots, strict=True):
            w[row] = scipy.optimize.nnls(root, target, maxiter=50 * len(gram))[0]
    return w


def _unsolved(gram: Array, rhs: Array, w: Array) -> Array:
    """Rows whose projected gradient has not vanished."""
    descent = rhs - w @ gram
    violation = np.where(w > 0, np.abs(descent), descent).max(axis=1, initial=0)
    return np.flatnonzero(violation > _EXACT_TOL * np.abs(rhs).max(axis=1, initial=0))


@kernel
def _sweep(coupling: Array, inverse: Array, rhs: Array, w: Array, sweeps: int) -> None:
    # A tile is laid out k x rows, so one coordinate of all its rows is four vectors, whose
    # independent sums hide the latency of each multiply-add.
    n, k = rhs.shape
    tile, target = np.zeros((k, _TILE), w.dtype), np.zeros((k, _TILE), w.dtype)
    tile_lanes, target_lanes = tile.reshape(4 * k, WIDTH), target.reshape(4 * k, WIDTH)
    for first in range(0, n, _TILE):
        height = min(_TILE, n - first)
        for i in range(height):
            for r in range(k):
                tile[r, i] = w[first + i, r]
                target[r, i] = rhs[first + i, r] * inverse[r]
        for _ in range(sweeps):
            for r in range(k):
                a, b = load(target_lanes, 4 * r), load(target_lanes, 4 * r + 1)
                c, d = load(target_lanes, 4 * r + 2), load(target_lanes, 4 * r + 3)
                for s in range(k):
                    weight = coupling[r, s]
                    a = add_scaled(a, weight, load(tile_lanes, 4 * s))
                    b = add_scaled(b, weight, load(tile_lanes, 4 * s + 1))
                    c = add_scaled(c, weight, load(tile_lanes, 4 * s + 2))
                    d = add_scaled(d, weight, load(tile_lanes, 4 * s + 3))
                store(tile_lanes, 4 * r, non_negative(a))
                store(tile_lanes, 4 * r + 1, non_negative(b))
                store(tile_lanes, 4 * r + 2, non_negative(c))
                store(tile_lanes, 4 * r + 3, non_negative(d))
        for i in range(height):
            for r in range(k):
                w[first + i, r] = tile[r, i]
