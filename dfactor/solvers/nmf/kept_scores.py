"""On a sample, W can be kept from one iteration to the next, which then takes fewer sweeps."""

from dataclasses import replace

import numpy as np

from dfactor.ops.arrays import Array
from dfactor.solvers.nmf.hals import Descent, Query
from dfactor.solvers.nmf.objective import Factor


class KeptScores:
    """The W of one descent. It takes the same momentum as H."""

    def __init__(self, descent: Descent, rows: int, sweeps: int) -> None:
        self._descent, self._rows, self._sweeps = descent, rows, sweeps
        self._best: Factor | None = None
        self._latest: Array = np.empty(0)
        self._kept: list[tuple[Array, Array]] = []
        """The last two that were accepted, each with what its columns are to be multiplied by."""

    @property
    def in_use(self) -> bool:
        return self._best is not None

    def follow(self, query: Query) -> Query:
        """Before each evaluation."""
        descent = self._descent
        if self._best is not None and descent.best is not self._best:
            if not self._kept:
                descent.sweeps = self._sweeps
            earlier = [(w, scale * descent.norms) for w, scale in self._kept[-1:]]
            self._kept = [*earlier, (self._latest, descent.norms)]
        self._best, self._latest = (
            descent.best,
            np.empty((self._rows, len(query.gram)), query.ht.dtype),
        )
        return replace(query, sweeps=descent.sweeps)

    def at(self, rows: slice) -> tuple[Array | None, Array]:
        """Where these rows start, if there is any W yet, and where to put them."""
        if not self._kept:
            return None, self._latest[rows]
        (before, old), (now, new), dtype = self._kept[0], self._kept[-1], self._latest.dtype
        momentum = self._descent.momentum
        start = now[rows] * (new * (1 + momentum)).astype(dtype)
        start -= before[rows] * (old * momentum).astype(dtype)
        return np.maximum(start, 0, out=start), self._latest[rows]
