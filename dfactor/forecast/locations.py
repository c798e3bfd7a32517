"""The passes over blocks of locations: drawing the panel, learning, and forecasting.

A location's state is *settled* up to some row: its carry and its sums hold all rows before it.
Later rows are kept as they came, so they can still be corrected.

For the intervals, an error is divided by a width that grows with the forecast, and then by its
location's mean of such errors at that lead. What is left is alike everywhere, so all locations
share its histogram.
"""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from dfactor.engine import Block, Blocks
from dfactor.forecast import factors, lagged
from dfactor.forecast.lagged import Drivers
from dfactor.forecast.profiles import LATEST, TYPICAL, Days, carry_size, roll
from dfactor.ops import grams, nnls
from dfactor.ops.arrays import Array, dense, divide
from dfactor.ops.sampling import Sample
from dfactor.solvers.screening import screen

_PANEL = 256
_TILE_CELLS = 2**17
_TARGETS_A_TERM = 3

BINS = 512
_POWER, _FLOOR = 0.7, 0.1
"""Counts alone would spread as the root of the forecast, and a change of level as all of it."""
_EDGES = np.sinh(np.linspace(-5, 5, BINS + 1))
_FEWEST = 5


@dataclass(frozen=True)
class Places:
    """What is kept of each location."""

    carry: Array
    sums: Array
    """(locations, horizon, packed): see `factors.collapsed`."""
    loadings: Array
    """(locations, horizon, components): d, which is fixed once a location has sums."""
    terms: Array
    """(locations, horizon, features + 1): a, and a gain on d."""
    spread: Array
    """(locations, horizon): the mean of the scaled errors."""
    mix: Array
    """(locations, components): the location as a mixture of the factors alone."""

    @classmethod
    def new(cls, count: int, per_day: int, pooled: Array, components: int) -> "Places":
        """Locations that nothing is known of: they follow the pooled fit."""
        horizon, n_own = pooled.shape
        terms = np.pad(pooled, ((0, 0), (0, 1)))
        return cls(
            np.zeros((count, carry_size(per_day)), np.float32),
            np.zeros((count, horizon, factors.collapsed_size(n_own)), np.float32),
            np.zeros((count, horizon, components), np.float32),
            np.repeat(terms[None], count, 0),
            np.full((count, horizon), np.nan, np.float32),
            np.full((count, components), np.nan, np.float32),
        )

    @property
    def by_name(self) -> dict[str, Array]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def arrays(self) -> list[Array]:
        return list(self.by_name.values())


@dataclass(frozen=True)
class Placement:
    """How the rows of the input become a regular run of steps."""

    rows: Array
    steps: Array
    length: int
    zeros_missing: bool = False
    unit: float = 1.0

    def __call__(self, x: Any) -> Array:
        y = np.full((x.shape[0], self.length), np.nan, np.float32)
        if (np.diff(self.rows) == 1).all() and (np.diff(self.steps) == 1).all():
            rows, steps = (slice(span[0], span[-1] + 1) for span in (self.rows, self.steps))
            y[:, steps] = dense(x)[:, rows] / self.unit
        else:
            y[:, self.steps] = dense(x)[:, self.rows] / self.unit
        if self.zeros_missing:
            y[y == 0] = np.nan
        return y


@dataclass(frozen=True)
class Lesson:
    """All that a block needs to learn from a run of rows."""

    placement: Placement
    days: Days
    drivers: Drivers
    scores: Array
    pooled: Array
    cut: int
    """How many of the rows to settle."""
    checked: int
    """How many of the last origins size the intervals."""


def require_room(data: Blocks, per_day: int, terms: tuple[int, ...], components: int) -> None:
    """`terms` are the horizon, and the number of a location's own features."""
    one = Places.new(1, per_day, np.zeros(terms, np.float32), components)
    each, count = sum(array.nbytes for array in one.arrays) + 8 * 7 * per_day, data.shape[0]
    remedy = "Shorten the horizon, fit the locations in groups"
    data.require_whole(each * count, f"the state of {count} locations", remedy)


def survey(data: Blocks, placement: Placement, seed: int) -> tuple[Sample, Array]:
    """One pass: a panel drawn in proportion to size, and how many locations report each step."""
    data.announce("factors of a panel, then each location", "2")
    return data.reduce("survey", _survey, placement, seed, last=True)


def gather(data: Blocks, placement: Placement) -> Array:
    """One pass: all of a short input, checked and placed."""
    return np.asarray(data.collect("read", _placed, placement, last=True))


def learn(data: Blocks, lesson: Lesson) -> tuple[Places, Array, Array]:
    """One pass: the new state, the rows left unsettled, and the histograms of the errors.

    The arrays of the earlier `Places`, if there are any, are the auxiliary ones of `data`.
    """
    pieces, histograms = data.reduce("learn", _learn, lesson, last=True)
    whole = [np.empty((data.shape[0], *array.shape[1:]), np.float32) for array in pieces[0][1]]
    while pieces:  # Each is let go once it is copied, so the state is never held twice.
        start, arrays = pieces.pop()
        for target, piece in zip(whole, arrays, strict=True):
            target[start : start + len(piece)] = piece
    return Places(*whole[:-1]), whole[-1], histograms


def forecast(
    data: Blocks, days: Days, drivers: Drivers, silent_after: int, band: tuple[Array, float] | None
) -> Array:
    """(locations, 1 or 3, leads, origins): the forecast, then the bounds if `band` has the
    histograms and a level. `data` has the auxiliary carry, loadings, terms and spread."""
    return np.asarray(data.collect("forecast", _forecast, days, drivers, silent_after, band))


