"""The model that all locations share, learned from a panel of them, and each one's coefficients.

A basis is fitted to the panel and frozen. Its scores are a few series like any other, and X
holds their features. Given their weights W, every location is a small problem of its own: its
forecast is U a + (X W) d, with a and d non-negative. The penalty

    0.1 sum_m |U_m|^2 (a_m - pooled_m)^2

draws a location's own terms toward the fit that all locations share.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from dfactor.engine import spread
from dfactor.forecast import lagged
from dfactor.forecast.lagged import Drivers
from dfactor.forecast.profiles import LATEST, Days, SeriesSignals, carry_size, roll
from dfactor.ops import grams, nnls
from dfactor.ops.arrays import Array, divide
from dfactor.ops.nnls import descend

_ROUNDS = 30
_SWEEPS = 5
_TILE = 8

FACTOR_SHARE = 0.2
"""How much of the forecast the factors carry at the start."""
RIDGE = 1e-3
_SHRINKAGE = 0.1
_COEFFICIENT_SWEEPS = 100


@dataclass(frozen=True)
class Shared:
    basis: Array
    """(components, panel)"""
    weights: Array
    """(horizon, components x features, components): W."""
    pooled: Array
    """(horizon, features): the fit on the locations' own features that all of them share."""


def blank(series: int, days: Days) -> Array:
    return np.zeros((series, carry_size(days.per_day)), np.float32)


def filled(y: Array, carry: Array, days: Days) -> Array:
    """`y` with its gaps taken from the weekly profile."""
    starts = range(0, len(y), _TILE)
    tiles = (roll(y[i : i + _TILE], carry[i : i + _TILE], days)[0] for i in starts)
    return np.concatenate([signals.now[:, LATEST].copy() for signals in tiles])


def scores_of(panel: Array, basis: Array) -> Array:
    """(components, T). A plain projection would leave them mixed, which W >= 0 cannot undo."""
    basis = basis.astype(np.float64)
    return nnls.exact(basis @ basis.T, panel.T @ basis.T).T.astype(np.float32)


def drivers_of(
    shared: Shared, scores: SeriesSignals, days: Days, gates: Array, leads: Array, first: int
) -> Drivers:
    """X W at each lead, from the origin `first` on. A lead past the horizon uses its last model."""
    rows = scores.target.shape[1]
    factors = [
        shared.weights[min(lead, len(shared.weights)) - 1].T
        @ _inputs(scores, days, lead, first, rows)
        for lead in leads
    ]
    return Drivers(leads, days.per_day, gates, np.array(factors, np.float32), first)


def fit_shared(
    panel: Array, basis: Array, scores: SeriesSignals, days: Days, gates: Array, horizon: int
) -> Shared:
    """One model for each lead, from the `panel` (locations, T), which may have gaps."""
    tiles = [panel[i : i + _TILE] for i in range(0, len(panel), _TILE)]
    signals = [roll(tile, blank(len(tile), days), days)[0] for tile in tiles]
    by_lead = spread(partial(_fit_lead, signals, scores, days, gates), range(1, horizon + 1))
    weights, pooled = (np.array(stacked, np.float32) for stacked in zip(*by_lead, strict=True))
    return Shared(basis, weights, pooled)


def _alone(days: Days, gates: Array, lead: int, first: int) -> Drivers:
    return Drivers(np.array([lead]), days.per_day, gates, np.empty((1, 0, 0), np.float32), first)


def _inputs(scores: SeriesSignals, days: Days, lead: int, first: int, stop: int) -> Array:
    """X', (components x features, origins)."""
    drivers = _alone(days, np.empty((0, 0), np.float32), lead, first)
    return lagged.features(scores, drivers, 0, stop)[:, :-1].reshape(-1, stop - first)


