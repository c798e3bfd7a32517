"""NMFRegressor takes X and y as users hold them, and gives results in the same terms."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr
from click.testing import CliRunner
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import dfactor
from dfactor import NMFRegressor
from dfactor.cli import main
from tests.containers import Counted, values
from tests.memory import peak_growth
from tests.regression import coefficients, distance, noisy


def labelled(p=12):
    x, y = noisy(80, 6, p)
    time = pd.date_range("2024-01-01", periods=80, freq="h")
    return (
        xr.DataArray(x, {"time": time, "input": list("abcdef")}, name="x"),
        xr.DataArray(y, {"time": time, "site": [f"s{j}" for j in range(p)]}, name="y"),
    )


@parametrize_with_checks([NMFRegressor(), NMFRegressor(objective="joint", tol=1e-2)])
@pytest.mark.filterwarnings("ignore:y has .* negative")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_grid_search():
    pipeline = make_pipeline(MaxAbsScaler(), NMFRegressor())
    search = GridSearchCV(pipeline, {"nmfregressor__n_components": [1, 3]}, cv=2).fit(*noisy())
    assert list(search.best_params_.values()) == [3]


def test_every_form(form):
    x, y = noisy(120)
    wanted = NMFRegressor(3).fit(x, y).predict(x)
    for inputs, targets in ((form(x), y), (x, form(y)), (form(x), form(y))):
        found = NMFRegressor(3).fit(inputs, targets).predict(inputs)
        assert distance(values(found), wanted) < 1e-8


@pytest.mark.parametrize("dtype", ["u1", "i2", bool])
def test_integers(dtype):
    x, y = (np.minimum(20 * a, 250).astype("u1").astype(dtype) for a in noisy())
    found, wanted = (NMFRegressor(1).fit(*pair) for pair in ((x, y), (x * 1.0, y * 1.0)))
    assert distance(found.predict(x), wanted.predict(x)) < 1e-5


def test_x_and_y_are_matched_by_label(scheduler):
    x, y = labelled()
    wanted = NMFRegressor(3).fit(x[5:].values, y[5:].values).predict(x.values)
    model = NMFRegressor(3).fit(x[5:].chunk(time=30), y[::-1].T.chunk(time=17))
    found = model.predict(x[:, ::-1].chunk(time=30))
    assert found.chunks
    xr.testing.assert_allclose(found, y.copy(data=wanted).rename(None))
    assert model.weights_.dims == ("input", "component")
    assert model.components_.dims == ("component", "site")
    assert model.score(x, y[::-1, ::-1]) == model.score(x, y) > 0.8
    with pytest.raises(ValueError, match="y lacks 2 of the samples"):
        model.fit(x, y[2:])
    with pytest.raises(ValueError, match="y lacks 1 of the targets.*'s0'"):
        model.partial_fit(x, y[:, 1:])


def test_predict_reads_nothing_until_asked(tmp_path):
    x, y = noisy()
    counted = Counted(x, tmp_path)
    found = NMFRegressor(3, loss="logistic").fit(x, y > 2).predict(counted.lazy((50, -1)))
    assert counted.reads == 0
    assert (found.compute().shape, counted.reads) == (y.shape, 1)


def pairs():
    x, y = labelled()
    frame, table = x.to_pandas(), y.to_pandas()
    grid = xr.DataArray(y.values.reshape(80, 3, 4), dims=("time", "lat", "lon"))
    other = x.rename(input="site")
    return {
        "arrays": (x.values, y.values, y.values),
        "vector": (x.values, y.values[:, 0], y.values[:, 0]),
        "frames": (frame, table[::-1], table),
        "unnamed": tuple(t.rename_axis(columns=None) for t in (frame, table, table)),
        "series": (frame, table.s1[::-1], table.s1),
        "one series": (x, y[::-1, 0], y[:, 0].drop_vars("site")),
        "coordinate": (x.assign_coords(load=("time", y.values[:, 0])), "load", None),
        "grid": (x, grid, grid.assign_coords(time=x.time)),
        "dataset": (x, *[xr.Dataset({"flow": y, "total": y.sum("site")})] * 2),
        "same dim": (other, y, y),
        "same labels": (y[:, :4], y[:, :4], y[:, :4]),
    }


@pytest.mark.parametrize("case", pairs())
def test_predictions_are_laid_out_like_y_after_saving_too(case, tmp_path):
    x, y, like = pairs()[case]
    like = x["load"] if like is None else like
    stacked = like.to_stacked_array("all", ["time"]) if isinstance(like, xr.Dataset) else like
    plain = np.asarray(x), np.asarray(stacked).reshape(80, -1)
    wanted = NMFRegressor().fit(*plain).predict(plain[0])
    model = NMFRegressor().fit(x, y)
    model.save(tmp_path / "model.zarr")
    for own in (model, dfactor.load(tmp_path / "model.zarr")):
        found = own.predict(x)
        assert type(found) is type(like)
        if isinstance(like, xr.DataArray | xr.Dataset):
            xr.testing.assert_equal(0 * found, 0 * like)
        elif not isinstance(like, np.ndarray):
            assert (0 * found).equals(0 * like)
            assert [own.name for own in found.axes] == [own.name for own in like.axes]
        found = found.to_stacked_array("all", ["time"]) if isinstance(like, xr.Dataset) else found
        np.testing.assert_allclose(found, wanted.reshape(stacked.shape))
        assert own.score(x, y) == pytest.approx(model.score(x, y))
        assert np.array_equal(own.learned.values.components_, model.learned.values.components_)


@pytest.mark.parametrize(
    "options", [{"loss": "logistic"}, {"loss": 1, "zero_inflated": True}, {"alpha": "auto"}]
)
def test_saving_keeps_all_that_was_learned(options, tmp_path):
    x, y = labelled()
    model = NMFRegressor(2, tol=1e-2, **options).fit(x, y > 2)
    model.save(tmp_path / "model.zarr")
    loaded = dfactor.load(tmp_path / "model.zarr")
    xr.testing.assert_equal(loaded.predict(x), model.predict(x))
    if "alpha" in options:
        pd.testing.assert_frame_equal(loaded.validation_, model.validation_)


def test_the_accessor_holds_inputs_and_targets_of_one_dim(tmp_path):
    x, y = labelled()
    x = x.rename(input="site").chunk(time=30)
    x.dfactor.nmf_regressor(3, y=y).to_zarr(tmp_path / "out.zarr", consolidated=False)
    result = xr.open_zarr(tmp_path / "out.zarr", consolidated=False)
    assert result.predictions.dims == ("time", "target_site")
    linear = result.scores @ result.components + result.intercept
    np.testing.assert_allclose(result.predictions, linear.clip(min=0), atol=1e-12)
    np.testing.assert_allclose(result.predictions, NMFRegressor(3).fit(x, y).predict(x))


def test_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = labelled()
    x.to_zarr("X.zarr", consolidated=False)
    y[::-1].to_zarr("Y.zarr", consolidated=False)
    for command in (
        "fit nmf-regressor X.zarr model.zarr --y Y.zarr -k auto --alpha 0.01",
        "transform model.zarr X.zarr out.zarr",
    ):
        done = CliRunner().invoke(main, command.split())
        assert done.exit_code == 0, done.output
    wanted = NMFRegressor("auto", alpha=0.01).fit(x, y).predict(x)
    np.testing.assert_allclose(xr.open_zarr("out.zarr").predictions, wanted)
    with pytest.raises(FileExistsError, match="overlaps"):
        NMFRegressor(3).fit("X.zarr", "Y.zarr").save("Y.zarr/model", overwrite=True)


def test_preprocessed_inputs():
    x, y = noisy()
    steps = dfactor.Preprocess(normalize=False, n_top_features=None)
    found = NMFRegressor(3, preprocess=steps).partial_fit(x, y).partial_fit(x, y).predict(x)
    assert distance(found, NMFRegressor(3).fit(np.log1p(x), y).predict(np.log1p(x))) < 2e-3


@pytest.mark.parametrize("p", [12, 1100])
@pytest.mark.parametrize("options", [{"alpha": "auto"}, {"objective": "joint"}, {"loss": 1}])
def test_a_checkpoint_replays_the_fit(p, options, tmp_path):
    x, y = noisy(60, 6, p, gaps=0.05)
    counted, model = Counted(y, tmp_path), NMFRegressor(2, tol=0, max_iter=3, **options)
    first, again = (
        coefficients(model.fit(x, counted.lazy((20, 400)), checkpoint=tmp_path / "progress"))
        for _ in range(2)
    )
    assert np.array_equal(first, again)
    assert distance(first, coefficients(model.fit(x, y))) < 1e-8


@pytest.mark.parametrize("p", [12, 1100])
@pytest.mark.parametrize(
    ("side", "value", "loss", "message"),
    [
        (1, -2, 2, "y: Negative.*-2.*time=2024-01-01 09.*site=s3"),
        (1, -0.5, 1, "y: Negative.*-0.5.*time=2024-01-01 09.*site=s3"),
        (1, np.inf, 2, "y: .*infinity.*time=2024-01-01 09.*site=s3"),
        (1, 1.5, "logistic", "y: .*from 0 to 1, not 1.5.*site=s3"),
        (1, 0, "itakura-saito", "y: .*above 0.*site=s3"),
        (0, -2, 2, "Negative.*-2.*time=2024-01-01 09.*input=d"),
        (0, np.nan, 2, "scattered gaps.*time=2024-01-01 09.*input=d"),
    ],
)
def test_a_bad_cell_is_named(p, side, value, loss, message):
    pair = [array / array.max() for array in labelled(p)]
    pair[side][9, 3] = value
    with pytest.raises(ValueError, match=message):
        NMFRegressor(2, loss=loss).fit(pair[0], pair[1].chunk(time=7))


def test_bad_data():
    x, y = noisy(20)
    for targets, loss, message in (
        (y[1:], 2, "y has 19 samples, but 20"),
        (y * np.nan, 2, "Every value of y is NaN"),
        (y[:, :1], 2, "n_components=2 is more.*1 target"),
        (y.astype(str), 2, "numeric"),
        (sp.csr_array(y * (np.arange(15) != 4)), 0, "above 0.*column=4|above 0.*4"),
        (da.from_array(np.ones((20, 2, 2))), 2, "2-D"),
    ):
        with pytest.raises(ValueError, match=message):
            NMFRegressor(2, loss=loss).fit(x, targets)
    with pytest.raises(ValueError, match="Negative"):
        NMFRegressor(2).fit(x, y).predict(-x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"zero_inflated": True}, "set loss='kullback-leibler'"),
        ({"objective": "joint", "loss": 1}, "objective='joint' needs"),
        ({"solver": "hals", "loss": "logistic"}, "solver='hals' needs"),
        ({"gamma": 1}, "belong to objective='joint'"),
        ({"forgetting": 0}, "forgetting cannot be 0"),
    ],
)
def test_bad_parameters(options, message):
    with pytest.raises(ValueError, match=message):
        NMFRegressor(2, **options).fit(*noisy(20))


@pytest.mark.parametrize(
    ("shape", "chunks"), [((20_000, 2000), (200, 2000)), ((2000, 20_000), (2000, 200))]
)
def test_memory_stays_under_the_limit(shape, chunks):
    warm_up = """
        import dask, dask.array as da, numpy as np, dfactor
        def fit(shape, chunks):
            x = np.random.default_rng(0).random((shape[0], 5))
            y = da.ones(shape, chunks=chunks) * 2
            dfactor.NMFRegressor(2, objective="joint", tol=0, max_iter=1).fit(x, y)
        dask.config.set({"dfactor.memory-limit": "32MB", "num_workers": 2})
        fit((600, 2000), (200, 1000))
    """
    assert peak_growth(warm_up, f"fit({shape}, {chunks})") < 32e6
