"""Discrete distributions of values, one after another, as in the rows of a CSR array."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dfactor.ops.arrays import Array, divide

# With ties dropped, the lowest value never wins and the highest never loses. Data may disagree.
_SUREST = 0.001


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
        own = np.arange(len(self.v)) - self.indptr[self.owner]
        angle = np.arcsin(np.sqrt(np.clip(self.mid_cdf, 0, 1))) * 2 / np.pi
        long = (np.diff(self.indptr) > bins)[self.owner]
        slot = self.owner * bins + np.where(long, np.minimum(angle * bins, bins - 1), own).astype(
            int
        )
        new = np.diff(slot, prepend=-1) > 0
        number = np.cumsum(new) - 1
        p, v, other = (np.bincount(number, self.p * term) for term in (1, self.v, beside))
        indptr = np.searchsorted(self.owner[new], np.arange(len(self) + 1))
        return Distributions(indptr, v / p, p), other / p
