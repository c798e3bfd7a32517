"""Parquet, a file or a folder of them, as row groups that any worker can read."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any
from uuid import UUID, uuid4

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import xarray as xr
from dask.utils import natural_sort_key

from dfactor.io.formats import is_hidden, starts_as
from dfactor.io.lazy_arrays import chunk_bytes, even, from_calls
from dfactor.labels.axes import COLUMN, COMPONENT, ROW, coordinates, labelled_table, names_rows
from dfactor.ops.arrays import Array
from dfactor.store import Location
from dfactor.store.location import at_once
from dfactor.store.stamps import Stamp

_FOOTERS = 16
_UNNAMED = "__index_level_0__"
_NUMBERS = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)


@dataclass(frozen=True)
class _File:
    stamp: Stamp
    opening: UUID = dataclasses.field(default_factory=uuid4)
    """A process keeps the footer for as long as the same call of `open` is being read."""


@dataclass(frozen=True)
class RowGroup:
    file: _File
    number: int
    rows: int
    implied: Mapping[str, Any]
    """Columns that the file does not store: its folder's keys, and a range that pandas named."""

    def read(self, schema: Any, threads: bool = False) -> Any:
        """An Arrow table of these columns and types. One that the file lacks is null."""
        stamp = self.file.stamp
        with stamp.unchanged(), _opened(stamp) as stream:
            reader = pq.ParquetFile(
                stream, metadata=_footer(self.file), pre_buffer=not stamp.file.local
            )
            table = reader.read_row_group(self.number, schema.names, use_threads=threads)
        stored = dict(zip(table.column_names, table.columns, strict=True))
        columns = [stored.get(name) or self._implied(name) for name in schema.names]
        return pa.table(columns, schema.names).cast(schema, safe=False)

    def _implied(self, name: str) -> Any:
        value = self.implied.get(name)
        return pa.array(value) if isinstance(value, range) else pa.repeat(value, self.rows)


@dataclass(frozen=True)
class ParquetTable:
    schema: Any
    """Of all the files together: pandas' index first, and the folders' keys last."""
    index: list[str]
    keys: list[str]
    groups: list[RowGroup]

    @classmethod
    def open(cls, place: Location) -> "ParquetTable":
        files = list(map(_File, at_once(Stamp.of, _files(place))))
        footers = at_once(_footer, files)
        schemas = [footer.schema.to_arrow_schema() for footer in footers]
        key_schema, keys = _keys(place, [file.stamp.file for file in files])
        groups, index = [], dict[str, None]()
        for file, footer, schema, implied in zip(files, footers, schemas, keys, strict=True):
            first, ranges = 0, _ranges(schema, footer.num_rows)
            index |= dict.fromkeys(_stored_index(schema))
            index |= {
                n: None for n, span in ranges.items() if n != _UNNAMED or span != range(len(span))
            }
            for number in range(footer.num_row_groups):
                rows = footer.row_group(number).num_rows
                counted = {name: whole[first : first + rows] for name, whole in ranges.items()}
                groups.append(RowGroup(file, number, rows, implied | counted))
                first += rows
        try:
            stored = pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException as error:
            raise ValueError(f"The files of {place} cannot be one table: {error}") from None
        fields = {name: pa.field(name, pa.int64()) for name in index}
        fields |= {field.name: field.with_nullable(True) for field in stored}
        added = [field for field in key_schema if field.name not in fields]
        names = [field.name for field in added]
        return cls(pa.schema([*fields.values(), *added]), list(index), names, groups)

    @property
    def counters(self) -> list[str]:
        """Whole numbers that pandas or Dask stored as an index without a name."""
        unnamed = [n for n in self.index if n.startswith(("__index_level_", "__null_dask_index"))]
        return [name for name in unnamed if pa.types.is_integer(self.schema.field(name).type)]

    def columns(self, names: Sequence[str]) -> Any:
        return pa.schema([self.schema.field(name) for name in names])

    def frame(self, names: Sequence[str]) -> pd.DataFrame:
        schema = self.columns(names)
        tables = at_once(lambda group: group.read(schema), self.groups if names else ())
        return as_frame(pa.concat_tables(tables or [schema.empty_table()]))


def as_frame(table: Any) -> pd.DataFrame:
    """Text stays in Arrow's form, in which ids are several times quicker to code."""
    text = dict.fromkeys((pa.string(), pa.large_string()), pd.StringDtype("pyarrow"))
    return table.to_pandas(date_as_object=False, types_mapper=text.get)


def read_frame(group: RowGroup, schema: Any) -> pd.DataFrame:
    return as_frame(group.read(schema))


