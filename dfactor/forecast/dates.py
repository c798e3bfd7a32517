"""Dates and times as people spell them. A spelling that reads two ways is refused."""

import re
import warnings
from collections.abc import Iterator

import pandas as pd
from pandas.tseries.api import guess_datetime_format

_OFFSET = r"\d:\d\d(?::\d\d(?:\.\d+)?)?\s?(?:Z|UTC|[-+]\d\d(?::?\d\d)?)$"
_NUMERIC = re.compile(r"\d{1,2}([-/.])\d{1,2}\1(\d{4}|\d\d)\b")
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p", " %I %p")


def as_times(labels: pd.Index, time_format: str | None = None) -> pd.DatetimeIndex:
    """`labels` as timestamps. Text with UTC offsets comes back in UTC."""
    if labels.hasnans:
        raise ValueError(f"Row {labels.isna().argmax() + 1} of the data has no time")
    if isinstance(labels, pd.PeriodIndex):
        return labels.to_timestamp()
    if labels.dtype.kind == "M" or labels.inferred_type in ("date", "datetime"):
        return pd.DatetimeIndex(labels)
    if labels.inferred_type not in ("string", "categorical") and time_format is None:
        raise ValueError(
            f"The rows must be labelled by time, not by values such as {labels[:1].tolist()[0]!r}. "
            "Give the data a DatetimeIndex or a time coordinate, or name its time column"
        )
    codes, spelled = labels.factorize()
    text = pd.Index(spelled.astype(str)).str.replace(r"\s+", " ", regex=True).str.strip()
    return _parse(text, time_format)[codes].rename(labels.name)


def with_clock(dates: pd.DatetimeIndex, clock: pd.Series) -> pd.DatetimeIndex:
    """Dates plus a column of times of day: 6, "06:30", "6:30 pm" or a range like "6:00-6:59"."""
    codes, spelled = pd.factorize(clock, use_na_sentinel=False)
    pattern = r"(?i)^\s*(\d\d?)(?:\.0|:(\d\d)(?::(\d\d))?)?\s*(?:([ap])m)?\s*(?:-.*)?$"
    parts = pd.Series(spelled.astype(str)).str.extract(pattern)
    hours, minutes, seconds = (pd.to_numeric(parts[i]) for i in range(3))
    if (wrong := ~(hours <= 24) | (minutes > 59)).any():
        raise ValueError(f"{spelled[wrong.argmax()]!r} in {clock.name!r} is not a time of day")
    hours = hours.where(parts[3].isna(), hours % 12 + 12 * parts[3].isin(["p", "P"]))
    total = 3600 * hours + 60 * minutes.fillna(0) + seconds.fillna(0)
    return dates + pd.to_timedelta(total.to_numpy()[codes], "s")


def _parse(text: pd.Index, time_format: str | None) -> pd.DatetimeIndex:
    zoned = text.str.contains(_OFFSET)
    if zoned.any() and not zoned.all():
        raise ValueError(
            f"The time {text[zoned][0]!r} has a UTC offset, but {text[~zoned][0]!r} has none"
        )
    readings = {
        spelling: pd.to_datetime(text, format=spelling, errors="coerce", utc=bool(zoned.any()))
        for spelling in ([time_format] if time_format else _formats(text[0]))
    }
    whole = {spelling: times for spelling, times in readings.items() if not times.hasnans}
    if not whole:
        best = min(readings.values(), key=lambda times: times.isna().sum())
        wanted = f"the time_format {time_format!r}" if time_format else "a time like the others"
        raise ValueError(
            f"{text[best.isna()][0]!r} cannot be read as {wanted}. Mend it, or give a time_format"
        )
    (one, times), *others = whole.items()
    for other, rival in others:
        if (differ := times != rival).any():
            raise ValueError(
                f"The date {text[differ][0]!r} is ambiguous: it may be {times[differ][0]:%d %B} or "
                f"{rival[differ][0]:%d %B}. Give the time_format, {one!r} or {other!r}"
            )
    return times


def _formats(first: str) -> Iterator[str]:
    if match := _NUMERIC.match(first):
        mark, year = match[1], "%Y" if len(match[2]) == 4 else "%y"
        zone = "%z" * bool(re.search(_OFFSET, first))
        # Nobody puts the month first with dots.
        for order in (["%d", "%m"], ["%m", "%d"])[: 1 if mark == "." else 2]:
            yield from (mark.join([*order, year]) + clock + zone for clock in _CLOCKS)
        return
    yield "ISO8601"
    if re.search("[A-Za-z]{3}", first):  # The month has a name, so the order is plain.
        yield "mixed"
    elif first[:4].isdigit():
        with warnings.catch_warnings(action="ignore"):
            yield guess_datetime_format(first) or "ISO8601"
