"""Preprocessing against scanpy, and against plain NumPy where scanpy has no counterpart."""

from pathlib import Path

import anndata
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
import sparse
import xarray as xr
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import dfactor
from dfactor import NMF, PCA, Preprocess
from dfactor.cli import main
from tests.cells import counts, labelled, real_counts
from tests.containers import Counted, sparse_chunks, values
from tests.memory import peak_growth

TENX = Path(__file__).parents[3] / "shared/data/omics/scanpy/10x_v3.h5"


def by_scanpy(x, steps, k):
    cells = anndata.AnnData(np.asarray(sp.csr_array(x).toarray(), np.float64))
    sc.pp.normalize_total(cells, target_sum=steps.target_sum)
    sc.pp.log1p(cells)
    sc.pp.highly_variable_genes(cells, n_top_genes=steps.n_top_features)
    chosen = cells[:, cells.var.highly_variable].copy()
    if steps.scale:
        sc.pp.scale(chosen, max_value=steps.max_value)
    sc.pp.pca(chosen, k, svd_solver="covariance_eigh", dtype="float64")
    return cells.var, chosen.uns["pca"]["variance"], chosen.obsm["X_pca"]


def assert_like_scanpy(x, given, steps, k=5, tol=1e-4):
    genes, variances, scores = by_scanpy(x, steps, k)
    model = PCA(k, solver="covariance", preprocess=steps).fit(given)
    ours = model.feature_statistics_
    np.testing.assert_array_equal(ours.highly_variable, genes.highly_variable)
    for column in ("means", "dispersions", "dispersions_norm"):
        np.testing.assert_allclose(ours[column], genes[column], rtol=tol, atol=tol)
    np.testing.assert_allclose(values(model.explained_variance_), variances, rtol=tol)
    found = values(model.transform(given))
    signs = np.sign((found * scores).sum(axis=0))
    np.testing.assert_allclose(found * signs, scores, atol=tol * np.abs(scores).max())


@pytest.mark.parametrize(
    "options",
    [{}, {"scale": True, "max_value": 10}, {"target_sum": 1e4, "scale": True, "max_value": 2}],
    ids=str,
)
def test_real_cells_match_scanpy(options):
    x = real_counts().X
    assert_like_scanpy(x, x, Preprocess(n_top_features=300, **options), k=10)


@pytest.mark.skipif(not TENX.exists(), reason="needs the shared data")
def test_a_10x_file_matches_scanpy():
    x = sc.read_10x_h5(TENX).X
    assert_like_scanpy(x, x, Preprocess(n_top_features=100, scale=True, max_value=10))


def test_scanpy_finds_the_same_neighbours_in_what_is_written_back(tmp_path):
    steps, path = Preprocess(n_top_features=300, scale=True, max_value=10), tmp_path / "cells.h5ad"
    real_counts().write_h5ad(path)
    dfactor.write_back(PCA(10, solver="covariance", preprocess=steps).fit(path), path)
    ours, theirs = sc.read_h5ad(path), real_counts().copy()
    theirs.obsm["X_pca"] = by_scanpy(theirs.X, steps, 10)[2]
    for cells in (ours, theirs):
        sc.pp.neighbors(cells, method="gauss", transformer="sklearn")
    found, expected = (cells.obsp["distances"] > 0 for cells in (ours, theirs))
    assert found.multiply(expected).sum() > 0.999 * expected.sum()


def test_every_container(form):
    x = counts(150, 60)[0]
    assert_like_scanpy(x, form(x), Preprocess(n_top_features=25, scale=True, max_value=3))


def test_on_a_cluster(scheduler):
    x = counts(300, 80)[0]
    assert_like_scanpy(x, sparse_chunks(x, (70, -1)), Preprocess(n_top_features=30))


