"""From a block's tallies and histograms to the weight a and the sum b = a t of each cell."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from dfactor.ops.arrays import Array, Rows, divide
from dfactor.ops.jit import kernel
from dfactor.ops.tallies import Tallies, column_values
from dfactor.solvers.uncoupled.distributions import Distributions, exact, subgradient

W1, W2, MEAN, LOWEST, HIGHEST, COMPARISONS, SIZE = range(7)
"""The columns of the summary of each row. SIZE is the root mean square of its values."""
SUMMARY = 7

_POSTERIOR_BINS = 128
_NEGLIGIBLE = -25.0


@dataclass(frozen=True, eq=False)
class Targets:
    kind: Literal["posterior", "linear"]
    pooled: Distributions
    """One distribution, for the rows that have no values; or none, if there is no such row."""
    w_solver: Literal["exact", "subgradient"] = "exact"
    lam: float | Literal["sum", "mean"] = "sum"
    ties_dropped: bool = False
    flip_rate: float = 0.0
    ceiling: float = np.inf
    """What the loss needs every prediction to stay below."""

    def __call__(self, tallies: Rows, histograms: Rows) -> tuple[Rows, Rows, Rows, Array]:
        """b and a; the index counts of the rows without comparisons; a summary of each row."""
        cells, (distributions, which) = Tallies.of(tallies), self._distributions(histograms)
        k, m = cells.won + cells.lost, cells.row_sums(cells.won)
        # A compared cell with no weight would leave the loss unbounded.
        count = np.where(cells.indexed > 0, cells.indexed, k > 0)
        w = (exact if self.w_solver == "exact" else subgradient)(distributions)[which]
        if self.kind == "linear":
            a, b = count, self._linear(cells, count, w, distributions.tie_chance[which])
        else:
            a, b = self._posterior(cells, distributions, which)
        if self.ceiling < np.inf:
            b = np.minimum(b, a * self.ceiling)
        compared = (m > 0)[cells.rows]
        ends = distributions.indptr[which], distributions.indptr[which + 1] - 1
        summary = [*w.T, distributions.mean[which], *(distributions.v[end] for end in ends), m]
        summary.append(np.sqrt(distributions.sum(distributions.p * distributions.v**2))[which])
        sums, weights = cells.only(compared & (a > 0), b, a)
        return sums, weights, cells.only(~compared, count)[0], np.column_stack(summary)

    def _distributions(self, histograms: Rows) -> tuple[Distributions, Array]:
        """Those of the rows and then the pooled one, and which of them each row has."""
        values = column_values(histograms.indices, histograms.shape[1])
        distributions = Distributions.of_counts(histograms.indptr, values, histograms.data)
        return distributions + self.pooled, np.where(
            np.diff(distributions.indptr), np.arange(len(distributions)), len(distributions)
        )

    def _linear(self, cells: Tallies, a: Array, w: Array, tie_chance: Array) -> Array:
        """b = lambda a + (n / m) [(w1 - lambda / 2) P + (w2 - lambda / 2) N]"""
        middle, half_gap = w.mean(axis=1), (w[:, 0] - w[:, 1]) / 2 / (1 - 2 * self.flip_rate)
        w1, w2 = middle + half_gap, middle - half_gap
        named = {"sum": w1 + w2, "mean": middle}
        lam = named[self.lam] if isinstance(self.lam, str) else np.full(len(w), self.lam)
        share = divide(cells.row_sums(a), cells.row_sums(cells.won))
        share *= 1 - tie_chance * self.ties_dropped
        rows, win, loss = cells.rows, share * (w1 - lam / 2), share * (w2 - lam / 2)
        return np.asarray(lam[rows] * a + win[rows] * cells.won + loss[rows] * cells.lost)

    def _posterior(
        self, cells: Tallies, distributions: Distributions, which: Array
    ) -> tuple[Array, Array]:
        """t = mu + (e - mu) (k + 2) / k, which undoes the shrinkage of the posterior mean e."""
        chance = distributions.win_chance(ties_dropped=self.ties_dropped)
        chance = self.flip_rate + (1 - 2 * self.flip_rate) * chance
        bins, chance = distributions.binned(_POSTERIOR_BINS, chance)
        logs = np.log(np.maximum([bins.p, chance, 1 - chance], 1e-300))
        rows, k = cells.rows, cells.won + cells.lost
        e = _posterior_means(which[rows], cells.won, cells.lost, bins.indptr, bins.v, logs)
        mu = distributions.mean[which][rows]
        return k / (k + 4), (mu * k + (e - mu) * (k + 2)) / (k + 4)


@kernel
def _posterior_means(
    which: Array, won: Array, lost: Array, indptr: Array, v: Array, logs: Array
) -> Array:
    """sum q v / sum q, where q = p F^P (1 - F)^N and `logs` are those of p, F and 1 - F."""
    means, log_q = np.empty(len(which)), np.empty(_POSTERIOR_BINS)
    for cell in range(len(which)):
        start, stop, top = indptr[which[cell]], indptr[which[cell] + 1], -np.inf
        for j in range(start, stop):
            log_q[j - start] = logs[0, j] + won[cell] * logs[1, j] + lost[cell] * logs[2, j]
            top = max(top, log_q[j - start])
        total, mass = 0.0, 0.0
        for j in range(start, stop):
            if log_q[j - start] - top > _NEGLIGIBLE:
                q = np.exp(log_q[j - start] - top)
                total, mass = total + q * v[j], mass + q
        means[cell] = total / mass
    return means
