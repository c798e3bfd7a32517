"""Counts of cells: planted, and real."""

from functools import cache

import anndata
import numpy as np
import scanpy as sc
import xarray as xr


def counts(n, p, k=4, depth=600, seed=0):
    """Poisson reads of cells that mix `k` programs, with their usages and the programs."""
    rng = np.random.default_rng(seed)
    h = rng.gamma(0.5, size=(k, p)) * rng.lognormal(sigma=0.5, size=p)
    h /= h.sum(axis=1, keepdims=True)
    w = rng.dirichlet(np.full(k, 0.3), n) * depth * rng.lognormal(sigma=0.3, size=(n, 1))
    return rng.poisson(w @ h).astype(float), w, h


def labelled(x):
    coords = {
        "cell": [f"c{i}" for i in range(len(x))],
        "gene": [f"g{j}" for j in range(x.shape[1])],
        "symbol": ("gene", [f"S{j}" for j in range(x.shape[1])]),
        "batch": ("cell", np.array(["a", "b", "c"])[np.arange(len(x)) % 3]),
    }
    return xr.DataArray(x, coords, ("cell", "gene"), "counts")


@cache
def real_counts():
    """700 blood cells x 765 genes (Zheng et al., 2017), with scanpy's normalisation undone."""
    cells = sc.datasets.pbmc68k_reduced()
    x = cells.raw.X.expm1().multiply(cells.obs.n_counts.to_numpy()[:, None] / 1e4).rint().tocsr()
    return anndata.AnnData(x.astype("f4"), cells.obs[["bulk_labels"]], cells.var[[]])
