"""The penalties, and the quadratic that each leaves for a row of one factor.

For a matrix, with w and h the columns of W and the rows of H:

    sum over components of  l2 |w|^2 |h|^2 / 2 + l1_w |w|_1 |h| + l1_h |h|_1 |w|
    + sum over pairs of components of  overlap |w| |w*| <h, h*>

Each weighs a factor by the lengths of the rest, so rescaling them cannot escape it. That carries
over to tensors. The centred ridge is ridge / 2 |F - c|^2 for each factor.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dfactor.ops.arrays import Array, divide
from dfactor.ops.grams import packed


@dataclass(frozen=True)
class Size:
    """All that the penalties need of a factor."""

    gram: Array
    total: Array
    rows: float

    @classmethod
    def of(cls, factor: Array, shares: Array | None = None) -> "Size":
        """`shares` is a column: how much of the penalties each row bears."""
        if shares is None:
            return cls(factor.T @ factor, factor.sum(axis=0), len(factor))
        return cls(factor.T @ (factor * shares), shares[:, 0] @ factor, float(shares.sum()))

    def __add__(self, other: "Size") -> "Size":
        return Size(self.gram + other.gram, self.total + other.total, self.rows + other.rows)

    @property
    def lengths(self) -> Array:
        return np.asarray(np.sqrt(np.diag(self.gram)))


@dataclass(frozen=True)
class Terms:
    """w'Qw / 2 + l'w"""

    quadratic: Array
    linear: Array
    shares: Array | float = 1.0
    """How much of it each row bears, as a column."""

    def borne(self, shares: Array | None) -> "Terms":
        return self if shares is None else replace(self, shares=shares)

    def value(self, w: Array) -> Array:
        return np.asarray(np.vecdot(w * self.shares, w @ self.quadratic / 2 + self.linear))

    def added(self, gram: Array, rhs: Array) -> tuple[Array, Array]:
        """The rows' packed least-squares problems, with the penalty."""
        return gram + self.shares * packed(self.quadratic), rhs - self.shares * self.linear


@dataclass(frozen=True)
class Penalty:
    l1: tuple[float, ...] = ()
    """For each mode."""
    l2: float = 0.0
    overlap: float = 0.0
    """On the products of distinct columns of the factor of `overlap_mode`."""
    overlap_mode: int = 1
    ridge: float = 0.0
    centre: float = 0.0

    @property
    def active(self) -> bool:
        return bool(any(self.l1) or self.l2 or self.overlap or self.ridge)

    def transposed(self) -> "Penalty":
        """For the same matrix with its factors exchanged."""
        return replace(self, l1=self.l1[::-1], overlap_mode=1 - self.overlap_mode)

    def in_units(self, energy: float, shape: Sequence[int], curvature: float = 1.0) -> "Penalty":
        """From one that is free of units, for data of this sum of squares and a loss of this
        curvature. An L1 penalty is in units of the length of a typical slice of its mode."""
        l1 = (curvature * l1 * (energy / n) ** 0.5 for l1, n in zip(self.l1, shape, strict=False))
        return replace(self, l1=tuple(l1), l2=curvature * self.l2, overlap=curvature * self.overlap)

    def value(self, sizes: Sequence[Size]) -> float:
        total = self.l2 / 2 * (_lengths(sizes) ** 2).sum()
        for mode, l1 in enumerate(self.l1):
            total += l1 * sizes[mode].total @ _lengths(sizes, mode)
        if self.overlap:
            others = _lengths(sizes, self.overlap_mode)
            total += self.overlap / 2 * others @ self._overlaps(sizes) @ others
        for size in sizes:
            offset = self.centre * (self.centre * size.rows - 2 * size.total)
            total += self.ridge / 2 * (np.diag(size.gram) + offset).sum()
        return float(total)

    def terms(self, sizes: Sequence[Size], mode: int) -> Terms:
        """A length of this mode's factor ties its rows together, so it is replaced by the
        parabola that touches it from above."""
        others = _lengths(sizes, mode)
        coupling, pull = np.zeros((len(others), len(others))), np.zeros(len(others))
        for other, l1 in enumerate(self.l1):
            if other != mode:
                pull += l1 * sizes[other].total * _lengths(sizes, mode, other)
        if mode == self.overlap_mode:
            coupling = self.overlap * (np.outer(others, others) - np.diag(others**2))
        elif self.overlap:
            reach = self._overlaps(sizes) @ _lengths(sizes, self.overlap_mode)
            pull += self.overlap * reach * _lengths(sizes, mode, self.overlap_mode)
        diagonal = self.ridge + self.l2 * others**2 + divide(pull, sizes[mode].lengths)
        linear = (self.l1[mode] if self.l1 else 0) * others - self.ridge * self.centre
        return Terms(coupling + np.diag(diagonal), linear)

    def _overlaps(self, sizes: Sequence[Size]) -> Array:
        gram = sizes[self.overlap_mode].gram
        return np.asarray(gram - np.diag(np.diag(gram)))


def _lengths(sizes: Sequence[Size], *without: int) -> Array:
    """The product of each component's lengths in the other modes."""
    lengths = [size.lengths for mode, size in enumerate(sizes) if mode not in without]
    return np.asarray(np.prod([np.ones(len(sizes[0].total)), *lengths], axis=0))
