"""Least squares for rows that each have a Gram matrix of their own, packed as a triangle."""

from functools import cache

import numpy as np

from dfactor.ops.arrays import Array
from dfactor.ops.jit import inner, kernel
from dfactor.ops.simd import (
    WIDTH,
    add_scaled,
    aligned_zeros,
    load,
    non_negative,
    quotient,
    store,
    zero,
)

_EXACT_SWEEPS = 20_000
_EXACT_TOL = 1e-11
_ROUND = 5
_PIVOTS = 6


def pairs(rows: Array) -> Array:
    """The packed outer product of each row with itself."""
    out = np.empty((len(rows), packed_size(rows.shape[1])))
    _pairs(np.ascontiguousarray(rows, np.float64), out)
    return out


def packed_size(k: int) -> int:
    return k * (k + 1) // 2


def packed(matrices: Array) -> Array:
    rows, columns = _triangle(matrices.shape[-1])
    return matrices[..., rows, columns]


def unpacked(grams: Array) -> Array:
    return grams.take(_places(int(np.sqrt(2 * grams.shape[-1]))), axis=-1)


def times_each(grams: Array, w: Array) -> Array:
    """G w, for each row."""
    out = np.zeros(w.shape)
    _times_each(np.ascontiguousarray(grams), np.ascontiguousarray(w), out)
    return out


def quadratic(grams: Array, rhs: Array, w: Array) -> Array:
    """w'Gw / 2 - b'w, for each row."""
    return np.einsum("ij,ij->i", times_each(grams, w) / 2 - rhs, w)  # type: ignore[no-any-return]


def inverse_each(grams: Array) -> tuple[Array, float]:
    """The inverses of positive definite matrices, and the sum of their log determinants."""
    k = int(np.sqrt(2 * grams.shape[1]))
    out, pivots = np.array(grams, np.float64, order="C"), np.empty((len(grams), k))
    work = aligned_zeros((grams.shape[1] + 2 * k, WIDTH), np.float64)
    _invert_each(out, pivots, _places(k), work)
    return out, float(np.log(pivots).sum())


def sweep_each(grams: Array, rhs: Array, start: Array, sweeps: int, tol: float = 0.0) -> Array:
    """Lower `quadratic` over w >= 0 by coordinates. A row stops once it moves by under `tol`."""
    w = np.array(start, np.float64, order="C")
    grams, rhs, k = np.ascontiguousarray(grams), np.ascontiguousarray(rhs), w.shape[1]
    work = aligned_zeros((grams.shape[1] + 3 * k + 2, WIDTH), np.float64)
    _sweep_each(grams, rhs, w, sweeps, _ROUND if tol else sweeps, tol, _places(k), work)
    return w


def solve_each(grams: Array, rhs: Array) -> Array:
    """The w >= 0 that minimises `quadratic`."""
    return sweep_each(grams, rhs, np.zeros(rhs.shape), _EXACT_SWEEPS, _EXACT_TOL)


def pivot_each(grams: Array, rhs: Array, start: Array) -> Array:
    """Lower `quadratic` over w >= 0 where G is too ill-conditioned for sweeps alone.

    Sweeps suggest which entries are free, and those are then solved for (Judice and Pires, 1994).
    """
    k = start.shape[1]
    best = sweep_each(grams, rhs, start, 2 * _ROUND)
    least, rows, free = quadratic(grams, rhs, best), np.arange(len(best)), best > 0
    (first, second), unit = _triangle(k), packed(np.eye(k))
    for _ in range(_PIVOTS):
        gram, target = grams[rows], rhs[rows]
        free &= gram[:, unit > 0] > 0
        system = np.where(free[:, first] & free[:, second], gram * (1 + 1e-13 * unit), unit)
        with np.errstate(invalid="ignore"):  # Of the determinants, which are not used.
            w = times_each(inverse_each(system)[0], target * free)
        wrong = np.where(free, w < 0, times_each(gram, w) < target)
        values = quadratic(gram, target, w := np.maximum(w, 0))
        better = values < least[rows]
        best[rows[better]], least[rows[better]] = w[better], values[better]
        if not (unsolved := wrong.any(axis=1)).any():
            break
        rows, free = rows[unsolved], (free ^ wrong)[unsolved]
    return best


@cache
def _triangle(k: int) -> tuple[Array, ...]:
    return np.tril_indices(k)


