"""Kernel PCA by the Nystrom method.

With m landmarks whose kernel is L L', a row's features are L^-1 k(landmarks, x). One pass samples
rows to choose the landmarks from. Another sums the features' mean and covariance, and centring
those centres the Gram matrix. No n x m array is ever held.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from scipy.linalg.lapack import dtrtri

from dfactor.engine import Block, Blocks, one_blas_thread
from dfactor.ops.arrays import Array, Rows, dense, divide, join, scale_columns, tiles
from dfactor.ops.cells import row_energy
from dfactor.ops.kernels import Columns, Kernel, Kind, median_gamma, on_matrices, typical_row
from dfactor.ops.landmarks import choose_landmarks
from dfactor.ops.sampling import Sample
from dfactor.ops.spectrum import signs, top_eigen
from dfactor.solvers.projection import complete_rows, with_empty_rows
from dfactor.solvers.screening import Survey, screen

_CANDIDATES = 3
_MEDIAN_ROWS = 600
_PROBE_ROWS = 300
_PANEL_BYTES = 2**24
_EPS = float(np.finfo(np.float64).eps)
_TOL = 1e-3
# Beyond this gamma |x - origin|^2, float32 loses too much of the exponent.
_FLOAT32_REACH = 300


@dataclass(frozen=True)
class Problem:
    components: int | None
    kind: Kind
    gamma: float | Literal["median"]
    degree: int
    coef0: float
    landmarks: int
    seed: int


@dataclass(frozen=True)
class Embedding:
    """Scores are ``(k(x, landmarks) - centre) @ coefficients``."""

    kernel: Kernel
    landmarks: Array
    """NaN in the features that were left out."""
    centre: Array
    coefficients: Array
    in_float32: bool
    """Whether that keeps enough digits."""


@dataclass(frozen=True)
class Solution:
    embedding: Embedding
    values: Array
    """Eigenvalues of the centred Gram matrix."""
    total: float
    """Its trace."""
    missed: float
    """The part of that trace which lies outside the landmarks' span."""


def kernel_pca(data: Blocks, problem: Problem) -> tuple[Solution, int]:
    """The solution, and the number of samples that hold values."""
    m, size = min(problem.landmarks, data.shape[0]), max(_CANDIDATES * problem.landmarks, 1000)
    remedy = "Lower n_landmarks"
    data.require(8 * m**2, f"the kernel of {m} landmarks", remedy)
    data.require(4 * m * data.shape[1], f"a copy of {m} landmarks", remedy)
    data.announce(f"Nystrom, with {m} landmarks", "1" if m == data.shape[0] else "2")
    sample, heavy, survey = data.reduce("sample", _draw, size, problem)
    survey.require_complete(data.run.method)
    n, rows = survey.rows, sample.x
    if n < 2:
        raise ValueError("KernelPCA needs at least 2 samples to centre, but the data has 1 sample")
    if (problem.components or 0) > min(n, m):
        raise ValueError(
            f"n_components={problem.components} is more than {n} sample(s) and "
            f"n_landmarks={problem.landmarks} can give"
        )

    kernel = _kernel(sample, problem)
    if n <= m:
        found = _exact(rows, kernel, problem.components)
    else:
        rows = rows if heavy is None or n <= size else join([rows, heavy.x])
        found = _nystrom(survey.cleaned(data), n, rows, kernel, problem)
    return _finished(found, problem.components, sample.x[:_PROBE_ROWS], survey.present), n


def embed(data: Blocks, embedding: Embedding) -> Any:
    """Scores in the data's float type, lazy if the data is."""
    single = embedding.in_float32 and data.dtype == np.float32
    kernel, landmarks = embedding.kernel, np.nan_to_num(embedding.landmarks)
    if callable(kernel.kind):
        kernel = replace(kernel, kind=on_matrices(kernel.kind, landmarks))
    columns = kernel.against(landmarks, np.float32 if single else np.float64)
    model = (~np.isnan(embedding.landmarks[0]), columns, embedding.centre, embedding.coefficients)
    width = embedding.coefficients.shape[1]
    return data.map("transform", _scores, *model, width=width, dtype=data.dtype)


def _kernel(sample: Sample, problem: Problem) -> Kernel:
    kind, gamma = problem.kind, problem.gamma
    rows = sample.x[np.argsort(-sample.priority)[:_MEDIAN_ROWS]]
    if gamma == "median":
        gamma = median_gamma(rows) if kind in ("rbf", "poly") else 1.0
    origin = typical_row(rows) if kind in ("rbf", "linear") else np.zeros(rows.shape[1])
    kind = on_matrices(kind, rows) if callable(kind) else kind
    kernel = Kernel(kind, float(gamma), problem.degree, problem.coef0, origin)
    if callable(kind) or (kind == "poly" and problem.coef0 < 0):
        _require_positive(kernel.between(rows[:_PROBE_ROWS], rows[:_PROBE_ROWS]))
    return kernel


def _require_positive(gram: Array) -> None:
    if np.abs(gram - gram.T).max() > 1e-5 * np.abs(gram).max():
        raise _indefinite("k(x, y) differs from k(y, x)")
    low, *_, high = np.linalg.eigvalsh(gram)
    if low < -1e-6 * abs(high):
        raise _indefinite(f"its eigenvalues on a sample run from {low:.3g} to {high:.3g}")


def _indefinite(evidence: str) -> ValueError:
    return ValueError(
        f"The kernel is not positive semi-definite: {evidence}. Use 'rbf', 'poly' with "
        "coef0 >= 0, or a function that is an inner product of some features"
    )


