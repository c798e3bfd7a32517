"""Kernel PCA, LDA and ICA against scikit-learn, and at ten times the size under a memory limit."""

from functools import partial
from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
import zarr
from scipy.spatial.distance import pdist
from sklearn import decomposition, discriminant_analysis, kernel_approximation, pipeline

import dfactor
from benchmarks import inputs, scores
from benchmarks.case import Case, Section
from benchmarks.targets import Accurate, Faster, Under

CLASSES, SOURCES, CHANNELS = 10, 32, 64
CODE_MEGABYTES = 45


def stored(name, rows, columns, make):
    """A lazy view of a store whose every chunk is ``make(its number, its height)``."""
    height = min(rows, 1_000_000 // columns)

    def write(path):
        shape, chunks = (rows, columns), (height, columns)
        array = zarr.create_array(path, shape=shape, chunks=chunks, dtype="f4", overwrite=True)
        for block, start in enumerate(range(0, rows, height)):
            array[start : start + height] = make(block, min(height, rows - start))

    return da.from_zarr(str(inputs.made_once(f"{name}-{rows}x{columns}.zarr", write)))


def kernel_input(rows):
    """The peer cannot choose gamma, so both are given the median heuristic's."""
    x = stored("kernel", rows, 50, partial(inputs.dense_rows, columns=50))
    gamma = 1 / np.median(pdist(x[:1000].compute(), "sqeuclidean"))
    return SimpleNamespace(x=x, gamma=float(gamma))


def class_input(rows, columns=500):
    """Chunks hold a whole number of rounds of the classes."""
    means = np.random.default_rng(inputs.SEED).normal(0, 0.02, (CLASSES, columns))

    def make(block, height):
        return inputs.dense_rows(block, height, columns) + means[np.arange(height) % CLASSES]

    x = stored("classes", rows, columns, make)
    return SimpleNamespace(x=x, y=np.arange(rows) % CLASSES, held_out=make(10**6, 20_000))


def source_input(rows):
    mixing = np.random.default_rng(inputs.SEED).standard_normal((CHANNELS, SOURCES))

    def make(block, height):
        rng = np.random.default_rng([inputs.SEED, 1, block])
        return rng.laplace(size=(height, SOURCES)) @ mixing.T + rng.normal(
            0, 0.1, (height, CHANNELS)
        )

    return SimpleNamespace(x=stored("sources", rows, CHANNELS, make), mixing=mixing)


def in_memory(load, rows):
    data = load(rows)
    data.x = data.x.compute()
    return data


def kernel_pca(data):
    return dfactor.KernelPCA(10, gamma=data.gamma).fit(data.x)


def nystroem(data):
    features = kernel_approximation.Nystroem(gamma=data.gamma, n_components=1000, random_state=0)
    return pipeline.make_pipeline(features, decomposition.PCA(10, random_state=0)).fit(data.x)


def lda(data):
    return dfactor.LinearDiscriminantAnalysis().fit(data.x, data.y)


def peer_lda(data, solver):
    return discriminant_analysis.LinearDiscriminantAnalysis(solver).fit(data.x, data.y)


def ica(data):
    return dfactor.ICA(SOURCES).fit(data.x)


def fastica(data):
    return decomposition.FastICA(SOURCES, random_state=0).fit(data.x)


def picard(data):
    from picard import picard

    whitening, rotation, _ = picard(data.x.T, n_components=SOURCES, random_state=0)
    return SimpleNamespace(components_=rotation @ whitening)


def variance_missed(data, model):
    return scores.variance_missed(np.asarray(data.x[-5000:]), model, data.gamma)


def error_rate(data, model):
    return np.mean(model.predict(data.held_out) != np.arange(len(data.held_out)) % CLASSES)


def amari_distance(data, model):
    return scores.amari_distance(model, data.mixing)


def limited(fit, limit, data):
    with dask.config.set({"dfactor.memory-limit": f"{limit}MB"}):
        return fit(data)


def cases(name, title, load, rows, fit, peers, metric, score, times, limit):
    """In memory against the peers, and from a store of ten times as many rows."""
    return [
        Case(
            name,
            title.format(f"{rows:,}"),
            partial(in_memory, load, rows),
            {"dfactor": fit, **peers},
            metric,
            score,
            (Faster(times), Accurate(1.0005, next(iter(peers)))),
        ),
        Case(
            f"{name}-store",
            title.format(f"Zarr {10 * rows:,}") + f", under a limit of {limit} MB",
            partial(load, 10 * rows),
            {"dfactor": partial(limited, fit, limit)},
            metric,
            score,
            (Under(megabytes=limit + CODE_MEGABYTES),),
        ),
    ]


CASES = [
    *cases(
        "kernel-pca",
        "Kernel PCA, {} x 50, 1,000 landmarks, k=10",
        *(kernel_input, 200_000, kernel_pca, {"scikit-learn Nystroem + PCA": nystroem}),
        *("variance missed", variance_missed, 5, 200),
    ),
    *cases(
        "lda",
        "LDA, {} x 500, 10 classes",
        *(class_input, 100_000, lda),
        {f"scikit-learn {own}": partial(peer_lda, solver=own) for own in ("eigen", "svd")},
        *("held-out error rate", error_rate, 4, 200),
    ),
    *cases(
        "ica",
        "ICA, {} x 64, 32 Laplace sources",
        *(source_input, 500_000, ica, {"scikit-learn FastICA": fastica, "Picard": picard}),
        *("Amari distance", amari_distance, 3, 128),
    ),
]
SECTIONS = [Section("Kernel PCA, LDA and ICA", CASES)]
