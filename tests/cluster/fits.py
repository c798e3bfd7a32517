"""A small fit of each method on lazy data."""

from functools import cache

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import xarray as xr

import dfactor
from tests.forecast.city import city
from tests.planted import parts

X = parts(7000, 40, 4, noise=0.4)[0] + 0.01
CLASSES = np.array(["a", "b", "c"])[X[:, :3].argmax(axis=1)]
FEW = {"tol": 0, "max_iter": 18}


def lazy(x=X):
    return da.from_array(x, (500, -1))


def holed():
    return lazy(np.where(np.random.default_rng(0).random((1500, 40)) < 0.1, np.nan, X[:1500]))


def labelled(x=X):
    return xr.DataArray(lazy(x), dims=("sample", "feature"))


@cache
def release(*ids):
    codes = np.indices((60, 8, 5) if len(ids) == 3 else (60, 40)).reshape(len(ids), -1)
    frame = pd.DataFrame(dict(zip(ids, codes, strict=True)) | {"value": X[:60].ravel()})
    return dfactor.uncouple(frame, 5, column=ids[1:], random_state=0)


def tables(*ids):
    return [dd.from_pandas(table, npartitions=3) for table in release(*ids)]


def flows():
    return xr.DataArray(city(), dims=("time", "place")).chunk(time=100)


def numbers(model):
    """All that the model learned, in one array."""
    arrays = (own for own in model.to_dataset().values() if own.dtype.kind == "f")
    return np.concatenate([np.ravel(own) for own in arrays])


FITS = {
    "pca": lambda **o: dfactor.PCA(3, solver="randomized", tol=1e-9).fit(lazy(), **o),
    "pca-gaps": lambda **o: dfactor.PCA(3).fit(holed(), **o),
    "pca-preprocessed": lambda **o: dfactor.PCA(
        3, preprocess=dfactor.Preprocess(n_top_features=20)
    ).fit(labelled(), **o),
    "nmf": lambda **o: dfactor.NMF(3, tol=0, max_iter=4).fit(lazy(), **o),
    "nmf-mu": lambda **o: dfactor.NMF(3, solver="mu", tol=0, max_iter=20).fit(lazy(), **o),
    "nmf-kl": lambda **o: dfactor.NMF(3, loss="kullback-leibler", **FEW).fit(lazy(), **o),
    "nmf-gaps": lambda **o: dfactor.NMF(3, ridge=1.0, **FEW).fit(holed(), **o),
    "ntf": lambda **o: dfactor.NTF(3, tol=0, max_iter=4).fit(lazy().reshape(-1, 8, 5), **o),
    "kernel_pca": lambda **o: dfactor.KernelPCA(3, n_landmarks=30).fit(lazy(), **o),
    "lda": lambda **o: dfactor.LinearDiscriminantAnalysis().fit(lazy(), CLASSES, **o),
    "qda": lambda **o: dfactor.QuadraticDiscriminantAnalysis().fit(lazy(), CLASSES, **o),
    "ica": lambda **o: dfactor.ICA(3).fit(lazy(np.tile(X[:, :8], (3, 1))), **o),
    "non_negative_pca": lambda **o: dfactor.NonNegativePCA(3).fit(lazy(), **o),
    "consensus_nmf": lambda **o: dfactor.ConsensusNMF(3, n_init=3).fit(lazy(), **o),
    "joint_nmf": lambda **o: dfactor.JointNMF(3).fit({"a": lazy(X[:, :9]), "b": lazy()}, **o),
    "nmf_regressor": lambda **o: dfactor.NMFRegressor(2, objective="joint", **FEW).fit(
        lazy(X[:, :9]), lazy(X[:, 9:]), **o
    ),
    "flow_forecaster": lambda **o: dfactor.FlowForecaster(2, 2).fit(flows(), **o),
    "uncoupled_nmf": lambda **o: dfactor.UncoupledNMF(2, alpha=1.0, **FEW).fit(
        *tables("row", "column"), **o
    ),
    "uncoupled_ntf": lambda **o: dfactor.UncoupledNTF(2, alpha=1.0, tol=0, max_iter=9).fit(
        *tables("row", "column", "day"), **o
    ),
}
RESTARTED = ["nmf", "nmf-mu", "nmf-gaps", "ica", "uncoupled_nmf"]
"""One for each thing that workers hold: blocks, states, derived and shuffled blocks."""
