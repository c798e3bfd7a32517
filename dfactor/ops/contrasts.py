"""The non-linear functions of ICA, summed over the rows of whitened data."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from dfactor.ops.arrays import Array, tiles

Contrast: TypeAlias = Literal["logcosh", "exp", "cube", "negative"]
"""G(y) is log cosh y, -exp(-y^2 / 2), y^4 / 4 or min(y, 0)^2 / 2. Its derivative is g."""

_TILE_CELLS = 2**16


@dataclass(frozen=True)
class Sums:
    value: Array
    """Of G(y), for each source; zeros for the contrasts that only FastICA uses."""
    slope: Array
    """Of g'(y)."""
    cross: Array
    """Of g(y) z', a row for each source."""

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(self.value + other.value, self.slope + other.slope, self.cross + other.cross)


def contrast_sums(z: Array, weights: Array | None, w: Array, contrast: Contrast) -> Sums:
    """For the sources y = w z, with a weight for each row of `z`."""
    k, height = len(w), max(_TILE_CELLS // max(w.shape), 256)
    value, slope, cross = np.zeros(k), np.zeros(k), np.zeros(w.shape)
    right = np.ascontiguousarray(w.T, z.dtype)
    ones = np.ones(min(height, len(z)), z.dtype)
    for i, tile in enumerate(tiles(z, height)):
        own = ones[: len(tile)] if weights is None else weights[i * height : (i + 1) * height]
        y = tile @ right
        if contrast == "logcosh":
            # log cosh y = |y| - log(1 + |tanh y|), which cannot overflow.
            g = np.tanh(y)
            rest = np.abs(g)
            rest += 1
            np.abs(y, out=y)
            y -= np.log(rest, out=rest)
            value += own @ y
            slope += own.sum() - own @ np.square(g, out=y)
        elif contrast == "exp":
            bell = np.exp(y * y * -0.5)
            g = y * bell
            slope += own @ (bell - y * g)
        elif contrast == "cube":
            squares = y * y
            g = squares * y
            slope += 3 * (own @ squares)
        else:
            g = np.minimum(y, 0)
            value += own @ (g * g) / 2
        if weights is not None:
            g *= own[:, None]
        cross += g.T @ tile
    return Sums(value, slope, cross)
