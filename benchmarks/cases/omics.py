"""The single-cell workflow, from raw counts in an AnnData store."""

from functools import partial
from types import SimpleNamespace

import dask
import numpy as np
import pandas as pd
import scipy.sparse as sp
import zarr
from sklearn import decomposition

import dfactor
from benchmarks import inputs
from benchmarks.case import Case, Section
from benchmarks.scores import factor_error, variance_error
from benchmarks.targets import Accurate, Faster, Under

RESTARTS = 20


def atlas(cells, genes, depth=1500, rank=40, height=5000):
    """Like `inputs.count_rows`, but drawn read by read: a dense block would take far longer."""

    def write(path):
        import anndata

        rng = np.random.default_rng(inputs.SEED)
        h = rng.gamma(0.4, size=(rank, genes)) * rng.lognormal(sigma=1.2, size=genes)
        urns = np.stack([rng.choice(genes, 2**18, p=row / row.sum()) for row in h]).astype("i4")

        def block(rows):
            w = rng.dirichlet(1 / np.arange(2, rank + 2), rows)
            reads = rng.poisson(w * depth * rng.lognormal(sigma=0.4, size=(rows, 1)))
            programs = np.repeat(np.tile(np.arange(rank), rows), reads.ravel())
            hits = urns[programs, rng.integers(2**18, size=len(programs))]
            ends = np.r_[0, reads.sum(axis=1).cumsum()]
            x = sp.csr_matrix((np.ones(len(hits), "f4"), hits, ends), (rows, genes))
            x.sum_duplicates()
            return x

        obs, var = (pd.DataFrame(index=np.arange(n).astype(str)) for n in (cells, genes))
        anndata.AnnData(obs=obs, var=var).write_zarr(path)
        root = zarr.open_group(path, use_consolidated=False)
        anndata.io.write_elem(root, "X", block(height), dataset_kwargs={"chunks": (2**20,)})
        for _ in range(cells // height - 1):
            anndata.io.sparse_dataset(root["X"]).append(block(height))
        zarr.consolidate_metadata(path)

    return str(inputs.made_once(f"atlas-{cells}x{genes}.zarr", write))


def with_scores(model, path):
    np.asarray(model.fit(path).transform(path))
    return model


def components(path):
    return with_scores(dfactor.PCA(50, preprocess=dfactor.Preprocess()), path)


def components_and_programs(path):
    with dask.config.set({"dfactor.memory-limit": "1.5GB"}):
        pca = components(path)
        nmf = with_scores(dfactor.NMF(20, preprocess=dfactor.Preprocess()), path)
    passes = pca.n_passes_ + nmf.n_passes_
    return SimpleNamespace(explained_variance_=pca.explained_variance_, n_passes_=passes)


def scanpy(path, dtype="f4"):
    import anndata
    import scanpy as sc

    root = zarr.open_group(path, mode="r")
    x = anndata.experimental.read_elem_lazy(root["X"], (10_000, root["X"].attrs["shape"][1]))
    cells = anndata.AnnData(x.astype(dtype), var=anndata.io.read_elem(root["var"]))
    sc.pp.normalize_total(cells)
    sc.pp.log1p(cells)
    sc.pp.highly_variable_genes(cells, n_top_genes=2000)
    sc.pp.pca(cells, 50, svd_solver="covariance_eigh")
    cells.obsm["X_pca"].compute()
    return SimpleNamespace(explained_variance_=cells.uns["pca"]["variance"])


def worst_error(path, model):
    """Against scanpy in float64."""

    def write(file):
        np.save(file, scanpy(path, "f8").explained_variance_)

    exact = np.load(inputs.made_once(f"variances-{path.rpartition('-')[2]}.npy", write))
    return variance_error(model, exact)


def scikit_learn_restarts(x, k):
    """The fit of median error, which is what one call gives."""
    fits = [decomposition.NMF(k, init="random", random_state=i).fit(x) for i in range(RESTARTS)]
    return sorted(fits, key=lambda fit: fit.reconstruction_err_)[RESTARTS // 2]


def consensus_case(name, title, load, k):
    contestants = {
        "dfactor": lambda x: dfactor.ConsensusNMF(k, n_init=RESTARTS).fit(x),
        "scikit-learn": partial(scikit_learn_restarts, k=k),
    }
    title = f"Consensus of {RESTARTS} restarts, {title}, k={k}"
    targets = Faster(10), Accurate(1.0005, "scikit-learn")
    return Case(name, title, load, contestants, "relative error", factor_error, targets)


CASES = [
    Case(
        "cells-pca",
        "Normalise, log1p, 2,000 genes, 50 components and scores; AnnData Zarr 500,000 x 20,000",
        partial(atlas, 500_000, 20_000),
        {"dfactor": components, "scanpy on Dask": scanpy},
        "worst variance error",
        worst_error,
        (Faster(3), Accurate(1e-3)),
    ),
    Case(
        "cells-memory",
        "The same, then 20 programs and their scores, under a limit of 1.5 GB",
        partial(atlas, 500_000, 20_000),
        {"dfactor": components_and_programs},
        "worst variance error",
        worst_error,
        (Under(megabytes=2000),),
    ),
    consensus_case(
        "consensus", "CSR 30,000 x 2,000", partial(inputs.counts, 30_000, 2000, 400), 20
    ),
]
SECTIONS = [Section("Single cells", CASES)]
