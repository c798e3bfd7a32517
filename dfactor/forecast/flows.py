"""Counts by time and location, from any container or file."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dfactor.engine import CellError
from dfactor.forecast.dates import as_times, with_clock
from dfactor.inputs.containers import as_matrix
from dfactor.io import opening
from dfactor.io.dask_frames import is_dask_frame
from dfactor.io.formats import detect
from dfactor.io.text import open_table
from dfactor.labels.axes import Axis, Dims
from dfactor.labels.matching import positions, some
from dfactor.labels.matrix import Matrix
from dfactor.ops.arrays import Array
from dfactor.records.reading import as_table
from dfactor.store import Location, PathLike

TIME, LOCATION = "time", "location"


@dataclass(frozen=True)
class FlowLayout:
    """Where a source keeps its times, locations and counts."""

    name: str | None = None
    """The variable of a Zarr store."""
    time: Sequence[str] = ()
    """The dim or column; or a column of dates and one of times of day. By default the first."""
    location: str | None = None
    """With `value`, the columns of a long table."""
    value: str | None = None
    ignore: Sequence[str] = ()
    time_format: str | None = None
    date_changes_at: int = 0
    """The hour at which the table's date moves on: earlier hours carry the day before."""


@dataclass(frozen=True)
class Flows:
    matrix: Matrix
    times: pd.DatetimeIndex

    @classmethod
    def of(cls, data: Any, dim: Dims = None) -> "Flows":
        if isinstance(data, Flows):
            return data
        names = [] if dim is None else list(dim) if isinstance(dim, list | tuple) else [dim]
        if isinstance(data, str | os.PathLike):
            return read_flows(data, FlowLayout(time=[str(name) for name in names]))
        if isinstance(data, xr.DataArray | xr.Dataset):
            dated = [d for d, labels in data.indexes.items() if labels.dtype.kind == "M"]
            matrix = as_matrix(data, names or [d for d in dated if d in data.dims][:1] or None)
            return cls(matrix, as_times(matrix.samples.index))._checked()
        frame = data.compute() if is_dask_frame(data) else data
        frame = frame.to_frame() if isinstance(frame, pd.Series) else frame
        if not isinstance(frame, pd.DataFrame):
            raise ValueError(
                f"A {type(data).__name__} has no times. Pass a DataFrame with a time index, a "
                "DataArray with a time coordinate, or a path"
            )
        frame = frame.set_index(names) if names else frame
        times, matrix = as_times(frame.index), as_matrix(frame.reset_index(drop=True))
        name = times.name if isinstance(times.name, str) else TIME
        columns = frame.columns.rename(None) if frame.columns.name == name else frame.columns
        axes = Axis.of_index(times, name), Axis.of_index(columns, LOCATION)
        return cls(replace(matrix, samples=axes[0], features=axes[1]), times)._checked()

    def rows(self, wanted: Array) -> "Flows":
        """Those that a mask picks."""
        if wanted.all():
            return self
        index, times = np.flatnonzero(wanted), self.times[wanted]
        adjacent = len(index) and np.ptp(index) == len(index) - 1
        values = self.matrix.values[slice(index[0], index[-1] + 1) if adjacent else index]
        samples = Axis.of_index(times, str(self.matrix.samples.dims[0]))
        return Flows(replace(self.matrix, values=values, samples=samples), times)

    @contextmanager
    def labelled_errors(self) -> Iterator[None]:
        try:
            yield
        except CellError as error:
            place = self.matrix.features.describe(error.column)
            raise ValueError(f"{error.cause}; see {self.times[error.row]}, {place}") from None

    def _checked(self) -> "Flows":
        labels = self.matrix.features.index
        if labels.has_duplicates:
            raise ValueError(f"These locations are repeated: {some(labels[labels.duplicated()])}")
        return self


def names_of(locations: Axis, positions: Sequence[int] | Array) -> list[str]:
    prefix = f"{locations.dims[0]}=" if len(locations.dims) == 1 else ""
    return [locations.describe(position).removeprefix(prefix) for position in positions]


