"""Inputs that are no dense matrix, through each interface: sparse, tensors, tables and flows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import SimpleNamespace

import dask.dataframe as dd
import numpy as np
import pandas as pd
import xarray as xr
from sklearn.base import clone

import dfactor
from benchmarks import inputs
from benchmarks.case import Section
from benchmarks.cases import forecasting, interfaces, uncoupled
from benchmarks.cases.files import library
from benchmarks.methods import KL
from benchmarks.places import CLUSTER, shell

CELLS, GENES = inputs.about(60_000, 1000), inputs.about(2500)
TENSOR = inputs.about(6000), inputs.about(120), inputs.about(50)
ROWS, USERS, PLACES = inputs.about(80_000), inputs.about(10_000), inputs.about(400)
TABLES = ("index", "comparisons", "values")
INTERFACES = {
    "in memory": lambda data: data.whole,
    "lazy": lambda data: data.form.open(data.path),
    "a path": lambda data: data.path,
    CLUSTER: lambda data: data.path,
}


@dataclass(frozen=True, eq=False)
class Form:
    title: str
    store: Callable
    """Returns the path."""
    read: Callable
    """All of that path, with its usual library."""
    open: Callable = dfactor.open
    options: dict = field(default_factory=dict)


def written(name, write):
    return lambda: str(inputs.made_once(f"interfaces-{name}", write))


def cells():
    import anndata

    return anndata.AnnData(inputs.counts(CELLS, GENES, 400))


def write_tables(path):
    first, second = np.hsplit(inputs.dense_rows(0, ROWS, 400), [300])
    tables = xr.Dataset({"a": (("t", "x"), first), "b": (("t", "y"), 100 * second)})
    tables.chunk(t=10_000).to_zarr(path, mode="w")


def write_ratings(path):
    rng, (w, h) = np.random.default_rng(inputs.SEED), uncoupled.truth(USERS)
    user, film = (rng.integers(0, len(own), 50 * USERS) for own in (w, h))
    stars = np.round(2 * (w[user] * h[film]).sum(axis=1))
    pd.DataFrame({"user": user, "film": film, "stars": stars}).to_parquet(path)


def open_release(path):
    return tuple(xr.open_zarr(path, group=name, consolidated=False) for name in TABLES)


def read_release(path):
    return tuple(table.to_dataframe() for table in open_release(path))


read_dataset = partial(xr.load_dataset, engine="zarr")
read_array = partial(xr.load_dataarray, engine="zarr")
SPARSE = f"CSR {CELLS:,} x {GENES:,}"
ZARR = Form(
    f"{SPARSE} in AnnData Zarr",
    written("cells.zarr", lambda path: cells().write_zarr(path)),
    library("anndata", "read_zarr"),
)
H5AD = Form(
    f"{SPARSE} in h5ad",
    written("cells.h5ad", lambda path: cells().write_h5ad(path)),
    library("anndata", "read_h5ad"),
)
CUBE = Form(
    " x ".join(f"{size:,}" for size in TENSOR),
    lambda: interfaces.stored("tensor", inputs.tensor(TENSOR, 12), ("t", "y", "x")),
    read_array,
)
JOINT = Form(f"two tables of {ROWS:,} rows", written("tables.zarr", write_tables), read_dataset)
FLOWS = Form(f"a year x {PLACES} locations", partial(forecasting.store, PLACES), read_array)
RATINGS = Form(
    f"{50 * USERS:,} ratings in Parquet",
    *(written("ratings.parquet", write_ratings), pd.read_parquet, dd.read_parquet),
    {"ids": "user,film", "value": "stars"},
)
RELEASE = Form(
    f"{50 * USERS:,} cells", partial(uncoupled.release, USERS), read_release, open_release
)


def fit(data, x):
    return clone(data.model).fit(*(x if isinstance(x, tuple) else [x]), **data.options)


@lru_cache(1)
def load(form, model):
    path = form.store()
    data = SimpleNamespace(form=form, path=path, whole=form.read(path), model=model)
    data.options = form.options
    return interfaces.with_model(data, fit(data, data.whole))


def transform(data, x):
    return np.asarray(data.model.transform(x))


def predict(data, x):
    return np.asarray(data.model.predict(x[0] if isinstance(x, tuple) else f"{x}/index"))


def predict_by_command(data):
    shell("predict", data.saved, f"{data.path}/index", "OUTPUT")


OPERATIONS = {
    "fit": (fit, interfaces.fit_by_command),
    "transform": (transform, interfaces.transform_by_command),
    "predict": (predict, predict_by_command),
}
CASES = [
    interfaces.through_interfaces(
        *(f"form-{name}-{operation}", f"{title}, {form.title}: {operation}"),
        *(partial(load, form, model), INTERFACES, lambda data: data.form.read(data.path)),
        *OPERATIONS[operation],
    )
    for name, title, form, model, *others in [
        ("sparse-pca", "PCA", ZARR, dfactor.PCA(12), "transform"),
        ("sparse-nmf", "NMF", ZARR, dfactor.NMF(12), "transform"),
        ("sparse-kl", "KL NMF", ZARR, dfactor.NMF(12, loss=KL), "transform"),
        ("h5ad-nmf", "NMF", H5AD, dfactor.NMF(12), "transform"),
        ("ntf", "NTF", CUBE, dfactor.NTF(12), "transform"),
        ("joint", "Joint NMF", JOINT, dfactor.JointNMF(12), "transform"),
        ("ratings", "NMF", RATINGS, dfactor.NMF(12), "transform"),
        ("uncoupled", "Uncoupled NMF", RELEASE, dfactor.UncoupledNMF(12), "predict"),
        ("flows", "Forecaster", FLOWS, dfactor.FlowForecaster(24)),
    ]
    for operation in ("fit", *others)
]
SECTIONS = [
    Section(
        "Interfaces to other inputs",
        CASES,
        "The same target. Data in memory is an AnnData, or of xarray or pandas, and reading is "
        "that library's.",
        brief=True,
    )
]
