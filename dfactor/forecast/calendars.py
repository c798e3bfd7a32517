"""Timestamps as numbered steps on the local clock, and the kind of day that each step is on.

Step ``day * per_day + slot`` counts only the slots that the data has, so a night without rows
takes no steps. Every day has the same slots: the hour that a clock change skips is a gap, and
of the hour that it repeats only the first counts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from zoneinfo import ZoneInfo

import holidays as public_holidays
import numpy as np
import pandas as pd

from dfactor.forecast.profiles import WEEK, Days
from dfactor.ops.arrays import Array

_DAY = 86_400
_THURSDAY = 3  # 1 January 1970.
_WEEKEND = (5, 6)
_MOST_STEPS_A_ROW = 50


@dataclass(frozen=True)
class Grid:
    """The steps of a day, and the clock that they are read on. It is made of JSON values."""

    slots: list[int]
    """Seconds after the start of the day."""
    day_start: int
    """Seconds after midnight."""
    timezone: str | None
    naive_utc: bool
    """Whether a timestamp without a zone is in UTC, and not on the local clock."""

    @classmethod
    def of(cls, times: pd.DatetimeIndex, timezone: str | None, utc: bool, hour: int) -> "Grid":
        if timezone is not None:
            check_timezone(timezone)
        elif times.tz is not None:
            timezone = _name_of(times)
        clock = cls([0], 3600 * hour, timezone, utc)
        seconds = np.unique(clock._seconds(times))
        if len(seconds) < 2:
            raise ValueError("The history is too short: it has one time. Two weeks are needed")
        gaps, counts = np.unique(np.diff(seconds), return_counts=True)
        step = int(gaps[counts.argmax()])
        if _DAY % step:
            raise ValueError(
                f"The rows are {pd.Timedelta(seconds=step)} apart, but a day must hold a whole "
                "number of steps. Resample them"
            )
        offset = int(np.bincount(seconds % step).argmax())
        stray = clock._seconds(times) % step != offset
        if stray.any():
            raise ValueError(
                f"The time {times[stray][0]} is off the grid of the others, which are "
                f"{pd.Timedelta(seconds=step)} apart. Resample the rows"
                + (", or name their timezone" if utc or times.tz else "")
            )
        return cls(np.unique(seconds % _DAY).tolist(), clock.day_start, timezone, utc)

    @property
    def per_day(self) -> int:
        return len(self.slots)

    @property
    def week(self) -> int:
        return WEEK * self.per_day

    @property
    def step(self) -> pd.Timedelta:
        return pd.Timedelta(seconds=int(np.diff([*self.slots, self.slots[0] + _DAY]).min()))

    def place(self, times: pd.DatetimeIndex, after: int | None = None) -> tuple[Array, Array]:
        """The rows that count, and the step of each. They may continue from the step `after`."""
        steps = self.floor(times)
        if (stray := self.wall(steps) != self.local(times)).any():
            raise ValueError(
                f"The time {times[stray][0]} is not one of the model's {self.per_day} steps of "
                "the day. Resample the rows, or fit the model again"
            )
        if self._absolute(times):
            again, twice = times.duplicated(), self.instants(steps) < self.instant(times)
        else:
            number = pd.Series(steps).groupby(steps).cumcount().to_numpy()
            twice = (number == 1) & (self.instants(steps) < self.instants(steps, first=False))
            again = (number > 0) & ~twice
        if again.any():
            why = f"no clock change in {self.timezone} explains it"
            if self.timezone is None:
                why = "there is no timezone whose clock change could explain it"
            raise ValueError(f"The time {times[again][0]} is repeated, and {why}")
        rows = np.flatnonzero(~twice)
        reach = steps if after is None else np.append(steps, after)
        if len(rows) and np.ptp(reach) > _MOST_STEPS_A_ROW * max(len(rows), self.week):
            first, last = self.wall(np.array([reach.min(), reach.max()]))
            raise ValueError(
                f"The times run from {first} to {last}, so nearly every step would be a gap. "
                "Is one of them wrong?"
            )
        return rows, steps[rows]

    def floor(self, times: pd.DatetimeIndex) -> Array:
        """The last step that is not after each time."""
        days, seconds = np.divmod(self._seconds(times), _DAY)
        return np.asarray(days * self.per_day + np.searchsorted(self.slots, seconds, "right") - 1)

    def wall(self, steps: Array) -> pd.DatetimeIndex:
        """What the local clock shows at each step."""
        days, slots = np.divmod(steps, self.per_day)
        seconds = days * _DAY + np.take(self.slots, slots) + self.day_start
        return pd.DatetimeIndex(seconds.astype("datetime64[s]")).as_unit("ns")

    def instants(self, steps: Array, *, first: bool = True) -> pd.DatetimeIndex:
        """NaT for a step that the clock skips. Of one that it repeats, the first or the second."""
        wall = self.wall(steps)
        return wall.tz_localize(self.timezone or "UTC", np.full(len(wall), first), "NaT")

    def instant(self, times: pd.DatetimeIndex) -> pd.DatetimeIndex:
        zone = self.timezone or "UTC"
        if times.tz is not None:
            return times.tz_convert(zone)
        if self.naive_utc:
            return times.tz_localize("UTC").tz_convert(zone)
        return times.tz_localize(zone, ~times.duplicated(), "shift_forward")

    def following(self, last: pd.Timestamp, count: int, aware: bool) -> tuple[pd.Index, Array]:
        """The `count` times after `last`, in the style of the input, and their steps."""
        (origin,), hours = self.floor(pd.DatetimeIndex([last])), self.per_day // 6 + 2
        steps = np.arange(origin - hours, origin + count + hours)
        first = pd.Series(steps, self.instants(steps))
        if not aware and not self.naive_utc:
            steps = first[first.index.notna() & (steps > origin)].to_numpy()[:count]
            return self.wall(steps), steps
        both = pd.concat([first, pd.Series(steps, self.instants(steps, first=False))])
        both = both[~both.index.duplicated() & (both.index > last)].sort_index().iloc[:count]
        return (both.index if aware else both.index.tz_convert(None)), both.to_numpy()

    def days(self, first: int, count: int, holidays: str | Sequence[str] | None) -> Days:
        days = np.arange(first, first + count) // self.per_day
        weekday, (dates, weekend) = (days + _THURSDAY) % WEEK, _days_off(holidays, days)
        weekday[np.isin(days, dates) & ~np.isin(weekday, weekend)] = max(weekend)
        off = np.isin(weekday, weekend).astype(np.int64)
        return Days(weekday, off, int(first % self.per_day), self.per_day)

    def _absolute(self, times: pd.DatetimeIndex) -> bool:
        return times.tz is not None or self.naive_utc

    def local(self, times: pd.DatetimeIndex) -> pd.DatetimeIndex:
        return self.instant(times).tz_localize(None) if self._absolute(times) else times

    def _seconds(self, times: pd.DatetimeIndex) -> Array:
        return np.asarray(self.local(times).as_unit("s").asi8 - self.day_start)


def check_timezone(name: str) -> None:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"There is no timezone {name!r}. Name one like 'Europe/Paris'") from None


def duration(value: str | pd.Timedelta, name: str) -> pd.Timedelta:
    try:
        span = pd.Timedelta(value)
    except ValueError:
        span = pd.Timedelta(0)
    if not span >= pd.Timedelta(seconds=1):
        raise ValueError(f"{name} cannot be {value!r}. It should be a time span like '3h' or '14D'")
    return span


def _name_of(times: pd.DatetimeIndex) -> str:
    name = str(times.tz)
    try:
        pd.Timestamp(0, tz=name)
    except (KeyError, ValueError):
        raise ValueError(f"The zone of the times, {name}, has no name. Pass timezone=") from None
    return name


def _days_off(holidays: str | Sequence[str] | None, days: Array) -> tuple[Array, tuple[int, ...]]:
    """Holidays as days since 1970, and the weekend. Each entry is a region or a date."""
    dates: list[Any] = []
    weekend: tuple[int, ...] = _WEEKEND
    first, last = (date.year for date in days[[0, -1]].astype("datetime64[D]").tolist())
    for entry in holidays.split(",") if isinstance(holidays, str) else holidays or ():
        entry = entry.strip()
        try:
            if entry[:1].isdigit():
                dates.append(pd.to_datetime(entry, format="%Y-%m-%d").date())
                continue
            country, _, region = entry.upper().partition("-")
            calendar = public_holidays.country_holidays(
                country, region or None, range(first, last + 1)
            )
        except (NotImplementedError, ValueError):
            raise ValueError(
                f"holidays has {entry!r}, which is neither a date like '2025-12-24' nor a code "
                "that the holidays package knows, like 'NZ' or 'NZ-AUK'"
            ) from None
        dates, weekend = [*dates, *calendar], tuple(calendar.weekend)
    return np.array(dates, "datetime64[D]").astype(np.int64), weekend
