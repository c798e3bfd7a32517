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
from dfactor.solvers.nmf.hals import PIVOTS, W_SWEEPS, Descent, Query, descend
from dfactor.solvers.nmf.kept_scores import KeptScores
from dfactor.solvers.nmf.objective import Factor, GramSums, SquaredObjective

_SPARSE_BELOW = 0.25
_SPARSE_ENTRIES = 2**16
_SLAB_WORK, _SUM_WORK = 2**23, 300
_MOST_SLABS = 8
_CANDIDATES = 8
_GENTLE_OVERLAP = 0.03
_TRIAL_ITERATIONS = 12
_HOLED = 0.005
# Up to this rank, solving W afresh costs little, and ends in better optima than going on from it.
_AFRESH_RANK = 32
_KEPT_SWEEPS = 3
_TRIED_ROWS, _TRIED_SWEEPS = 512, (4, 10, 30)
_SKETCH_CELLS = 2**18
_ON_SKETCH = 300
_SETTLE = Stop(1e-3, 30, patience=2)


class SampleProblem:
    """Rows that each stand for `weights` rows of the data."""

    def __init__(self, x: Rows, weights: Array, objective: SquaredObjective) -> None:
        self.scale = np.sqrt(weights)
        x = scale_rows(x, self.scale) if (weights != 1).any() else x
        # One form whichever way the data was stored, so that it gives one answer.
        stored = np.count_nonzero(x.data if is_sparse(x) else x)
        thin = stored < _SPARSE_BELOW * x.shape[0] * x.shape[1] and stored > _SPARSE_ENTRIES
        self.x = sp.csr_array(x) if thin else dense(x)
        self.energy = observed_energy(self.x)
        self.objective = replace(objective, energy=float(self.energy.sum()))
        self._cells = stored * 3 if thin else self.x.size

    @cached_property
    def holed(self) -> bool:
        return bool(np.isnan(self.x.sum()))

    @cached_property
    def filled(self) -> Rows:
        """With a guess in each gap, for the starts."""
        return roughly_filled(self.x) if self.holed else self.x

    def evaluate(self, queries: list[Query], kept: KeptScores | None = None) -> list[GramSums]:
        def work(rows: slice) -> list[GramSums]:
            x, start = row_range(self.x, rows.start, rows.stop), kept.at(rows) if kept else ()
            return [query.sums(x, self.scale[rows], *start) for query in queries]

        parts = spread(work, self._slabs(len(queries[0].gram)))
        return [reduce(add, sums) for sums in zip(*parts, strict=True)]

    def steps(
        self, start: Factor, objective: SquaredObjective | None = None, *, near: bool = False
    ) -> Iterator[tuple[Descent, float]]:
        """`near` says that the start is a fit already, which a rough first W would spoil."""
        k = len(start.h)
        descent = Descent(start, objective or self.objective, self.x.dtype)
        descent.sweeps = self.sweeps_for(start) if near else W_SWEEPS
        descent.balance(self.work(k))
        kept = KeptScores(descent, len(self.scale), _KEPT_SWEEPS if k > _AFRESH_RANK else W_SWEEPS)
        keeps = near or k > _AFRESH_RANK

        def evaluate(queries: list[Query]) -> list[GramSums]:
            if not keeps and descent.sweeps == W_SWEEPS and not kept.in_use:
                return self.evaluate(queries)
            return self.evaluate([kept.follow(queries[0])], kept)

        return descend([descent], evaluate)

    def sweeps_for(self, factor: Factor, tol: float = 1e-4) -> int:
        """The fewest that solve W afresh to within `tol` of the loss."""
        if self.holed:
            return W_SWEEPS
        rows = slice(None, None, max(len(self.scale) // _TRIED_ROWS, 1))
        query = Query.of(factor, self.objective, self.x.dtype, 0)
        rhs = times(self.x[rows], query.ht) - self.objective.l1_w * self.scale[rows, None]

        def error(sweeps: int) -> float:
            w = nnls.approximate(query.gram, rhs.astype(self.x.dtype), sweeps, query.inverse)
            return float(self.energy[rows].sum() - np.vdot(w, 2 * rhs - w @ query.gram))

        for sweeps in _TRIED_SWEEPS:
            if error(sweeps) <= (1 + tol) * error(4 * sweeps) + 1e-9 * self.energy[rows].sum():
                return sweeps
        return PIVOTS

    def sketch(self, k: int, seed: int) -> "SampleProblem | None":
        """The same problem on the leading singular vectors, if that is several times cheaper."""
        width, (n, p) = 2 * k + 10, self.x.shape
        if self.objective.sizes:  # A tensor's iterations cost most in H, sketched or not.
            return None
        if self._cells < max(3 * width * (n + p), _SKETCH_CELLS) or self.holed:
            return None
        basis = np.random.default_rng([seed, 1]).standard_normal((p, width), "f")
        for _ in range(2):
            basis = _whitened(self._back(_whitened(self._forth(basis))))
        return _Sketch(self, self._forth(basis), basis.astype(self.x.dtype))

    def work(self, k: int) -> float:
        """The multiply-adds of an iteration over the rows."""
        return float(k * (2 * self._cells + 8 * k * len(self.scale)))

    def _slabs(self, k: int) -> list[slice]:
        """They depend on the problem alone, so that the threads cannot change the rounding. Each
        returns sums of the size of H, which must cost little beside it."""
        (n, p), work = self.x.shape, self.work(k)
        count = max(work / (_SLAB_WORK + _SUM_WORK * k * p), 1 + (work > 2 * _SLAB_WORK))
        count = min(2 ** int(np.log2(count)), _MOST_SLABS)
        return [slice(n * i // count, n * (i + 1) // count) for i in range(count)]

    def _forth(self, columns: Array, x: Rows = None) -> Array:
        """X times these columns."""
        x, columns = self.filled if x is None else x, columns.astype(self.x.dtype)
        slabs = self._slabs(columns.shape[1])
        return np.concatenate(
            spread(lambda s: times(row_range(x, s.start, s.stop), columns), slabs)
        )

    def _back(self, columns: Array, x: Rows = None) -> Array:
        """X' times these columns."""
        x, columns = self.filled if x is None else x, columns.astype(self.x.dtype)

        def product(rows: slice) -> Array:
            return transposed_times(row_range(x, rows.start, rows.stop), columns[rows])

        return reduce(add, spread(product, self._slabs(columns.shape[1])))

    def eased(self, start: Factor) -> Factor:
        """Raise the penalty on overlap by steps. All at once, it would freeze the first guess."""
        overlap = _GENTLE_OVERLAP
        while overlap < min(self.objective.penalty.overlap, 1):
            penalty = replace(self.objective.penalty, overlap=overlap)
            steps = self.steps(start, replace(self.objective, penalty=penalty))
            start = iterate(steps, Stop(1e-3, 30)).model.best
            overlap *= 2
        return start

    def search(
        self,
        start: Factor,
        stop: Stop,
        report: Callable[[float], None] = lambda _: None,
        sketch: "SampleProblem | None" = None,
    ) -> Outcome[Descent]:
        """Descend; then, while it pays, move the least useful component to what is fitted worst."""
        if sketch:
            start = iterate(
                sketch.steps(start), replace(stop, tol=stop.tol or 1e-4, max_iter=_ON_SKETCH)
            ).model.best
        outcome = iterate(self.steps(start, near=sketch is not None), stop, report)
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
        steps = self.steps(swapped, near=len(swapped.h) > _AFRESH_RANK)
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
            v = self._forth(h.T, x) - w @ (factor.h @ h.T).astype(dtype)
            v = np.maximum(v - self.objective.l1_w * self.scale[:, None], 0).astype(dtype)
            h = np.maximum(self._back(v, x).T - (v.T @ w) @ factor.h, 0)
        h = outer.nearest(h, self.objective.sizes)
        squares = v.astype(np.float64) ** 2
        gains = divide((h**2).sum(axis=1), squares.sum(axis=0))
        # A row stands for others of its size, not for copies of itself that one component fits.
        copies = squares * np.maximum(1 - divide(1.0, self.scale**2), 0)[:, None]
        gains *= 1 - divide(copies.max(axis=0), squares.sum(axis=0))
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
        v = rng.standard_normal((self.x.shape[1], min(k + 10, *self.x.shape)))
        for _ in range(3):
            u = _whitened(self._forth(v))
            image = self._back(u)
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


class _Sketch(SampleProblem):
    """X is taken for `x` times the transpose of an orthonormal basis (Zhou et al., 2012)."""

    holed = False

    def __init__(self, whole: SampleProblem, x: Array, basis: Array) -> None:
        self.x, self._basis, self._cells, self._whole = x, basis, x.size, whole
        self.scale, self.objective = whole.scale, whole.objective

    def evaluate(self, queries: list[Query], kept: KeptScores | None = None) -> list[GramSums]:
        basis = self._basis
        thin = [
            replace(query, ht=basis.T.astype(query.ht.dtype, copy=False) @ query.ht)
            for query in queries
        ]
        return [
            replace(sums, cross=(basis @ sums.cross.T.astype(query.ht.dtype)).T)
            for query, sums in zip(thin, super().evaluate(thin, kept), strict=True)
        ]

    def _slabs(self, k: int) -> list[slice]:
        """No more than the whole has, which may be meant for one thread."""
        return min(super()._slabs(k), self._whole._slabs(k), key=len)


def _whitened(columns: Array) -> Array:
    """Nearly orthonormal columns with the same span, more cheaply than by QR."""
    columns = columns.astype(np.float64)
    values, vectors = top_eigen(columns.T @ columns)
    return np.asarray(columns @ (vectors.T / np.sqrt(np.maximum(values, 1e-13 * values[0]))))
