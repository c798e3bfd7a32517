"""The user's own inputs, such as weather and events, which are known ahead of time."""

import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dfactor.forecast.calendars import Grid
from dfactor.forecast.dates import as_times
from dfactor.forecast.flows import FlowLayout, read_frame
from dfactor.labels.matching import some
from dfactor.ops.arrays import Array, divide
from dfactor.ops.rounding import resolution
from dfactor.store import Location


@dataclass(frozen=True)
class Inputs:
    """Made of JSON values, so that it is saved with the model."""

    names: list[str]
    scales: list[list[float]]
    """The lowest, mean and highest value of each input in the first fit."""
    steps: list[int]
    values: list[list[float | None]]

    @classmethod
    def of(cls, data: Any, grid: Grid, first: int, stop: int) -> "Inputs":
        """Scaled by the steps from `first` to `stop` alone: later values are not known yet."""
        if data is None:
            return cls([], [], [], [])
        table = _by_step(data, grid)
        past = table.loc[first : stop - 1]
        if past.isna().all().any():
            empty = some(past.columns[past.isna().all()])
            raise ValueError(f"The inputs {empty} have no value at any time of the history")
        scales = past.agg(["min", "mean", "max"]).to_numpy().tolist()
        return cls(table.columns.tolist(), scales, [], [])._holding(table)

    def merged(self, data: Any, grid: Grid) -> "Inputs":
        if data is None:
            return self
        table = _by_step(data, grid)
        if sorted(table.columns) != sorted(self.names):
            raise ValueError(
                f"The inputs are {table.columns.tolist()}, but the model has {self.names}"
            )
        return self._holding(table.combine_first(self._table)[self.names])

    def since(self, first: int) -> "Inputs":
        return self._holding(self._table.loc[first:])

    def require(self, steps: Array, times: pd.Index) -> None:
        missing = self._table.reindex(steps).isna().to_numpy()
        if missing.any():
            row, column = np.argwhere(missing)[0]
            raise ValueError(
                f"The input {self.names[column]!r} has no value at {times[row]}. A forecast needs "
                "the inputs at each of its times"
            )

    def gates(self, first: int, count: int) -> Array:
        """Each input from 0 to 1, and 1 minus that, so that it can lower a forecast with a
        coefficient that is not negative. A gap takes the mean."""
        if not self.names:
            return np.empty((0, count), np.float32)
        low, mean, high = np.array(self.scales)
        values = self._table.reindex(range(first, first + count)).to_numpy()
        span = np.where(high - low > resolution(np.float64) * abs(high), high - low, 0)
        share = divide(np.where(np.isnan(values), mean, values) - low, span).clip(0, 1).T
        return np.ascontiguousarray(np.concatenate([share, 1 - share]), np.float32)

    @property
    def _table(self) -> pd.DataFrame:
        return pd.DataFrame(self.values or None, pd.Index(self.steps, np.int64), self.names, float)

    def _holding(self, table: pd.DataFrame) -> "Inputs":
        values = table.astype(object).where(table.notna(), None).to_numpy().tolist()
        return replace(self, steps=table.index.tolist(), values=values)


def count_inputs(data: Any, grid: Grid) -> int:
    return 0 if data is None else int(_by_step(data, grid).shape[1])


def _by_step(data: Any, grid: Grid) -> pd.DataFrame:
    if isinstance(data, str | os.PathLike):
        data = read_frame(Location.of(data), FlowLayout())
    data = data.to_pandas() if isinstance(data, xr.DataArray | xr.Dataset) else data
    table = pd.DataFrame(data).rename(columns=str)
    if len(words := table.select_dtypes(exclude=["number", "bool"]).columns):
        raise ValueError(f"The inputs {some(words)} are not numbers")
    times, table = as_times(table.index), table.astype(float)
    if np.isinf(table.to_numpy()).any():
        raise ValueError(f"The inputs hold infinity at {times[np.isinf(table).any(axis=1)][0]}")
    # Weather has rows at night too, when the places may have none.
    used = grid.wall(grid.floor(times)) == grid.local(times)
    rows, steps = grid.place(times[used])
    return table[used].iloc[rows].set_axis(steps).sort_index()
