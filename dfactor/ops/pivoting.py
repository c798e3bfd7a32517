"""Non-negative least squares by block principal pivoting (Kim and Park, 2011), for many rows.

A row is solved once w >= 0 and its gradient y = G w - b >= 0 have no place in which both are
positive. Each round guesses the places of w, solves for them, and swaps those that were wrong.
Since w = inv(G) y + inv(G) b has the same form, a round solves for the fewer of w and y.
"""

import numpy as np

from dfactor.ops.arrays import Array
from dfactor.ops.jit import inner, kernel

_PATIENCE = 3
_ROUNDS = 60
_ROUNDING = 1e-13
# Beyond this condition the inverse has too few digits, and every round solves for w.
_CONDITION = 1e7
_FLAT = 1e-12
"""A gradient under this share of the right-hand side is rounding."""


def pivot(gram: Array, rhs: Array, start: Array) -> Array:
    """From the zeros of `start`. A row that does not settle keeps its start."""
    damped = gram + np.diag(_ROUNDING * gram.diagonal() + (gram.diagonal() == 0))
    matrices = np.stack([damped, np.linalg.inv(damped)])
    rhs, w = np.ascontiguousarray(rhs, np.float64), np.array(start, np.float64, order="C")
    k = len(gram)
    work = np.empty((k + 3, k))
    most = (
        k // 2 if np.abs(matrices[0].diagonal() * matrices[1].diagonal()).max() < _CONDITION else k
    )
    _pivot(matrices, rhs, rhs @ matrices[1], w, most, work, np.empty((2, k), np.uint32))
    return w


@kernel
def _pivot(
    matrices: Array, rhs: Array, unbounded: Array, w: Array, most: int, work: Array, sets: Array
) -> None:
    """A round solves for w if that has no more than `most` places."""
    k, free, places = w.shape[1], sets[0], sets[1]
    values, other = work[k], work[k + 1]
    for i in range(len(w)):
        count, flat = 0, 0.0
        for r in range(k):
            free[r] = w[i, r] > 0
            count += w[i, r] > 0
            flat = max(flat, _FLAT * abs(rhs[i, r]))
        fewest, patience = k + 1, _PATIENCE
        for _ in range(_ROUNDS):
            for_w, size = count <= most, 0
            for r in range(k):
                other[r] = -rhs[i, r] if for_w else unbounded[i, r]
                places[size] = r
                size += free[r] == for_w
            _solve_places(matrices[1 - for_w], places, size, work)

            # `other` becomes whichever of w and y may be positive in each place.
            for a in range(size):
                other[places[a]] = values[a]
            wrong, last = 0, 0
            for r in range(k):
                other[r] += 0.0 if free[r] else flat
                wrong += not other[r] >= 0
                last = r if other[r] < 0 else last
            if wrong == 0:
                for r in range(k):
                    w[i, r] = other[r] if free[r] else 0.0
                break
            patience = _PATIENCE if wrong < fewest else patience - 1
            fewest = min(wrong, fewest)
            # Swapping them all can cycle; swapping only the last cannot.
            for r in range(0 if patience >= 0 else last, k):
                if other[r] < 0:
                    free[r] = 1 - free[r]
                    count += 1 if free[r] else -1


@inner
def _solve_places(matrix: Array, places: Array, size: int, work: Array) -> None:
    """With q in work[k + 1]: the z in these places for which M z + q is zero there, by Cholesky's
    factor. Then z is in work[k], and M z + q in place of q."""
    k = len(matrix)
    z, q, inverse = work[k], work[k + 1], work[k + 2]
    for a in range(size):
        row, source = work[a], matrix[places[a]]
        for b in range(a):
            row[b] = (source[places[b]] - _dot(row, work[b], b)) * inverse[b]
        inverse[a] = 1 / np.sqrt(source[places[a]] - _dot(row, row, a))
        z[a] = (-q[places[a]] - _dot(row, z, a)) * inverse[a]
    for a in range(size - 1, -1, -1):
        z[a] = value = z[a] * inverse[a]
        row, source = work[a], matrix[places[a]]
        for b in range(np.uint64(a)):
            z[b] -= value * row[b]
        for r in range(k):
            q[r] += value * source[r]


@inner
def _dot(a: Array, b: Array, size: int) -> float:
    total = 0.0
    for i in range(np.uint64(size)):
        total += a[i] * b[i]
    return total
