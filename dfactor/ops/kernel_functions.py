"""Kernel functions, between the rows of a block and a few dense landmarks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np
import scipy.sparse as sp

from dfactor.ops.arrays import Array, Rows, dense, is_sparse, join, tiles
from dfactor.ops.cells import row_energy
from dfactor.ops.products import times

Function: TypeAlias = Callable[[Array, Array], Any]
Kind: TypeAlias = Literal["rbf", "poly", "linear"] | Function

_CACHED_CELLS = 2**17
_DIAGONAL_TILE = 64
_PIECE_ROWS = 1024
_MEDIAN_ROWS = 63
# In kernel widths: far enough for a value of 0, and near enough to square in float32.
_FAR = 1e15


@dataclass(frozen=True)
class Kernel:
    kind: Kind
    gamma: float
    degree: int
    coef0: float
    origin: Array
    """Subtracted from every row. It changes no centred RBF or linear kernel, and saves digits."""

    def diagonal(self, x: Rows) -> Array:
        """k(x, x) of each row."""
        if self.kind == "rbf":
            return np.ones(x.shape[0])
        if callable(self.kind):
            parts = [self.between(tile, tile).diagonal() for tile in tiles(x, _DIAGONAL_TILE)]
            return np.concatenate([np.zeros(0), *parts])
        parts = [row_energy(shifted(tile, self.origin))[0] for tile in tiles(x, _PIECE_ROWS)]
        return self._of_products(np.concatenate([np.zeros(0), *parts]))

    def between(self, x: Rows, y: Rows) -> Array:
        """The whole matrix, in float64."""
        return self.against(dense(y), np.float64).fill(x, np.empty((x.shape[0], y.shape[0])))

    def against(self, landmarks: Array, dtype: Any) -> "Columns":
        points = landmarks.astype(np.float64) - self.origin
        if self.kind != "rbf":
            return Columns(self, np.ascontiguousarray(points.T))
        # -|u - v|^2 = (u, |u|^2, 1) . (2v, -1, -|v|^2), so one product gives the exponent.
        points *= np.sqrt(self.gamma)
        right = np.vstack([2 * points.T, -np.ones(len(points)), -row_energy(points)[0]])
        return Columns(self, np.ascontiguousarray(right, dtype))

    def _of_products(self, products: Array) -> Array:
        if self.kind == "linear":
            return products
        with np.errstate(over="ignore"):
            return _finite((self.gamma * products + self.coef0) ** self.degree)


@dataclass(frozen=True)
class Columns:
    """The kernel's columns for some landmarks."""

    kernel: Kernel
    right: Array

    def fill(self, x: Rows, out: Array, less: Array | float = 0.0) -> Array:
        """The first rows of `out`, holding the values for `x`."""
        filled = 0
        for values in self.tiles(x):
            np.subtract(values, less, out=out[filled : filled + len(values)])
            filled += len(values)
        return out[:filled]

    def tiles(self, x: Rows) -> Iterator[Array]:
        """Their values for the rows of `x`, in pieces that stay in cache. Each is the caller's."""
        kernel, (depth, width) = self.kernel, self.right.shape
        height = max(_CACHED_CELLS // width, min(depth, 512), 16)
        if callable(kernel.kind):
            for tile in tiles(x, height):
                values = kernel.kind(dense(tile).astype(np.float64), self.right.T)
                yield _finite(np.array(values, np.float64))
            return
        for piece in tiles(x, max(height, _PIECE_ROWS)):
            for tile in tiles(self._left(piece), height):
                values = times(tile, self.right)
                rbf = kernel.kind == "rbf"
                yield np.exp(values, out=values) if rbf else kernel._of_products(values)

    def _left(self, x: Rows) -> Rows:
        points = shifted(x, self.kernel.origin)
        if self.kernel.kind != "rbf":
            return points
        points = points * np.sqrt(self.kernel.gamma)
        if not is_sparse(points):
            points.clip(-_FAR, _FAR, out=points)
        extra = np.column_stack([row_energy(points)[0], np.ones(x.shape[0])])
        return join([points, extra], axis=1).astype(self.right.dtype, copy=False)


def typical_row(x: Rows) -> Array:
    """A median of some rows. It is zero in the features that are mostly zero."""
    return np.asarray(np.median(dense(x[:_MEDIAN_ROWS]), axis=0), np.float64)


def shifted(x: Rows, origin: Array) -> Rows:
    """x - origin, in float64. Sparse rows less a `typical_row` stay about as sparse."""
    if not is_sparse(x):
        return x - origin
    return x - sp.csr_array(np.ones((x.shape[0], 1))) @ sp.csr_array(origin[None])


def on_matrices(function: Function, x: Rows) -> Function:
    """`function` as one of two matrices, whether it is one already or takes two rows.

    The probes' heights differ from each other and from their width, so that a function of rows
    cannot give the right shape by chance.
    """
    heights = 2, 4 if x.shape[1] == 3 else 3
    left, right = (dense(x[np.arange(h) % x.shape[0]]).astype(np.float64) for h in heights)
    try:
        if np.shape(function(left, right)) == heights:
            return function
    except (ValueError, TypeError, IndexError):
        pass
    if np.size(function(left[0], right[0])) != 1:
        raise ValueError(
            "A kernel function must map two matrices of rows to the matrix of their kernel "
            "values, or two rows to a number"
        )
    return partial(_pair_by_pair, function)


def median_gamma(x: Rows) -> float:
    """1 / median |x - y|^2, over the pairs of rows that differ."""
    x = shifted(x, typical_row(x))
    products = dense(x @ x.T)
    sizes = products.diagonal() + products.diagonal()[:, None]
    squares = sizes - 2 * products
    apart = squares[np.triu(squares > 1e-13 * sizes, 1)]
    return float(1 / np.median(apart)) if len(apart) else 1.0


def _pair_by_pair(function: Function, left: Array, right: Array) -> Array:
    return np.array([[function(a, b) for b in right] for a in left]).reshape(len(left), -1)


def _finite(values: Array) -> Array:
    if not np.isfinite(values).all():
        raise ValueError("The kernel gave NaN or infinity. Scale the data, or change the kernel")
    return values
