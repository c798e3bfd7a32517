"""Each method beside its scikit-learn peer, with data that suits it, in any size and type."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from scipy.spatial.distance import pdist
from sklearn import (
    cross_decomposition,
    decomposition,
    discriminant_analysis,
    kernel_approximation,
    pipeline,
)

import dfactor
from benchmarks import inputs, scores

KL = "kullback-leibler"


@dataclass(frozen=True)
class Method:
    name: str
    title: str
    data: Callable
    """Of the rows, the columns and the rank: `x`, maybe `y`, and whatever `score` needs."""
    ours: Callable
    """Of the rank and the data: an estimator. So is `peer`."""
    peer: Callable | None
    metric: str
    score: Callable
    applies: str = "transform"
    cost: int = 1
    """How many times fewer rows it gets, so that its peer ends in seconds."""

    def load(self, rows, columns, k, dtype="f4"):
        data = self.data(rows, columns, k)
        data.k = k
        if np.dtype(dtype).kind == "i":
            data.x = np.round(data.x * 100)
        data.x = data.x.astype(dtype)
        return data

    def fit(self, make, data, x=None):
        arguments = [data.x if x is None else x, *([data.y] if hasattr(data, "y") else [])]
        return make(data.k, data).fit(*arguments)


def parts(rows, columns, _):
    return SimpleNamespace(x=inputs.dense_rows(0, rows, columns))


def positive(rows, columns, _):
    return SimpleNamespace(x=inputs.dense_rows(0, rows, columns) + 0.02)


def classes(rows, columns, k):
    y = np.arange(rows) % (k + 1)
    means = np.random.default_rng(inputs.SEED).gamma(0.5, 0.1, (k + 1, columns))
    return SimpleNamespace(x=inputs.dense_rows(0, rows, columns) + means[y], y=y)


def sources(rows, columns, k):
    rng = np.random.default_rng(inputs.SEED)
    mixing = rng.standard_normal((columns, k))
    x = rng.laplace(size=(rows, k)) @ mixing.T + rng.standard_normal((rows, columns), "f4") / 10
    return SimpleNamespace(x=x, mixing=mixing)


def pairs(rows, columns, _):
    x, y = np.hsplit(inputs.dense_rows(0, rows, 2 * columns), 2)
    return SimpleNamespace(x=x, y=y.copy())


def holed(rows, columns, _):
    truth = inputs.dense_rows(0, rows, columns)
    gaps = np.random.default_rng(inputs.SEED).random(truth.shape) < 0.3
    return SimpleNamespace(x=np.where(gaps, np.nan, truth), truth=truth, gaps=gaps)


def gamma(data):
    """The peer cannot choose it, so both are given the median heuristic's."""
    if not hasattr(data, "gamma"):
        data.gamma = float(1 / np.median(pdist(data.x[:300], "sqeuclidean")))
    return data.gamma


def peer_kernel_pca(k, data):
    if len(data.x) <= 1000:
        return decomposition.KernelPCA(k, kernel="rbf", gamma=gamma(data), random_state=0)
    features = kernel_approximation.Nystroem(gamma=gamma(data), n_components=1000, random_state=0)
    return pipeline.make_pipeline(features, decomposition.PCA(k, random_state=0))


def variance_error(data, model):
    if not hasattr(data, "exact"):
        data.exact = scores.exact_variances(data.x, data.k)
    return scores.variance_error(model, data.exact)


def error_in_gaps(data, model):
    return scores.relative_error(np.asarray(model.impute(data.x))[data.gaps], data.truth[data.gaps])


def factor_error(data, model):
    return scores.factor_error(data.x, model)


def error_rate(data, model):
    return np.mean(np.asarray(model.predict(data.x[:5000])) != data.y[:5000])


def divergence(name, title, loss, cost):
    return Method(
        *(name, title, positive),
        lambda k, _: dfactor.NMF(k, loss=loss),
        lambda k, _: decomposition.NMF(k, beta_loss=loss, solver="mu", random_state=0),
        *("divergence", lambda _, model: model.reconstruction_err_),
        cost=cost,
    )


_ALL = [
    Method(
        *("pca", "PCA", parts),
        lambda k, _: dfactor.PCA(k),
        lambda k, _: decomposition.PCA(k, random_state=0),
        *("variance error", variance_error),
    ),
    Method(
        *("nmf", "NMF", parts),
        lambda k, _: dfactor.NMF(k),
        lambda k, _: decomposition.NMF(k, random_state=0),
        *("error", factor_error),
        cost=3,
    ),
    divergence("kl", "KL NMF", KL, 10),
    divergence("is", "Itakura-Saito NMF", "itakura-saito", 20),
    Method(
        *("kernel-pca", "Kernel PCA", parts),
        lambda k, data: dfactor.KernelPCA(k, gamma=gamma(data)),
        peer_kernel_pca,
        "variance missed",
        lambda data, model: scores.variance_missed(data.x[-2000:], model, gamma(data)),
        cost=3,
    ),
    Method(
        *("lda", "LDA", classes),
        lambda *_: dfactor.LinearDiscriminantAnalysis(),
        lambda *_: discriminant_analysis.LinearDiscriminantAnalysis("eigen"),
        *("error rate", error_rate, "predict"),
    ),
    Method(
        *("qda", "QDA", classes),
        lambda *_: dfactor.QuadraticDiscriminantAnalysis(),
        lambda *_: discriminant_analysis.QuadraticDiscriminantAnalysis(solver="eigen"),
        *("error rate", error_rate, "predict"),
        cost=2,
    ),
    Method(
        *("ica", "ICA", sources),
        lambda k, _: dfactor.ICA(k),
        lambda k, _: decomposition.FastICA(k, whiten_solver="eigh", random_state=0),
        *("Amari distance", lambda data, model: scores.amari_distance(model, data.mixing)),
    ),
    Method(
        *("regression", "NMF regression", pairs),
        lambda k, _: dfactor.NMFRegressor(k),
        lambda k, _: cross_decomposition.PLSRegression(k, scale=False),
        "error",
        lambda data, model: scores.relative_error(model.predict(data.x[:5000]), data.y[:5000]),
        "predict",
        cost=2,
    ),
    Method(
        *("non-negative-pca", "Non-negative PCA", parts),
        *(lambda k, _: dfactor.NonNegativePCA(k), None),
        *("variance missed", lambda _, model: 1 - float(model.explained_variance_ratio_.sum())),
    ),
    Method(
        *("consensus", "Consensus NMF", parts),
        *(lambda k, _: dfactor.ConsensusNMF(k), None, "error", factor_error),
        cost=3,
    ),
    Method(
        *("pca-gaps", "PCA, 30% gaps", holed),
        *(lambda k, _: dfactor.PCA(k), None, "error in the gaps", error_in_gaps, "impute"),
        cost=3,
    ),
    Method(
        *("nmf-gaps", "NMF, 30% gaps", holed),
        *(lambda k, _: dfactor.NMF(k), None, "error in the gaps", error_in_gaps, "impute"),
        cost=3,
    ),
]
METHODS = {method.name: method for method in _ALL}
