"""Turns each kind of table that users hold into a `RecordTable`."""

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from math import ceil
from operator import getitem
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
import zarr
from dask.task_spec import List, Task, TaskRef

from dfactor.engine.backends import Graph, active_backend
from dfactor.engine.passes import add_tasks, task_name
from dfactor.engine.spill import Spilled, fetch
from dfactor.engine.threads import stop_if_cancelled
from dfactor.io.dask_frames import is_dask_frame
from dfactor.io.formats import detect
from dfactor.io.internals import is_in_memory
from dfactor.io.text import open_table
from dfactor.io.zarr_reads import with_checked_reads
from dfactor.io.zarr_stores import open_zarr, with_zeros_restored
from dfactor.records.table import RECORDS, RecordTable, plain_column
from dfactor.store import Location, PathLike

_MOST_RECORDS = 2**20
# What a record takes while its ids are coded and its part is sorted, beside the rest of a fit.
_RECORD_BYTES = 800
# About the least that a line of compressed text takes.
_LINE_BYTES = 8
_PIECES_AT_ONCE = 16


@dataclass(frozen=True)
class _Wanted:
    name: str
    required: Sequence[str]
    optional: Sequence[str] | None
    ids: Sequence[str]

    def among(self, present: Iterable[Hashable]) -> list[str]:
        present = list(present)
        for column in self.required:
            if column not in present:
                raise ValueError(f"The {self.name} lacks the column {column!r}; it has {present}")
        optional: Sequence[Any] = present if self.optional is None else self.optional
        names = [name for name in dict.fromkeys((*self.required, *optional)) if name in present]
        if repeated := [column for column in names if present.count(column) > 1]:
            raise ValueError(f"The {self.name} has more than one column {repeated[0]!r}")
        return names


def as_table(
    data: Any,
    required: Sequence[str],
    optional: Sequence[str] | None = (),
    *,
    name: str = "table",
    ids: Sequence[str] = (),
) -> RecordTable:
    """The named columns of a pandas or Dask DataFrame, a Dataset, a dict of columns, or a path
    to Zarr, Parquet or CSV. No record is read.

    With `optional` None, every column is taken. In a CSV file, the columns `ids` stay text.
    """
    wanted = _Wanted(name, required, optional, ids)
    if isinstance(data, str | os.PathLike | Location):
        place = Location.of(data)
        with place.private():
            return replace(_from_path(place, wanted), sources=(str(place),))
    if isinstance(data, xr.Dataset):
        return _from_arrays({name: data[name] for name in wanted.among(data.variables)}, wanted)
    if isinstance(data, Mapping):
        data = pd.DataFrame({name: data[name] for name in wanted.among(data)})
    if isinstance(data, pd.DataFrame) or is_dask_frame(data):
        return _from_frame(data, wanted)
    raise ValueError(
        f"The {name} must be a DataFrame, a Dataset, or a path to Zarr, Parquet or CSV, with the "
        f"columns {list(required)}; it is a {type(data).__name__}"
    )


def stream(path: PathLike) -> Iterator[pd.DataFrame]:
    """Every column of a stored table, a part at a time. Those of a CSV file stay text."""
    table = as_table(path, (), None)
    if not table.text:
        yield from (part.compute() for part in table.to_delayed())
        return
    pieces = open_table(path, header=True).pieces(text=table.columns)
    while batch := list(islice(pieces, _PIECES_AT_ONCE)):
        yield _joined(batch)


