from functools import partial
from types import SimpleNamespace

import dask.array as da
import numpy as np
import xarray as xr
import zarr
from scipy.sparse.linalg import svds
from sklearn import decomposition

import dfactor
from benchmarks import floors, inputs, scores
from benchmarks.case import Case, Section
from benchmarks.targets import Accurate, Faster


def in_memory(data):
    return zarr.open_array(data)[:] if isinstance(data, str) else data


def lazy(data):
    if isinstance(data, str):
        return da.from_zarr(data)
    return da.from_array(data, (20_000, -1), asarray=False, meta=data[:0, :0])


def worst_error(name, k, data, model):
    def write(path):
        np.save(path, scores.exact_variances(in_memory(data), k))

    return scores.variance_error(model, np.load(inputs.made_once(f"{name}.npy", write)))


def four_passes(path):
    """X'(X Q) for 64 vectors, as often as any method needs it for three digits."""
    q = np.ones((zarr.open_array(path).shape[1], 64), "f4")
    floors.over_chunks(path, lambda x: [(x @ q).T @ x for _ in range(4)])


def scanpy(data, k):
    import anndata
    import scanpy as sc

    cells = anndata.AnnData(lazy(data))
    sc.pp.pca(cells, k, svd_solver="covariance_eigh")
    return SimpleNamespace(explained_variance_=cells.uns["pca"]["variance"])


def incremental(data, k):
    """A chunk at a time, as scikit-learn would be used out of core."""
    model, x = decomposition.IncrementalPCA(k), zarr.open_array(data)
    for start in range(0, x.shape[0], x.chunks[0]):
        model.partial_fit(x[start : start + x.chunks[0]])
    return model


def dask_ml(data, k):
    from dask_ml.decomposition import PCA

    return PCA(k, random_state=0).fit(lazy(data))


def xeofs(data, k):
    from xeofs.single import EOF

    x = lazy(data)
    coords = {"t": np.arange(x.shape[0]), "x": np.arange(x.shape[1])}
    model = EOF(k, random_state=0).fit(xr.DataArray(x, coords), "t")
    return SimpleNamespace(explained_variance_=model.explained_variance().values)


_NAMES = {dask_ml: "dask-ml", incremental: "IncrementalPCA"}


def case(name, title, load, speed, *peers, floor=None, k=50):
    contestants = {
        "dfactor": lambda data: dfactor.PCA(k).fit(data),
        "scikit-learn": lambda data: decomposition.PCA(k, random_state=0).fit(in_memory(data)),
        **{_NAMES.get(peer, peer.__name__): partial(peer, k=k) for peer in peers},
        **(floor or {}),
    }
    name, title = f"pca-{name}", f"PCA, {title}, k={k}"
    score = "worst variance error", partial(worst_error, name, k)
    return Case(name, title, load, contestants, *score, (speed, Accurate(1e-3)))


def truncated(k=100):
    def error(x, model):
        def write(path):
            np.save(path, np.sort(svds(x.astype(np.float64), k, tol=1e-6)[1])[::-1])

        exact = np.load(inputs.made_once(f"docstrings-svd-{k}.npy", write))
        return np.abs((model.singular_values_ / exact) ** 2 - 1).max()

    contestants = {
        "dfactor": dfactor.PCA(k, center=False).fit,
        "ARPACK": decomposition.TruncatedSVD(k, algorithm="arpack", random_state=0).fit,
    }
    title = f"Truncated SVD, real text, CSR 30,000 x 80,000, k={k}"
    targets = Faster(2), Accurate(1e-3)
    return Case(
        "pca-text", title, inputs.docstrings, contestants, "worst variance error", error, targets
    )


CASES = [
    case(
        "tall",
        "Zarr 500,000 x 500",
        partial(inputs.dense_store, 500_000, 500),
        Faster(2, ("scikit-learn", "scanpy")),
        *(scanpy, incremental, dask_ml, xeofs),
        floor={"floor: decode, and X'X": partial(floors.over_chunks, work=floors.square)},
    ),
    case(
        "square",
        "Zarr 24,000 x 10,000",
        partial(inputs.dense_store, 24_000, 10_000),
        Faster(3, ("scikit-learn",)),
        *(dask_ml, xeofs),
        floor={"floor: decode, and four passes": four_passes},
    ),
    case(
        "sparse",
        "CSR 200,000 x 2,000",
        partial(inputs.counts, 200_000, 2000, 400),
        Faster(5),
        scanpy,
    ),
    case("genes", "CSR 40,000 x 20,000", partial(inputs.counts, 40_000, 20_000, 1500), Faster(3)),
    case(
        "photos",
        "real photo patches, Zarr 300,000 x 588",
        inputs.photo_store,
        Faster(2),
        incremental,
        dask_ml,
    ),
    case(
        "blood",
        "real blood cells, CSR 13,999 x 14,053",
        lambda: inputs.blood_cells().log1p(),
        Faster(3),
    ),
    truncated(),
]
SECTIONS = [Section("PCA", CASES)]
