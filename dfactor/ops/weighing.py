"""Work on each cell that has a weight a, a target t, and their product b.

A cell of weight 0 is a gap, whatever else it holds. NumPy would need a branch for each cell to
leave those out, and a pass over memory for each operation.
"""

import numpy as np

from dfactor.ops.arrays import Array
from dfactor.ops.jit import inner, kernel
from dfactor.ops.sampling import scrambled

HARMLESS = 0.5
"""A target or a prediction that every loss can take."""

_scrambled = inner(scrambled)


def weighed(x: Array, weights: Array | None) -> tuple[Array, Array]:
    """a and b, in float64. NaN is a gap. An infinite weight is left for the caller to refuse."""
    a = np.ones(x.shape) if weights is None else np.array(weights, np.float64, order="C")
    b = np.empty(x.shape)
    _weigh(np.ravel(x), a.ravel(), b.ravel())
    return a, b


def targets(a: Array, b: Array) -> Array:
    t = np.empty(a.shape)
    _targets(a.ravel(), b.ravel(), t.ravel())
    return t


def make_harmless(a: Array, values: Array) -> None:
    _make_harmless(a.ravel(), values.ravel())


def slopes(a: Array, b: Array, y: Array, curvature: Array) -> tuple[Array, Array]:
    """The two positive terms of the loss's slope: phi'' b+ and phi'' (a y + b-)."""
    down, up = np.empty(a.shape), np.empty(a.shape)
    _slopes(a.ravel(), b.ravel(), y.ravel(), curvature.ravel(), down.ravel(), up.ravel())
    return down, up


def drawn(keys: Array, indptr: Array, columns: Array, share: float) -> Array:
    """That share of the cells of a CSR pattern, by a hash of their row's key and their column.

    If `columns` are fewer than the cells, each row has them all.
    """
    chosen = np.empty(indptr[-1], bool)
    _draw(keys, indptr, columns, np.uint64(share * 2**64), chosen)
    return chosen


@kernel
def _weigh(x: Array, a: Array, b: Array) -> None:
    for i in range(len(x)):
        value, weight = np.float64(x[i]), a[i]
        weight = weight if value == value and weight == weight else 0.0
        a[i], b[i] = weight, weight * value if 0 < weight < np.inf else 0.0


@kernel
def _targets(a: Array, b: Array, t: Array) -> None:
    for i in range(len(a)):
        target = b[i] / a[i]
        t[i] = target if a[i] != 0 else HARMLESS


@kernel
def _make_harmless(a: Array, values: Array) -> None:
    for i in range(len(a)):
        value = values[i]
        values[i] = value if a[i] > 0 else HARMLESS


@kernel
def _slopes(a: Array, b: Array, y: Array, curvature: Array, down: Array, up: Array) -> None:
    for i in range(len(a)):
        positive = max(b[i], 0.0)
        down[i] = curvature[i] * positive
        up[i] = curvature[i] * (a[i] * y[i] + (positive - b[i]))


@kernel
def _draw(keys: Array, indptr: Array, columns: Array, bound: np.uint64, chosen: Array) -> None:
    for i in range(len(keys)):
        row = chosen[indptr[i] : indptr[i + 1]]
        flat = columns[indptr[i] :] if len(columns) == len(chosen) else columns
        for j in range(len(row)):
            row[j] = _scrambled(keys[i] + np.uint64(flat[j])) < bound
