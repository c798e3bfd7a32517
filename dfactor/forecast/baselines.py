"""The simpler forecasts that a backtest compares with.

The three regressions use the inputs of Kato, Tsuchida and Yadohisa (2019): two flags for the
kind of day, five for the time of day, and the last three values of the three busiest locations.
"""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from sklearn.cross_decomposition import PLSRegression
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dfactor.models.regression import NMFRegressor
from dfactor.ops.arrays import Array
from dfactor.ops.profiles import LATEST, WEEK, Days, roll
from dfactor.solvers.forecast.factors import blank

_HUBS, _LAGS, _PERIODS, _RANK = 3, 3, 5, 8

_REGRESSIONS: dict[str, Callable[[int], Any]] = {
    "multivariate regression": lambda _: make_pipeline(StandardScaler(), Ridge()),
    "PLS": PLSRegression,
    "NMF regression": NMFRegressor,
}
BASELINES = ("persistence", "seasonal naive", "weekly profile", *_REGRESSIONS)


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
