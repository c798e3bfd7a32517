"""NMF of a weighted sample of rows, held by the driver: its starts, and its search."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, reduce
from operator import add

import numpy as np
import scipy.sparse as sp

from dfactor.engine import spread
from dfactor.ops import nnls
from dfactor.ops.arrays import Array, Rows, dense, divide, is_sparse, row_range, scale_rows
from dfactor.ops.cells import observed_energy
from dfactor.ops.gaps import roughly_filled
from dfactor.ops.products import times, transposed_times
from dfactor.ops.spectrum import top_eigen
from dfactor.solvers.loop import Outcome, Stop, iterate
from dfactor.solvers.nmf import outer
from dfactor.solvers.nmf.hals import Descent, Query, descend
from dfactor.solvers.nmf.objective import Factor, GramSums, SquaredObjective

_SPARSE_BELOW = 0.12
_SLAB_CELLS = 2**19
_MOST_SLABS = 8
_CANDIDATES = 8
_GENTLE_OVERLAP = 0.03
_TRIAL_ITERATIONS = 12
_HOLED = 0.005
_SETTLE = Stop(1e-3, 30, patience=2)


class SampleProblem:
    """Rows that each stand for `weights` rows of the data."""

    def __init__(self, x: Rows, weights: Array, objective: SquaredObjective) -> None:
        self.scale = np.sqrt(weights)
        x = scale_rows(x, self.scale) if (weights != 1).any() else x
        # One form whichever way the data was stored, so that it gives one answer.
        stored = np.count_nonzero(x.data if is_sparse(x) else x)
        thin = stored < _SPARSE_BELOW * x.shape[0] * x.shape[1] and stored > _SLAB_CELLS / 8
        self.x = sp.csr_array(x) if thin else dense(x)
        self.energy = observed_energy(self.x)
        self.objective = replace(objective, energy=float(self.energy.sum()))
        # The cuts depend on the data alone, so that the thread count cannot change the rounding.
        cells = stored * 6 if thin else self.x.size
        count = min(2 ** int(np.log2(max(cells / _SLAB_CELLS, 1))), _MOST_SLABS)
        edges = [x.shape[0] * i // count for i in range(count + 1)]
        self._slabs = list(map(slice, edges, edges[1:]))

    @cached_property
    def holed(self) -> bool:
        return bool(np.isnan(self.x.sum()))

    @cached_property
    def filled(self) -> Rows:
        """With a guess in each gap, for the starts."""
        return roughly_filled(self.x) if self.holed else self.x

    def evaluate(self, queries: list[Query]) -> list[GramSums]:
        def work(rows: slice) -> list[GramSums]:
            x = row_range(self.x, rows.start, rows.stop)
            return [query.sums(x, self.scale[rows]) for query in queries]

        return [reduce(add, parts) for parts in zip(*spread(work, self._slabs), strict=True)]

    def steps(self, start: Factor) -> Iterator[tuple[Descent, float]]:
        return descend([Descent(start, self.objective, self.x.dtype)], self.evaluate)

    def eased(self, start: Factor) -> Factor:
        """Raise the penalty on overlap by steps. All at once, it would freeze the first guess."""
        overlap = _GENTLE_OVERLAP
        while overlap < min(self.objective.penalty.overlap, 1):
            penalty = replace(self.objective.penalty, overlap=overlap)
            descent = Descent(start, replace(self.objective, penalty=penalty), self.x.dtype)
            start = iterate(descend([descent], self.evaluate), Stop(1e-3, 30)).model.best
            overlap *= 2
        return start

    def search(
        self, start: Factor, stop: Stop, report: Callable[[float], None] = lambda _: None
    ) -> Outcome[Descent]:
        """Descend; then, while it pays, move the least useful component to what is fitted worst."""
        outcome = iterate(self.steps(start), stop, report)
        for _ in range(len(start.h)):
            left = stop.max_iter - len(outcome.losses)
            trial = self.reseeded(outcome.model) if left > 0 else None
            if trial is None:
                break
            onward = iterate(trial, replace(stop, max_iter=left), report)
            outcome = replace(onward, losses=outcome.losses + onward.losses)
        return outcome

    def reseeded(self, descent: Descent) -> Iterator[tuple[Descent, float]] | None:
        """The descent from a swap that has proved better than `descent`, if one is found."""
        swapped = self.swap(descent.best, descent.dtype, least=0.1)
        if swapped is None:
            return None
        steps = self.steps(swapped)
        for _, (_, loss) in zip(range(_TRIAL_ITERATIONS), steps, strict=False):
            if loss < descent.loss * (1 - 1e-4):
                return steps
        return None

    def swap(self, factor: Factor, dtype: np.dtype, least: float) -> Factor | None:
        """`factor` with its least useful component replaced by the best new one, if that would
        gain at least the share `least` of what the old one is worth."""
        query = Query.of(factor, self.objective, dtype, 20)
        w, x, cross, filled = query.solve(self.x, self.scale)
        residual = self.energy + filled - np.einsum("ij,ij->i", w, 2 * cross - w @ query.gram)
        worst = np.argsort(-residual, kind="stable")[:_CANDIDATES]
        if self.holed:  # Less of a rare row is seen, and common rows of more weight outrank it.
            alone = np.argsort(-divide(residual, self.scale**2), kind="stable")[:_CANDIDATES]
            worst = np.append(worst, alone)
        h = np.maximum(dense(x[worst]) - w[worst] @ factor.h, 0)
        for _ in range(3):  # Rank-one fits to the residual, which is never formed.
            h = Factor.of(outer.nearest(h, self.objective.sizes)).h
            v = times(x, h.T.astype(dtype)) - w @ (factor.h @ h.T).astype(dtype)
            v = np.maximum(v - self.objective.l1_w * self.scale[:, None], 0).astype(dtype)
            h = np.maximum(transposed_times(x, v).T - (v.T @ w) @ factor.h, 0)
        h = outer.nearest(h, self.objective.sizes)
        gains = divide((h**2).sum(axis=1), (v.astype(np.float64) ** 2).sum(axis=0))
        # Without a component, the others make up all that lies in their span, of H or of W.
        gram = transposed_times(w, w)
        worth = np.minimum(
            np.diag(gram) / np.diag(query.inverse), 1 / np.diag(nnls.start_inverse(gram, dtype))
        )
        # A spare component fills gaps that then seem to need it, so only a trial can tell.
        on_trial = filled.sum() > _HOLED * self.objective.energy
        least = 0 if on_trial else least
        best, weakest = gains.argmax(), worth.argmin()
        if gains[best] <= max(least * worth[weakest], 1e-12 * self.objective.energy):
            return None
        rows, lengths = factor.h.copy(), factor.lengths.copy()
        if on_trial and len(rows) > 1:  # Or the new one would be drawn in to do the old one's work.
            rest = np.arange(len(rows)) != weakest
            settled = iterate(self.steps(Factor(rows[rest], lengths[rest])), _SETTLE).model.best
            rows[rest], lengths[rest] = settled.h, settled.lengths
        rows[weakest], lengths[weakest] = Factor.of(h).h[best], np.sqrt(gains[best])
        return Factor(rows, lengths)

    def starts(self, first: str, k: int, count: int, seed: int) -> list[Factor]:
        """`first` is "nndsvd" or "random", which the others are."""
        rng = np.random.default_rng(seed)
        starts = [self.svd_start(k, rng)] if first == "nndsvd" else []
        return starts + [self.random_start(k, rng) for _ in range(count - len(starts))]

    def svd_start(self, k: int, rng: np.random.Generator) -> Factor:
        """The larger signed half of each singular vector (Boutsidis and Gallopoulos, 2008)."""
        x, dtype = self.filled, self.x.dtype
        v = rng.standard_normal((x.shape[1], min(k + 10, *x.shape)))
        for _ in range(3):
            u = _whitened(times(x, v.astype(dtype)))
            image = transposed_times(x, u.astype(dtype))
            v = _whitened(image)
        values, rotation = top_eigen(image.T @ image, k)
        u, v = rotation @ u.T, rotation @ image.T
        plus, minus = (
            np.linalg.norm(np.maximum(s * u, 0), axis=1)
            * np.linalg.norm(np.maximum(s * v, 0), axis=1)
            for s in (1, -1)
        )
        h = self.random_start(k, rng).h
        real = np.flatnonzero(values > 1e-10 * values[0])
        h[real] = np.maximum(np.where(plus >= minus, 1, -1)[:, None] * v, 0)[real]
        return Factor.of(h)

    def random_start(self, k: int, rng: np.random.Generator) -> Factor:
        """Rows drawn by their energy, blurred so that no two are alike."""
        chosen = np.argsort(rng.exponential(size=len(self.energy)) / self.energy)
        h = Factor.of(dense(self.filled[np.resize(chosen, k)]).astype(np.float64)).h
        return Factor.of(h + h.mean(axis=0) * rng.random(h.shape))


def _whitened(columns: Array) -> Array:
    """Nearly orthonormal columns with the same span, more cheaply than by QR."""
    columns = columns.astype(np.float64)
    values, vectors = top_eigen(columns.T @ columns)
    return np.asarray(columns @ (vectors.T / np.sqrt(np.maximum(values, 1e-13 * values[0]))))