@given(st.integers(1, 60), st.integers(1, 40), st.booleans(), st.integers(0, 5))
def test_the_median_ignores_empty_samples_and_chunking(height, width, thin, seed):
    x = counts(60, 40, seed=seed)[0]
    x[::7] = 0
    lazy = sparse_chunks(x, (height, width)) if thin else da.from_array(x, (height, width))
    model = PCA(2, preprocess=Preprocess(n_top_features=None)).fit(lazy)
    sizes = x.sum(axis=1, keepdims=True)
    expected = np.log1p(x / np.maximum(sizes, 1) * np.median(sizes[sizes > 0]))
    np.testing.assert_allclose(model.mean_, expected.mean(axis=0), rtol=1e-9)


@pytest.mark.parametrize(
    ("options", "passes"),
    [({}, 2), ({"scale": True, "target_sum": 1e4}, 2), ({"scale": True}, 3)],
    ids=str,
)
def test_passes_are_few_and_counted(options, passes, tmp_path):
    source = Counted(counts(400, 80)[0], tmp_path)
    model = PCA(3, preprocess=Preprocess(n_top_features=30, **options)).fit(source.lazy((50, -1)))
    assert model.n_passes_ == source.reads == passes
    assert isinstance(model.transform(source.lazy((50, -1))), da.Array)
    assert source.reads == passes


def test_sparse_data_stays_sparse_and_untouched():
    x = sp.csr_array(counts(200, 80, depth=30)[0])
    before = x.copy()
    model = NMF(3, preprocess=Preprocess(n_top_features=None, scale=True, max_value=2)).fit(x)
    block = dfactor.engine.Block(0, x)
    after = model.recipe.steps(model.recipe.features)(block).x
    assert after.nnz == x.nnz
    assert after.data.min() >= 0
    assert not (x != before).nnz


@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
def test_new_genes_are_matched_by_name_and_extra_ones_do_not_count(kind):
    cells = labelled(counts(200, 80)[0]).to_pandas()
    model = PCA(3, preprocess=Preprocess(n_top_features=30, scale=True)).fit(cells)
    other = cells.sample(frac=1, axis=1, random_state=0).assign(spike=1000.0, odd=-1.0)
    if kind is sp.csr_array:
        other = other.astype(pd.SparseDtype(float, 0))
    pd.testing.assert_frame_equal(model.transform(other), model.transform(cells))
    pd.testing.assert_frame_equal(model.transform(cells[7:8]), model.transform(cells)[7:8])


def test_missing_genes():
    cells = labelled(counts(300, 200, depth=20_000)[0]).to_pandas()
    model = PCA(3, preprocess=Preprocess(n_top_features=30)).fit(cells)
    kept = model.feature_statistics_.highly_variable
    with pytest.raises(ValueError, match=f"lacks 1 of the features.*{kept.idxmax()}"):
        model.transform(cells.drop(columns=kept.idxmax()))
    with pytest.raises(ValueError, match="library sizes cannot be estimated"):
        model.transform(cells.loc[:, kept])
    with pytest.warns(UserWarning, match="lacks 60 of the training features"):
        found = model.transform(cells.drop(columns=kept.index[~kept][:60]))
    expected = model.transform(cells)
    assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)


@pytest.mark.parametrize("wrap", [lambda a: a.values, lambda a: a.to_pandas(), lambda a: a])
def test_save_and_load(wrap, tmp_path):
    cells = wrap(labelled(counts(120, 60)[0]))
    steps = Preprocess(n_top_features=20, scale=True, max_value=4)
    model = PCA(3, preprocess=steps).fit(cells)
    model.save(tmp_path / "model.zarr")
    loaded = dfactor.load(tmp_path / "model.zarr")
    assert loaded.preprocess == steps
    assert (loaded.n_features_in_, loaded.n_passes_) == (60, model.n_passes_)
    pd.testing.assert_frame_equal(loaded.feature_statistics_, model.feature_statistics_)
    pd.testing.assert_frame_equal(loaded.top_features(), model.top_features())
    np.testing.assert_array_equal(loaded.transform(cells), model.transform(cells))


