import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from click.testing import CliRunner
from numpy.testing import assert_allclose
from sklearn.base import clone
from tensorly import cp_to_tensor
from tensorly.decomposition import non_negative_parafac_hals

import dfactor
from dfactor import NTF
from dfactor.cli import main
from tests.containers import Counted, values
from tests.memory import peak_growth
from tests.planted import likeness


def planted(shape, rank=3, noise=0.05, gaps=0.0):
    rng = np.random.default_rng(0)
    factors = [rng.gamma(0.7, size=(size, rank)) + 0.01 for size in shape]
    x = cp_to_tensor((None, factors)) * rng.uniform(1 - noise, 1 + noise, shape)
    return np.where(rng.random(shape) < gaps, np.nan, x), factors


def labelled(x):
    days = pd.date_range("2024-01-01", periods=x.shape[1])
    sites = [f"s{i}" for i in range(len(x))]
    return xr.DataArray(x, {"site": sites, "day": days, "hour": np.arange(x.shape[2])}, name="n")


def worst_match(ntf, factors):
    return min(likeness(values(a).T, b.T) for a, b in zip(ntf.factors_, factors, strict=True))


@pytest.mark.parametrize("shape", [(12, 50, 9), (8, 7, 6, 20), (9000, 12, 10)])
def test_recovers_planted_factors_in_few_passes(shape):
    x, factors = planted(shape)
    ntf = clone(NTF(3)).fit(x.astype("f4"))
    assert worst_match(ntf, factors) > 0.999
    assert ntf.n_passes_ <= 10
    assert (np.diff(ntf.weights_) <= 0).all()
    rebuilt = ntf.reconstruct()
    assert isinstance(rebuilt, da.Array)
    assert_allclose(rebuilt, cp_to_tensor((ntf.weights_, ntf.factors_)), rtol=1e-4)
    assert_allclose(np.linalg.norm(values(rebuilt) - x), ntf.reconstruction_err_, rtol=2e-3)


def test_no_worse_than_tensorly():
    x = planted((60, 20, 15), 6, noise=0.5)[0]
    theirs = cp_to_tensor(non_negative_parafac_hals(x, 4, n_iter_max=30, random_state=0))
    assert NTF(4).fit(x).reconstruction_err_ <= 1.0005 * np.linalg.norm(theirs - x)


@pytest.mark.parametrize(
    ("loss", "ridge"), [("frobenius", "auto"), (1, 0), ("itakura-saito", 0), ("logistic", 0)]
)
def test_recovers_planted_factors_around_gaps(loss, ridge):
    x, factors = planted((20, 12, 10), gaps=0.3)
    x /= np.nanmax(x) * 1.1
    ntf = NTF(3, loss=loss, ridge=ridge).fit(x)
    assert worst_match(ntf, factors) > 0.99
    assert (np.diff(ntf.loss_curve_) <= 0).all()
    truth = cp_to_tensor((None, factors)).ravel()
    assert np.corrcoef(ntf.impute(x).ravel(), truth)[0, 1] > 0.998


@pytest.mark.parametrize("gaps", [0, 0.3])
def test_every_form(gaps, scheduler, tmp_path):
    x, counted = (x := planted((7, 30, 6), gaps=gaps)[0]), Counted(x, tmp_path)
    ntf = NTF(3, ridge=gaps, tol=0, max_iter=4)
    expected = values(ntf.fit(x).reconstruct())
    stored = zarr.create_array(tmp_path / "x.zarr", data=x, chunks=(4, 8, 6))
    for data in (counted.lazy((3, 11, 4)), labelled(x).chunk(day=9), stored, tmp_path / "x.zarr"):
        assert_allclose(values(ntf.fit(data).reconstruct()), expected, atol=1e-7)
    assert counted.reads == 1


@pytest.mark.parametrize("options", [{}, {"loss": 1, "ridge": 0.3, "tol": 1e-7}])
def test_new_slices_along_any_dim_after_loading(options, tmp_path):
    data = labelled(planted((7, 30, 6))[0])
    NTF(3, **options).fit(data).save(tmp_path / "m.zarr")
    ntf = dfactor.load(tmp_path / "m.zarr")
    shuffled = data.transpose("hour", "site", "day").isel(hour=slice(None, None, -1)).chunk(day=9)
    for dim, factor in zip(data.dims, ntf.factors_, strict=True):
        assert factor.dims == (dim, "component")
        scores = ntf.transform(shuffled, dim=dim)
        assert scores.chunks
        expected = factor * ntf.weights_
        assert_allclose(scores.loc[data[dim]], expected, atol=0.01 * float(expected.max()))
    with pytest.raises(ValueError, match="lacks 1 of the features .hour.: 0"):
        ntf.transform(data[:, :, 1:])


