"""Non-negative least squares for many rows, which share one Gram matrix or each have a whole one.

Each row w minimises w'Gw / 2 - b'w over w >= 0. The solvers see only G and the rows b.
"""

from functools import cache
from typing import Any

import numpy as np
import scipy.optimize

from dfactor.ops.arrays import Array
from dfactor.ops.jit import inner, kernel
from dfactor.ops.pivoting import pivot
from dfactor.ops.simd import (
    WIDTH,
    add_scaled,
    aligned_zeros,
    load,
    load_run,
    non_negative,
    quotient,
    run_length,
    run_rows,
    store,
    zero,
)

_BEFORE_PIVOTS, _AFTER_PIVOTS = 3, 100
_EXACT_TOL = 1e-10

_TOL = 1e-11
"""A problem stops once a sweep lowers its loss by less than this share of what is fitted."""


def sweep(gram: Array, rhs: Array, start: Array, sweeps: int) -> Array:
    """Improve `start` by a fixed number of HALS sweeps (Cichocki and Phan, 2009)."""
    out = np.array(start, rhs.dtype, order="C")
    return _solved(gram, rhs, out, sweeps, np.empty((0, 0), rhs.dtype))


def start_inverse(gram: Array, dtype: np.dtype[Any]) -> Array:
    """The inverse of G, damped where `dtype` could not resolve it."""
    damped = gram.astype(np.float64)
    damped.flat[:: len(gram) + 1] += gram.trace() * np.finfo(dtype).eps or 1.0
    return np.linalg.inv(damped).astype(dtype)


def approximate(gram: Array, rhs: Array, sweeps: int, inverse: Array | None = None) -> Array:
    """Sweeps from the clipped unconstrained solution, which is exact where no bound binds."""
    inverse = start_inverse(gram, rhs.dtype) if inverse is None else inverse
    return _solved(gram, rhs, np.empty(rhs.shape, rhs.dtype), sweeps, inverse)


def pivoted(gram: Array, rhs: Array, inverse: Array | None = None) -> Array:
    """The solution, unless G is all but singular. Sweeps suggest where its zeros are."""
    return pivot(gram, rhs, approximate(gram, rhs, _BEFORE_PIVOTS, inverse))


def exact(gram: Array, rhs: Array) -> Array:
    """The solution in float64. Each row stops by itself, so its neighbours do not change it."""
    w, rhs = pivoted(gram, rhs), np.asarray(rhs, np.float64)
    rows = _unsolved(gram, rhs, w)
    if len(rows):
        w[rows] = sweep(gram, rhs[rows], w[rows], _AFTER_PIVOTS)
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


def _solved(gram: Array, rhs: Array, w: Array, sweeps: int, inverse: Array) -> Array:
    # A tile is laid out k x rows, so one coordinate of all its rows is a run of vectors, whose
    # independent sums hide the latency of each multiply-add.
    work = aligned_zeros((3, len(gram), WIDTH * run_rows(8 * w.itemsize)), w.dtype)
    gram, rhs = np.ascontiguousarray(gram, np.float64), np.ascontiguousarray(rhs)
    _solve(gram, rhs, w, sweeps, inverse, work, np.empty((2, *gram.shape), w.dtype))
    return w


@kernel
def _solve(
    gram: Array, rhs: Array, w: Array, sweeps: int, inverse: Array, work: Array, matrices: Array
) -> None:
    """From `w`, unless there is an `inverse`."""
    (n, k), tile, target, spare = rhs.shape, work[0], work[1], work[2]
    coupling, whole, run = matrices[0], matrices[1], run_length(work)
    for r in range(k):
        for s in range(k):
            whole[r, s] = gram[r, s]
            coupling[r, s] = -gram[r, s] / gram[r, r] if r != s and gram[r, r] != 0 else 0
    for first in range(0, n, run * WIDTH):
        height = min(run * WIDTH, n - first)
        _turn_in(rhs, first, height, target)
        if len(inverse):
            _start(whole, inverse, target, tile, spare)
        else:
            _turn_in(w, first, height, tile)
        for row in range(run * k):
            diagonal = gram[row // run, row // run]
            scaled = add_scaled(zero(tile), 1 / diagonal if diagonal else 0.0, load(target, row))
            store(target, row, scaled)
        for _ in range(sweeps):
            _multiply(coupling, tile, target, tile, np.bool_(True))
        for i in range(np.uint64(height)):
            for r in range(np.uint64(k)):
                w[np.uint64(first) + i, r] = tile[r, i]


@inner
def _turn_in(rows: Array, first: int, height: int, tile: Array) -> None:
    """Lanes past the last row repeat it."""
    for i in range(tile.shape[1]):
        row = np.uint64(first + min(i, height - 1))
        for r in range(len(tile)):
            tile[r, i] = rows[row, r]


@inner
def _start(gram: Array, inverse: Array, target: Array, tile: Array, spare: Array) -> None:
    """Clipping overshoots when G is ill-conditioned. The best multiple is never worse than zero."""
    run = run_length(tile)
    for row in range(run * len(gram)):
        store(spare, row, zero(spare))
    _multiply(inverse, target, spare, tile, np.bool_(True))
    _multiply(gram, tile, spare, spare, np.bool_(False))
    for part in range(run):
        gain, curvature = zero(tile), zero(tile)
        for r in range(len(gram)):
            gain = add_scaled(gain, load(tile, run * r + part), load(target, run * r + part))
            curvature = add_scaled(
                curvature, load(tile, run * r + part), load(spare, run * r + part)
            )
        multiple = non_negative(quotient(gain, curvature))  # Also 0 for 0 / 0.
        for r in range(len(gram)):
            store(
                tile, run * r + part, add_scaled(zero(tile), multiple, load(tile, run * r + part))
            )


@inner
def _multiply(matrix: Array, source: Array, base: Array, out: Array, clip: np.bool_) -> None:
    """out = base + matrix @ source, a row at a time. If `out` is `source`, that is a sweep."""
    run = run_length(out)
    for r in range(len(matrix)):
        total = load_run(base, run * r)
        for s in range(len(matrix)):
            total = add_scaled(total, matrix[r, s], load_run(source, run * s))
        store(out, run * r, non_negative(total) if clip else total)


def descend(
    grams: Array, rhs: Array, start: Array, sweeps: int, *, shuffled: bool = False
) -> Array:
    """Coordinate descent on v'Av / 2 - b'v over v >= 0. Where A_kk is 0, v_k keeps its start.

    Where all the coordinates are correlated, sweeps in one fixed order are up to k times slower
    than `shuffled` ones (Lee and Wright, 2019).
    """
    size = rhs.shape[-1]
    solved = np.empty(rhs.shape)
    solved[...] = start
    _descend(
        np.ascontiguousarray(grams, np.float64).reshape(-1, size, size),
        np.array(rhs, np.float64, order="C").reshape(-1, size),
        solved.reshape(-1, size),
        _orders(size, sweeps, shuffled),
    )
    return solved


@cache
def _orders(size: int, sweeps: int, shuffled: bool) -> Array:
    if not shuffled:
        return np.tile(np.arange(size), (sweeps, 1))
    rng = np.random.default_rng(size)
    return np.array([rng.permutation(size) for _ in range(sweeps)])


@kernel
def _descend(grams: Array, slopes: Array, solved: Array, orders: Array) -> None:
    n, size = solved.shape
    inverse = np.empty(size)
    for j in range(n):
        gram, slope, v = grams[j], slopes[j], solved[j]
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
