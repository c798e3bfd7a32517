"""Nystrom's method. If the landmarks' kernel is L L', a row's features are L^-1 k(landmarks, x).

One pass sums the features' mean and covariance, and centring those centres the Gram matrix. No
n x m array is ever held. With many rows it is enough to sum the covariance times a few axes that a
sample suggests (Tropp, Yurtsever, Udell and Cevher, 2017), which is a fraction of the work.
"""

from dataclasses import dataclass
from functools import cached_property
from math import ceil

import numpy as np
from scipy.linalg.lapack import dtrtri

from dfactor.engine import Block, Blocks
from dfactor.ops.arrays import Array, Rows, dense, tiles
from dfactor.ops.cells import row_energy
from dfactor.ops.kernel_functions import Columns, Kernel
from dfactor.ops.spectrum import top_eigen
from dfactor.solvers.kernel_pca.embedding import Embedding, KernelPCAResult
from dfactor.solvers.kernel_pca.landmarks import Chosen
from dfactor.solvers.pca.krylov import leading_eigen

_PANEL_BYTES, _SKETCH_ROWS = 2**24, 512
_EPS = float(np.finfo(np.float64).eps)
_TOL = 1e-3
# Beyond this gamma |x - origin|^2, float32 loses too much of the exponent.
_FLOAT32_REACH = 300
_SKETCH_WIDTH, _WIDTH_PER_COMPONENT, _LANDMARKS_PER_AXIS = 64, 5, 6
# What a sketch leaves out is taken to be this many times the least that it holds.
_CAUTION = 2
# A sample foretells that error to within this margin. It falls about as this power of the width.
_MARGIN, _DECAY = 2, 1.5


@dataclass(frozen=True)
class Nystrom:
    data: Blocks
    n: int
    kernel: Kernel
    chosen: Chosen
    count: int | None

    def solve(self, *, ran_out: bool, spare_rows: Rows | None) -> KernelPCAResult:
        """With `spare_rows`, a random sample apart from the landmarks, try a sketch first."""
        solution = None
        # Landmarks that ran out are known to be too ill-conditioned for the quicker ways.
        if spare_rows is not None and not ran_out and not callable(self.kernel.kind):
            axes = _sketch_axes(self.chosen.features, self.count or len(self.landmarks))
            solution = None if axes is None else self._sketched(axes, spare_rows)
        solution = solution or (None if ran_out else self._whole(careful=False))
        solution = solution or self._whole(careful=True)
        assert solution is not None
        return solution

    @cached_property
    def landmarks(self) -> Array:
        return dense(self.chosen.rows)

    @cached_property
    def whitener(self) -> Array:
        return np.asarray(dtrtri(self.chosen.root, lower=True)[0])

    @cached_property
    def dtype(self) -> type:
        reach = self.kernel.gamma * row_energy(self.landmarks - self.kernel.origin)[0]
        single = self.kernel.kind == "rbf" and self.data.dtype == np.float32
        return np.float32 if single and reach.max() < _FLOAT32_REACH else np.float64

    def _whole(self, *, careful: bool) -> KernelPCAResult | None:
        """Summing k k' and whitening once takes a third as long as whitening every row, but squares
        the landmarks' condition number. Unless `careful`, that may cost too many digits."""
        dtype, whitener, n = np.float64 if careful else self.dtype, self.whitener, self.n
        shift, sums, products, trace = self._pass(dtype, whitener if careful else None, None)
        scatter = products - np.outer(sums, sums / n)
        centre = shift + (self.chosen.root @ sums if careful else sums) / n
        scatter = scatter if careful else whitener @ scatter @ whitener.T
        values, vectors = leading_eigen(scatter, self.count)
        rounding = 4 * np.finfo(dtype).eps * products.diagonal()
        if not careful and not ((vectors @ whitener) ** 2 @ rounding < _TOL * values).all():
            return None
        missed = self._total(trace, centre) - float(scatter.trace())
        return self._solution(values, vectors, centre, trace, missed, dtype)

    def _sketched(self, axes: Array, spare_rows: Rows) -> KernelPCAResult | None:
        """None if a wanted value may be off by more than the tolerance."""
        whitener, n = self.whitener, self.n
        right: Array = (axes @ whitener).T.astype(self.dtype, order="C")
        shift, sums, products, trace = self._pass(self.dtype, None, right)
        image = (products - np.outer(sums @ right, sums / n)) @ whitener.T
        inner, turn = top_eigen(image @ axes.T)
        if not inner[-1] > 1e-6 * inner[0]:
            return None
        root = (turn / np.sqrt(inner)[:, None]) @ image
        values, turn = top_eigen(root @ root.T)
        least, values = values[-1], values[: self.count]
        vectors = (turn[: self.count] / np.sqrt(values)[:, None]) @ root
        outside = 1 - ((vectors @ axes.T) ** 2).sum(axis=1)
        rounding = (np.finfo(self.dtype).eps * trace) ** 2 / n * np.vdot(whitener, whitener)
        if not (_CAUTION * least * outside + rounding < _TOL * values).all():
            return None
        kept = row_energy(self.kernel.between(spare_rows, self.landmarks) @ whitener.T)[0]
        missed = n * float((self.kernel.diagonal(spare_rows) - kept).mean())
        return self._solution(values, vectors, shift + sums / n, trace, missed, self.dtype)

    def _pass(
        self, dtype: type, whitener: Array | None, right: Array | None
    ) -> tuple[Array, Array, Array, float]:
        shift: Array = self.chosen.mean.astype(dtype)
        height = max(int(min(_PANEL_BYTES, self.data.memory / 32) / shift.nbytes), 64)
        height = height if right is None else min(height, _SKETCH_ROWS)
        model = self.kernel.against(self.landmarks, dtype), shift, whitener, right, height
        sums, products, trace = self.data.reduce("kernel", _sums, *model, last=True)
        return shift, sums, products, trace

    def _total(self, trace: float, centre: Array) -> float:
        return trace - self.n * float(np.sum((self.whitener @ centre) ** 2))

    def _solution(
        self, values: Array, vectors: Array, centre: Array, trace: float, missed: float, dtype: type
    ) -> KernelPCAResult:
        if callable(self.kernel.kind) and missed < -1e-4 * abs(trace):
            raise indefinite("the landmarks' share of its trace exceeds the whole")
        values = np.where(values > 30 * _EPS * trace, values, 0)
        coefficients = (vectors @ self.whitener).T * (values > 0)
        embedding = Embedding(
            self.kernel, self.landmarks, centre, coefficients, dtype is np.float32
        )
        return KernelPCAResult(embedding, values, self._total(trace, centre), max(missed, 0))


