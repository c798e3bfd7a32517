"""Forecasts from rolling origins, scored against what then happened and against simpler ones.

The three regressions among those use the inputs of Kato, Tsuchida and Yadohisa (2019): two flags
for the kind of day, five for the time of day, and the last three values of the three busiest
locations.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.base import clone
from sklearn.cross_decomposition import PLSRegression
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dfactor.engine import Run
from dfactor.forecast import locations
from dfactor.forecast.calendars import Grid, duration
from dfactor.forecast.factors import blank
from dfactor.forecast.flows import LOCATION, TIME, Flows, names_of
from dfactor.forecast.forecaster import BANDS, FlowForecaster, check_level
from dfactor.forecast.history import History
from dfactor.forecast.locations import Placement
from dfactor.forecast.profiles import LATEST, WEEK, Days, roll
from dfactor.labels.axes import COMPONENT, Dims
from dfactor.models.parameters import check_parameters
from dfactor.models.regression import NMFRegressor
from dfactor.ops.arrays import Array, divide

SCORES = ("rmse", "mae", "correlation", "coverage", "minimum")
MODEL, HORIZON = "model", "horizon"

_SHOWN = 4
# The history as read, as signals, and in float64 for the regressions.
_HISTORY_COPIES = 20

_HUBS, _LAGS, _PERIODS, _RANK = 3, 3, 5, 8

_REGRESSIONS: dict[str, Callable[[int], Any]] = {
    "multivariate regression": lambda _: make_pipeline(StandardScaler(), Ridge()),
    "PLS": PLSRegression,
    "NMF regression": NMFRegressor,
}
BASELINES = ("persistence", "seasonal naive", "weekly profile", *_REGRESSIONS)


def backtest(
    Y: Any,
    model: FlowForecaster | None = None,
    *,
    test: str | pd.Timedelta | None = None,
    horizons: Sequence[int] | None = None,
    level: float = 0.8,
    refresh: bool = True,
    dim: Dims = None,
    inputs: Any = None,
) -> xr.Dataset:
    """Forecast the end of `Y` from every step, as a scheduled job would have, and score it.

    Parameters
    ----------
    Y : DataArray, DataFrame or path
        As for `FlowForecaster.fit`. It is held in memory.
    model : FlowForecaster, optional
        Its parameters are used; it is not changed.
    test : str or Timedelta, optional
        How much of the end to forecast, such as "14D". By default a quarter, up to four weeks.
    horizons : list of int, optional
        Those to score; by default all.
    level : float
        Of the prediction intervals.
    refresh : bool
        Whether the coefficients are solved again each week, as `update` does.
    dim, inputs
        As for `FlowForecaster.fit`.

    Returns
    -------
    Dataset
        ``rmse``, ``mae``, ``correlation``, ``coverage`` and the ``minimum`` forecast, by model
        and horizon, on the values that were observed and that the model forecast. ``scored`` is
        their share of all that were observed, and ``rmse_overall`` counts the others as forecasts
        of 0. Also the forecasts of the busiest locations, and the factors' ``patterns``.

    Examples
    --------
    >>> hours = pd.date_range("2025-03-03", periods=28 * 24, freq="h")
    >>> counts = np.random.default_rng(0).poisson(np.outer(hours.hour, [5, 20]))
    >>> found = backtest(pd.DataFrame(counts, hours), FlowForecaster(2))
    >>> bool((found.rmse.sel(model="dfactor") < found.rmse.sel(model="persistence")).all())
    True
    """
    model = FlowForecaster() if model is None else clone(model)
    check_parameters(model)
    check_level(level)
    leads = np.unique(np.arange(1, model.horizon + 1) if horizons is None else horizons)
    if not len(leads) or not np.isin(leads, range(1, model.horizon + 1)).all():
        raise ValueError(f"horizons must be from 1 to the model's {model.horizon}, not {horizons}")
    flows = Flows.of(Y, dim)
    grid = model.grid_of(flows.times)
    rows, steps = grid.place(flows.times)
    first = int(steps.min())
    with flows.labelled_errors(), Run("backtest") as run:
        data = flows.matrix.transposed(run)
        length = int(np.ptp(steps)) + 1
        size = 4 * data.shape[0] * length * _HISTORY_COPIES
        data.require(size / 8, "the history", "Backtest some of the locations")
        y = locations.gather(data, Placement(rows, steps - first, length, model.zeros_missing))
        y = y[:, : np.flatnonzero(np.isfinite(y).any(axis=0)).max(initial=0) + 1]
        targets = np.arange(_start_of_test(grid, first, y.shape[1], test), y.shape[1])
        trained = int(targets[0] - leads[-1]) + 1
        if trained < 2 * grid.week:
            raise ValueError(
                f"The history is too short: the test period and the horizon leave {max(trained, 0)}"
                f" steps to learn from, and two weeks ({2 * grid.week}) are needed"
            )
        model.fit(flows.rows(grid.floor(flows.times) < first + trained), inputs=inputs)
        history = model.history
        later = y[:, history.stop - first :]
        made = _replay(run, history, later, leads, model.silent_days, level, refresh)

    observed, days = y[:, targets], grid.days(first, y.shape[1] + leads[-1], model.holidays)
    if np.isnan(observed).all() or np.isnan(made).all():
        raise ValueError("No location has both a history and a value in the test period")
    baselines, shown = (
        Baselines(y, days, trained),
        np.argsort(-np.nansum(observed, axis=1))[:_SHOWN],
    )
    scores, shares, overall, traces = [], [], [], []
    for k, lead in enumerate(leads):
        bands = made[:, :, k, targets - lead - (history.stop - 1 - first)].swapaxes(0, 1)
        used = np.isfinite(observed) & np.isfinite(bands[0])
        rivals = [_score(observed, used, baseline) for baseline in baselines.at(lead, targets)]
        scores.append([_score(observed, used, *bands), *rivals])
        shares.append(used.sum() / np.isfinite(observed).sum())
        overall.append(_score(observed, np.isfinite(observed), np.nan_to_num(bands[0]))[0])
        traces.append(bands[:, shown])

    by_score, by_band = np.transpose(scores, (2, 1, 0)), np.transpose(traces, (1, 0, 3, 2))
    patterns = model.to_dataset()["patterns"]
    return xr.Dataset(
        {name: ((MODEL, HORIZON), score) for name, score in zip(SCORES, by_score, strict=True)}
        | {
            name: ((HORIZON, TIME, LOCATION), band)
            for name, band in zip(BANDS, by_band, strict=True)
        }
        | {"scored": (HORIZON, shares), "rmse_overall": (HORIZON, overall)}
        | {"observed": ((TIME, LOCATION), observed[shown].T)}
        | {"patterns": patterns.assign_coords(description=(COMPONENT, model.descriptions_))},
        {
            MODEL: ["dfactor", *BASELINES],
            HORIZON: leads,
            TIME: grid.wall(first + targets),
            LOCATION: names_of(flows.matrix.features, shown),
        },
        {"level": level},
    )


def _start_of_test(grid: Grid, first: int, length: int, test: str | pd.Timedelta | None) -> int:
    if test is None:
        return length - max(min(length // 4, 4 * grid.week), 1)
    start = grid.wall(np.array([first + length - 1])) - duration(test, "test")
    return int(replace(grid, naive_utc=False).floor(start)[0]) + 1 - first


def _replay(
    run: Run,
    history: History,
    later: Array,
    leads: Array,
    silent_days: float,
    level: float,
    refresh: bool,
) -> Array:
    """(locations, bands, leads, origins), from the last fitted row and from each later one.

    Between two refreshes the coefficients stay the same, so those origins are done together.
    """
    stride, forecasts = history.timeline.grid.week if refresh else later.shape[1] + 1, []
    for start in range(0, later.shape[1] + 1, stride):
        if start:
            history = history.followed_by(later[:, start - 1 : start]).refreshed(run)
        rows = later[:, start : start + stride - 1]
        history = history.followed_by(rows)
        forecasts.append(history.forecast(run, leads, rows.shape[1] + 1, silent_days, level))
    return np.concatenate(forecasts, axis=-1)


def _score(observed: Array, used: Array, forecast: Array, *bounds: Array) -> list[float]:
    y, made = observed[used].astype(np.float64), forecast[used].astype(np.float64)
    if not len(y):
        return [np.nan] * len(SCORES)
    covariance = np.mean((y - y.mean()) * (made - made.mean()))
    return [
        np.sqrt(np.mean((y - made) ** 2)),
        np.abs(y - made).mean(),
        float(divide(covariance, y.std() * made.std())),
        float(np.mean((bounds[0][used] <= y) & (y <= bounds[1][used]))) if bounds else np.nan,
        made.min(),
    ]


class Baselines:
    """Of `y` (locations, steps). The regressions learn from its first `trained` steps."""

    def __init__(self, y: Array, days: Days, trained: int) -> None:
        signals = roll(y, blank(len(y), days), days)[0]
        self.filled, self.weekly = signals.now[:, LATEST].copy(), signals.ahead[:, :, 0].copy()
        self.days, self.trained = days, trained
        self.hubs = np.argsort(-self.filled[:, :trained].sum(axis=1))[:_HUBS]

    def at(self, lead: int, targets: Array) -> Iterator[Array]:
        """(locations, targets) for each of `BASELINES`."""
        yield self.filled[:, targets - lead]
        yield self.filled[:, targets - WEEK * self.days.per_day]
        yield self.weekly[:, (lead - 1) // self.days.per_day, targets]
        past = np.arange(lead + _LAGS, self.trained)
        x, y = self._inputs(lead, past), self.filled[:, past].T.astype(np.float64)
        for make in _REGRESSIONS.values():
            # Flags that add up to 1 make the inputs singular, which each fit copes with.
            with warnings.catch_warnings(action="ignore"):
                model = make(min(_RANK, y.shape[1])).fit(x, y)
            yield model.predict(self._inputs(lead, targets)).reshape(len(targets), -1).T

    def _inputs(self, lead: int, targets: Array) -> Array:
        days = self.days
        period = (days.first_slot + targets) % days.per_day * _PERIODS // days.per_day
        lags = [self.filled[self.hubs][:, targets - lead - lag].T for lag in range(_LAGS)]
        return np.hstack([np.eye(2)[days.off[targets]], np.eye(_PERIODS)[period], *lags])
