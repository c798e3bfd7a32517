from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import dfactor
from benchmarks import forecast_accuracy
from dfactor import FlowForecaster, backtest
from dfactor.cli import main
from tests.forecast.city import city

WEEK = 168
FLOWS = Path(__file__).parents[3] / "shared/data/flows"


def as_array(counts):
    return xr.DataArray(counts, dims=("time", "station"))


@pytest.fixture(scope="module")
def counts():
    return city(42)


@pytest.fixture(scope="module")
def fitted(counts):
    return FlowForecaster(3, 3).fit(counts[: 3 * WEEK])


def copy_of(model):
    twin = FlowForecaster(**model.get_params())
    twin._learned = model.learned
    return twin


@pytest.mark.parametrize("chunks", [{"time": 100}, {"station": 2}, {"time": 77, "station": 4}])
def test_any_chunking_gives_the_same(counts, fitted, scheduler, chunks, tmp_path):
    as_array(counts[: 3 * WEEK]).T.chunk(chunks).rename("n").to_zarr(tmp_path / "y.zarr")
    model = FlowForecaster(3, 3).fit(tmp_path / "y.zarr")
    assert (model.n_passes_, model.predict().dims) == (2, ("time", "station"))
    np.testing.assert_allclose(model.predict(), fitted.predict(), rtol=1e-3)


@pytest.mark.parametrize("scale", [2.0**-70, 2.0**70])
def test_units_do_not_matter(counts, fitted, scale):
    found = FlowForecaster(3, 3).fit((counts[: 3 * WEEK] * scale).astype("f4")).predict(level=0.8)
    np.testing.assert_allclose(found / scale, fitted.predict(level=0.8), rtol=1e-4)


def test_factors_read_as_what_was_planted(fitted):
    assert sorted(text.split(":")[0] for text in fitted.descriptions_) == [
        "weekday evenings",
        "weekday mornings",
        "weekend middays",
    ]
    morning = next(i for i, text in enumerate(fitted.descriptions_) if "mornings" in text)
    assert set(fitted.components_.loc[morning].nlargest(2).index) == {"p0", "p3"}


@settings(max_examples=6)
@given(st.integers(5 * WEEK - 30, 6 * WEEK - 5), st.integers(0, 99))
def test_no_forecast_changes_when_later_values_do(counts, cut, seed):
    counts = counts.iloc[:, :3]
    changed = counts.copy()
    changed[cut:] = np.random.default_rng(seed).poisson(300, changed[cut:].shape)
    one, other = (
        backtest(own, FlowForecaster(2, 1), test="14D", horizons=[2])[
            ["forecast", "lower", "upper"]
        ]
        .sel(time=slice(None, counts.index[cut + 1]))
        .sortby("location")
        for own in (counts, changed)
    )
    xr.testing.assert_equal(one, other)


def test_a_backtest_is_what_updates_would_have_given(counts):
    model = FlowForecaster(26, 2)
    found = backtest(counts, model, test="10D", horizons=[1, 26])
    stop = 32 * 24 - 25
    model.fit(counts[:stop])
    for later in (stop + 30, stop + WEEK - 1, stop + WEEK, stop + WEEK + 9):
        made, stop = model.update(counts[stop:later]).predict(level=0.8), later
        for lead in (1, 26):
            own = found.sel(horizon=lead, time=made.index[lead - 1])
            for band in ("forecast", "lower", "upper"):
                expected = made[band].iloc[lead - 1][own.location.values]
                np.testing.assert_allclose(own[band], expected, rtol=1e-4)


def test_sums_add_up_however_the_rows_arrive(counts, fitted):
    at_once, weekly = copy_of(fitted).update(counts[3 * WEEK :]), copy_of(fitted)
    for week in range(3, 6):
        weekly.update(counts[week * WEEK : (week + 1) * WEEK])
    np.testing.assert_allclose(weekly.history.places.sums, at_once.history.places.sums, rtol=1e-4)
    np.testing.assert_allclose(weekly.predict(), at_once.predict(), rtol=1e-2)
    assert not np.allclose(weekly.history.places.terms, fitted.history.places.terms, atol=1e-3)


def test_late_and_corrected_rows(counts, fitted):
    new = counts[3 * WEEK : 3 * WEEK + 20]
    untidy = new.drop(new.index[15])
    untidy.iloc[-2, 1] = 9000
    model = copy_of(fitted).update(untidy.iloc[::-1, ::-1])
    expected = copy_of(fitted).update(new).predict()
    assert not model.predict().equals(expected)
    assert model.update(new.iloc[[15]]).update(new.iloc[[-2], [1]]).predict().equals(expected)
    with pytest.warns(UserWarning, match="5 row.* settled"):
        assert model.update(counts[:5] * 2).predict().equals(expected)