def joined(known: Axis, given: Axis) -> tuple[Axis, Array]:
    """The known locations and then any new ones, and where each of the `given` is among those."""
    if len(known.dims) != 1 or len(known.parts) > 1 or known.labels(known.dims[0]) is None:
        order = positions(known, given, "locations", "The new data")
        if given.size != known.size:
            raise ValueError("Locations can be added only where one labelled dim holds them all")
        return known, np.arange(known.size) if order is None else np.argsort(order)
    old, labels = known.index, given.index
    if len(new := labels[~labels.isin(old)]):
        if pd.api.types.is_numeric_dtype(old) != pd.api.types.is_numeric_dtype(new):
            raise ValueError(
                f"The new locations {some(new)} are not labelled like the model's, {some(old)}"
            )
        old = old.append(new).rename(old.name)
        known = Axis.of_index(old, str(known.dims[0]), known.container)
    return known, old.get_indexer(labels)


def read_flows(path: PathLike, layout: FlowLayout) -> Flows:
    """A Zarr store or a NetCDF file, which stays lazy, or a table in Parquet or text."""
    place = Location.of(path)
    if detect(place) not in ("Parquet", "text"):
        flows = Flows.of(opening.open(path, layout.name), list(layout.time) or None)
    else:
        flows = Flows.of(read_frame(place, layout))
    sources = (str(place), *flows.matrix.sources)
    return replace(flows, matrix=replace(flows.matrix, sources=sources))


def read_frame(place: Location, layout: FlowLayout) -> pd.DataFrame:
    """A table, long or wide, with a row for each time and a column for each location."""
    if (layout.location is None) != (layout.value is None):
        raise ValueError("A long table needs both its location and its value column named")
    table = _read_table(place, layout)
    time = list(layout.time or table.columns[:1])
    for name in [*time, *filter(None, [layout.location, layout.value]), *layout.ignore]:
        if name not in table:
            raise ValueError(f"{place} has no column {name!r}; it has {some(table.columns)}")
    if table.empty:
        raise ValueError(f"{place} has no rows")
    times = as_times(pd.Index(table[time[0]]), layout.time_format)
    times = with_clock(times, table[time[1]]) if len(time) > 1 else times
    times = (times + pd.to_timedelta(1 * (times.hour < layout.date_changes_at), "D")).rename(TIME)
    if layout.location is None:
        wide = table.drop(columns=[*time, *layout.ignore]).set_axis(times)
        if len(words := wide.select_dtypes(exclude=["number", "bool"]).columns):
            raise ValueError(
                f"The columns {some(words)} of {place} are not numbers. Ignore them, or name the "
                "location and value columns if the table is long"
            )
        return wide
    if table[layout.location].isna().any():
        raise ValueError(f"{place} has no location at {times[table[layout.location].isna()][0]}")
    # A time that a location repeats gets a second row, for the calendar to explain or refuse.
    columns, labels = pd.factorize(table[layout.location], sort=True)
    repeat = pd.Series(columns).groupby([times, columns]).cumcount()
    rows, keys = pd.MultiIndex.from_arrays([times, repeat]).factorize(sort=True)
    values = np.full((len(keys), len(labels)), np.nan)
    values[rows, columns] = table[layout.value].to_numpy(float, na_value=np.nan)
    index = keys.get_level_values(0).rename(TIME)
    return pd.DataFrame(values, index, pd.Index(np.asarray(labels), name=LOCATION))


def _read_table(place: Location, layout: FlowLayout) -> pd.DataFrame:
    table = as_table(place, (), None)
    if not table.text:
        from dfactor.io.parquet import ParquetTable  # Slow to import.

        with place.private():
            file = ParquetTable.open(place)
            named = {*layout.time, *layout.ignore, layout.location}
            unwanted = {*file.counters, *file.keys} - named
            return file.frame([name for name in file.schema.names if name not in unwanted])
    words = {*(layout.time or table.columns[:1]), *layout.ignore, layout.location or ""}
    numbers = [layout.value] if layout.value else ()
    pieces = list(open_table(place, header=True).pieces(text=words, numbers=numbers))
    return pd.concat(pieces) if pieces else pd.DataFrame(columns=table.columns)
