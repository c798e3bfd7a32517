"""What a forecaster knows, and the three things done with it: start, take in rows, forecast.

The last one to two weeks of rows are kept as they came, and all before them is settled into
each location's profiles and sums. Each time the kept rows reach two weeks, the older week is
settled and the coefficients are solved again.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from dfactor.engine import Blocks, Run
from dfactor.forecast import factors, locations
from dfactor.forecast.calendars import Grid
from dfactor.forecast.factors import Shared
from dfactor.forecast.inputs import Inputs
from dfactor.forecast.locations import Lesson, Placement, Places
from dfactor.forecast.profiles import Days, roll
from dfactor.models.nmf import NMF
from dfactor.ops.arrays import Array

_CHECKED_WEEKS = 2


@dataclass(frozen=True)
class Timeline:
    grid: Grid
    holidays: str | Sequence[str] | None
    inputs: Inputs
    first: int
    """The step of the first row at hand."""

    def over(self, count: int) -> tuple[Days, Array]:
        days = self.grid.days(self.first, count, self.holidays)
        return days, self.inputs.gates(self.first, count)

    def after(self, count: int) -> "Timeline":
        first = self.first + count
        return replace(self, first=first, inputs=self.inputs.since(first))


@dataclass(frozen=True)
class History:
    timeline: Timeline
    unit: float
    """A power of two. Everything here is in this unit, so float32 can hold its squares."""
    panel: Array
    shared: Shared
    factor_carry: Array
    places: Places
    histograms: Array
    recent: Array
    """(locations, steps): the rows that are not settled."""

    @classmethod
    def fit(
        cls,
        data: Blocks,
        placement: Placement,
        timeline: Timeline,
        panel: tuple[Array, Array],
        shape: tuple[int, int],
        seed: int,
    ) -> "History":
        """`panel` has the numbers and rows of some locations; `shape` the horizon and rank."""
        (index, y), (horizon, rank) = panel, shape
        days, gates = timeline.over(placement.length + horizon)
        whole = factors.filled(y, factors.blank(len(y), days), days)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            basis = NMF(min(rank, *y.shape), random_state=seed).fit(whole.T).components_
        scores, carry = factors.scores_of(whole, basis), factors.blank(len(basis), days)
        shared = factors.fit_shared(y, basis, roll(scores, carry, days)[0], days, gates, horizon)
        one = Places.new(1, days.per_day, shared.pooled, len(basis))
        nothing = np.empty(0)
        start = cls(timeline, placement.unit, index, shared, carry, one, nothing, nothing)
        return start._taught(data, placement, scores)

    @property
    def horizon(self) -> int:
        return len(self.shared.pooled)

    @property
    def stop(self) -> int:
        """The step after the last row."""
        return self.timeline.first + int(self.recent.shape[1])

    def with_rows(self, y: Array, first: int, where: Array, count: int) -> "History":
        """With the values of `y`, which starts at the step `first`, for the locations `where` of
        `count` in all. NaN changes nothing."""
        y = y[:, : np.flatnonzero(np.isfinite(y).any(axis=0)).max(initial=-1) + 1]
        (known, kept), start = self.recent.shape, first - self.timeline.first
        length = max(kept, start + y.shape[1]) if y.size else kept
        recent = np.full((count, length), np.nan, np.float32)
        recent[:known, :kept] = self.recent
        cells = where, slice(start, start + y.shape[1])
        recent[cells] = np.where(np.isnan(y), recent[cells], y)
        places = self.places
        if count > known:
            per_day, rank = self.timeline.grid.per_day, len(self.shared.basis)
            new = Places.new(count - known, per_day, self.shared.pooled, rank)
            places = Places(*map(np.concatenate, zip(places.arrays, new.arrays, strict=True)))
        return replace(self, recent=recent, places=places)

    def followed_by(self, y: Array) -> "History":
        """With these next rows of every location, in the data's unit, even if they are empty."""
        return replace(self, recent=np.hstack([self.recent, y / np.float32(self.unit)]))

    def refreshed(self, run: Run) -> "History":
        """With all but the last week settled, if that is due."""
        length = self.recent.shape[1]
        if length < 2 * self.timeline.grid.week:
            return self
        data = Blocks(run, self.recent, self.places.by_name)
        per_day, rank = self.timeline.grid.per_day, len(self.shared.basis)
        locations.require_room(data, per_day, self.shared.pooled.shape, rank)
        placement = Placement(np.arange(length), np.arange(length), length)
        return self._taught(data, placement, self.scores())

    def scores(self) -> Array:
        """Of the factors, along the recent rows."""
        days = self.timeline.over(self.recent.shape[1])[0]
        whole = factors.filled(self.recent[self.panel], self.places.carry[self.panel], days)
        return factors.scores_of(whole, self.shared.basis)

    def forecast(
        self, run: Run, leads: Array, origins: int, silent_days: float, level: float | None
    ) -> Array:
        """From each of the last `origins` rows; see `locations.forecast`."""
        length, places = self.recent.shape[1], self.places
        days, gates = self.timeline.over(length + int(leads.max()))
        signals = roll(self.scores(), self.factor_carry, days)[0]
        drivers = factors.drivers_of(self.shared, signals, days, gates, leads, length - origins)
        spread, unknown = places.spread, np.isnan(places.spread)
        if level and unknown.any():  # A location without a record gets that of a poor one.
            known = spread[~unknown.any(axis=1)]
            spread = np.where(unknown, np.quantile(known, 0.9, axis=0) if len(known) else 1, spread)
        aux = {"carry": places.carry, "loadings": places.loadings, "terms": places.terms}
        data = Blocks(run, self.recent, aux | {"spread": spread})
        band = (self.histograms, level) if level else None
        bands = locations.forecast(data, days, drivers, int(silent_days * days.per_day), band)
        return np.asarray(bands * self.unit, np.float32)

    def _taught(self, data: Blocks, placement: Placement, scores: Array) -> "History":
        week = self.timeline.grid.week
        (days, gates), cut = (
            self.timeline.over(placement.length + self.horizon),
            placement.length - week,
        )
        signals, carry = roll(scores, self.factor_carry, days, cut)
        leads = np.arange(1, self.horizon + 1)
        drivers = factors.drivers_of(self.shared, signals, days, gates, leads, 0)
        pooled, checked = self.shared.pooled, _CHECKED_WEEKS * week
        lesson = Lesson(placement, days, drivers, scores, pooled, cut, checked)
        places, recent, histograms = locations.learn(data, lesson)
        return replace(
            self,
            timeline=self.timeline.after(cut),
            factor_carry=carry,
            places=places,
            histograms=histograms
            if histograms.any() or not self.histograms.size
            else self.histograms,
            recent=recent,
        )