def indefinite(evidence: str) -> ValueError:
    return ValueError(
        f"The kernel is not positive semi-definite: {evidence}. Use 'rbf', 'poly' with "
        "coef0 >= 0, or a function that is an inner product of some features"
    )


def _sketch_axes(features: Array, count: int) -> Array | None:
    """Orthonormal rows near the leading axes of some samples, whose features are the columns.

    There are enough to promise an accurate sketch. None if so many would save no work.
    """
    width = max(_SKETCH_WIDTH, _WIDTH_PER_COMPONENT * count)
    centred = features - features.mean(axis=1, keepdims=True)
    centred = (centred / np.abs(centred).max()).astype(np.float32)
    while _LANDMARKS_PER_AXIS * width <= len(features):
        axes = centred[:, :width]
        for _ in range(3):
            exact = np.linalg.qr((centred @ (centred.T @ axes)).astype(np.float64))[0]
            axes = exact.astype(np.float32)
        scores = (axes.T @ centred).astype(np.float64)
        values = top_eigen(scores @ scores.T)[0]
        # Sampling turns an axis towards those left out, in proportion to their variance.
        left_out = row_energy(centred)[0].sum() - values.sum()
        error, allowed = values[-1] * left_out / centred.shape[1], _TOL * values[count - 1] ** 2
        if _MARGIN * error <= allowed:
            return exact.T
        width = ceil(width * 1.1 * (_MARGIN * error / allowed) ** (1 / _DECAY))
    return None


def _sums(
    block: Block,
    columns: Columns,
    shift: Array,
    whitener: Array | None,
    right: Array | None,
    height: int,
) -> tuple[Array, Array, float]:
    """Of f = k(x, landmarks) - shift, whitened or not: the sums of f and of f f', or of
    ``right.T @ f f'``. And the sum of k(x, x)."""
    m = len(shift)
    sums, products = np.zeros(m), np.zeros((m if right is None else right.shape[1], m))
    panel = np.empty((min(height, block.x.shape[0]), m), shift.dtype)
    ones = np.ones(len(panel), shift.dtype)
    for rows in tiles(block.x, height):
        features = columns.fill(rows, panel, shift)
        features = features if whitener is None else features @ whitener.T
        sums += ones[: len(features)] @ features
        products += (features if right is None else features @ right).T @ features
    return sums, products, float(columns.kernel.diagonal(block.x).sum())
