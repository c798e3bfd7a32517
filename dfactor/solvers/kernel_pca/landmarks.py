"""Landmarks by randomly pivoted Cholesky (Chen, Epperly, Tropp and Webber, 2022).

Each landmark is drawn in proportion to what the earlier ones miss of its row. Proposing many at
once and thinning them by rejection keeps that law, and does the work in matrix products.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular

from dfactor.ops.arrays import Array, Rows
from dfactor.ops.jit import kernel as compiled
from dfactor.ops.kernel_functions import Kernel

_PROPOSALS = 160
# A remainder below this share of a row's own k(x, x) is rounding.
_SPENT = 1e-12


@dataclass(frozen=True)
class Chosen:
    rows: Rows
    root: Array
    """The Cholesky factor of their kernel."""
    features: Array
    """Of the rows that they were chosen from, as columns."""

    @property
    def mean(self) -> Array:
        """Of the kernel's columns, over those rows."""
        return np.asarray(self.root @ self.features.mean(axis=1))


def choose_landmarks(x: Rows, kernel: Kernel, count: int, seed: int) -> Chosen:
    """There are fewer than `count` if those already span every row."""
    rng, n = np.random.default_rng(seed), x.shape[0]
    diagonal = kernel.diagonal(x)
    missed, features = diagonal.copy(), np.empty((count, n))
    chosen = np.empty(0, np.intp)
    while (used := len(chosen)) < count:
        missed[missed <= _SPENT * diagonal] = 0
        if not missed.any():
            break
        proposed = rng.choice(n, _PROPOSALS, p=missed / missed.sum())
        known = features[:used, proposed]
        rest = kernel.between(x[proposed], x[proposed]) - known.T @ known
        # Rounding must not let a row be proposed for ever, nor a tiny pivot be accepted.
        missed[proposed] = rest.diagonal()
        bars = rng.uniform(0.01, 1, _PROPOSALS) * missed[proposed]
        kept = np.flatnonzero(_thin(rest, np.maximum(bars, _SPENT * diagonal[proposed])))
        if not len(kept := kept[: count - used]):
            continue
        new, root = slice(used, used + len(kept)), np.triu(rest[np.ix_(kept, kept)]).T
        columns = kernel.between(x, x[proposed[kept]])
        columns -= features[:used].T @ known[:, kept]
        features[new] = solve_triangular(root, columns.T, lower=True, check_finite=False)
        missed -= np.einsum("ij,ij->j", features[new], features[new])
        chosen = np.concatenate([chosen, proposed[kept]])
        missed[chosen] = 0
    features = features[: len(chosen)]
    return Chosen(x[chosen], np.tril(features[:, chosen].T), features)


@compiled
def _thin(rest: Array, bars: Array) -> Array:
    """Accept each pivot that is still above its bar. Its row becomes that of the upper factor."""
    size = len(rest)
    accepted = np.zeros(size, np.bool_)
    for i in range(size):
        if rest[i, i] > bars[i]:
            accepted[i] = True
            pivot = rest[i]
            pivot /= np.sqrt(pivot[i])
            for j in range(i + 1, size):
                line, factor = rest[j, j:], pivot[j]
                tail = pivot[j:]
                for c in range(len(line)):
                    line[c] -= factor * tail[c]
    return accepted