@cache
def _places(k: int) -> Array:
    """Where each entry of a k x k matrix is in its packed triangle."""
    high, low = np.maximum(*np.indices((k, k))), np.minimum(*np.indices((k, k)))
    return np.asarray(high * (high + 1) // 2 + low)


@kernel
def _pairs(rows: Array, out: Array) -> None:
    for i in range(len(rows)):
        at = 0
        for r in range(rows.shape[1]):
            for s in range(r + 1):
                out[i, at + s] = rows[i, r] * rows[i, s]
            at += r + 1


@kernel
def _times_each(grams: Array, w: Array, out: Array) -> None:
    for i in range(len(w)):
        at = 0
        for r in range(w.shape[1]):
            total = grams[i, at + r] * w[i, r]
            for s in range(r):
                total += grams[i, at + s] * w[i, s]
                out[i, s] += grams[i, at + s] * w[i, r]
            out[i, r] = total
            at += r + 1


@kernel
def _sweep_each(
    grams: Array, rhs: Array, w: Array, sweeps: int, run: int, tol: float, at: Array, work: Array
) -> None:
    """Each lane of a vector holds one problem. After a `run` of sweeps, a lane whose problem is
    done takes the next, so that no problem waits for another, or depends on it."""
    (n, k), size = w.shape, grams.shape[1]
    gram, target = work[:size], work[size : size + k]
    inverse, current, moves = work[size + k : size + 2 * k], work[size + 2 * k : -2], work[-2:]
    rows, left = np.empty(WIDTH, np.int64), np.empty(WIDTH, np.int64)
    for lane in range(WIDTH):
        rows[lane] = -1
    taken = done = 0
    while done < n:
        for lane in range(WIDTH):
            if rows[lane] < 0 and taken < n:
                rows[lane], left[lane] = taken, sweeps
                for j in range(size):
                    gram[j, lane] = -grams[taken, j]
                for r in range(k):
                    diagonal = grams[taken, at[r, r]]
                    current[r, lane], target[r, lane] = w[taken, r], rhs[taken, r]
                    inverse[r, lane] = 1 / diagonal if diagonal > 0 else 0.0
                taken += 1
        for _ in range(run):
            _sweep_lanes(gram, target, inverse, current, at, moves)
        for lane in range(WIDTH):
            left[lane] -= run
            if rows[lane] >= 0 and (left[lane] <= 0 or moves[0, lane] >= tol**2 * moves[1, lane]):
                for r in range(k):
                    w[rows[lane], r] = current[r, lane]
                rows[lane], done = -1, done + 1


@inner
def _sweep_lanes(
    gram: Array, target: Array, inverse: Array, w: Array, at: Array, moves: Array
) -> None:
    """`gram` is -G. `moves` gets minus the squared lengths, under G, of the step and of w."""
    nothing = zero(w)
    moved, size = nothing, nothing
    for r in range(len(w)):
        slope = load(target, r)
        for s in range(len(w)):
            slope = add_scaled(slope, load(gram, at[r, s]), load(w, s))
        old, diagonal = load(w, r), load(gram, at[r, r])
        new = non_negative(add_scaled(old, load(inverse, r), slope))
        store(w, r, new)
        step = add_scaled(new, -1.0, old)
        moved = add_scaled(moved, add_scaled(nothing, diagonal, step), step)
        size = add_scaled(size, add_scaled(nothing, diagonal, new), new)
    store(moves, 0, moved)
    store(moves, 1, size)


@kernel
def _invert_each(grams: Array, pivots: Array, at: Array, work: Array) -> None:
    """By the sweep operator (Goodnight, 1979), on a matrix in each lane. It leaves -G^-1."""
    (n, size), k = grams.shape, len(at)
    matrix, column, scaled = work[:size], work[size : size + k], work[size + k :]
    for first in range(0, n, WIDTH):
        for lane in range(WIDTH):
            for j in range(size):
                matrix[j, lane] = grams[min(first + lane, n - 1), j]
        for j in range(k):
            for lane in range(min(WIDTH, n - first)):
                pivots[first + lane, j] = matrix[at[j, j], lane]
            pivot = load(matrix, at[j, j])
            for r in range(k):
                store(column, r, add_scaled(zero(work), -1.0, load(matrix, at[r, j])))
                store(scaled, r, quotient(load(matrix, at[r, j]), pivot))
            for r in range(k):
                for s in range(r + 1):
                    entry = add_scaled(load(matrix, at[r, s]), load(column, r), load(scaled, s))
                    store(matrix, at[r, s], entry)
            for r in range(k):
                store(matrix, at[r, j], load(scaled, r))
            store(matrix, at[j, j], quotient(load(scaled, j), load(column, j)))
        for lane in range(min(WIDTH, n - first)):
            for j in range(size):
                grams[first + lane, j] = -matrix[j, lane]