@pytest.mark.parametrize(
    "name",
    ["NMF", "KernelPCA", "ICA", "NonNegativePCA", "NMFRegressor"]
    + [f"{kind}DiscriminantAnalysis" for kind in ("Linear", "Quadratic")],
)
def test_every_estimator_sees_what_preprocessing_by_hand_gives(name, tmp_path):
    x, w, _ = counts(300, 40)
    y = w if name == "NMFRegressor" else w.argmax(axis=1)
    plain = getattr(dfactor, name)(**({} if "Discriminant" in name else {"n_components": 2}))
    steps = Preprocess(n_top_features=8, target_sum=100)
    clone(plain).set_params(preprocess=steps).fit(x, y).save(tmp_path / "model.zarr")
    model = dfactor.load(tmp_path / "model.zarr")
    by_hand = np.log1p(x / x.sum(axis=1, keepdims=True) * 100)
    by_hand = by_hand[:, model.feature_statistics_.highly_variable]
    verb = next(own for own in ("predict_proba", "predict", "transform") if hasattr(plain, own))
    expected = getattr(plain.fit(by_hand, y), verb)(by_hand)
    np.testing.assert_allclose(getattr(model, verb)(x), expected, atol=1e-5)
    assert model.n_passes_ == plain.n_passes_ + 1


def test_memory_stays_under_the_limit():
    warm_up = """
    import dask, dask.array as da, numpy as np, scipy.sparse as sp, dfactor
    from dfactor.io.lazy_arrays import declare_row_bytes
    from tests.cells import counts
    block = sp.csr_array(counts(250, 4000, depth=2000)[0].astype("f4"))
    def cells(blocks):
        lazy = da.map_blocks(
            lambda: block.copy(), chunks=((250,) * blocks, (4000,)), meta=block[:0, :0]
        )
        return declare_row_bytes(lazy, 8 * block.nnz / 250)  # As an AnnData store does.
    model = dfactor.PCA(5, preprocess=dfactor.Preprocess(n_top_features=200))
    dask.config.set({"dfactor.memory-limit": "40MB"}, num_workers=2)
    model.fit_transform(cells(4)).compute()
    assert 200 * 8 * block.nnz > 10 * 40e6
    """
    assert peak_growth(warm_up, "model.fit_transform(cells(200)).compute()") < 40e6


def test_clone_and_grid_search():
    x, w, _ = counts(200, 80)
    model = PCA(4, preprocess=Preprocess())
    assert clone(model).preprocess is not model.preprocess
    grid = {"pca__preprocess__n_top_features": [4, 60]}
    search = GridSearchCV(make_pipeline(model, RidgeClassifier()), grid, cv=2).fit(x, w.argmax(1))
    assert list(search.best_params_.values()) == [60]
    assert model.preprocess == Preprocess()


def test_the_fit_is_replayed_whatever_the_parameters_become():
    x = counts(100, 40)[0]
    model = PCA(2, preprocess=Preprocess(n_top_features=10)).fit(x)
    scores = model.transform(x)
    np.testing.assert_array_equal(model.set_params(preprocess=None).transform(x), scores)
    assert model.fit(x).components_.shape == (2, 40)


def test_a_checkpoint_knows_the_steps(tmp_path):
    x, place = counts(100, 40)[0], tmp_path / "progress"
    first = PCA(2, preprocess=Preprocess(n_top_features=10)).fit(x, checkpoint=place)
    again = PCA(2, preprocess=Preprocess(n_top_features=10)).fit(x, checkpoint=place)
    np.testing.assert_array_equal(first.components_, again.components_)


def test_few_samples_of_many_features():
    x, steps = counts(12, 3000, depth=50_000)[0], Preprocess(n_top_features=200)
    model = PCA(3, solver="gram", preprocess=steps).fit(da.from_array(x, (5, 1000)))
    variances = by_scanpy(x, steps, 3)[1]
    np.testing.assert_allclose(model.explained_variance_, variances, rtol=1e-6)


