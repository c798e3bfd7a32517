"""Factors in a form that people read: a week, and a few words."""

import numpy as np
import pandas as pd

from dfactor.forecast.calendars import Grid
from dfactor.forecast.flows import names_of
from dfactor.labels.axes import Axis
from dfactor.ops.arrays import Array

WEEKDAY, SLOT = "weekday", "time_of_day"

_DAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]
_PARTS = {0: "nights", 5: "mornings", 11: "middays", 14: "afternoons", 17: "evenings", 22: "nights"}
_LEAD = 1.3
_NAMED = 3


def pattern_axes(grid: Grid) -> dict[str, Axis]:
    clock = grid.wall(np.arange(grid.per_day))
    slots = clock.strftime("%H:%M:%S" if clock.second.any() else "%H:%M")
    return {
        WEEKDAY: Axis.of_index(pd.Index(_DAYS), WEEKDAY),
        SLOT: Axis.of_index(slots, SLOT),
    }


def describe(patterns: Array, components: Array, grid: Grid, axis: Axis) -> list[str]:
    """Such as "weekday mornings: Central, Harbour"."""
    hours = grid.wall(np.arange(grid.per_day)).hour
    parts = np.array(list(_PARTS.values()))[np.searchsorted(list(_PARTS), hours, "right") - 1]
    descriptions = []
    for week, mix in zip(np.nan_to_num(patterns), np.nan_to_num(components), strict=True):
        working, off = week[:5].max(axis=0), week[5:].max(axis=0)
        days, day = "all week,", working + off
        if working.max() > _LEAD * off.max():
            days, day = "weekday", working
        elif off.max() > _LEAD * working.max():
            days, day = "weekend", off
        when = parts[day.argmax()] if day.max() > _LEAD * day.mean() else "all day"
        busiest = [i for i in np.argsort(-mix)[:_NAMED] if mix[i] > 0.1 * mix.max()]
        names = names_of(axis, busiest)
        descriptions.append(f"{days} {when}: {'; '.join(names)}" if week.any() else "unused")
    return descriptions