def test_a_table_is_the_tensor_with_gaps():
    data = labelled(planted((9, 8, 6), gaps=0.4)[0])
    table = data.to_dataframe().dropna().reset_index()
    dense, listed = (NTF(2, ridge=0.2, tol=0, max_iter=8) for _ in range(2))
    listed.fit(table, ids=data.dims, value="n")
    xr.testing.assert_allclose(listed.reconstruct(), dense.fit(data).reconstruct())
    assert_allclose(listed.transform(table, dim="day"), dense.transform(data, dim="day"), atol=1e-6)
    rebuilt = dense.reconstruct().to_numpy()[data.notnull()]
    assert_allclose(listed.predict(table), rebuilt)


def test_a_table_may_span_more_cells_than_any_memory():
    ids = np.random.default_rng(0).integers(0, 3000, (4000, 5))
    table = pd.DataFrame(ids, columns=list("abcde")).assign(n=2.0)
    ntf = NTF(1, ridge=1, tol=0, max_iter=30).fit(table, ids=list("abcde"), value="n")
    assert_allclose(ntf.predict(table), 2, rtol=0.05)
    assert_allclose(ntf.transform(table), ntf.factors_[0] * ntf.weights_, rtol=0.05)


def test_empty_slices_come_back_as_nan():
    x = planted((7, 30, 6))[0]
    x[:, 4] = np.nan
    assert np.isnan(NTF(3).fit(x).factors_[1][:, 0]).nonzero()[0].tolist() == [4]
    x[2] = np.nan
    ntf = NTF(3).fit(x)
    assert ntf.ridge_ == 0
    assert np.array_equal(np.isnan(values(ntf.reconstruct())), np.isnan(x))


@pytest.mark.parametrize("loss", ["frobenius", 1])
def test_units_do_not_matter(loss):
    x, ntf = planted((7, 30, 6))[0], NTF(3, loss=loss, tol=0, max_iter=15)
    expected = ntf.fit(x).weights_
    for unit in (1e-20, 1e20):
        assert_allclose(ntf.fit((x * unit).astype("f4")).weights_ / unit, expected, rtol=1e-2)


def test_memory_stays_under_the_limit(tmp_path):
    x = planted((6000, 50, 50), gaps=0.1)[0].astype("f4")
    zarr.create_array(tmp_path / "x.zarr", data=x, chunks=(100, 50, 50), compressors=None)
    warm_up = f"""
        import dask, dfactor, zarr
        ntf, x = dfactor.NTF(3, ridge=1, tol=0, max_iter=1), zarr.open_array("{tmp_path}/x.zarr")
        ntf.fit(x[:100])
        dask.config.set({{"dfactor.memory-limit": "30MB", "num_workers": 2}})
    """
    assert peak_growth(warm_up, "ntf.fit(x)") < 30e6 < x.nbytes


def test_bad_input():
    data = labelled(planted((7, 30, 6))[0])
    data[3, 1, 2] = -1
    with pytest.raises(ValueError, match="Negative.*day=2024-01-02.*site=s3, hour=2"):
        NTF(2).fit(data)
    with pytest.raises(ValueError, match="two or more dims"):
        NTF(2).fit(np.ones(4))
    with pytest.raises(ValueError, match="one of the dims"):
        NTF(2).fit(data, dim="week")


def test_command_line_and_accessor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = labelled(planted((7, 30, 6), gaps=0.1)[0]).drop_vars("site")
    data.to_zarr("x.zarr", consolidated=False)
    for command in (
        "fit ntf x.zarr m.zarr -k 3 --ridge 0.1 --dim day",
        "transform m.zarr x.zarr out.zarr",
        "info m.zarr",
    ):
        done = CliRunner().invoke(main, command.split())
        assert done.exit_code == 0, done.output
    result = data.dfactor.ntf(3, ridge=0.1, dim="day")
    assert result["factor.2"].dims == ("hour", "component")
    for name in ("scores", "imputed"):
        assert_allclose(xr.open_zarr("out.zarr")[name], result[name], atol=1e-6)
