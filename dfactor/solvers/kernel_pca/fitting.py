"""From the data to its embedding. The first pass draws the rows to choose the landmarks from."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from dfactor.engine import Block, Blocks, one_blas_thread
from dfactor.ops.arrays import Array, Rows, dense, divide, join
from dfactor.ops.kernel_functions import Kernel, Kind, median_gamma, on_matrices, typical_row
from dfactor.ops.sampling import Sample
from dfactor.ops.spectrum import signs
from dfactor.solvers.kernel_pca.embedding import Embedding, KernelPCAResult
from dfactor.solvers.kernel_pca.landmarks import choose_landmarks
from dfactor.solvers.kernel_pca.nystrom import Nystrom, indefinite
from dfactor.solvers.pca.krylov import leading_eigen
from dfactor.solvers.screening import Survey, screen

_CANDIDATES = 3
_SPARE_ROWS = 1000
_ROWS_TO_SKETCH = 10_000
_MEDIAN_ROWS = 600
_PROBE_ROWS = 300
_EPS = float(np.finfo(np.float64).eps)


@dataclass(frozen=True)
class KernelPCAProblem:
    components: int | None
    kind: Kind
    gamma: float | Literal["median"]
    degree: int
    coef0: float
    landmarks: int
    seed: int


def kernel_pca(data: Blocks, problem: KernelPCAProblem) -> tuple[KernelPCAResult, int]:
    """The solution, and the number of samples that hold values."""
    m, size = min(problem.landmarks, data.shape[0]), max(_CANDIDATES * problem.landmarks, 1000)
    remedy = "Lower n_landmarks"
    data.require(8 * m**2, f"the kernel of {m} landmarks", remedy)
    data.require(4 * m * data.shape[1], f"a copy of {m} landmarks", remedy)
    data.announce(f"Nystrom, with {m} landmarks", "1" if m == data.shape[0] else "2")
    sample, heavy, survey = data.reduce("sample", _draw, size + _SPARE_ROWS, problem)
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
        with one_blas_thread():
            fit = _exact(rows, kernel, problem.components)
    else:
        order = np.argsort(-sample.priority)
        rows, spare = rows[np.sort(order[:size])], rows[order[size:]]
        rows = rows if heavy is None or n <= size else join([rows, heavy.x])
        spare = spare if n >= max(_ROWS_TO_SKETCH, 2 * size) else None
        fit = _nystrom(survey.cleaned(data), n, rows, spare, kernel, problem)
    return _finished(fit, problem.components, survey.present), n


def _kernel(sample: Sample, problem: KernelPCAProblem) -> Kernel:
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
        raise indefinite("k(x, y) differs from k(y, x)")
    low, *_, high = np.linalg.eigvalsh(gram)
    if low < -1e-6 * abs(high):
        raise indefinite(f"its eigenvalues on a sample run from {low:.3g} to {high:.3g}")


def _exact(rows: Rows, kernel: Kernel, count: int | None) -> KernelPCAResult:
    """Every row is a landmark (Schoelkopf, Smola and Mueller, 1998)."""
    gram = kernel.between(rows, rows)
    centre, rounding = gram.mean(axis=0), 30 * _EPS * np.trace(gram)
    gram += centre.mean() - centre
    gram -= centre[:, None]
    values, vectors = leading_eigen(gram, count)
    values = np.where(values > rounding, values, 0)
    vectors = vectors - vectors.mean(axis=1, keepdims=True)
    vectors *= signs(vectors[:, :_PROBE_ROWS])[:, None]  # They are multiples of the scores.
    embedding = Embedding(kernel, dense(rows), centre, divide(vectors.T, np.sqrt(values)), False)
    return KernelPCAResult(embedding, values, float(np.trace(gram)), 0.0)


def _nystrom(
    data: Blocks,
    n: int,
    rows: Rows,
    spare_rows: Rows | None,
    kernel: Kernel,
    problem: KernelPCAProblem,
) -> KernelPCAResult:
    with one_blas_thread():  # Many small products, in both NumPy's BLAS and SciPy's.
        chosen = choose_landmarks(rows, kernel, problem.landmarks, problem.seed)
        if not len(chosen.root):  # The kernel is zero.
            return _exact(rows[:2], kernel, None)
        ran_out = len(chosen.root) < problem.landmarks
        method = Nystrom(data, n, kernel, chosen, problem.components)
        embedding = method.solve(ran_out=ran_out, spare_rows=spare_rows)
    return replace(embedding, embedding=_signed(embedding.embedding, rows[:_PROBE_ROWS]))


def _signed(embedding: Embedding, rows: Rows) -> Embedding:
    """So that the furthest of `rows` scores above zero, on each component."""
    scores = (
        embedding.kernel.between(rows, embedding.landmarks) - embedding.centre
    ) @ embedding.coefficients
    return replace(embedding, coefficients=embedding.coefficients * signs(scores.T))


def _finished(fit: KernelPCAResult, count: int | None, present: Array) -> KernelPCAResult:
    """With `count` components, and NaN in the features that were left out."""
    axes, real = fit.embedding, int(np.count_nonzero(fit.values))
    spare = (count or max(real, 1)) - real
    coefficients = np.pad(axes.coefficients[:, :real], [(0, 0), (0, spare)])
    landmarks = np.where(present, axes.landmarks, np.nan)
    embedding = replace(axes, landmarks=landmarks, coefficients=coefficients)
    return replace(fit, embedding=embedding, values=np.pad(fit.values[:real], (0, spare)))


def _draw(
    block: Block, size: int, problem: KernelPCAProblem
) -> tuple[Sample, Sample | None, Survey]:
    """Rows at random; and the largest, which can dominate a kernel whose diagonal varies."""
    screened, heavy = screen(block), None
    x, index = screened.block.x, screened.block.index
    if problem.kind != "rbf":
        heavy = Sample.draw(x, index, screened.energy, size // 8, problem.seed + 1)
    return Sample.draw(x, index, np.ones(len(index)), size, problem.seed), heavy, screened.survey