def test_locations_appear_and_fall_silent(counts, fitted):
    later = counts[3 * WEEK : -12].drop(columns="p0").assign(new=lambda own: 2 * own.p2)
    model = copy_of(fitted).update(later[:48])
    assert np.isfinite(model.predict(level=0.8)).all(axis=None)
    made = model.update(later[48:]).predict()
    assert made.p0.isna().all()
    np.testing.assert_allclose(made.new, 2 * made.p2, rtol=0.15)
    assert np.isfinite(model.components_.new).all()


def test_closed_hours(counts):
    open_ = counts[(counts.index.hour >= 6) & (counts.index.hour < 22)].copy()
    open_.loc[open_.index.hour < 8, "p0"] = 0
    open_.loc[open_.index.hour < 8, "p1"] = np.nan
    made = FlowForecaster(3, 2).fit(open_).predict(level=0.8)
    assert made.index.hour.tolist() == [6, 7, 8]
    assert (made.upper.p0 == 0).tolist() == made.forecast.p1.isna().tolist() == [True, True, False]


def test_dead_sensors_and_empty_rows_at_the_end(counts):
    gaps = counts[: 3 * WEEK].copy()
    gaps.iloc[300:480, 2] = gaps.iloc[-9:] = np.nan
    gaps = gaps.mask(gaps == 0)
    expected = FlowForecaster(2, 2).fit(gaps[:-9]).predict()
    assert (
        FlowForecaster(2, 2, zeros_missing=True)
        .fit(gaps.fillna(0).astype("u2"))
        .predict()
        .equals(expected)
    )


def test_a_holiday_is_a_day_off():
    counts = city(22, start="2025-05-12")[:-23]  # Up to the King's Birthday, a Monday.
    plain, told = (FlowForecaster(8, 2, holidays=own).fit(counts) for own in (None, "NZ"))
    assert told.predict().p0.iloc[-1] < 30 < 100 < plain.predict().p0.iloc[-1]
    dated = FlowForecaster(8, 2, holidays=["2025-06-02"]).fit(counts)
    assert dated.predict().equals(told.predict())


def test_an_input_can_lower_the_forecast(counts):
    hours = pd.date_range(counts.index[0], periods=len(counts) + 2, freq="h")
    rain = pd.DataFrame({"rain": 1.0 * (np.random.default_rng(0).random(len(hours)) < 0.3)}, hours)
    wet = counts.mul(1 - 0.6 * rain.rain[:-2], axis=0)[:-12]
    model = FlowForecaster(2, 2).fit(wet, inputs=rain[: len(wet)])
    dry, soaked = (model.predict(inputs=0 * rain + value) for value in (0, 1))
    assert 0.3 < soaked.p2.sum() / dry.p2.sum() < 0.65
    with pytest.raises(ValueError, match="'rain' has no value at 2025-04-13 12:00"):
        model.predict()
    told, plain = (backtest(wet, FlowForecaster(1, 2), inputs=own).rmse[0] for own in (rain, None))
    assert told < 0.8 * plain


@pytest.mark.parametrize("start", ["2025-03-10", "2025-10-06"])
def test_clock_changes(start):
    zone = "Europe/Paris"
    counts, stop = city(23, 3, start=start, tz=zone), 20 * 24 - 2
    model = FlowForecaster(24, 1).fit(counts[:stop])
    made = model.predict()
    assert made.index.equals(counts.index[stop : stop + 24])
    assert made.p2.idxmax().hour == 13
    for row in range(stop, stop + 7):
        model.update(counts[row : row + 1])
        assert model.predict().index.equals(counts.index[row + 1 : row + 25])

    expected = FlowForecaster(2, 1).fit(counts).predict()
    local = FlowForecaster(2, 1, timezone=zone).fit(counts.tz_localize(None))
    assert local.predict().equals(expected.tz_localize(None))
    utc = FlowForecaster(2, 1, timezone=zone, clock="utc").fit(counts.tz_convert(None))
    assert utc.predict().equals(expected.tz_convert(None))


