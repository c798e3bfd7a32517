import errno

import dask
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import PCA as Reference

import dfactor
from tests.annotated import COUNTS, STORES, cells, dense, read, write

ad = pytest.importorskip("anndata")


def contents(path):
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return {file: file.read_bytes() for file in files if file.is_file()}


@pytest.fixture(scope="module")
def pca():
    return dfactor.PCA(4).fit(cells())


@pytest.mark.parametrize("store", STORES)
def test_results_land_in_the_file_and_nothing_else_changes(tmp_path, pca, store):
    path = write(cells(), tmp_path, store)
    times = {file: file.stat().st_mtime_ns for file in path.glob("X/**/*")}
    dfactor.write_back(pca, path)
    after, exact = read(path), Reference(4).fit(COUNTS.astype(float))
    assert_allclose(after.obsm["X_pca"], exact.transform(COUNTS), atol=1e-3)
    assert_allclose(after.varm["PCs"], exact.components_.T, atol=1e-4)
    assert_allclose(after.uns["pca"]["variance_ratio"], exact.explained_variance_ratio_, 1e-4)
    assert_array_equal(dense(after.X), COUNTS)
    assert after.uns["note"] == "kept" and "X_umap" in after.obsm
    assert times == {file: file.stat().st_mtime_ns for file in times}
    assert list(tmp_path.iterdir()) == [path]
    if store != "h5ad":
        assert "X_pca" in zarr.open_consolidated(path)["obsm"]

    before = contents(path)
    with pytest.raises(FileExistsError, match=r"already has obsm\['X_pca'\]"):
        dfactor.write_back(pca, path)
    assert contents(path) == before
    dfactor.write_back(dfactor.PCA(2).fit(path), path, overwrite=True)
    dfactor.write_back(pca, path, key="doubled", name="doubled")
    after = read(path)
    assert after.obsm["X_pca"].shape == (240, 2)
    assert_allclose(after.obsm["X_doubled"], exact.transform(2 * COUNTS), atol=1e-2)
    assert after.varm["doubled_components"].shape == (40, 4)


def test_a_full_disk_leaves_an_h5ad_as_it_was(tmp_path, pca, monkeypatch):
    path = write(cells(), tmp_path, "h5ad")
    dfactor.write_back(dfactor.PCA(2).fit(path), path)
    before = path.read_bytes()

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space left.*unchanged"):
        dfactor.write_back(pca, path, overwrite=True)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_a_late_failure_puts_a_store_back(tmp_path, pca, monkeypatch):
    path = write(cells(), tmp_path, "zarr3")
    dfactor.write_back(dfactor.PCA(2).fit(path), path)
    before = contents(path)

    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(zarr, "consolidate_metadata", interrupted)
    with pytest.raises(KeyboardInterrupt):
        dfactor.write_back(pca, path, overwrite=True)
    assert contents(path) == before and list(tmp_path.iterdir()) == [path]


def test_an_h5ad_that_is_open_is_left_alone(tmp_path, pca):
    path = write(cells(), tmp_path, "h5ad")
    backed = ad.read_h5ad(path, "r")
    with pytest.raises(OSError, match="open elsewhere"):
        dfactor.write_back(pca, path)
    dfactor.write_back(pca, backed)
    assert "X_pca" in backed.obsm and "X_pca" not in read(path).obsm


@pytest.mark.parametrize("labelled", [True, False])
def test_genes_that_were_left_out_get_zeros(labelled):
    adata = cells()
    model = dfactor.NMF(3, preprocess=dfactor.Preprocess(n_top_features=12))
    model.fit(adata if labelled else adata.X)
    other = adata[:, ::-1].copy() if labelled else adata
    dfactor.write_back(model, other)
    loadings = other[:, adata.var_names].varm["nmf_components"]
    assert_array_equal(loadings[model.recipe.kept], np.asarray(model.components_).T)
    assert not loadings[~model.recipe.kept].any()
    assert_allclose(other.obsm["X_nmf"], model.transform(adata), atol=1e-4)


def test_raw_has_other_genes():
    adata = cells()[:, 4:].copy()
    pca = dfactor.PCA(2).fit(dfactor.open(adata, "raw"))
    dfactor.write_back(pca, adata, name="raw")
    assert_array_equal(adata.varm["PCs"][:3], pca.components_[:, 4:].T)
    assert not adata.varm["PCs"][3:].any()


def test_scanpy_goes_on_from_there(tmp_path, pca):
    scanpy = pytest.importorskip("scanpy")
    path = write(cells(), tmp_path, "zarr2")
    dfactor.write_back(pca, path)
    adata = read(path)
    scanpy.pp.neighbors(adata, n_neighbors=5, n_pcs=4, method="gauss", use_rep="X_pca")
    scores = adata.obsm["X_pca"]
    nearest = np.sort(np.linalg.norm(scores - scores[0], axis=1))[1]
    assert adata.obsp["distances"][0].data.min() == pytest.approx(nearest, 1e-3)


def test_what_cannot_be_written_back(tmp_path, pca):
    np.save(tmp_path / "x.npy", COUNTS)
    with pytest.raises(ValueError, match="is not an AnnData"):
        dfactor.write_back(pca, tmp_path / "x.npy")
    with pytest.raises(ValueError, match="plain name"):
        dfactor.write_back(pca, cells(), key="../X")
    with pytest.raises(ValueError, match="lacks 1 of the features"):
        dfactor.write_back(pca, cells()[:, 1:].copy())


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("exchanges", [True, False])
def test_scores_larger_than_a_chunk_are_streamed(tmp_path, pca, store, exchanges, monkeypatch):
    monkeypatch.setattr("dfactor.io.anndata_writing.can_exchange", lambda _: exchanges)
    monkeypatch.setattr("dfactor.io.lazy_arrays._CHUNK_BYTES", 200)
    path = write(cells(), tmp_path, store)
    with dask.config.set({"temporary-directory": str(tmp_path / "scratch")}):
        for model in (dfactor.PCA(2).fit(cells()), pca):
            dfactor.write_back(model, path, overwrite=True)
            assert_allclose(read(path).obsm["X_pca"], model.transform(cells()), atol=1e-4)
    assert (tmp_path / "scratch").exists()