def open_parquet(place: Location, labels: Sequence[str] | None) -> xr.DataArray:
    """A chunk is some columns of one row group."""
    table = ParquetTable.open(place)
    described = _label_columns(table, labels, place)
    data = [field for field in table.schema if field.name not in described]
    if not data:
        raise ValueError(f"{place} has no column of numbers; it has {table.schema.names[:5]}")
    kind = pa.float32() if all(field.type == pa.float32() for field in data) else pa.float64()
    groups, columns = [g for g in table.groups if g.rows], [field.name for field in data]
    if not groups:
        raise ValueError(f"{place} has no rows")
    heights, meta = tuple(group.rows for group in groups), np.empty((0, 0), kind.to_pandas_dtype())
    widths = even(len(data), chunk_bytes() / meta.itemsize / max(heights))
    bands = [
        pa.schema([(name, kind) for name in columns[first : first + widths[0]]])
        for first in range(0, len(data), widths[0])
    ]
    alone = len(groups) * len(bands) == 1
    calls = [(_read_band, group, band, alone) for group in groups for band in bands]
    values = from_calls(calls, (heights, widths), meta, place)
    about = table.frame(described)
    stored, keys = (
        [about[n] for n in described if (n in table.keys) == key] for key in (False, True)
    )
    keyed = coordinates(keys, ROW, (ROW, COLUMN, COMPONENT))
    return labelled_table(values, stored, columns).assign_coords(keyed)


def _label_columns(table: ParquetTable, labels: Sequence[str] | None, place: Location) -> list[str]:
    """pandas' index, those asked for, all that are not numbers, and the folders' keys."""
    schema = table.schema
    if lost := [name for name in labels or () if name not in schema.names]:
        raise ValueError(f"{place} has no column named {lost[0]!r}")
    text = [
        field.name
        for field in schema
        if not any(is_kind(field.type) for is_kind in _NUMBERS) and field.name not in table.keys
    ]
    first = next((field for field in schema if field.name not in table.index), schema[0])
    ids = labels is None and pa.types.is_integer(first.type) and names_rows(first.name)
    leading = [first.name] * (ids or first.name in text)
    return list(dict.fromkeys([*table.index, *leading, *(labels or ()), *text, *table.keys]))


def _read_band(group: RowGroup, schema: Any, alone: bool) -> Array:
    """Only a chunk that is `alone` may take every core."""
    out = np.empty((len(schema), group.rows), schema[0].type.to_pandas_dtype())
    for row, column in zip(out, group.read(schema, alone).columns, strict=True):
        row[:] = column.to_numpy()
    return out.T


def _files(place: Location) -> list[Location]:
    if place.fs.isfile(place.path):
        return [place]
    names = sorted((name for name in place.files() if not is_hidden(name)), key=natural_sort_key)
    files = [place / name for name in names]
    return [f for f in files if f.path.endswith(".parquet") or starts_as(f) == "Parquet"]


def _keys(place: Location, files: list[Location]) -> tuple[Any, list[dict[str, Any]]]:
    """What folders such as ``year=2020`` say of each file."""
    names = [file.path.removeprefix(place.path) for file in files]
    if not any("=" in str(PurePosixPath(name).parent) for name in names):
        return pa.schema([]), [{} for _ in files]
    paths, options = [file.path for file in files], {"partition_base_dir": place.path}
    dataset = ds.dataset(paths, None, "parquet", place.fs, "hive", **options)
    keys = {f.path: ds.get_partition_keys(f.partition_expression) for f in dataset.get_fragments()}
    return dataset.partitioning.schema, [keys[path] for path in paths]


def _levels(schema: Any) -> list[Any]:
    return list((schema.pandas_metadata or {}).get("index_columns", []))


def _stored_index(schema: Any) -> list[str]:
    return [level for level in _levels(schema) if level in schema.names]


def _ranges(schema: Any, rows: int) -> dict[str, range]:
    """pandas stores a RangeIndex by its ends, which say nothing of a part of that frame."""
    ranges = {
        str(level["name"] or _UNNAMED): range(level["start"], level["stop"], level["step"])
        for level in _levels(schema)
        if isinstance(level, dict)
    }
    return {n: span for n, span in ranges.items() if len(span) == rows and n not in schema.names}


@lru_cache(_FOOTERS)
def _footer(file: _File) -> Any:
    with _opened(file.stamp) as stream:
        try:
            return pq.read_metadata(stream)
        except pa.ArrowInvalid as error:
            raise ValueError(f"{file.stamp.file} is damaged: {error}") from None


@contextmanager
def _opened(stamp: Stamp) -> Iterator[Any]:
    """Without fsspec's reading ahead: Arrow asks for just the bytes that it needs."""
    place, size = stamp.file, stamp.seen and stamp.seen[0]
    with place.fs.open(place.path, "rb", cache_type="none", size=size) as file:
        yield file
