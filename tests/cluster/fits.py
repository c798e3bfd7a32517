"""A small fit of each method on lazy data, as a function that returns the numbers it learned."""

import dask.array as da
import numpy as np

import dfactor
from tests.planted import parts

X = parts(7000, 40, 4, noise=0.4)[0] + 0.01


def lazy(x=X):
    return da.from_array(x, (500, -1))


def numbers(model):
    return np.concatenate([np.ravel(v) for v in model.to_dataset().values() if v.dtype.kind == "f"])


FITS = {
    "pca": lambda **o: dfactor.PCA(3, solver="randomized", tol=1e-9).fit(lazy(), **o),
    "nmf": lambda **o: dfactor.NMF(3, tol=0, max_iter=4).fit(lazy(), **o),
    "nmf-mu": lambda **o: dfactor.NMF(3, solver="mu", tol=0, max_iter=20).fit(lazy(), **o),
}
