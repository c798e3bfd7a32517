"""All that the squared loss needs to know of the data."""

from dataclasses import dataclass, replace

import numpy as np

from dfactor.ops.arrays import Array, divide


@dataclass(frozen=True)
class Factors:
    w: Array
    d: Array
    zeros: Array | None = None
    """For zero-inflated counts: each target's chance of being zero whatever X is."""

    def rescaled(self, scale: Array) -> "Factors":
        """The same predictions, with each column of W multiplied by its `scale`."""
        return replace(self, w=self.w * scale, d=divide(self.d, scale[:, None]))

    def reordered(self, order: Array) -> "Factors":
        return replace(self, w=self.w[:, order], d=self.d[order])

    def normalized(self) -> "Factors":
        return self.rescaled(np.sqrt(np.einsum("kj,kj->k", self.d, self.d)))


@dataclass(frozen=True)
class Sums:
    """Target j has the Gram matrix G - L_j, where L_j is X'X over the times of its gaps."""

    gram: Array
    """G = X'X"""
    cross: Array
    """H = X'Y, with zeros for gaps."""
    energy: float
    rows: int
    counts: Array
    """The values that each target has."""
    lost: Array | None = None
    """L_j for each of the `gappy` targets, if there are any and it was gathered."""

    @property
    def gappy(self) -> Array:
        return np.flatnonzero((self.counts > 0) & (self.counts < self.rows))

    @property
    def exact(self) -> bool:
        """Whether these sums give the squared error, without another look at the data."""
        return self.lost is not None or not len(self.gappy)

    @property
    def norms(self) -> Array:
        return np.asarray(np.sqrt(np.diag(self.gram)))

    def plus(self, other: "Sums", *, exact: bool) -> "Sums":
        """With `exact`, both are, and so is the result."""
        total = Sums(
            self.gram + other.gram,
            self.cross + other.cross,
            self.energy + other.energy,
            self.rows + other.rows,
            self.counts + other.counts,
        )
        if total.exact or not exact:
            return total
        gappy = total.gappy
        lost = np.zeros((len(gappy), *self.gram.shape))
        for part in (self, other):
            lost[part.counts[gappy] == 0] += part.gram
            if part.lost is not None:
                lost[np.searchsorted(gappy, part.gappy)] += part.lost
        return replace(total, lost=lost)

    def scaled(self, inputs: Array, targets: float) -> "Sums":
        """The sums of X with its columns multiplied by `inputs`, and of Y by `targets`."""
        outer = np.outer(inputs, inputs)
        return replace(
            self,
            gram=self.gram * outer,
            cross=self.cross * (inputs * targets)[:, None],
            energy=self.energy * targets**2,
            lost=None if self.lost is None else self.lost * outer,
        )

    def faded(self, weight: float) -> "Sums":
        return self.scaled(np.full(len(self.gram), np.sqrt(weight)), np.sqrt(weight))

    def roughly_complete(self) -> "Sums":
        """As if each target's gaps held values like its others: good enough for a start."""
        if self.exact:
            return self
        cross = self.cross * divide(self.rows, self.counts)
        energy = self.energy * self.rows / self.counts[self.counts > 0].mean()
        return Sums(self.gram, cross, energy, self.rows, self.rows * (self.counts > 0))

    def sizes(self, factors: Factors) -> Array:
        """The length of each column of X W."""
        return np.asarray(np.sqrt(np.einsum("ik,ik->k", factors.w, self.gram @ factors.w)))

    def fitted_cross(self, factors: Factors) -> Array:
        """X' (X W D), over the cells that are not gaps."""
        w, d = factors.w, factors.d
        fitted: Array = self.gram @ w @ d
        if self.lost is not None:
            fitted[:, self.gappy] -= np.einsum("jab,bj->aj", self.lost, w @ d[:, self.gappy])
        return fitted

    def squared_error(self, factors: Factors) -> float:
        seen = Factors(factors.w, factors.d * (self.counts > 0))
        change = np.vdot(seen.w @ seen.d, self.fitted_cross(seen) - 2 * self.cross)
        return max(self.energy + float(change), 0.0)
