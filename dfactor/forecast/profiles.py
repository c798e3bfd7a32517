"""Causal summaries of many series: their weekly and daily profiles, and how far they are off them.

A profile is a table with a mean for each kind of day and slot of the day. The weekly one has a
kind for each weekday, the daily one for working days and for days off, and the third holds just
the last week. All that a series remembers is one row of floats, its carry, which is all zeros
before its first value.
"""

from typing import Any, NamedTuple

import numpy as np

from dfactor.ops.arrays import Array
from dfactor.ops.jit import inner, kernel

WEEK = 7
PROFILES = 3
WEEKLY, DAILY, LAST_WEEK = range(PROFILES)
RATES = 2
"""Of the running means whose ratios scale a profile: one over a day, and one over a few steps."""
LATEST, QUIET, TYPICAL, SHIFT = range(4)
RATIO = SHIFT + PROFILES
"""Where each signal is in `SeriesSignals.now`. There is a shift a profile, and `RATES` ratios."""

_KINDS = WEEK + 2
_PLANES = 3
_MEAN, _WEIGHT, _LAST = range(_PLANES)
_DECAY = 0.8
_FAST_RATE = 0.8
_SLOW_PRIOR, _FAST_PRIOR = 0.5, 0.1
_TYPICAL_DAYS = 28
_COUNTERS = 4
# The data is scaled to about 1, and products of anything smaller would be denormal and slow.
_TINY = 1e-15


class Days(NamedTuple):
    """The calendar of a run of steps, which reaches past the last row."""

    weekday: Array
    """0 to 6. A holiday is a Sunday."""
    off: Array
    first_slot: int
    per_day: int


class SeriesSignals(NamedTuple):
    """What was known about each series at each of T rows."""

    target: Array
    """(series, T): the values, without those of a series' first week."""
    now: Array
    """(series, signals, T)"""
    ahead: Array
    """(series, lags, PROFILES, steps): each profile as it stood 1, 2, ... days before the step."""
    mature: Array
    """(series,): the first row with a whole week behind it, before which the signals mislead."""


def carry_size(per_day: int) -> int:
    return _PLANES * _KINDS * per_day + _COUNTERS + RATES * (1 + PROFILES)


def weekly_profile(carry: Array, per_day: int) -> Array:
    """(series, weekday, slot), and NaN where nothing was ever seen."""
    tables = carry[:, : _PLANES * _KINDS * per_day].reshape(-1, _PLANES, _KINDS, per_day)
    return np.where(tables[:, _WEIGHT] > 0, tables[:, _MEAN], np.nan)[:, :WEEK]


def roll(y: Array, carry: Array, days: Days, cut: int = 0) -> tuple[SeriesSignals, Array]:
    """The signals along `y` (series, T), and the carry as it is after `cut` rows."""
    (n, rows), steps = y.shape, len(days.weekday)
    lags = max(-((rows - steps) // days.per_day), 1)
    signals = SeriesSignals(
        np.empty((n, rows), np.float32),
        np.empty((n, RATIO + PROFILES * RATES, rows), np.float32),
        np.empty((n, lags, PROFILES, steps), np.float32),
        np.zeros(n, np.int64),
    )
    kept = np.array(carry, np.float32, order="C")
    _roll(np.ascontiguousarray(y, np.float32), kept, days, cut, signals)
    return signals, kept


@inner
def _look_up(table: Array, weekday: int, off: int, slot: int, young: bool) -> tuple[Any, ...]:
    """Each profile. A kind of day that an older series has never reported stays unknown."""
    daily = np.float32(np.nan)
    if table[_WEIGHT, WEEK + off, slot] > 0:
        daily = table[_MEAN, WEEK + off, slot]
    elif young and table[_WEIGHT, WEEK + 1 - off, slot] > 0:
        daily = table[_MEAN, WEEK + 1 - off, slot]
    if table[_WEIGHT, weekday, slot] > 0:
        return table[_MEAN, weekday, slot], daily, table[_LAST, weekday, slot]
    return daily, daily, daily


@inner
def _toward(mean: float, value: float, rate: float) -> float:
    moved = mean + rate * (value - mean)
    return moved if moved > _TINY else 0.0


@kernel
def _roll(y: Array, carry: Array, days: Days, cut: int, signals: SeriesSignals) -> None:
    (weekday, off, first_slot, per_day), (target, now, ahead, mature) = days, signals
    size, steps, week = _PLANES * _KINDS * per_day, len(weekday), WEEK * per_day
    rates, priors = (1 / max(per_day, WEEK), _FAST_RATE), (_SLOW_PRIOR, _FAST_PRIOR)
    state = np.empty(carry.shape[1], np.float32)
    table = state[:size].reshape(_PLANES, _KINDS, per_day)
    counters, means = state[size : size + _COUNTERS], state[size + _COUNTERS :].reshape(RATES, -1)
    for j in range(len(y)):
        state[:] = carry[j]
        age, seen, quiet, typical = counters[0], counters[1], counters[2], counters[3]
        for lag in range(ahead.shape[1]):
            for t in range(min((lag + 1) * per_day, steps)):
                slot = (first_slot + t) % per_day
                usual = _look_up(table, weekday[t], off[t], slot, age < week)
                ahead[j, lag, 0, t], ahead[j, lag, 1, t], ahead[j, lag, 2, t] = usual

        slot = first_slot
        for u in range(y.shape[1]):
            value, observed = y[j, u], not np.isnan(y[j, u])
            target[j, u] = value if table[_WEIGHT, weekday[u], slot] > 0 else np.nan
            for kind in (np.int64(weekday[u]), WEEK + off[u]):
                weight = _DECAY * table[_WEIGHT, kind, slot] + observed
                table[_WEIGHT, kind, slot] = max(weight, _TINY) if weight > 0 else 0
                if observed:
                    table[_MEAN, kind, slot] = _toward(table[_MEAN, kind, slot], value, 1 / weight)
            mature[j] += age < week
            if observed:
                table[_LAST, weekday[u], slot] = value
                seen = min(seen + 1, np.float32(_TYPICAL_DAYS * per_day))
                typical = np.float32(typical + (value - typical) / seen)
            else:
                value = 0 if np.isnan(ahead[j, 0, WEEKLY, u]) else ahead[j, 0, WEEKLY, u]
            age, quiet = age + (seen > 0), 0 if observed else quiet + 1

            now[j, LATEST, u], now[j, QUIET, u], now[j, TYPICAL, u] = value, quiet, typical
            for k in range(RATES):
                means[k, 0] = _toward(means[k, 0], value, rates[k])
            for b in range(PROFILES):
                expected = value if np.isnan(ahead[j, 0, b, u]) else ahead[j, 0, b, u]
                now[j, SHIFT + b, u] = value - expected
                for k in range(RATES):
                    means[k, 1 + b] = _toward(means[k, 1 + b], expected, rates[k])
                    prior = priors[k] * typical + _TINY
                    ratio = (means[k, 0] + prior) / (means[k, 1 + b] + prior)
                    now[j, RATIO + RATES * b + k, u] = ratio

            for lag in range(ahead.shape[1]):
                t = u + (lag + 1) * per_day
                if t < steps:
                    usual = _look_up(table, weekday[t], off[t], slot, age < week)
                    ahead[j, lag, 0, t], ahead[j, lag, 1, t], ahead[j, lag, 2, t] = usual
            slot = slot + 1 if slot + 1 < per_day else 0
            if u + 1 == cut:
                counters[0], counters[1], counters[2], counters[3] = age, seen, quiet, typical
                carry[j] = state
