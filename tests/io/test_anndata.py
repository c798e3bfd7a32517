import pickle
import warnings

import dask
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import PCA as Reference

import dfactor
from dfactor.engine.plan import row_bytes
from dfactor.inputs.containers import as_matrix
from dfactor.inputs.targets import aligned
from dfactor.io.zarr_reads import checked
from tests.annotated import COUNTS, LAYOUTS, STORES, cells, dense, read, write
from tests.memory import peak_growth

ad = pytest.importorskip("anndata")

SMALL_CHUNKS = {"dfactor.memory-limit": "400kB", "num_workers": 2}
VARIANCES = Reference(3).fit(COUNTS.astype(float)).explained_variance_


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_and_store_opens_lazily(tmp_path, layout, store):
    path = write(cells(layout), tmp_path, store)
    with dask.config.set(SMALL_CHUNKS):
        adata = dfactor.open(path)
        matrix = as_matrix(adata)
    assert dask.is_dask_collection(adata.X)
    assert matrix.values.numblocks[0] > 1 or layout == "dense"
    assert_array_equal(dense(matrix.values), COUNTS)
    pd.testing.assert_frame_equal(adata.obs, read(path).obs)
    assert_array_equal(dense(dfactor.open(path, "doubled").X), 2 * COUNTS)
    assert_array_equal(dense(dfactor.open(path, "raw").X), COUNTS[:, :7])
    assert any(str(path) in source for source in matrix.sources)


@pytest.mark.parametrize(
    ("layout", "store"), [("csr", "zarr3"), ("csc", "h5ad"), ("dense", "h5ad")]
)
def test_workers_read_the_files(tmp_path, scheduler, layout, store):
    path = write(cells(layout), tmp_path, store)
    with dask.config.set(SMALL_CHUNKS):
        adata = dfactor.open(path)
    pca = dfactor.PCA(3).fit(adata)
    assert_allclose(pca.explained_variance_, VARIANCES, 1e-4)
    assert_allclose(pca.transform(adata).var("cell", ddof=1), VARIANCES, 1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("how", ["memory", "view", "backed", "backed view", "writable", "lazy"])
def test_anndata_as_users_hold_it(tmp_path, layout, how):
    adata, rows = cells(layout), slice(None)
    if how == "lazy":
        adata = ad.experimental.read_lazy(write(adata, tmp_path, "zarr3"))
    elif how not in ("memory", "view"):
        adata = ad.read_h5ad(write(adata, tmp_path, "h5ad"), "r+" if how == "writable" else "r")
    if "view" in how:
        rows = np.arange(len(COUNTS)) % 3 > 0
        adata = adata[rows]
    matrix = as_matrix(adata)
    assert dask.is_dask_collection(matrix.values) == (how not in ("memory", "view"))
    assert_array_equal(dense(pickle.loads(pickle.dumps(matrix.values))), COUNTS[rows])
    assert list(aligned("cell_type", matrix, "y")) == list(cells().obs.cell_type[rows])
    assert_array_equal(dense(as_matrix(dfactor.open(adata, "doubled")).values), 2 * COUNTS[rows])


def test_results_carry_both_tables_and_survive_saving(tmp_path):
    adata = cells()
    pca = dfactor.PCA(3).fit(adata)
    pca.save(tmp_path / "model.zarr")
    loaded = dfactor.load(tmp_path / "model.zarr")
    assert list(loaded.components_.gene.values) == list(adata.var_names)
    assert_array_equal(loaded.components_.mito, adata.var.mito)
    assert_array_equal(loaded.components_.gene_total, adata.var.total)
    scores = loaded.transform(adata[:, ::-1])
    assert scores.dims == ("cell", "component")
    assert_allclose(scores, pca.transform(adata), atol=1e-4)
    assert np.isnan(scores.donor[0]) and scores.donor[1] == 1
    result = loaded.result(adata)
    assert_array_equal(result.total, adata.obs.total)


def test_genes_as_samples(tmp_path):
    expected = Reference(2).fit(COUNTS.T.astype(float)).explained_variance_
    with dask.config.set(SMALL_CHUNKS):
        adata = dfactor.open(write(cells(), tmp_path, "zarr3"))
    pca = dfactor.PCA(2).fit(adata, dim="gene")
    assert_allclose(pca.explained_variance_, expected, 1e-3)
    assert pca.transform(adata).dims == ("gene", "component")


def test_chunks_follow_stored_bytes(tmp_path):
    x = sp.vstack([sp.csr_array(np.ones((40, 500), "f4")), sp.eye_array(3000, 500, dtype="f4")])
    with dask.config.set(SMALL_CHUNKS):
        lazy = dfactor.open(write(ad.AnnData(x.tocsr()), tmp_path, "zarr3")).X
    assert lazy.chunks[0][0] < 10 < 300 < max(lazy.chunks[0])
    assert row_bytes(lazy) == pytest.approx(8 * x.nnz / 3040 + 4)


def test_a_damaged_shard_is_named(tmp_path):
    x = np.arange(1000.0).reshape(50, 20) * (np.arange(50) // 8 != 1)[:, None]
    stored = zarr.create_array(tmp_path / "x", data=x, chunks=(4, 5), shards=(16, 10))
    reader = checked(stored)
    assert_array_equal(reader[3:49, 2:20], x[3:49, 2:])
    shard = tmp_path / "x/c/1/1"
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(ValueError, match="shard .* is damaged"):
        reader[0:50, 0:20]


def test_damage_and_wrong_names_are_told(tmp_path):
    path = write(cells(), tmp_path, "zarr3")
    with pytest.raises(ValueError, match=r"no layer 'counts'.*\['X', 'doubled', 'raw'\]"):
        dfactor.open(path, "counts")
    with warnings.catch_warnings(action="ignore"):
        zarr.open_array(path / "X/indices")[5] = COUNTS.shape[1]
    with pytest.raises(ValueError, match="damaged: it has an index beyond"):
        dfactor.PCA(2).fit(path)
    cut = write(cells(), tmp_path, "h5ad")
    cut.write_bytes(cut.read_bytes()[:5000])
    with pytest.raises(ValueError, match="h5ad is damaged"):
        dfactor.open(cut)


def test_csc_stays_within_the_memory_limit(tmp_path):
    n, p, each = 60_000, 400, 30_000
    indices = np.tile(np.arange(0, n, 2, dtype="i4"), p)
    data = np.random.default_rng(0).random(p * each, "f4")
    x = sp.csc_array((data, indices, np.arange(p + 1, dtype="i4") * each), (n, p))
    ad.AnnData(x).write_h5ad(tmp_path / "large.h5ad")  # 96 MB
    small = write(cells("csc"), tmp_path, "h5ad")
    growth = peak_growth(
        f"""
        import dask, dfactor
        from dfactor.inputs.containers import as_matrix
        from dfactor.engine import Run
        def total(path):
            with Run("test") as run:
                return as_matrix(path).blocks(run).reduce("sum", lambda block: block.x.nnz)
        total({str(small)!r})
        dask.config.set({{"dfactor.memory-limit": "30MB"}}, num_workers=2)
        """,
        f"assert total({str(tmp_path / 'large.h5ad')!r}) == {x.nnz}",
    )
    assert growth < 55e6
