from functools import partial
from types import SimpleNamespace

import dask.array as da
import numpy as np
import scipy.sparse as sp
import scipy.sparse.linalg
import xarray as xr
import zarr
from sklearn import decomposition

import dfactor
from benchmarks import inputs
from benchmarks.case import Case


def in_memory(data):
    return zarr.open_array(data)[:] if isinstance(data, str) else data


def lazy(data):
    if isinstance(data, str):
        return da.from_zarr(data)
    return da.from_array(data, (20_000, -1), asarray=False, meta=data[:0, :0])


def exact_variances(data, k):
    """By ARPACK in float64, on the data centred implicitly."""
    x = in_memory(data).astype(np.float64)
    (n, p), mean = x.shape, np.asarray(x.mean(axis=0)).ravel()
    gram = None if sp.issparse(x) else x.T @ x

    def product(v):
        return (x.T @ (x @ v) if gram is None else gram @ v) - n * mean * (mean @ v)

    operator = scipy.sparse.linalg.LinearOperator((p, p), product, dtype=np.float64)
    return np.sort(scipy.sparse.linalg.eigsh(operator, k, tol=1e-9)[0])[::-1] / (n - 1)


def worst_error(name, k, data, model):
    path = inputs.made_once(f"{name}.npy", lambda path: np.save(path, exact_variances(data, k)))
    return np.abs(np.asarray(model.explained_variance_) / np.load(path) - 1).max()


def scanpy(data, k):
    import anndata
    import scanpy as sc

    cells = anndata.AnnData(lazy(data))
    sc.pp.pca(cells, k, svd_solver="covariance_eigh")
    return SimpleNamespace(explained_variance_=cells.uns["pca"]["variance"])


def dask_ml(data, k):
    from dask_ml.decomposition import PCA

    return PCA(k, random_state=0).fit(lazy(data))


def xeofs(data, k):
    from xeofs.single import EOF

    x = lazy(data)
    coords = {"t": np.arange(x.shape[0]), "x": np.arange(x.shape[1])}
    model = EOF(k, random_state=0).fit(xr.DataArray(x, coords), "t")
    return SimpleNamespace(explained_variance_=model.explained_variance().values)


def case(name, title, load, k, target, *peers):
    contestants = {
        "dfactor": lambda data: dfactor.PCA(k).fit(data),
        "scikit-learn": lambda data: decomposition.PCA(k, random_state=0).fit(in_memory(data)),
        **{peer.__name__.replace("_", "-"): partial(peer, k=k) for peer in peers},
    }
    score = partial(worst_error, f"pca-{name}", k)
    title = f"PCA, {title}, k={k}"
    return Case(f"pca-{name}", title, load, contestants, "worst variance error", score, target)


CASES = [
    case(
        "tall",
        "Zarr 500,000 x 500",
        partial(inputs.dense_store, 500_000, 500),
        50,
        "2x",
        *(scanpy, dask_ml, xeofs),
    ),
    case(
        "square",
        "Zarr 24,000 x 10,000",
        partial(inputs.dense_store, 24_000, 10_000),
        50,
        "3x scikit-learn",
        *(dask_ml, xeofs),
    ),
    case(
        "sparse",
        "CSR 200,000 x 2,000",
        partial(inputs.counts, 200_000, 2000, 400),
        50,
        "5x",
        scanpy,
    ),
    case("genes", "CSR 40,000 x 20,000", partial(inputs.counts, 40_000, 20_000, 1500), 50, "3x"),
    case("small", "dense 1,000 x 50", partial(inputs.dense, 1000, 50), 5, "no slower"),
]
