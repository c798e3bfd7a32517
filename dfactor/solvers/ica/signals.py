"""Whitened data, as the algorithms see it: a source of means of non-linear functions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, TypeAlias

import numpy as np

from dfactor.engine import Block, Blocks, spread
from dfactor.ops.arrays import Array, tiles
from dfactor.ops.cells import row_energy
from dfactor.ops.moments import Moments
from dfactor.ops.products import centred_times
from dfactor.ops.sampling import Sample
from dfactor.solvers.projection import complete_rows, if_finite

Contrast: TypeAlias = Literal["logcosh", "exp", "cube", "negative"]
"""G(y) is log cosh y, -exp(-y^2 / 2), y^4 / 4 or min(y, 0)^2 / 2. Its derivative is g."""

_TILE_CELLS = 2**16

_SAMPLE_ROWS = 2**14
_ROWS_PER_SOURCE = 400
_SHARE_CELLS = 2**18


@dataclass(frozen=True)
class ContrastSums:
    value: Array
    """Of G(y), for each source; zeros for the contrasts that only FastICA uses."""
    slope: Array
    """Of g'(y)."""
    cross: Array
    """Of g(y) z', a row for each source."""

    def __add__(self, other: "ContrastSums") -> "ContrastSums":
        return ContrastSums(
            self.value + other.value, self.slope + other.slope, self.cross + other.cross
        )


def contrast_sums(z: Array, weights: Array | None, w: Array, contrast: Contrast) -> ContrastSums:
    """For the sources y = w z, with a weight for each row of `z`."""
    k, height = len(w), max(_TILE_CELLS // max(w.shape), 256)
    value, slope, cross = np.zeros(k), np.zeros(k), np.zeros(w.shape)
    right = np.ascontiguousarray(w.T, z.dtype)
    ones = np.ones(min(height, len(z)), z.dtype)
    for i, tile in enumerate(tiles(z, height)):
        tile_weights = (
            ones[: len(tile)] if weights is None else weights[i * height : (i + 1) * height]
        )
        y = tile @ right
        if contrast == "logcosh":
            # log cosh y = |y| - log(1 + |tanh y|), which cannot overflow.
            g = np.tanh(y)
            rest = np.abs(g)
            rest += 1
            np.abs(y, out=y)
            y -= np.log(rest, out=rest)
            value += tile_weights @ y
            slope += tile_weights.sum() - tile_weights @ np.square(g, out=y)
        elif contrast == "exp":
            bell = np.exp(y * y * -0.5)
            g = y * bell
            slope += tile_weights @ (bell - y * g)
        elif contrast == "cube":
            squares = y * y
            g = squares * y
            slope += 3 * (tile_weights @ squares)
        else:
            g = np.minimum(y, 0)
            value += tile_weights @ (g * g) / 2
        if weights is not None:
            g *= tile_weights[:, None]
        cross += g.T @ tile
    return ContrastSums(value, slope, cross)


@dataclass(frozen=True)
class WhitenedSignals:
    """z = correction @ stored row, whose covariance is the identity to within rounding."""

    sums: Callable[[Array, Contrast], ContrastSums]
    count: float
    correction: Array
    eps: float

    def means(self, w: Array, contrast: Contrast) -> ContrastSums:
        sums, n = self.sums(w @ self.correction, contrast), self.count
        return ContrastSums(sums.value / n, sums.slope / n, sums.cross @ self.correction / n)


def whitened(
    data: Blocks, centre: Array, basis: Array, offset: Array, seed: int
) -> tuple[WhitenedSignals | None, WhitenedSignals]:
    """One pass, which caches ``(x - centre) @ basis + offset``.

    Returns a sample to start on, if the data is larger than one, and all the data.
    """
    k = basis.shape[1]
    size = int(min(max(_SAMPLE_ROWS, _ROWS_PER_SOURCE * k), data.memory / 256 / k))
    white = data.cached_step(partial(_whiten, centre=centre, basis=basis, offset=offset), k)
    moments, sample = white.reduce("whiten", _survey, offset, max(size, 4 * k), seed)

    eps, n = float(np.finfo(data.dtype).eps), moments.count
    everything = WhitenedSignals(
        partial(_in_pass, white), n, inverse_root(moments.scatter / n), eps
    )
    if not sample.threshold:
        return None, replace(everything, sums=partial(_in_memory, sample.x, None))
    weights = sample.weights / sample.weights.sum()
    rows = (sample.x - moments.mean) * np.sqrt(weights)[:, None]
    sums = partial(_in_memory, sample.x, weights.astype(data.dtype))
    return WhitenedSignals(sums, 1, inverse_root(rows.T @ rows), eps), everything


def inverse_root(covariance: Array) -> Array:
    values, vectors = np.linalg.eigh(covariance)
    return np.asarray(vectors / np.sqrt(values) @ vectors.T)


def orthonormal(w: Array) -> Array:
    """The nearest matrix with orthonormal rows, or columns if it is tall."""
    left, _, right = np.linalg.svd(w, full_matrices=False)
    return np.asarray(left @ right)


def _whiten(block: Block, centre: Array, basis: Array, offset: Array) -> Block:
    linear = partial(centred_times, centre=np.nan_to_num(centre), basis=np.nan_to_num(basis))
    z, kept = if_finite(linear, block.x), None
    if z is None:
        x, observed = complete_rows(block, ~np.isnan(centre))
        z, kept = linear(x), None if observed.all() else block.index[observed]
    z = np.ascontiguousarray(z + offset if offset.any() else z, block.x.dtype)
    return replace(block, x=z, kept=kept)


def _survey(block: Block, offset: Array, size: int, seed: int) -> tuple[Moments, Sample]:
    """Large rows are drawn more often, so that a source of rare spikes is in the sample."""
    z = block.x
    mass = row_energy(z - offset if offset.any() else z)[0] + z.shape[1]
    return Moments.of(z), Sample.draw(z, block.index, mass, size, seed)


def _in_pass(white: Blocks, w: Array, contrast: Contrast) -> ContrastSums:
    return white.reduce("sources", _of_block, w, contrast)


def _of_block(block: Block, w: Array, contrast: Contrast) -> ContrastSums:
    return contrast_sums(block.x, None, w, contrast)


def _in_memory(z: Array, weights: Array | None, w: Array, contrast: Contrast) -> ContrastSums:
    height = max(_SHARE_CELLS // len(w), 1024)
    if len(z) <= height:
        return contrast_sums(z, weights, w, contrast)
    parts = list(tiles(z, height))
    shares = [None] * len(parts) if weights is None else tiles(weights, height)
    first, *others = spread(
        lambda pair: contrast_sums(pair[0], pair[1], w, contrast),
        list(zip(parts, shares, strict=True)),
    )
    return sum(others, first)
