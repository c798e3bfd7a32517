"""Discriminant axes, and the rules that give each class a log posterior up to a constant."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
import numpy.typing as npt

from dfactor.engine import Block, Blocks
from dfactor.ops.arrays import Array, Rows, divide, tiles
from dfactor.ops.spectrum import top_eigen
from dfactor.solvers.discriminant.spread import Spread
from dfactor.solvers.projection import centred_times, complete_rows, with_empty_rows

_TILE_ROWS = 1024
_NEWTON_STEPS = 200
_NULL = 1e-9


Rule: TypeAlias = Callable[[Rows], Array]


@dataclass(frozen=True)
class Linear:
    """(x - centre) weights + offsets, for classes that share a covariance."""

    centre: Array
    weights: Array
    offsets: Array

    @classmethod
    def of(cls, spread: Spread, means: Array, priors: Array) -> Self:
        centre, whitener = priors @ means, spread.whitener
        white = (means - centre)[:, spread.live] @ whitener
        weights = np.zeros(means.T.shape)
        weights[spread.live] = whitener @ white.T
        return cls(centre, weights, _log(priors) - (white**2).sum(axis=1) / 2)

    def __call__(self, x: Rows) -> Array:
        return np.asarray(centred_times(x, self.centre, self.weights) + self.offsets)


@dataclass(frozen=True)
class Quadratic:
    """offsets - |(x - mean) whitener|^2 / 2, with a mean and a whitener for each class."""

    means: Array
    whiteners: Array
    offsets: Array

    @classmethod
    def of(cls, spread: Spread, means: Array, priors: Array) -> Self:
        """Where a class was never seen to vary, it borrows the pooled variance."""
        common, offsets = spread.whitener, _log(priors)
        whiteners = np.zeros((*means.shape, max(common.shape[1], 1)))
        for i, covariance in enumerate(spread.covariances):
            values, vectors = np.linalg.eigh(common.T @ covariance @ common)
            rounding = np.finfo(float).eps * 100 / spread.values.min(initial=1)
            values = np.where(values > max(_NULL, min(rounding, 1e-3)), values, 1)
            whiteners[i, spread.live, : len(values)] = common @ (vectors / np.sqrt(values))
            offsets[i] -= np.log(values).sum() / 2
        volume = np.linalg.slogdet(common.T @ common)[1] / 2
        return cls(means, whiteners, offsets + volume)

    def __call__(self, x: Rows) -> Array:
        return np.asarray(self.offsets - self.distances(x) ** 2 / 2)

    def distances(self, x: Rows) -> Array:
        """Mahalanobis, from each class."""
        pairs = zip(self.means, self.whiteners, strict=True)
        return np.column_stack([np.linalg.norm(centred_times(x, *own), axis=1) for own in pairs])


def fisher_axes(spread: Spread, apart: Array, count: int) -> tuple[Array, Array]:
    """Solve Sb w = lambda Sw w, where Sb = apart' apart and w' Sw w = 1.

    Returns the leading w as rows, and their shares of the sum of every lambda.
    """
    whitener = spread.whitener
    _, sizes, turns = np.linalg.svd(apart @ whitener, full_matrices=False)
    real = min(int((sizes > _NULL * sizes.max(initial=1)).sum()), count)
    return turns[:real] @ whitener.T, divide(sizes[:real] ** 2, (sizes**2).sum())


def trace_ratio_axes(spread: Spread, apart: Array, count: int) -> tuple[Array, Array]:
    """Maximise tr(W Sb W') / tr(W Sw W') over orthonormal rows W (Wang et al., 2007).

    Returns W, and each row's share of tr(Sb). A direction in which nothing varies would add to
    neither trace and waste an axis, so the search stays in the span of the data.
    """
    basis, root = np.linalg.qr(spread.scale[:, None] * spread.vectors * np.sqrt(spread.values))
    own = apart @ basis
    if not own.any():
        return basis.T[:0], np.zeros(0)
    between, within, ratio = own.T @ own, root @ root.T, 0.0
    for _ in range(_NEWTON_STEPS):
        axes = top_eigen(between - ratio * within, count)[1]
        previous, ratio = ratio, float(((axes @ own.T) ** 2).sum() / ((axes @ root) ** 2).sum())
        if ratio <= previous * (1 + 1e-12):
            break
    shares = ((axes @ own.T) ** 2).sum(axis=1) / (own**2).sum()
    order = np.argsort(-shares, kind="stable")
    return axes[order] @ basis.T, shares[order]


def decide(
    data: Blocks,
    used: Array,
    rule: Rule,
    finish: Callable[[Array], Array],
    width: int | None,
    dtype: npt.DTypeLike,
) -> Any:
    """``finish(rule(x))``, lazy if the data is. `finish` gets NaN for a sample that is all NaN."""
    return data.map("predict", _decide, used, rule, finish, dtype, width=width, dtype=dtype)


def _decide(
    block: Block, used: Array, rule: Rule, finish: Callable[[Array], Array], dtype: npt.DTypeLike
) -> Array:
    x, observed = complete_rows(block, used)
    # In float64, or one class that is far away would swamp the difference between two others.
    parts = [rule(tile.astype(np.float64)) for tile in list(tiles(x, _TILE_ROWS)) or [x]]
    return np.asarray(finish(with_empty_rows(np.concatenate(parts), observed)), dtype)


def _log(priors: Array) -> Array:
    return np.asarray(np.log(priors, out=np.full(len(priors), -np.inf), where=priors > 0))
