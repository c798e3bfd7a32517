"""The places that data or a result was read from, which no output may replace."""

from collections.abc import Iterator
from typing import Any

import dask.array as da
import pandas as pd
import xarray as xr
from dask.task_spec import Task
from fsspec.core import OpenFile

from dfactor.engine.plan import SOURCES
from dfactor.io.internals import operands_of
from dfactor.io.zarr_reads import with_checked_reads
from dfactor.store import Location


def sources_of(*data: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(place for item in data for place in _places(item)))


def marked(result: Any, sources: tuple[str, ...]) -> Any:
    """A labelled result that remembers its `sources`, even once it has been computed."""
    if sources and isinstance(result, xr.Dataset):
        for variable in result.data_vars.values():
            marked(variable, sources)
    elif sources and isinstance(result, xr.DataArray):
        result.encoding[SOURCES] = sources
    return result


def noted_sources(data: xr.DataArray | xr.Dataset) -> tuple[str, ...]:
    """What `marked` noted, or xarray when it opened a file."""
    members = [data, *data.values()] if isinstance(data, xr.Dataset) else [data]
    opened = (member.encoding.get("source") for member in members)
    files = [
        str(Location.of(path)) for path in opened if isinstance(path, str) and "://" not in path
    ]
    return *files, *(place for member in members for place in member.encoding.get(SOURCES, ()))


def _places(data: Any) -> Iterator[str]:
    if isinstance(data, xr.Dataset | xr.DataArray):
        yield from noted_sources(data)
        lazy = [data.data] if isinstance(data, xr.DataArray) and data.chunks else []
        yield from sources_of(*(data.values() if isinstance(data, xr.Dataset) else lazy))
    elif isinstance(data, da.Array):
        yield from with_checked_reads(data)[1]
    elif hasattr(data, "to_dask_array") and not isinstance(data, pd.DataFrame):
        yield from (str(Location.of(path)) for step in data.expr.walk() for path in _paths(step))


def _paths(step: Any) -> list[Any]:
    """Of a step of a Dask DataFrame. One that reads text has a task for each piece of a file."""
    operands = operands_of(step)
    if (paths := operands.get("path")) is not None:
        return paths if isinstance(paths, list) else [paths]
    tasks = (item for iterable in operands.get("iterables", ()) for item in iterable)
    given = (arg for task in tasks if isinstance(task, Task) for arg in task.args)
    return [file.full_name for file in given if isinstance(file, OpenFile)]
