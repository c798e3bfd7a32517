import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from dfactor import NMF, PCA, KernelPCA
from tests.planted import ocean, parts

models = pytest.mark.parametrize("model", [PCA, NMF])


@pytest.fixture
def frame():
    index = pd.Index([f"cell{i}" for i in range(50)], name="cell")
    return pd.DataFrame(parts(50, 6, 3)[0], index, list("abcdef"))


@models
def test_a_map_comes_back_with_its_land(model, scheduler):
    sst = ocean().chunk(time=13, lon=3)
    fitted = model(3).fit(sst, dim="time")
    assert fitted.components_.dims == ("component", "lat", "lon")
    assert (fitted.components_.sel(component=0).isnull() == sst[0].isnull()).all()
    scores = fitted.transform(sst)
    assert scores.dims == ("time", "component")
    rebuilt = fitted.inverse_transform(scores)
    assert scores.chunks and rebuilt.chunks
    xr.testing.assert_allclose(rebuilt, sst, atol=0.1 * float(sst.max()))


@models
def test_several_sample_dims(model, tmp_path):
    sst = ocean().chunk(lat=4, lon=3)
    result = getattr(sst.dfactor, model.__name__.lower())(2, dim=["lat", "lon"])
    assert result.scores.dims == ("lat", "lon", "component")
    flat = model(2).fit_transform(sst.values.reshape(60, 48).T)
    result.to_zarr(tmp_path / "r.zarr", consolidated=False)
    stored = xr.open_zarr(tmp_path / "r.zarr", consolidated=False)
    assert_allclose(stored.scores.values.reshape(48, 2), flat, atol=1e-8)


def test_a_dataset_is_one_matrix():
    data = xr.Dataset(
        {"a": ocean(), "b": ocean(1).mean("lon"), "depth": ocean()[0].drop_vars("time")}
    )
    pca = PCA(3).fit(data, dim="time")
    flat = np.hstack([data.a.values.reshape(60, -1), data.b.values])
    assert_allclose(pca.explained_variance_, PCA(3).fit(flat).explained_variance_)
    assert pca.components_.b.dims == ("component", "lat")
    xr.testing.assert_allclose(pca.transform(data[["b", "a"]]), pca.transform(data))
    assert set(pca.inverse_transform(pca.transform(data))) == {"a", "b"}
    with pytest.raises(ValueError, match="lacks the variable 'b'"):
        pca.transform(data[["a"]])


@models
def test_features_are_matched_by_label(model, frame):
    fitted = model(2).fit(frame)
    scores = fitted.transform(frame)
    assert scores.index.equals(frame.index)
    assert list(fitted.feature_names_in_) == list(frame.columns)
    pd.testing.assert_frame_equal(fitted.transform(frame.assign(z=-1.0).iloc[:, ::-1]), scores)
    assert_allclose(fitted.transform(xr.DataArray(frame.iloc[:, ::-1])), scores)
    with pytest.raises(ValueError, match="lacks 2 of the features.*'b', 'e'"):
        fitted.transform(frame.drop(columns=["b", "e"]))
    with pytest.raises(ValueError, match="repeat: 'c'"):
        fitted.transform(frame[list("abccdef")])


@models
def test_a_grid_is_matched_by_label(model):
    sst = ocean()
    fitted = model(2).fit(sst.isel(lon=slice(6)))
    expected = fitted.transform(sst.isel(lon=slice(6)))
    turned = sst.sortby("lat", ascending=False).transpose("lon", "time", "lat").chunk(time=9)
    xr.testing.assert_allclose(fitted.transform(turned), expected)
    assert_allclose(fitted.transform(sst.isel(time=4)), expected[4])
    later = sst.assign_coords(time=sst.time + np.timedelta64(999, "D"))
    assert fitted.transform(later).time.equals(later.time)


def test_a_gap_in_new_samples_is_named():
    sst = ocean()
    model = KernelPCA(2).fit(sst)
    sst[2, 5, 0] = np.nan
    with pytest.raises(ValueError, match=r"time=2020-01-03.*lat=75.0, lon=0.0"):
        model.transform(sst)


def test_weights_by_label():
    sst = ocean()
    area = np.cos(np.deg2rad(sst.lat))
    expected = PCA(3).fit(sst * np.sqrt(area)).explained_variance_
    for weights in (area[::-1], "area", area.broadcast_like(sst[0]).values):
        pca = PCA(3).fit(sst.assign_coords(area=area), weights=weights)
        assert_allclose(pca.explained_variance_, expected)
    with pytest.raises(ValueError, match="not negative; see lat=-50"):
        PCA(3).fit(sst, weights=-area + 0.3 + (sst.lat > -50))


def test_dask_frames_stay_lazy(frame):
    scores = PCA(2).fit_transform(dd.from_pandas(frame, npartitions=4, sort=False))
    assert isinstance(scores, dd.DataFrame)
    assert_allclose(scores.compute().loc[frame.index], PCA(2).fit_transform(frame))


def test_scores_can_be_factorized_again():
    scores = NMF(3).fit_transform(ocean())
    pca = PCA(2).fit(scores)
    assert pca.components_.dims == ("component", "input_component")
    assert_allclose(pca.transform(scores), PCA(2).fit_transform(scores.values))


def test_text_columns_and_unknown_dims_are_named(frame):
    with pytest.raises(ValueError, match="not numeric: 'note'"):
        PCA(2).fit(frame.assign(note="x"))
    with pytest.raises(ValueError, match="'day'.*'time', 'lat', 'lon'"):
        PCA(2).fit(ocean(), dim="day")
