"""The squared loss |X - WH|^2 / 2 with its penalties, and what a pass must sum to minimise it."""

from dataclasses import dataclass, field

import numpy as np

from dfactor.ops.arrays import Array, divide
from dfactor.solvers.nmf.penalty import Penalty, Size, Terms


@dataclass(frozen=True)
class Factor:
    """The short factor, and all that is needed of the long one."""

    h: Array
    """k x p, with rows of unit length."""
    lengths: Array
    """Of the columns of W; zeros before W is known."""

    @classmethod
    def of(cls, h: Array, lengths: Array | float = 0.0) -> "Factor":
        """From an H of any scale, and the lengths of the W that goes with it."""
        norms = np.sqrt(np.vecdot(h, h))
        return cls(
            h / norms[:, None] if norms.all() else divide(h, norms[:, None]), lengths * norms
        )


@dataclass(frozen=True)
class GramSums:
    cross: Array
    """W'X"""
    gram: Array
    """W'W"""
    total: Array
    """The column sums of W."""
    filled: float = 0.0
    """The sum of squares of what the gaps of X were filled with."""

    def __add__(self, other: "GramSums") -> "GramSums":
        return GramSums(
            self.cross + other.cross,
            self.gram + other.gram,
            self.total + other.total,
            self.filled + other.filled,
        )

    @property
    def lengths(self) -> Array:
        return np.asarray(np.sqrt(self.gram.diagonal()))


@dataclass(frozen=True)
class SquaredObjective:
    energy: float
    """|X|^2"""
    penalty: Penalty = field(default_factory=Penalty)
    sizes: tuple[int, ...] = ()
    """If each row of H is an outer product, flattened: the length of each of its vectors."""
    damping: float = 1e-10
    """The share of what its gaps take from a row's Gram matrix that stays on the diagonal."""

    @property
    def l1_w(self) -> float:
        return self.penalty.l1[0] if self.penalty.l1 else 0.0

    def gram_for_w(self, factor: Factor) -> Array:
        """G of each row's problem, whose right-hand side is ``x H' - l1_w``."""
        gram: Array = (factor.h @ factor.h.T).astype(np.float64, copy=False)
        return gram + self.terms_for_w(factor).quadratic if self.penalty.active else gram

    def terms_for_w(self, factor: Factor) -> Terms:
        w = Size(np.diag(factor.lengths**2), np.zeros(len(factor.h)), 0)
        return self.penalty.terms((w, Size.of(factor.h.T)), 0)

    def problem_for_h(self, sums: GramSums) -> tuple[Array, Array]:
        """G of each column's problem, and what its right-hand side has less than W'X."""
        k = len(sums.gram)
        if not self.penalty.active:
            return sums.gram, np.zeros(k)
        unit_rows = Size(np.eye(k), np.zeros(k), 0)
        terms = self.penalty.terms((Size(sums.gram, sums.total, 0), unit_rows), 1)
        return sums.gram + terms.quadratic, terms.linear

    def squared_error(self, sums: GramSums, h: Array) -> float:
        return self.error_of(sums, h @ h.T, float(np.einsum("ij,ij->", sums.cross, h)))

    def error_of(self, sums: GramSums, h_gram: Array, inner: float) -> float:
        """From H H', and the inner product of H with W'X."""
        fit = 2 * inner - np.vdot(sums.gram, h_gram)
        return max(self.energy + sums.filled - float(fit), 0.0)

    def cost(self, sums: GramSums, h: Array) -> float:
        """Of the penalties."""
        if not self.penalty.active:
            return 0.0
        return self.penalty.value((Size(sums.gram, sums.total, 0), Size.of(h.T)))
