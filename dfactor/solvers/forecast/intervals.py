"""Prediction intervals from recent errors.

An error is divided by a width that grows with the forecast, and then by its location's mean of
such errors at that lead. What is left is alike everywhere, so all locations share its histogram.
"""

import numpy as np

from dfactor.ops.arrays import Array, divide

BINS = 512
_POWER, _FLOOR = 0.7, 0.1
"""Counts alone would spread as the root of the forecast, and a change of level as all of it."""
_EDGES = np.sinh(np.linspace(-5, 5, BINS + 1))
_FEWEST = 5


def width(forecast: Array, typical: Array) -> Array:
    """0 for a forecast of 0: the place is closed."""
    grown = (forecast + _FLOOR * typical) ** _POWER * typical ** (1 - _POWER)
    return np.asarray(grown * (forecast > 0))


def calibrate(observed: Array, forecast: Array, typical: Array, terms: int) -> tuple[Array, Array]:
    """From (locations, leads, origins): each spread, NaN if too little is known, and histograms."""
    widths = width(forecast, typical)
    known = np.isfinite(observed) & (widths > 0)
    errors, counts = np.where(known, divide(observed - forecast, widths), 0), known.sum(axis=2)
    # Each half is judged by the spread of the other, as future errors will be by that of both.
    early = known & (2 * known.cumsum(axis=2, dtype=np.int32) <= counts[..., None])
    sizes = np.abs(errors)
    one, other = (_mean(sizes, half)[..., None] for half in (early, known & ~early))
    scaled = np.arcsinh(divide(errors, np.where(early, other, one))) * (BINS / 10) + BINS / 2
    bins = scaled.clip(0, BINS - 1).astype(np.intp) + BINS * np.arange(known.shape[1])[:, None]
    histograms = np.bincount(bins[known], minlength=BINS * known.shape[1]).reshape(-1, BINS)
    # The fit has seen these errors, so they flatter it: Akaike's final prediction error.
    spread = _mean(sizes, known) * np.sqrt(1 + divide(2 * terms, counts))
    return np.where(counts >= _FEWEST, spread, np.nan), histograms


def _mean(values: Array, used: Array) -> Array:
    return divide((values * used).sum(axis=2), used.sum(axis=2)).astype(np.float32)


def quantile(histograms: Array, share: float) -> Array:
    """For each lead."""
    below = np.cumsum(np.pad(histograms, ((0, 0), (1, 0))), axis=1)
    return np.array([np.interp(share * own[-1], own, _EDGES) * (own[-1] > 0) for own in below])


def bounds(
    forecast: Array, typical: Array, spread: Array, histograms: Array, level: float
) -> tuple[Array, Array]:
    """Equal tails around (locations, leads, origins), widened if need be to hold the forecast."""
    scale = width(forecast, typical) * spread[..., None]
    low, high = (quantile(histograms, (1 + side * level) / 2)[:, None] for side in (-1, 1))
    lower = np.maximum(forecast + scale * low.clip(max=0).astype(np.float32), 0)
    return lower, forecast + scale * high.clip(min=0).astype(np.float32)