def _exact(rows: Rows, kernel: Kernel, count: int | None) -> Solution:
    """Every row is a landmark (Schoelkopf, Smola and Mueller, 1998)."""
    gram = kernel.between(rows, rows)
    centre, rounding = gram.mean(axis=0), 30 * _EPS * np.trace(gram)
    gram += centre.mean() - centre
    gram -= centre[:, None]
    values, vectors = top_eigen(gram, count)
    values = np.where(values > rounding, values, 0)
    vectors = vectors - vectors.mean(axis=1, keepdims=True)
    embedding = Embedding(kernel, dense(rows), centre, divide(vectors.T, np.sqrt(values)), False)
    return Solution(embedding, values, float(np.trace(gram)), 0.0)


def _nystrom(data: Blocks, n: int, rows: Rows, kernel: Kernel, problem: Problem) -> Solution:
    with one_blas_thread():  # Many small products, in both NumPy's BLAS and SciPy's.
        chosen, root, guess = choose_landmarks(rows, kernel, problem.landmarks, problem.seed)
    if not len(chosen):  # The kernel is zero.
        return _exact(rows[:2], kernel, None)
    landmarks = dense(rows[chosen])
    whitener = dtrtri(root, lower=True)[0]
    reach = kernel.gamma * row_energy(landmarks - kernel.origin)[0]
    single = kernel.kind == "rbf" and data.dtype == np.float32
    single = single and reach.max() < _FLOAT32_REACH

    # Summing k k' and whitening once is a third of the work of whitening every row, but squares
    # the landmarks' condition number. Those that ran out are known to be too ill-conditioned.
    for careful in (False, True)[len(chosen) < problem.landmarks :]:
        dtype: np.dtype[Any] = np.dtype(np.float32 if single and not careful else np.float64)
        shift, each = guess.astype(dtype), whitener if careful else None
        panel = int(min(_PANEL_BYTES, data.memory / 32) / dtype.itemsize / len(chosen))
        model = (kernel.against(landmarks, dtype), shift, each, max(panel, 64))
        sums, products, trace = data.reduce("kernel", _sums, *model, last=True)
        scatter = products - np.outer(sums, sums / n)
        centre = shift + (root @ sums if careful else sums) / n
        rounding = np.finfo(dtype).eps * products.diagonal()
        scatter = scatter if careful else whitener @ scatter @ whitener.T
        values, vectors = top_eigen(scatter, problem.components)
        coefficients = (vectors @ whitener).T
        if careful or (4 * rounding @ coefficients**2 < _TOL * values).all():
            break

    total = trace - n * float(np.sum((whitener @ centre) ** 2))
    missed = total - float(np.trace(scatter))
    if callable(kernel.kind) and missed < -1e-4 * abs(trace):
        raise _indefinite("the landmarks' share of its trace exceeds the whole")
    values = np.where(values > 30 * _EPS * trace, values, 0)
    coefficients = coefficients * (values > 0)
    embedding = Embedding(kernel, landmarks, centre, coefficients, bool(dtype == np.float32))
    return Solution(embedding, values, total, max(missed, 0))


def _finished(found: Solution, count: int | None, rows: Rows, present: Array) -> Solution:
    """With `count` components, each signed so that the furthest of `rows` scores above zero."""
    own, real = found.embedding, int(np.count_nonzero(found.values))
    spare = (count or max(real, 1)) - real
    probe = own.kernel.between(rows, own.landmarks) - own.centre
    coefficients = own.coefficients[:, :real]
    coefficients = np.pad(coefficients * signs((probe @ coefficients).T), [(0, 0), (0, spare)])
    landmarks = np.where(present, own.landmarks, np.nan)
    embedding = replace(own, landmarks=landmarks, coefficients=coefficients)
    return replace(found, embedding=embedding, values=np.pad(found.values[:real], (0, spare)))


def _draw(block: Block, size: int, problem: Problem) -> tuple[Sample, Sample | None, Survey]:
    """Rows at random; and the largest, which can dominate a kernel whose diagonal varies."""
    screened, heavy = screen(block), None
    x, index = screened.block.x, screened.block.index
    if problem.kind != "rbf":
        heavy = Sample.draw(x, index, screened.energy, size // 8, problem.seed + 1)
    return Sample.draw(x, index, np.ones(len(index)), size, problem.seed), heavy, screened.survey


def _sums(
    block: Block, columns: Columns, shift: Array, whitener: Array | None, height: int
) -> tuple[Array, Array, float]:
    """Of f = k(x, landmarks) - shift, whitened or not: the sums of f and f f'. And of k(x, x)."""
    m = len(shift)
    sums, products = np.zeros(m), np.zeros((m, m))
    panel = np.empty((min(height, block.x.shape[0]), m), shift.dtype)
    ones = np.ones(len(panel), shift.dtype)
    for rows in tiles(block.x, height):
        filled = 0
        for values in columns.tiles(rows):
            np.subtract(values, shift, out=panel[filled : filled + len(values)])
            filled += len(values)
        features = panel[:filled] if whitener is None else panel[:filled] @ whitener.T
        sums += ones[:filled] @ features
        products += features.T @ features
    return sums, products, float(columns.kernel.diagonal(block.x).sum())


def _scores(block: Block, used: Array, columns: Columns, centre: Array, weights: Array) -> Array:
    x, observed = complete_rows(block, used)
    x = x if used.all() else scale_columns(x, used)
    centre, weights = centre.astype(columns.right.dtype), weights.astype(columns.right.dtype)
    parts = [np.subtract(values, centre, out=values) @ weights for values in columns.tiles(x)]
    return with_empty_rows(np.concatenate([weights[:0], *parts], dtype=x.dtype), observed)
