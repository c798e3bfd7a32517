"""All that the squared loss needs to know of the data."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg import block_diag

from dfactor.ops.arrays import Array, divide


@dataclass(frozen=True)
class RegressionFactors:
    w: Array
    d: Array
    zeros: Array | None = None
    """For zero-inflated counts: each target's chance of being zero whatever X is."""
    offset: Array | None = None
    """With an intercept: what each target is where the inputs are at their origin."""

    def rescaled(self, scale: Array) -> "RegressionFactors":
        """The same predictions, with each column of W multiplied by its `scale`."""
        return replace(self, w=self.w * scale, d=divide(self.d, scale[:, None]))

    def reordered(self, order: Array) -> "RegressionFactors":
        return replace(self, w=self.w[:, order], d=self.d[order])

    def normalized(self) -> "RegressionFactors":
        return self.rescaled(np.sqrt(np.einsum("kj,kj->k", self.d, self.d)))


@dataclass(frozen=True)
class Origin:
    """What the inputs and targets were measured from, so that their offsets cost no digits."""

    inputs: Array
    targets: Array
    resolution: float
    """The share of an input's value that may be rounding."""


@dataclass(frozen=True)
class RegressionSums:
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
    origin: Origin | None = None
    """Only for a fit with an intercept. X then has a last column of ones."""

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

    def plus(self, other: "RegressionSums", *, exact: bool) -> "RegressionSums":
        """With `exact`, both are, and so is the result."""
        total = RegressionSums(
            self.gram + other.gram,
            self.cross + other.cross,
            self.energy + other.energy,
            self.rows + other.rows,
            self.counts + other.counts,
            origin=self.origin,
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

    def scaled(self, inputs: Array, targets: float) -> "RegressionSums":
        """The sums of X with its columns multiplied by `inputs`, and of Y by `targets`."""
        outer = np.outer(inputs, inputs)
        return replace(
            self,
            gram=self.gram * outer,
            cross=self.cross * (inputs * targets)[:, None],
            energy=self.energy * targets**2,
            lost=None if self.lost is None else self.lost * outer,
        )

    def faded(self, weight: float) -> "RegressionSums":
        return self.scaled(np.full(len(self.gram), np.sqrt(weight)), np.sqrt(weight))

    def roughly_complete(self) -> "RegressionSums":
        """As if each target's gaps held values like its others: good enough for a start."""
        if self.exact:
            return self
        cross = self.cross * divide(self.rows, self.counts)
        energy = self.energy * self.rows / self.counts[self.counts > 0].mean()
        return RegressionSums(self.gram, cross, energy, self.rows, self.rows * (self.counts > 0))

    def moved(self, inputs: Array, constant: Array) -> "RegressionSums":
        """Sums about zero, without `lost`, as they are about these `inputs`."""
        assert self.origin is not None
        move = np.diag(np.append(~constant, True) * 1.0)
        move[:-1, -1] = -inputs * ~constant
        origin = replace(self.origin, inputs=inputs)
        return replace(self, gram=move @ self.gram @ move.T, cross=move @ self.cross, origin=origin)

    def means(self) -> tuple[Array, Array, Array]:
        """Over each target's own times: their weight, and the means of the inputs (inputs x
        targets) and of the target. Unless the sums are exact, the inputs' are over all times."""
        totals = np.outer(self.gram[-1], self.counts / max(self.rows, 1))
        if self.lost is not None:
            totals[:, self.gappy] = (self.gram[-1] - self.lost[:, -1]).T
        return totals[-1], divide(totals[:-1], totals[-1]), divide(self.cross[-1], totals[-1])

    @cached_property
    def centred(self) -> "RegressionSums":
        """Of X and Y about their means: what is left once an intercept has been fitted."""
        if self.origin is None:
            return self
        weights, inputs, targets = self.means()
        gram, n = _about_mean(self.gram), self.gram[-1, -1]
        sizes = self.origin.inputs + divide(self.gram[-1, :-1], n)
        noise = n * (self.origin.resolution * sizes) ** 2 + 1e-13 * self.gram.diagonal()[:-1]
        live = gram.diagonal() > noise
        both = np.outer(live, live)
        lost = None if self.lost is None else (gram - _about_mean(self.gram - self.lost)) * both
        cross = (self.cross[:-1] - inputs * self.cross[-1]) * live[:, None]
        energy = max(self.energy - float(weights @ targets**2), 0.0)
        return RegressionSums(gram * both, cross, energy, self.rows, self.counts, lost)

    def with_offset(self, factors: RegressionFactors) -> RegressionFactors:
        """With the intercept that leaves each target no error on average, if there is to be one."""
        if self.origin is None:
            return factors
        _, inputs, targets = self.means()
        explained = np.einsum("kj,kj->j", factors.w.T @ inputs, factors.d)
        return replace(factors, offset=self.origin.targets + targets - explained)

    def sizes(self, factors: RegressionFactors) -> Array:
        """The length of each column of X W."""
        return np.asarray(np.sqrt(np.einsum("ik,ik->k", factors.w, self.gram @ factors.w)))

    def fitted_cross(self, factors: RegressionFactors) -> Array:
        """X' (X W D), over the cells that are not gaps."""
        w, d = factors.w, factors.d
        fitted: Array = self.gram @ w @ d
        if self.lost is not None:
            fitted[:, self.gappy] -= np.einsum("jab,bj->aj", self.lost, w @ d[:, self.gappy])
        return fitted

    def by_sign(self) -> tuple["RegressionSums", "RegressionSums"]:
        """With the positive entries of each Gram matrix; and with the negative ones, negated."""

        def part(sign: int) -> RegressionSums:
            gram = np.maximum(sign * self.gram, 0)
            if self.lost is None:
                return replace(self, gram=gram)
            lost = gram - np.maximum(sign * (self.gram - self.lost), 0)
            return replace(self, gram=gram, lost=lost)

        return part(1), part(-1)

    def squared_error(self, factors: RegressionFactors) -> float:
        w, d = factors.w, factors.d
        if self.origin is not None and factors.offset is not None:
            w, d = block_diag(w, 1.0), np.vstack([d, factors.offset - self.origin.targets])
        seen = RegressionFactors(w, d * (self.counts > 0))
        change = np.vdot(seen.w @ seen.d, self.fitted_cross(seen) - 2 * self.cross)
        return max(self.energy + float(change), 0.0)


def _about_mean(grams: Array) -> Array:
    """Of the other columns, from Gram matrices whose last column is ones."""
    totals = grams[..., -1:, :-1]
    means = divide(totals, grams[..., -1:, -1:])
    return np.asarray(grams[..., :-1, :-1] - totals.swapaxes(-1, -2) * means)
