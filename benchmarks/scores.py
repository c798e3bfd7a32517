"""How answers are judged, alike for every library. Lower is better."""

import numpy as np
import scipy.sparse as sp
import scipy.sparse.linalg
from sklearn.metrics.pairwise import rbf_kernel

from benchmarks.inputs import outer_sum
from dfactor.ops import nnls


def exact_variances(x, k):
    """In float64: by LAPACK, or by ARPACK on data that is large and centred implicitly."""
    x = x.astype(np.float64)
    (n, p), mean = x.shape, np.asarray(x.mean(axis=0)).ravel()
    if p <= 2000:
        gram = x.T @ x
        gram = gram.toarray() if sp.issparse(gram) else gram
        return np.linalg.eigvalsh(gram - n * np.outer(mean, mean))[::-1][:k] / (n - 1)
    gram = None if sp.issparse(x) or n < p else x.T @ x

    def product(v):
        return (x.T @ (x @ v) if gram is None else gram @ v) - n * mean * (mean @ v)

    operator = scipy.sparse.linalg.LinearOperator((p, p), product, dtype=np.float64)
    return np.sort(scipy.sparse.linalg.eigsh(operator, k, tol=1e-9)[0])[::-1] / (n - 1)


def variance_error(model, exact):
    return np.abs(np.asarray(model.explained_variance_) / exact - 1).max()


def factor_error(x, model):
    """Of the model's components with the best non-negative scores for them."""
    x, h = x.astype(np.float64), np.asarray(model.components_, np.float64)
    cross, gram = np.asarray(x @ h.T), h @ h.T
    w = nnls.exact(gram, cross)
    energy = (x.data**2).sum() if sp.issparse(x) else np.vdot(x, x)
    return np.sqrt(1 - np.vdot(w, 2 * cross - w @ gram) / energy)


def relative_error(estimate, truth):
    truth = np.asarray(truth, np.float64)
    return np.linalg.norm(np.asarray(estimate) - truth) / np.linalg.norm(truth)


def round_trip_error(x, model):
    return relative_error(model.inverse_transform(model.transform(x)), x)


def variance_missed(x, model, gamma):
    """The share of the variance in the RBF kernel's feature space that the scores of `x` lack.

    Each score is a projection on a unit vector of that space, so more variance is better.
    """
    total = 1 - rbf_kernel(x, gamma=gamma).mean(dtype=np.float64)
    return 1 - np.asarray(model.transform(x)).var(axis=0, dtype=np.float64).sum() / total


def amari_distance(model, mixing):
    """0 for a scaled permutation, and at most 1."""
    gains = np.abs(np.asarray(model.components_) @ mixing)
    excess = sum((gains.sum(axis) / gains.max(axis) - 1).sum() for axis in (0, 1))
    return excess / (2 * len(gains) * (len(gains) - 1))


def tensor_error(x, model):
    weights, factors = (model.weights_, model.factors_) if hasattr(model, "factors_") else model
    return relative_error(outer_sum(np.asarray(weights, "f8"), list(map(np.asarray, factors))), x)