@pytest.mark.parametrize(
    ("spoil", "options", "cause"),
    [
        (lambda y: y[:300], {}, "too short"),
        (lambda y: y * np.nan, {}, "too short"),
        (lambda y: y * 0, {}, "Every count is 0"),
        (lambda y: pd.concat([y, y[5:6]]), {}, "03-03 05:00:00 is repeated, and there is no timez"),
        (lambda y: pd.concat([y, y[5:6]]), {"timezone": "Europe/Paris"}, "no clock change in Eu"),
        (lambda y: y.assign(p1=y.p1.mask(y.index.day == 9, -2)), {}, "Negative.*03-09.*=p1"),
        (lambda y: y.assign(p1=y.p1.mask(y.index.day == 9, np.inf)), {}, "infinity.*03-09.*=p1"),
        (
            lambda y: y.rename({y.index[3]: y.index[3] + pd.Timedelta("7min")}),
            {},
            "03:07:00 is off",
        ),
        (lambda y: y.rename({y.index[3]: pd.Timestamp("1970")}), {}, "Is one of them wrong"),
        (lambda y: y.reset_index(drop=True), {}, "labelled by time"),
        (lambda y: y.rename(columns={"p1": "p0"}), {}, "repeated: 'p0'"),
        (lambda y: y.to_numpy(), {}, "has no times"),
        (lambda y: y, {"horizon": 169}, "168 steps of a week"),
        (lambda y: y, {"holidays": "Narnia"}, "'Narnia'"),
        (lambda y: y, {"timezone": "Mars/Olympus"}, "no timezone 'Mars"),
    ],
)
def test_bad_input_is_named(counts, spoil, options, cause):
    with pytest.raises(ValueError, match=cause):
        FlowForecaster(**options).fit(spoil(counts))


def test_a_failed_update_changes_nothing(counts, fitted):
    model = copy_of(fitted)
    with pytest.raises(ValueError, match="Negative"):
        model.update(-counts[3 * WEEK :])
    with pytest.raises(ValueError, match="to 2052-01-01.* wrong"):
        model.update(counts[:1].set_axis(pd.DatetimeIndex(["2052"])))
    assert model.predict().equals(fitted.predict())


def test_a_fit_with_a_checkpoint_is_the_same(counts, fitted, tmp_path):
    model = FlowForecaster(3, 3).fit(counts[: 3 * WEEK], checkpoint=tmp_path / "progress")
    assert model.predict(level=0.8).equals(fitted.predict(level=0.8))


def test_daily_counts_of_one_place(counts):
    daily = counts.p0.resample("D").sum()
    made = FlowForecaster(7).fit(daily).predict(level=0.8).forecast.p0
    assert made[:5].min() > 2 * made[5:].max() > 0


def test_a_state_too_large_is_refused():
    with (
        dask.config.set({"dfactor.memory-limit": "1MB"}),
        pytest.raises(MemoryError, match="state"),
    ):
        FlowForecaster(24, 1).fit(city(14, 120))


def grid_of_places(counts):
    values = counts.to_numpy().reshape(-1, 2, 3)
    return xr.DataArray(values, {"time": counts.index, "origin": ["a", "b"], "to": [1, 2, 3]})


@pytest.mark.parametrize("kind", [lambda y: y.tz_localize("Asia/Tokyo"), as_array, grid_of_places])
def test_a_loaded_model_carries_on(counts, kind, tmp_path):
    y = kind(counts)
    model = FlowForecaster(2, 2, holidays=["JP"]).fit(y[: 3 * WEEK])
    model.save(tmp_path / "model.zarr")
    loaded = dfactor.load(tmp_path / "model.zarr").update(y[3 * WEEK :])
    assert loaded.predict(level=0.9).equals(model.update(y[3 * WEEK :]).predict(level=0.9))


def test_the_accessor_and_the_commands(counts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = as_array(counts).dfactor.flow_forecaster(2, 2)
    result.to_zarr("result.zarr")
    assert (result.lower <= result.forecast).all()
    assert result.components.dims == ("component", "station")
    counts.to_csv("counts.csv")
    as_array(counts).rename("n").to_zarr("counts.zarr")
    for line in [
        "fit flow-forecaster counts.csv model.zarr --horizon 2 -k 2",
        "info model.zarr",
        "transform model.zarr counts.zarr next.zarr",
        "backtest counts.csv --horizon 2 -k 2 --test 3D --output scores.zarr --plot scores.png",
    ]:
        done = CliRunner().invoke(main, line.split())
        assert done.exit_code == 0, done.output
    assert "seasonal naive" in done.output
    assert Path("scores.png").stat().st_size
    np.testing.assert_allclose(xr.open_zarr("next.zarr").forecast, result.forecast, rtol=1e-5)
    naive = np.sqrt(((counts - counts.shift(WEEK))[-72:] ** 2).mean(axis=None))
    np.testing.assert_allclose(xr.open_zarr("scores.zarr").rmse.sel(model="seasonal naive"), naive)


@pytest.mark.parametrize("horizon", [1, 24])
@pytest.mark.parametrize("name", ["Auckland", "Hangzhou", "Birmingham"])
def test_real_data(name, horizon):
    if name != "Auckland" and not FLOWS.exists():
        pytest.skip("The transdim files are not here")
    found = forecast_accuracy.measure(name, FLOWS, horizon).sel(model="dfactor", horizon=horizon)
    assert found.rmse_overall <= 1.03 * forecast_accuracy.REFERENCE[name][horizon > 1]
    assert 0.75 <= found.coverage <= 0.85
    assert found.minimum >= 0
