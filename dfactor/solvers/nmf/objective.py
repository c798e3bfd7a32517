"""The squared loss with its penalties, and what a pass must sum to minimise it.

    |X - WH|^2 / 2 + sum over components of  l2 |w|^2 |h|^2 / 2 + l1_w |w|_1 |h| + l1_h |h|_1 |w|

                 + sum over pairs of components of  overlap |w| |w*| <h, h*>

Each penalty weighs one factor by the length of the other, so rescaling them cannot escape it.
"""

from dataclasses import dataclass

import numpy as np

from dfactor.ops.arrays import Array, divide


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
    l1_w: float = 0.0
    l1_h: float = 0.0
    l2: float = 0.0
    overlap: float = 0.0
    sizes: tuple[int, ...] = ()
    """If each row of H is an outer product, flattened: the length of each of its vectors."""
    damping: float = 1e-10
    """The share of what its gaps take from a row's Gram matrix that stays on the diagonal."""

    @property
    def penalised(self) -> bool:
        return bool(self.l1_w or self.l1_h or self.l2 or self.overlap)

    def gram_for_w(self, factor: Factor) -> Array:
        """G of each row's problem, whose right-hand side is ``x H' - l1_w``."""
        gram: Array = factor.h @ factor.h.T
        return gram + np.diag(self.ridge_for_w(factor)) if self.penalised else gram

    def ridge_for_w(self, factor: Factor) -> Array:
        # |w| ties the rows together. It is replaced by the parabola that touches it from above at
        # its last value, which leaves each row a problem of its own and cannot raise the loss.
        ridge = np.full(len(factor.h), self.l2)
        if self.l1_h:
            ridge += self.l1_h * divide(factor.h.sum(axis=1), factor.lengths)
        if self.overlap:
            cosines = factor.h @ factor.h.T
            np.fill_diagonal(cosines, 0)
            ridge += self.overlap * divide(cosines @ factor.lengths, factor.lengths)
        return ridge

    def problem_for_h(self, sums: GramSums) -> tuple[Array, Array]:
        """G of each column's problem, and what its right-hand side has less than W'X."""
        if not self.penalised:
            return sums.gram, np.zeros(len(sums.gram))
        ridge = self.l2 * np.diag(sums.gram) + self.l1_w * sums.total
        return sums.gram + np.diag(ridge) + self._coupling(sums), self.l1_h * sums.lengths

    def squared_error(self, sums: GramSums, h: Array) -> float:
        fit = 2 * np.einsum("ij,ij->", sums.cross, h) - np.vdot(sums.gram, h @ h.T)
        return max(self.energy + sums.filled - float(fit), 0.0)

    def penalty(self, sums: GramSums, h: Array) -> float:
        loss = 0.0
        if self.l1_w or self.l1_h or self.l2:
            w_norm, h_norm = sums.lengths, np.linalg.norm(h, axis=1)
            loss += self.l2 / 2 * (w_norm**2 @ h_norm**2) + self.l1_w * (sums.total @ h_norm)
            loss += self.l1_h * (h.sum(axis=1) @ w_norm)
        if self.overlap:
            loss += np.vdot(self._coupling(sums), h @ h.T) / 2
        return float(loss)

    def _coupling(self, sums: GramSums) -> Array:
        products = np.outer(sums.lengths, sums.lengths)
        np.fill_diagonal(products, 0)
        return np.asarray(self.overlap * products)
