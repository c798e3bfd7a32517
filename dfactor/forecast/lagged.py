"""A series' features at a lead, their sums of products, and the forecasts made of them.

With the origin o and the target t, the features are y[o] and, for the weekly and the
daily profile B,

    B[t],   max(0, B[t] + y[o] - B[o]),   B[t] times each ratio at o

Then come last week's value times its slow ratio, and the mean of the two profiles times each
gate, a number from 0 to 1 that the user's inputs set. None is negative. All are 0 where both
profiles are: the place is closed.
"""

from typing import NamedTuple

import numpy as np

from dfactor.forecast.profiles import (
    DAILY,
    LAST_WEEK,
    LATEST,
    QUIET,
    RATES,
    RATIO,
    SHIFT,
    WEEKLY,
    SeriesSignals,
)
from dfactor.ops.arrays import Array
from dfactor.ops.jit import inner, kernel

OWN_FEATURES = 2 + 2 * (2 + RATES)

# Origins at a time: their features stay in the first cache, and float32 can sum them.
_SPAN = 512


class Drivers(NamedTuple):
    """What all series share."""

    leads: Array
    per_day: int
    gates: Array
    """(gates, steps)"""
    factors: Array
    """(leads, components, origins): X W, for each origin from `first` on."""
    first: int


@inner
def _fill(
    signals: SeriesSignals, j: int, drivers: Drivers, k: int, start: int, n: int, out: Array
) -> None:
    """Rows of `out` for `n` origins: the features, the factors, and whether the place is open."""
    lead, now = drivers.leads[k], signals.now[j]
    ahead, t = signals.ahead[j, (lead - 1) // drivers.per_day], start + lead
    width, components = OWN_FEATURES + len(drivers.gates), drivers.factors.shape[1]
    weekly, daily, latest = ahead[WEEKLY, t:], ahead[DAILY, t:], now[LATEST, start:]
    zero, live = np.float32(0), out[width + components]
    for i in range(n):
        live[i] = weekly[i] + daily[i] > 0
    for i in range(n):
        out[0, i] = latest[i] * live[i]
    for b in range(LAST_WEEK):
        row, profile, shift = 1 + b * (2 + RATES), ahead[b, t : t + n], now[SHIFT + b, start:]
        plain, shifted = out[row], out[row + 1]
        for i in range(n):
            plain[i] = profile[i] if live[i] > 0 else zero
        for i in range(n):
            shifted[i] = max(plain[i] + shift[i], zero) * live[i]
        for rate in range(RATES):
            ratio, scaled = now[RATIO + RATES * b + rate, start:], out[row + 2 + rate]
            for i in range(n):
                scaled[i] = plain[i] * ratio[i]
    last, ratio = ahead[LAST_WEEK, t:], now[RATIO + RATES * LAST_WEEK, start:]
    for i in range(n):
        out[OWN_FEATURES - 1, i] = last[i] * ratio[i] if live[i] > 0 else zero
    for g in range(len(drivers.gates)):
        gate, gated = drivers.gates[g, t:], out[OWN_FEATURES + g]
        for i in range(n):
            gated[i] = gate[i] * (out[1, i] + out[3 + RATES, i]) * np.float32(0.5)
    for c in range(components):
        factor, feature = drivers.factors[k, c, start - drivers.first :], out[width + c]
        for i in range(n):
            feature[i] = factor[i] * live[i]


@kernel
def features(signals: SeriesSignals, drivers: Drivers, k: int, stop: int) -> Array:
    """(series, features + components + 1, origins) at lead number `k`, as `_fill` gives them."""
    width = OWN_FEATURES + len(drivers.gates) + drivers.factors.shape[1] + 1
    out = np.empty((len(signals.now), width, stop - drivers.first), np.float32)
    for j in range(len(out)):
        _fill(signals, j, drivers, k, drivers.first, stop - drivers.first, out[j])
    return out


@kernel
def forecasts(signals: SeriesSignals, drivers: Drivers, weights: Array, silent_after: int) -> Array:
    """(series, leads, origins), given (series, leads, features + components) of `weights`.

    NaN where the series has no profile at the target, or has been quiet for too long.
    """
    (series, leads, width), origins = weights.shape, drivers.factors.shape[2]
    out = np.zeros((series, leads, origins), np.float32)
    rows = np.empty((width + 1, _SPAN), np.float32)
    for j in range(series):
        for k in range(leads):
            lead = drivers.leads[k]
            for done in range(0, origins, _SPAN):
                start, n = drivers.first + done, min(_SPAN, origins - done)
                _fill(signals, j, drivers, k, start, n, rows)
                total = out[j, k, done : done + n]
                for f in range(width):
                    weight, row = weights[j, k, f], rows[f]
                    for i in range(n):
                        total[i] += weight * row[i]
                daily = signals.ahead[j, (lead - 1) // drivers.per_day, DAILY, start + lead :]
                for i in range(n):
                    if np.isnan(daily[i]) or signals.now[j, QUIET, start + i] > silent_after:
                        total[i] = np.nan
    return out


@kernel
def moments(signals: SeriesSignals, drivers: Drivers, first: int, stop: int) -> tuple[Array, Array]:
    """Over some origins, the products of [features, factors, target] for each series and lead,
    and how many targets they hold. A target that was not observed adds nothing."""
    series, leads = len(signals.now), len(drivers.leads)
    width = OWN_FEATURES + len(drivers.gates) + drivers.factors.shape[1] + 1
    padded = width + -width % 3
    sums, counts = np.zeros((series, leads, padded, padded)), np.zeros((series, leads))
    rows = np.zeros((padded, _SPAN), np.float32)
    for j in range(series):
        for start in range(max(first, signals.mature[j]), stop, _SPAN):
            for k in range(leads):
                target = signals.target[j, start + drivers.leads[k] :]
                n = min(_SPAN, stop - start, len(target))
                if n > 0:
                    _fill(signals, j, drivers, k, start, n, rows)
                    counts[j, k] += _take_targets(target, n, rows[:width])
                    _add_products(rows, n, sums[j, k])
        for k in range(leads):
            for a in range(width):
                for b in range(a):
                    sums[j, k, b, a] = sums[j, k, a, b]
    return sums[:, :, :width, :width], counts


@inner
def _take_targets(target: Array, n: int, rows: Array) -> float:
    """Put the targets in place of the last row, which says where the place is open."""
    last, gaps, count = rows[-1], 0, np.float32(0)
    for i in range(n):
        gaps += np.isnan(target[i])
    if gaps:
        for row in rows:
            for i in range(n):
                row[i] = np.float32(0) if np.isnan(target[i]) else row[i]
    for i in range(n):
        count += last[i]
        last[i] = target[i] if last[i] > 0 else np.float32(0)
    return float(count)


@inner
def _add_products(rows: Array, n: int, sums: Array) -> None:
    """The lower triangle of rows @ rows.T, three by three, so that nine sums stay in registers."""
    for a in range(0, len(rows), 3):
        for b in range(0, a + 1, 3):
            s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = s8 = np.float32(0)
            for i in range(n):
                u, v, w = rows[a, i], rows[a + 1, i], rows[a + 2, i]
                x, y, z = rows[b, i], rows[b + 1, i], rows[b + 2, i]
                s0, s1, s2 = s0 + u * x, s1 + u * y, s2 + u * z
                s3, s4, s5 = s3 + v * x, s4 + v * y, s5 + v * z
                s6, s7, s8 = s6 + w * x, s7 + w * y, s8 + w * z
            for number, total in enumerate((s0, s1, s2, s3, s4, s5, s6, s7, s8)):
                sums[a + number // 3, b + number % 3] += total
