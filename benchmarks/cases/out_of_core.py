"""A store ten times the memory limit. No peer can fit it, so the floor is a plain read."""

from functools import partial
from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np

import dfactor
from benchmarks import inputs
from benchmarks.case import Case


def limited(model, path):
    with dask.config.set({"dfactor.memory-limit": "500MB"}):
        return model.fit(path)


def read(path):
    da.from_zarr(path).sum().compute()
    return SimpleNamespace(n_passes_=1)


def relative_error(path, model):
    """On the last 20,000 rows."""
    if not hasattr(model, "transform"):
        return np.nan
    x = da.from_zarr(path)[-20_000:].compute()
    return np.linalg.norm(x - model.inverse_transform(model.transform(x))) / np.linalg.norm(x)


CASES = [
    Case(
        "store-5gb",
        "A 5 GB Zarr store, 2,500,000 x 500, under a limit of 500 MB",
        partial(inputs.dense_store, 2_500_000, 500),
        {
            "dfactor PCA, k=50": partial(limited, dfactor.PCA(50)),
            "dfactor NMF, k=20": partial(limited, dfactor.NMF(20)),
            "one read with Dask": read,
        },
        "relative error",
        relative_error,
        "a peak under 500 MB",
    )
]