def part_length() -> int:
    """How many records a task may work on at once."""
    backend = active_backend()
    return int(np.clip(backend.memory // (backend.threads * _RECORD_BYTES), 1000, _MOST_RECORDS))


def _from_path(place: Location, wanted: _Wanted) -> RecordTable:
    if (kind := detect(place)) == "Zarr":
        node = zarr.open(place.store(), mode="r")
        columns = wanted.among(sorted(node.array_keys()) if isinstance(node, zarr.Group) else [])
        return _from_arrays({column: open_zarr(place, column) for column in columns}, wanted)
    if kind == "text":
        return _from_text(place, wanted)
    if kind != "Parquet":
        raise ValueError(
            f"The {wanted.name} must be Zarr, Parquet or text, but {place} is {kind} data"
        )
    return _from_parquet(place, wanted)


def _from_parquet(place: Location, wanted: _Wanted) -> RecordTable:
    from dfactor.io.parquet import ParquetTable, read_frame  # Slow to import.

    file = ParquetTable.open(place)
    columns = wanted.among(name for name in file.schema.names if name not in file.counters)
    groups, graph = [group for group in file.groups if group.rows], Graph()
    if not groups:
        return _from_frame(file.frame(columns), wanted)
    schema = file.columns(columns)
    keys = add_tasks(graph, task_name(RECORDS, "group"), read_frame, [(g, schema) for g in groups])
    parts = _even_parts(list(map(TaskRef, keys)), [group.rows for group in groups])
    return RecordTable(wanted.name, tuple(columns), tuple(parts), graph, lazy=True)


def _from_text(place: Location, wanted: _Wanted) -> RecordTable:
    """Text can only be read from its start: one task parses it, and others share the pieces."""
    file = open_table(place, header=True)
    columns, name = wanted.among(file.names), task_name(RECORDS, "parse")
    count = ceil(place.fs.size(place.path) / (_LINE_BYTES * part_length()))
    graph: Graph = {name: Task(name, _parse, file, columns, wanted.ids, part_length())}
    shares = [(TaskRef(name), number, count) for number in range(count)]
    keys = add_tasks(graph, f"share-{name}", _share, shares)
    parts = tuple(Task(None, _joined, TaskRef(key)) for key in keys)
    return RecordTable(wanted.name, tuple(columns), parts, graph, lazy=True, text=True)


def _parse(file: Any, columns: list[str], ids: Sequence[str], room: int) -> list[Any]:
    """Pieces past the first `room` records wait on disk."""
    pieces: list[Any] = []
    for piece in file.pieces(columns, text=ids):
        stop_if_cancelled()
        room -= len(piece)
        pieces.append(piece if room >= 0 or not pieces else Spilled(piece))
    return pieces


def _share(pieces: list[Any], number: int, count: int) -> list[Any]:
    share = pieces[len(pieces) * number // count : len(pieces) * (number + 1) // count]
    return share or [pieces[0].iloc[:0]]


def _joined(pieces: list[Any]) -> pd.DataFrame:
    frames = list(map(fetch, pieces))
    return frames[0] if len(frames) == 1 else pd.concat(frames, ignore_index=True)


def _from_frame(frame: Any, wanted: _Wanted) -> RecordTable:
    in_memory = isinstance(frame, pd.DataFrame)
    levels = (frame if in_memory else frame._meta).index.names
    levels = [level for level in levels if level is not None and level not in frame.columns]
    columns = wanted.among([*frame.columns, *levels])
    if set(levels) & set(columns):
        frame = frame[[column for column in columns if column not in levels]].reset_index()
    frame = frame[columns]
    if not in_memory:
        return _from_collection(frame, columns, wanted)
    length = part_length()
    parts = (frame.iloc[start : start + length] for start in range(0, len(frame) or 1, length))
    return RecordTable(wanted.name, tuple(columns), tuple(parts))


def _from_arrays(arrays: Mapping[str, Any], wanted: _Wanted) -> RecordTable:
    if not arrays:
        raise ValueError(f"The {wanted.name} has no columns")
    if len({array.shape for array in arrays.values()}) > 1 or any(
        a.ndim != 1 for a in arrays.values()
    ):
        shapes = {column: array.shape for column, array in arrays.items()}
        raise ValueError(f"The columns of the {wanted.name} must be 1-D and equally long: {shapes}")
    variables = [
        with_zeros_restored(array).variable.to_base_variable() for array in arrays.values()
    ]
    if all(map(is_in_memory, variables)) or not variables[0].size:
        return _from_frame(
            _frame(*(variable.data for variable in variables), names=list(arrays)), wanted
        )
    stored = next((variable.chunks[0] for variable in variables if variable.chunks), _MOST_RECORDS)
    read = [
        with_checked_reads(variable.chunk({variable.dims[0]: stored}).data)
        for variable in variables
    ]
    frames = da.map_blocks(
        _frame, *(frame for frame, _ in read), names=list(arrays), meta=np.empty(0), token="records"
    )
    table = _from_collection(frames, list(arrays), wanted)
    parts = tuple(_even_parts(table.parts, frames.chunks[0]))
    return replace(
        table, parts=parts, sources=tuple(place for _, places in read for place in places)
    )


def _even_parts(chunks: Sequence[Task | TaskRef], lengths: Sequence[int]) -> Iterator[Task]:
    """Join short chunks and cut long ones. Dask's rechunking would read far ahead of the work."""
    most = part_length()
    step = max(most // max(lengths), 1)
    for first in range(0, len(chunks), step):
        joined = Task(None, _joined, List(*chunks[first : first + step]))
        for start in range(0, sum(lengths[first : first + step]), most):
            yield Task(None, getitem, joined, slice(start, start + most))


def _from_collection(frames: Any, columns: Sequence[str], wanted: _Wanted) -> RecordTable:
    parts = list(frames.to_delayed())
    tasks = tuple(Task(None, pd.DataFrame, TaskRef(part.key)) for part in parts)
    return RecordTable(wanted.name, tuple(columns), tasks, dict(parts[0].dask), lazy=True)


def _frame(*columns: Any, names: Sequence[str]) -> pd.DataFrame:
    return pd.DataFrame(dict(zip(names, map(plain_column, columns), strict=True)), copy=False)