def _fit_lead(
    tiles: list[SeriesSignals], scores: SeriesSignals, days: Days, gates: Array, lead: int
) -> tuple[Array, Array]:
    drivers, stop = _alone(days, gates, lead, 0), scores.target.shape[1] - lead
    pooled = pooled_fit(
        np.concatenate([lagged.moments(tile, drivers, 0, stop)[0] for tile in tiles]).sum((0, 1))
    )
    targets = [
        np.where(np.arange(stop) < tile.mature[:, None], np.nan, tile.target[:, lead:])
        for tile in tiles
    ]
    used = np.any([np.isfinite(y).any(axis=0) for y in targets], axis=0)
    x, by_place, cross = _inputs(scores, days, lead, 0, stop) * used, [], []
    for tile, y in zip(tiles, targets, strict=True):
        # X'X serves every location only if none has gaps, so here the pooled fit fills them.
        rows = lagged.features(tile, drivers, 0, stop)
        rows[:, -1] = np.where(np.isnan(y), pooled.astype(np.float32) @ rows[:, :-1], y)
        rows *= used
        by_place.append(rows @ rows.swapaxes(1, 2))
        cross.append((rows.reshape(-1, stop) @ x.T).reshape(*rows.shape[:2], -1))
    x = x.astype(np.float64)
    sums = (np.concatenate(parts, dtype=np.float64) for parts in (by_place, cross))
    return _alternate(x @ x.T, *sums, pooled=pooled), pooled


def _alternate(gram: Array, by_place: Array, cross: Array, *, pooled: Array) -> Array:
    """W, from X'X and from each location's products of [U, y] with itself and with X."""
    width, components = len(pooled), len(gram) // lagged.OWN_FEATURES
    gram = gram * (1 + RIDGE * np.eye(len(gram)))
    # At the start, each factor is the pooled forecast of its own score.
    w = np.kron(np.eye(components), pooled[: lagged.OWN_FEATURES, None] + 1e-3)
    weights = np.zeros((len(by_place), width + components))
    weights[:, :width] = (1 - FACTOR_SHARE) * pooled
    sums = np.empty((len(by_place), *2 * [width + components + 1]))
    local, factors = np.r_[:width, -1], slice(width, -1)
    sums[:, local[:, None], local] = by_place
    for _ in range(_ROUNDS):
        mixed = (cross.reshape(-1, len(gram)) @ w).reshape(len(by_place), width + 1, components)
        sums[:, local, factors], sums[:, factors, local] = mixed, mixed.swapaxes(1, 2)
        sums[:, factors, factors] = w.T @ gram @ w
        weights = solve(sums, pooled, weights, _SWEEPS)
        a, d = weights[:, :width], weights[:, width:]
        wanted, overlap = (cross[:, -1] - (a[:, None] @ cross[:, :-1])[:, 0]).T @ d, d.T @ d
        for k in np.flatnonzero(np.diag(overlap)):
            rhs = (wanted[:, k] - gram @ (w @ overlap[k])) / overlap[k, k] + gram @ w[:, k]
            w[:, k] = descend(gram, rhs, w[:, k], _SWEEPS)
    return divide(w, w.sum(axis=0))


def pooled_fit(sums: Array) -> Array:
    """One fit on the features alone, from their products summed over locations."""
    width = sums.shape[-1] - 1
    gram = sums[..., :-1, :-1] * (1 + RIDGE * np.eye(width))
    return descend(gram, sums[..., :-1, -1], np.full(width, 1 / width), 20 * _COEFFICIENT_SWEEPS)


def solve(sums: Array, pooled: Array, start: Array, sweeps: int = _COEFFICIENT_SWEEPS) -> Array:
    """(a, d) side by side. The factors come after the features that `pooled` has."""
    n_own, every = pooled.shape[-1], np.arange(sums.shape[-1] - 1)
    gram, rhs = sums[..., :-1, :-1].copy(), sums[..., :-1, -1].copy()
    penalty = gram[..., every, every] * np.where(every < n_own, _SHRINKAGE, RIDGE)
    gram[..., every, every] += penalty
    rhs[..., :n_own] += penalty[..., :n_own] * pooled
    return descend(gram, rhs, start, sweeps)


def collapsed(sums: Array, loadings: Array) -> Array:
    """The products of [features, factors @ loadings, target], as a packed triangle.

    This is what a location keeps: at rank 8, it is two fifths of the full triangle.
    """
    n_own = sums.shape[-1] - loadings.shape[-1] - 1
    kept = np.r_[: n_own + 1, -1]
    mixed = np.einsum("...c,...cf->...f", loadings, sums[..., n_own:-1, :])
    small = sums[..., kept[:, None], kept]
    small[..., n_own, :] = small[..., :, n_own] = mixed[..., kept]
    small[..., n_own, n_own] = np.einsum("...c,...c->...", loadings, mixed[..., n_own:-1])
    return grams.packed(small)


def collapsed_size(n_own: int) -> int:
    return grams.packed_size(n_own + 2)
