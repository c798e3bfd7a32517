"""Discriminant axes, and the rules that give each class a log posterior up to a constant."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeAlias

import numpy as np
import numpy.typing as npt

from dfactor import engine
from dfactor.engine import Block, Blocks
from dfactor.ops.arrays import Array, Rows, divide, join, tiles
from dfactor.ops.products import centred_times
from dfactor.ops.spectrum import inverse_factor, top_eigen
from dfactor.solvers.discriminant.spread import Spread
from dfactor.solvers.projection import complete_rows, if_finite, with_empty_rows

_TILE_CELLS = 2**16
_NEWTON_STEPS = 200
_NULL = 1e-9


DecisionRule: TypeAlias = Callable[[Rows], Array]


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
        rounding = np.finfo(float).eps * 100 / spread.values.min(initial=1)
        least = max(_NULL, min(rounding, 1e-3))
        by_class = engine.spread(
            lambda covariance: _whitener(common.T @ covariance @ common, least), spread.covariances
        )
        for i, (whitener, volume) in enumerate(by_class):
            whiteners[i, spread.live, : len(whitener)] = common @ whitener
            offsets[i] += volume
        volume = -np.log(spread.scale).sum() - np.log(spread.values).sum() / 2
        return cls(means, whiteners, offsets + volume)

    def __call__(self, x: Rows) -> Array:
        return np.asarray(self.offsets - self._squares(x) / 2)

    def distances(self, x: Rows) -> Array:
        """Mahalanobis, from each class."""
        return np.asarray(np.sqrt(self._squares(x)))

    def _squares(self, x: Rows) -> Array:
        white = (centred_times(x, *pair) for pair in zip(self.means, self.whiteners, strict=True))
        return np.column_stack([np.einsum("ij,ij->i", rows, rows) for rows in white])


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
    projected = apart @ basis
    if not projected.any():
        return basis.T[:0], np.zeros(0)
    between, within, ratio = projected.T @ projected, root @ root.T, 0.0
    for _ in range(_NEWTON_STEPS):
        axes = top_eigen(between - ratio * within, count)[1]
        previous, ratio = (
            ratio,
            float(((axes @ projected.T) ** 2).sum() / ((axes @ root) ** 2).sum()),
        )
        if ratio <= previous * (1 + 1e-12):
            break
    shares = ((axes @ projected.T) ** 2).sum(axis=1) / (projected**2).sum()
    order = np.argsort(-shares, kind="stable")
    return axes[order] @ basis.T, shares[order]


def decide(
    data: Blocks,
    used: Array,
    rule: DecisionRule,
    finish: Callable[[Array], Array],
    width: int | None,
    dtype: npt.DTypeLike,
) -> Any:
    """``finish(rule(x))``, lazy if the data is. `finish` gets NaN for a sample that is all NaN."""
    return data.map("predict", _decide, used, rule, finish, dtype, width=width, dtype=dtype)


def _decide(
    block: Block,
    used: Array,
    rule: DecisionRule,
    finish: Callable[[Array], Array],
    dtype: npt.DTypeLike,
) -> Array:
    if (values := if_finite(partial(_in_tiles, rule), block.x)) is None:
        x, observed = complete_rows(block, used)
        values = with_empty_rows(_in_tiles(rule, x), observed)
    return np.asarray(finish(values), dtype)


def _in_tiles(rule: DecisionRule, x: Rows) -> Array:
    """In float64, or one class that is far away would swamp the difference between two others."""
    height = max(_TILE_CELLS // x.shape[1], 256)
    parts = [rule(tile.astype(np.float64, copy=False)) for tile in list(tiles(x, height)) or [x]]
    return np.asarray(join(parts))


def _whitener(covariance: Array, least: float) -> tuple[Array, float]:
    """With the logarithm of its determinant. A variance below `least` is taken as 1."""
    if (inverse := inverse_factor(covariance, least)) is not None:
        return inverse.T, float(np.log(inverse.diagonal()).sum())
    values, vectors = np.linalg.eigh(covariance)
    values = np.where(values > least, values, 1)
    return vectors / np.sqrt(values), float(-np.log(values).sum() / 2)


def _log(priors: Array) -> Array:
    return np.asarray(np.log(priors, out=np.full(len(priors), -np.inf), where=priors > 0))
