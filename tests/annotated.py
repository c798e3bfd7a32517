"""A small AnnData, and the ways in which it is stored."""

import warnings

import numpy as np
import pandas as pd
import scipy.sparse as sp
import zarr

LAYOUTS = {"csr": sp.csr_matrix, "csc": sp.csc_matrix, "dense": np.array}
STORES = ("h5ad", "zarr2", "zarr3")

_rng = np.random.default_rng(0)
COUNTS = _rng.poisson(_rng.gamma(0.5, 1, (240, 3)) @ _rng.gamma(0.7, 1, (3, 40))).astype("f4")


def cells(layout="csr"):
    import anndata as ad

    n, p = COUNTS.shape
    obs = {
        "cell_type": pd.Categorical(np.resize(["B", "T", "=1+1"], n)),
        "donor": pd.array([None, *range(1, n)], "Int64"),
        "total": COUNTS.sum(1),
    }
    var = {"mito": np.arange(p) < 3, "total": COUNTS.sum(0), "mean": COUNTS.mean(0)}
    adata = ad.AnnData(
        LAYOUTS[layout](COUNTS),
        pd.DataFrame(obs, [f"cell{i}" for i in range(n)]),
        pd.DataFrame(var, [f"gene{j}" for j in range(p)]),
        uns={"note": "kept"},
        obsm={"X_umap": COUNTS[:, :2].copy()},
        layers={"doubled": LAYOUTS[layout](2 * COUNTS)},
    )
    adata.raw = adata[:, :7].copy()
    return adata


def write(adata, folder, store):
    """Zarr is consolidated, as ``write_zarr`` leaves it."""
    import anndata as ad

    path = folder / ("cells.h5ad" if store == "h5ad" else f"cells{store[-1]}.zarr")
    with warnings.catch_warnings(action="ignore"):
        if store == "h5ad":
            adata.write_h5ad(path)
        else:
            ad.io.write_elem(
                zarr.open_group(path, mode="w", zarr_format=int(store[-1])), "/", adata
            )
            zarr.consolidate_metadata(path)
    return path


def read(path):
    import anndata as ad

    return ad.read_zarr(path) if path.is_dir() else ad.read_h5ad(path)


def dense(x):
    x = x.compute() if hasattr(x, "compute") else x
    return x.toarray() if sp.issparse(x) else np.asarray(x)