def _placed(block: Block, placement: Placement) -> Array:
    screen(block, non_negative=True, keep_empty=True)
    return placement(block.x)


def _survey(block: Block, placement: Placement, seed: int) -> tuple[Sample, Array]:
    y = _placed(block, placement)
    mass = np.asarray(np.nansum(y, axis=1, dtype=np.float64))
    return Sample.draw(y, block.index, mass, _PANEL, seed), np.isfinite(y).sum(axis=0)


def _tiles(block: Block, cells: int) -> list[slice]:
    height = max(_TILE_CELLS // cells, 1)
    return [slice(start, start + height) for start in range(0, block.x.shape[0], height)]


def _weights(terms: Array, loadings: Array) -> Array:
    return np.concatenate([terms[..., :-1], terms[..., -1:] * loadings], axis=2)


def _learn(block: Block, lesson: Lesson) -> tuple[list[Any], Array]:
    if block.aux:
        places = Places(**{name: np.array(rows) for name, rows in block.aux.items()})
    else:
        places = Places.new(
            block.x.shape[0], lesson.days.per_day, lesson.pooled, len(lesson.scores)
        )
    length, histograms = lesson.placement.length, np.zeros((len(lesson.pooled), BINS))
    recent = np.empty((block.x.shape[0], length - lesson.cut), np.float32)
    for tile in _tiles(block, max(length, len(lesson.pooled) * lesson.checked // 4)):
        y = lesson.placement(block.x[tile])
        recent[tile] = y[:, lesson.cut :]
        histograms += _learn_tile(y, Places(*(array[tile] for array in places.arrays)), lesson)
    return [(block.start, [*places.arrays, recent])], histograms


def _learn_tile(y: Array, places: Places, lesson: Lesson) -> Array:
    """Changes `places`, which is this block's own copy."""
    drivers, pooled, rows = lesson.drivers, lesson.pooled, y.shape[1]
    signals, places.carry[:] = roll(y, places.carry, lesson.days, lesson.cut)
    settled, count = lagged.moments(signals, drivers, 0, lesson.cut)
    open_, more = lagged.moments(signals, drivers, lesson.cut, rows)
    n_own, components = pooled.shape[1], len(lesson.scores)
    known = places.sums.any(axis=2)
    ready = ~known & (count + more >= _TARGETS_A_TERM * (n_own + components))

    if ready.any():
        prior = np.broadcast_to(pooled, (*ready.shape, n_own))[ready]
        start = np.pad(prior * (1 - factors.FACTOR_SHARE), ((0, 0), (0, components)))
        terms = factors.solve((settled + open_)[ready], prior, start)
        places.loadings[ready] = terms[:, n_own:]
        places.terms[ready] = np.pad(terms[:, :n_own], ((0, 0), (0, 1)), constant_values=1)
    places.sums[:] += factors.collapsed(settled, places.loadings) * (known | ready)[..., None]
    if known.any():
        packed = places.sums + factors.collapsed(open_, places.loadings)
        terms = factors.solve(grams.unpacked(packed), pooled, places.terms)
        places.terms[known] = terms[known]

    if (unmixed := np.isnan(places.mix[:, 0]) & ~np.isnan(y).all(axis=1)).any():
        scores = lesson.scores.astype(np.float64)
        places.mix[unmixed] = nnls.exact(scores @ scores.T, signals.now[unmixed, LATEST] @ scores.T)

    first = max(rows - lesson.checked, 0)
    last = drivers._replace(factors=drivers.factors[:, :, first:].copy(), first=first)
    made = lagged.forecasts(signals, last, _weights(places.terms, places.loadings), rows)
    np.copyto(made, np.nan, where=np.arange(first, rows) < signals.mature[:, None, None])
    later = np.pad(
        signals.target[:, first + 1 :], ((0, 0), (0, len(pooled))), constant_values=np.nan
    )
    observed = np.lib.stride_tricks.sliding_window_view(later, rows - first, axis=1)
    typical = signals.now[:, None, TYPICAL, first:]
    spread, histograms = calibrate(observed, made, typical, n_own + components)
    np.copyto(places.spread, spread, where=np.isfinite(spread))
    return histograms


def _forecast(
    block: Block, days: Days, drivers: Drivers, silent_after: int, band: tuple[Array, float] | None
) -> Array:
    forecasts = []
    for tile in _tiles(block, block.x.shape[1]):
        y, spread = block.x[tile], block.aux["spread"][tile]
        carry, loadings, terms = (block.aux[name][tile] for name in ("carry", "loadings", "terms"))
        models = np.minimum(drivers.leads, terms.shape[1]) - 1
        signals, weights = roll(y, carry, days)[0], _weights(terms, loadings).take(models, 1)
        made = [lagged.forecasts(signals, drivers, weights, silent_after)]
        if band:
            typical = signals.now[:, None, TYPICAL, drivers.first :]
            made += bounds(made[0], typical, spread[:, models], band[0][models], band[1])
        forecasts.append(np.stack(made, axis=1))
    return np.concatenate(forecasts)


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
    return np.array(
        [
            np.interp(share * cumulative[-1], cumulative, _EDGES) * (cumulative[-1] > 0)
            for cumulative in below
        ]
    )


def bounds(
    forecast: Array, typical: Array, spread: Array, histograms: Array, level: float
) -> tuple[Array, Array]:
    """Equal tails around (locations, leads, origins), widened if need be to hold the forecast."""
    scale = width(forecast, typical) * spread[..., None]
    low, high = (quantile(histograms, (1 + side * level) / 2)[:, None] for side in (-1, 1))
    lower = np.maximum(forecast + scale * low.clip(max=0).astype(np.float32), 0)
    return lower, forecast + scale * high.clip(min=0).astype(np.float32)
