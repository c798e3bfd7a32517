"""Gaps, weights by cell and tables of cells, in NMF and PCA."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_allclose

import dfactor
from dfactor import NMF, PCA
from dfactor.cli import main
from tests.containers import values
from tests.planted import likeness, ocean, parts, with_spectrum

SHORT = {"ridge": 0.5, "tol": 0, "max_iter": 6}


def holed(x, share=0.3):
    return np.where(np.random.default_rng(1).random(x.shape) < share, np.nan, x)


def table_of(x):
    user, film = np.nonzero(~np.isnan(x))
    frame = pd.DataFrame({"user": user, "film": film, "stars": x[user, film]})
    return frame.sample(frac=1, random_state=0)


@pytest.mark.parametrize("loss", ["frobenius", "kullback-leibler"])
def test_planted_parts_are_recovered_with_the_default_ridge(loss):
    x, h = parts(200, 50, 3)
    nmf = NMF(3, loss=loss).fit(gappy := holed(x))
    filled, gaps = nmf.impute(gappy), np.isnan(gappy)
    assert likeness(nmf.components_, h) > 0.99
    assert np.array_equal(filled[~gaps], x[~gaps])
    assert np.linalg.norm((filled - x)[gaps]) < 0.06 * np.linalg.norm(x[gaps])


def test_the_ridge_stops_overfitting_and_is_free_of_units():
    truth = parts(80, 40, 2, noise=0)[0] + 3
    x = holed(truth + np.random.default_rng(0).uniform(-3, 3, truth.shape), 0.7)
    tuned, free = NMF(5).fit(x), NMF(5, ridge=0, tol=1e-2).fit(x)
    errors = [np.std((model.impute(x) - truth)[np.isnan(x)]) for model in (tuned, free)]
    assert errors[0] < 0.5 * errors[1]
    assert_allclose(NMF(5).fit(x * 1e20).ridge_, tuned.ridge_ * 1e20)


@pytest.mark.parametrize("model", [NMF(3, **SHORT), PCA(3, tol=0.05)], ids=["nmf", "pca"])
def test_every_container(form, model):
    x = holed(parts(100, 12, 3)[0])
    expected = model.fit(x).components_, model.impute(x)
    data = form(x)
    assert_allclose(values(model.fit(data).components_), expected[0], atol=1e-7)
    assert_allclose(values(model.impute(data)), expected[1], atol=1e-6)


@pytest.mark.parametrize("model", [NMF(3, **SHORT), PCA(3, tol=0.05)], ids=["nmf", "pca"])
def test_labelled_gaps_are_filled_lazily(model, scheduler):
    whole = ocean().transpose("lat", "time", "lon")
    sst = whole.copy(data=holed(whole.to_numpy(), 0.2))
    expected = model.fit(sst, dim="time").impute(sst)
    filled = model.fit(sst.chunk(time=25), dim="time").impute(sst.chunk(time=25))
    assert filled.chunks
    xr.testing.assert_allclose(filled.compute(), expected, atol=1e-6)
    xr.testing.assert_equal(expected.isnull(), whole.isnull())


def test_a_table_is_the_matrix_with_gaps(scheduler, tmp_path):
    x = holed(parts(60, 15, 3)[0])  # Its zeros are records too.
    table, cells = table_of(x), table_of(np.where(np.isnan(x), 1, np.nan))
    dense = NMF(3, **SHORT).fit(x)
    lazy = dd.from_pandas(table, npartitions=3)
    NMF(3, **SHORT).fit(lazy, ids=("user", "film"), value="stars").save(tmp_path / "m.zarr")
    nmf = dfactor.load(tmp_path / "m.zarr")
    assert_allclose(nmf.components_, dense.components_, atol=1e-9)
    assert_allclose(nmf.transform(lazy), dense.transform(x), atol=1e-6)
    assert_allclose(nmf.impute(table, at=cells), dense.impute(x)[cells.user, cells.film], atol=1e-6)


def test_a_table_tunes_the_ridge_on_the_same_cells():
    x = holed(parts(40, 15, 3, noise=0.9)[0])
    listed = NMF(3).fit(table_of(x), ids="user,film", value="stars")
    assert_allclose(listed.ridge_, NMF(3).fit(x).ridge_)


def test_weights_by_cell_in_every_form():
    x = holed(parts(30, 8, 3)[0])
    a = np.random.default_rng(0).integers(0, 4, x.shape).astype(float)
    nmf = NMF(2, **SHORT)
    expected = nmf.fit_transform(x, weights=a)
    frame, weights = pd.DataFrame(x).add_prefix("f"), pd.DataFrame(a).add_prefix("f")
    table = table_of(x).assign(n=lambda t: a[t.user, t.film])
    for found in (
        nmf.fit_transform(da.from_array(x, 7), weights=da.from_array(a, 5)),
        nmf.fit_transform(x, weights=sp.coo_array(a)),
        nmf.fit_transform(frame, weights=weights.iloc[::-1, ::-1]),
        nmf.fit_transform(np.where(a > 0, x, 1e9), weights=np.where(np.isnan(x), np.nan, a)),
        nmf.fit_transform(table, ids=("user", "film"), value="stars", weights="n"),
    ):
        assert_allclose(values(found), expected, atol=1e-7)
    a[~np.isnan(x) & (np.arange(30) == 4)[:, None]] = -1
    with pytest.raises(ValueError, match="not negative, unlike -1; see row 4"):
        nmf.fit(x, weights=a)


def test_weights_by_feature_and_by_cell_agree():
    sst = ocean().copy(data=holed(ocean().to_numpy())).chunk(time=30)
    area, nmf = np.cos(np.deg2rad(sst.lat)), NMF(2, **SHORT)
    expected = nmf.fit_transform(sst, weights=area)
    by_cell = area * xr.ones_like(sst.time, float)
    assert_allclose(nmf.fit_transform(sst, weights=by_cell), expected, atol=1e-6)


@pytest.mark.parametrize("standardize", [False, True])
def test_pca_with_one_gap_is_pca(standardize):
    x = with_spectrum([90, 60, 30, 5, 4, 3, 3, 3], 2000, 8) + 1e8
    exact = PCA(3, standardize=standardize, whiten=True).fit(x)
    gappy = x.copy()
    gappy[5, 2] = np.nan
    pca = PCA(3, standardize=standardize, whiten=True).fit(gappy)
    assert (exact.n_passes_, pca.solver_) == (1, "em")
    for name in ("explained_variance_", "explained_variance_ratio_", "noise_variance_"):
        assert_allclose(getattr(pca, name), getattr(exact, name), rtol=3e-3)
    assert_allclose(pca.transform(x), exact.transform(x), atol=0.01)


@pytest.mark.parametrize("shape", [(200, 20), (30, 1100)])
def test_pca_recovers_a_planted_subspace(shape):
    x = with_spectrum([50, 30, 10], *shape) + np.arange(shape[1])
    gappy = da.from_array(holed(x), (100, 400))
    pca = PCA(3).fit(gappy)
    assert_allclose(pca.singular_values_, [50, 30, 10], rtol=1e-3)
    assert_allclose(pca.impute(gappy), x, atol=1e-3)
    assert_allclose(pca.transform(gappy), pca.transform(x), atol=1e-3)


@pytest.mark.filterwarnings("error")
def test_pca_keeps_a_share_of_the_variance_around_gaps():
    x = with_spectrum([50, 30, 10, 2, 2, 2, 2, 2], 200, 8)
    assert PCA(0.9).fit(holed(x, 0.1)).n_components_ == PCA(0.9).fit(x).n_components_ == 2


def test_pca_imputes_the_gaussian_expectation():
    x = with_spectrum([40, 20, 9, 8, 7, 6], 100, 6)
    pca, row = PCA(2, whiten=True).fit(x), x[:1].copy()
    row[0, :2] = np.nan
    signal = pca.explained_variance_ - pca.noise_variance_
    cov = pca.components_.T * signal @ pca.components_ + pca.noise_variance_ * np.eye(6)
    filled = pca.impute(row)
    assert_allclose(filled[0, :2], cov[:2, 2:] @ np.linalg.solve(cov[2:, 2:], x[0, 2:]), atol=1e-7)
    assert_allclose(pca.transform(row), pca.transform(filled), atol=1e-7)


def test_command_line_and_accessor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = holed(parts(30, 8, 2)[0])
    table_of(x).to_csv("stars.csv", index=False)
    data = xr.DataArray(x, dims=("user", "film"), name="stars")
    data.to_zarr("x.zarr", consolidated=False)
    for command in (
        "fit nmf stars.csv m.zarr -k 2 --loss 1 --ridge 0.5 --ids user,film --value stars",
        "transform m.zarr x.zarr out.zarr",
    ):
        done = CliRunner().invoke(main, command.split())
        assert done.exit_code == 0, done.output
    expected = data.dfactor.nmf(2, loss="kullback-leibler", ridge=0.5).imputed
    assert_allclose(xr.open_zarr("out.zarr").imputed, expected, atol=1e-5)
    assert data.dfactor.pca(2).imputed.notnull().all()


@pytest.mark.parametrize("loss", ["frobenius", "kullback-leibler"])
@pytest.mark.parametrize("wide", [False, True])
def test_a_start_from_a_sample_keeps_a_few_heavy_rows(loss, wide, monkeypatch):
    monkeypatch.setattr("dfactor.solvers.nmf.weighted.sample._CELLS", 5000)
    monkeypatch.setattr("dfactor.solvers.nmf.weighted.sample._ROWS", 100)
    rng, x = np.random.default_rng(0), np.zeros((4000, 30))
    x[:, :25] = parts(4000, 25, 2)[0]
    x[rng.choice(4000, 4), 25:] = 100 * x.max() * rng.uniform(0.5, 1, 5)
    x = x.T if wide else x
    gappy = holed(x, 0.1)
    nmf = NMF(3, loss=loss, ridge=0).fit(gappy, weights=rng.uniform(1, 2, x.shape[1]))
    rebuilt = nmf.inverse_transform(nmf.transform(gappy))
    assert np.sqrt(np.nansum((rebuilt - gappy) ** 2)) < 0.1 * np.linalg.norm(x)


def test_pca_around_gaps_takes_few_passes_where_variances_are_close():
    x = with_spectrum(100 * 0.97 ** np.arange(20), 3000, 40)
    loose, tight = (PCA(4, tol=tol).fit(holed(x, 0.2)) for tol in (1e-3, 1e-7))
    assert_allclose(loose.explained_variance_, tight.explained_variance_, rtol=1e-3)
    assert loose.n_passes_ < 40
