"""Discrete distributions of values, laid out as the rows of a CSR array, and a line through each.

The weights (w1, w2) minimise sum p |v - 2 w1 F - 2 w2 (1 - F)|. That is the line v = C + S F of
least absolute deviation, with w2 = C / 2 and w1 = (C + S) / 2. Of several such lines `exact`
takes the flattest, so that rounding does not choose.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dfactor.ops.arrays import Array, divide
from dfactor.ops.jit import inner, kernel

# With ties dropped, the lowest value never wins and the highest never loses. Data may disagree.
_SUREST = 0.001

_STEPS = 2000
_ROUNDING = 1e-11


@dataclass(frozen=True)
class Distributions:
    indptr: Array
    v: Array
    """The distinct values of each, rising."""
    p: Array
    """Their masses, which add up to one in each."""

    @classmethod
    def of_counts(cls, indptr: Array, values: Array, counts: Array) -> "Distributions":
        raw = cls(indptr.astype(np.int64), values.astype(np.float64), counts.astype(np.float64))
        return cls(raw.indptr, raw.v, raw.p / raw.sum(raw.p)[raw.owner])

    def __len__(self) -> int:
        return len(self.indptr) - 1

    def __add__(self, other: "Distributions") -> "Distributions":
        """These, and then the others."""
        indptr = np.concatenate([self.indptr, self.indptr[-1] + other.indptr[1:]])
        return Distributions(indptr, np.append(self.v, other.v), np.append(self.p, other.p))

    @cached_property
    def owner(self) -> Array:
        """The distribution that each value belongs to."""
        return np.repeat(np.arange(len(self)), np.diff(self.indptr))

    @cached_property
    def below(self) -> Array:
        """Pr(X < v)."""
        first = self.indptr[self.owner]
        # Taking 1 off for each distribution keeps the running sum small, and so its rounding.
        total = np.cumsum(self.p - (first == np.arange(len(first)))) - self.p
        return np.asarray(total - total[first])

    @property
    def mid_cdf(self) -> Array:
        """F(v) = Pr(X < v) + Pr(X = v) / 2."""
        return np.asarray(self.below + self.p / 2)

    @property
    def mean(self) -> Array:
        return self.sum(self.p * self.v)

    @property
    def tie_chance(self) -> Array:
        return self.sum(self.p**2)

    def sum(self, terms: Array) -> Array:
        return np.bincount(self.owner, terms, len(self)).astype(np.float64, copy=False)

    def win_chance(self, *, ties_dropped: bool) -> Array:
        """The chance that each value wins one of the comparisons that are released."""
        if ties_dropped:
            return np.clip(divide(self.below, 1 - self.p), _SUREST, 1 - _SUREST)
        return self.mid_cdf

    def binned(self, bins: int, beside: Array) -> tuple["Distributions", Array]:
        """With at most `bins` values each, and the mean of `beside` in each bin.

        Bins are even in arcsin(sqrt(F)). So they narrow in the tails as a Beta posterior does.
        """
        rank = np.arange(len(self.v)) - self.indptr[self.owner]
        angle = np.arcsin(np.sqrt(np.clip(self.mid_cdf, 0, 1))) * 2 / np.pi
        long = (np.diff(self.indptr) > bins)[self.owner]
        slot = self.owner * bins + np.where(long, np.minimum(angle * bins, bins - 1), rank).astype(
            int
        )
        new = np.diff(slot, prepend=-1) > 0
        number = np.cumsum(new) - 1
        p, v, other = (np.bincount(number, self.p * term) for term in (1, self.v, beside))
        indptr = np.searchsorted(self.owner[new], np.arange(len(self) + 1))
        return Distributions(indptr, v / p, p), other / p


def exact(distributions: Distributions) -> Array:
    """Some best line passes through two points: turn it about one at a time, while that helps."""
    d = distributions
    return _exact(d.indptr, d.v, d.p, d.mid_cdf)


def subgradient(distributions: Distributions) -> Array:
    """The best iterate of steps sd / sqrt(t), from w1 = w2 = mean / 2."""
    d = distributions
    spread = np.sqrt(d.sum(d.p * (d.v - d.mean[d.owner]) ** 2))
    return _subgradient(d.indptr, d.v, d.p, d.mid_cdf, d.mean, spread)


@kernel
def _exact(indptr: Array, v: Array, p: Array, f: Array) -> Array:
    w = np.zeros((len(indptr) - 1, 2))
    for i in range(len(w)):
        start, stop = indptr[i], indptr[i + 1]
        if stop > start:
            c, s = _best_line(v[start:stop], p[start:stop], f[start:stop])
            w[i, 0], w[i, 1] = (c + s) / 2, c / 2
    return w


@inner
def _best_line(v: Array, p: Array, f: Array) -> tuple[float, float]:
    tried, zero = np.zeros(len(v), np.bool_), _ROUNDING * v[-1]
    c, s, least, anchor = v[0], 0.0, np.inf, len(v) // 2
    while anchor >= 0 and least > zero:
        tried[anchor] = True
        slope = _median_slope(v, p, f, anchor)
        error = 0.0
        for j in range(len(v)):
            error += p[j] * abs(v[j] - v[anchor] - slope * (f[j] - f[anchor]))
        if error < least - zero or (error <= least + zero and slope < s):
            c, s, least = v[anchor] - slope * f[anchor], slope, error
        anchor = -1
        for j in range(len(v)):
            if not tried[j] and abs(v[j] - c - s * f[j]) <= zero + _ROUNDING * s:
                anchor = j
    return c, s


@inner
def _median_slope(v: Array, p: Array, f: Array, anchor: int) -> float:
    """The least of the best slopes of a line through one point."""
    slopes, weights = np.zeros(len(v)), np.zeros(len(v))
    for j in range(len(v)):
        run = f[j] - f[anchor]
        if run != 0:
            slopes[j], weights[j] = (v[j] - v[anchor]) / run, p[j] * abs(run)
    rest = weights.sum() * (0.5 - _ROUNDING)
    for j in np.argsort(slopes):
        rest -= weights[j]
        if rest < 0:
            return float(slopes[j])
    return 0.0


@kernel
def _subgradient(indptr: Array, v: Array, p: Array, f: Array, mean: Array, sd: Array) -> Array:
    w = np.zeros((len(mean), 2))
    for i in range(len(w)):
        w1, w2, least = mean[i] / 2, mean[i] / 2, np.inf
        for t in range(1, _STEPS + 1):
            error, up1, up2 = 0.0, 0.0, 0.0
            for j in range(indptr[i], indptr[i + 1]):
                residual = v[j] - 2 * w1 * f[j] - 2 * w2 * (1 - f[j])
                error += p[j] * abs(residual)
                up1 += p[j] * np.sign(residual) * 2 * f[j]
                up2 += p[j] * np.sign(residual) * 2 * (1 - f[j])
            if error < least:
                w[i, 0], w[i, 1], least = w1, w2, error
            w1 += sd[i] / np.sqrt(t) * up1
            w2 += sd[i] / np.sqrt(t) * up2
    return w
