"""Eigenvalues and axes: their order, their signs, and how many to keep."""

import numpy as np
import scipy.linalg
from scipy.linalg.lapack import dpotrf, dsyevr, dsyevr_lwork, dtrtri
from scipy.special import gammaln

from dfactor.ops.arrays import Array, divide


def top_eigen(matrix: Array, count: int | None = None) -> tuple[Array, Array]:
    """The largest eigenvalues of a symmetric matrix, descending, with their vectors as rows."""
    size = len(matrix)
    if count is not None and 6 * count < size:
        # SciPy's eigh around this costs a third more on small matrices.
        values, vectors, n_found, _, failed = dsyevr(
            matrix.T, range="I", il=size - count + 1, iu=size, lwork=int(dsyevr_lwork(size)[0])
        )
        if n_found == count and not failed:  # LAPACK can return too few from equal values.
            return values[:count][::-1], vectors.T[::-1]
    values, vectors = np.linalg.eigh(matrix)
    return values[::-1][:count], vectors.T[::-1][:count]


def inverse_factor(matrix: Array, least: float) -> Array | None:
    """The inverse of the lower Cholesky factor, if it shows that each eigenvalue exceeds `least`.

    That takes a tenth of the time of finding them.
    """
    if not len(matrix):
        return None
    factor, failed = dpotrf(matrix, lower=True)
    inverse: Array = factor if failed else dtrtri(factor, lower=True)[0]
    return None if failed or not least * np.vdot(inverse, inverse) < 1 else inverse


def graded_eigen(matrix: Array) -> tuple[Array, Array]:
    """`top_eigen` of a Gram matrix whose diagonal spans many orders, keeping the small values.

    The singular values of a square root span only half as many.
    """
    norms = np.sqrt(np.maximum(np.diag(matrix), 0))
    values, vectors = np.linalg.eigh(divide(divide(matrix, norms), norms[:, None]))
    root = np.sqrt(np.maximum(values, 0))[:, None] * vectors.T * norms
    _, singular, axes = scipy.linalg.svd(root, lapack_driver="gesvd")
    return singular**2, axes


def signs(axes: Array) -> Array:
    """The sign for each row that makes its largest loading positive.

    Of loadings that rounding could put in either order, the first decides.
    """
    size = np.abs(axes)
    largest = (size >= size.max(axis=1, keepdims=True) * (1 - 1e-5)).argmax(axis=1)
    return np.where(axes[np.arange(len(axes)), largest] < 0, -1.0, 1.0)


def orthonormal_in_order(axes: Array) -> Array:
    """Each row without what the earlier ones span, at unit length and with its usual sign.

    The error of an axis that comes from its scores lies mostly along the axes of more variance,
    where it would swamp its own scores. Zero rows stay zero.
    """
    gram = axes @ axes.T
    norms = np.sqrt(gram.diagonal())
    cosines = divide(divide(gram, norms), norms[:, None])
    np.fill_diagonal(cosines, 1)
    inverse = inverse_factor(cosines, 1e-12)
    out = divide(np.eye(len(axes)) if inverse is None else inverse, norms) @ axes
    out *= np.array([signs(row[None]) for row in out])
    return np.asarray(out)


def count_for_share(values: Array, share: float) -> int:
    """The fewest leading values that add up to more than `share`, or all of them."""
    return min(int(np.searchsorted(np.cumsum(values), share, "right")) + 1, len(values))


def minka_rank(variances: Array, n: int) -> int:
    """The rank with the most evidence under probabilistic PCA (Minka, 2000, equation 30)."""
    p, rank = len(variances), int(np.count_nonzero(variances))
    if rank < p or p == 1:  # No noise is left beyond the rank.
        return max(rank, 1)
    values = variances / variances[0]
    logs, k = np.log(values), np.arange(1, p)
    noise = np.cumsum(values[::-1])[::-1][1:] / (p - k)
    parameters = p * k - k * (k + 1) / 2
    prior = np.cumsum(gammaln((p - k + 1) / 2) - (p - k + 1) / 2 * np.log(np.pi) - np.log(2))

    def log_gap(a: Array, b: Array) -> Array:
        return np.asarray(np.log(np.maximum(a - b, 1e-300)))

    # The Hessian has a factor n (1/v_j - 1/v_i) (l_i - l_j) for each kept i and each j > i,
    # where v is l for a kept component and the noise for the others.
    gaps = np.cumsum([log_gap(values[i], values[i + 1 :]).sum() for i in k - 1])
    kept = np.cumsum([log_gap(1 / values[j], 1 / values[:j]).sum() for j in k - 1])
    dropped = np.array([(p - r) * log_gap(1 / noise[r - 1], 1 / values[:r]).sum() for r in k])
    hessian = gaps + kept + dropped + parameters * np.log(n)
    likelihood = -n / 2 * (np.cumsum(logs)[:-1] + (p - k) * np.log(noise))
    volume = (parameters + k) / 2 * np.log(2 * np.pi) - hessian / 2 - k / 2 * np.log(n)
    return int((prior + likelihood + volume).argmax()) + 1