def test_samples_and_features_that_are_all_nan_are_left_out():
    x = counts(100, 40)[0]
    holed = np.pad(x, ((1, 0), (0, 1)), constant_values=np.nan)
    steps = Preprocess(n_top_features=15, scale=True)
    scores = PCA(2, preprocess=steps).fit_transform(da.from_array(holed, (30, -1))).compute()
    assert np.isnan(scores[0]).all()
    np.testing.assert_allclose(scores[1:], PCA(2, preprocess=steps).fit_transform(x), atol=1e-9)


@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
def test_scaling_alone_takes_any_values(kind):
    x = np.random.default_rng(0).standard_normal((200, 6)) + [1e8, 0, -3, 0, 0, 0]  # noqa: RUF005
    x[:, 5] = 0.1
    steps = Preprocess(normalize=False, log1p=False, scale=True)
    found, expected = PCA(5, preprocess=steps).fit(kind(x)), PCA(5, standardize=True).fit(x)
    np.testing.assert_allclose(found.explained_variance_, expected.explained_variance_, rtol=1e-6)


@pytest.mark.parametrize(("value", "cause"), [(-2, "Negative.*-2"), (np.inf, "infinity")])
def test_a_bad_cell_is_named_by_its_own_labels(value, cause):
    cells = labelled(counts(50, 40)[0])
    model = PCA(2, preprocess=Preprocess(n_top_features=5)).fit(cells)
    cells[9, 31] = value
    for call in (model.transform, clone(model).fit):
        with pytest.raises(ValueError, match=f"{cause}.*cell=c9, gene=g31"):
            call(cells[:, ::-1])


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        (Preprocess(n_top_features=0), "n_top_features cannot be 0"),
        (Preprocess(max_value=10), "set scale=True"),
        (Preprocess(normalize=False, target_sum=1), "no use"),
        ("log1p", "preprocess cannot be 'log1p'.*Preprocess"),
    ],
)
def test_bad_settings(steps, cause):
    with pytest.raises(ValueError, match=cause):
        PCA(2, preprocess=steps).fit(counts(20, 10)[0])


@pytest.mark.parametrize("kind", [np.asarray, sparse.COO.from_numpy])
def test_accessor_results_merge_back(kind):
    cells = labelled(counts(120, 60)[0])
    data = cells.copy(data=kind(cells.values)).chunk(cell=50).to_dataset()
    result = data.counts.dfactor.pca(3, preprocess=Preprocess(n_top_features=20))
    merged = data.assign(result)
    xr.testing.assert_identical(merged.gene, data.gene)
    assert merged.components.dims == ("component", "gene")
    assert merged.components.notnull().all("component").sum() == 20
    expected = PCA(3, preprocess=Preprocess(n_top_features=20)).fit_transform(cells)
    xr.testing.assert_allclose(merged.scores.drop_vars("symbol", errors="ignore"), expected)


def test_each_variable_has_its_own_library_size(tmp_path):
    rna, protein = counts(100, 60)[0], counts(100, 8, depth=50_000, seed=1)[0]
    data = xr.Dataset({"rna": labelled(rna), "protein": (("cell", "marker"), protein)})
    steps = Preprocess(n_top_features=20, scale=True, target_sum=100)
    PCA(2, preprocess=steps).fit(data).save(tmp_path / "model.zarr")
    model = dfactor.load(tmp_path / "model.zarr")
    for name in data:
        alone = PCA(2, preprocess=steps).fit(data[name])
        xr.testing.assert_allclose(model.mean_[name], alone.mean_)
    assert model.feature_statistics_.loc["rna"].highly_variable.sum() == 20
    xr.testing.assert_allclose(model.transform(data[["protein", "rna"]]), model.transform(data))


def test_from_the_command_line(tmp_path):
    labelled(counts(80, 40)[0]).to_zarr(tmp_path / "cells.zarr", zarr_format=2)
    paths = [str(tmp_path / name) for name in ("cells.zarr", "model.zarr")]
    options = ["-k", "2", "--preprocess-n-top-features", "9", "--no-preprocess-log1p"]
    done = CliRunner().invoke(main, ["fit", "pca", *paths, *options], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    assert dfactor.load(paths[1]).preprocess == Preprocess(n_top_features=9, log1p=False)
