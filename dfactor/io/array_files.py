"""NumPy, NetCDF and Parquet files as lazy xarray objects."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import xarray as xr
from dask.utils import natural_sort_key

from dfactor.io.lazy_arrays import chunk_bytes, even, from_calls, from_reader, row_chunks
from dfactor.io.zarr_stores import pick
from dfactor.labels.axes import default_dims, labelled_table, names_rows
from dfactor.ops.arrays import Array
from dfactor.store import Location
from dfactor.store.stamps import Stamp


def open_npy(place: Location) -> xr.DataArray:
    stamp = Stamp.of(place)
    with place.fs.open(place.path, "rb") as file:
        is_first = np.lib.format.read_magic(file) == (1, 0)
        read = (
            np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
        )
        shape, by_column, dtype = read(file)
        offset = file.tell()
    if dtype.kind not in "biufc" or not shape:
        raise ValueError(f"{place} must hold an array of numbers, not {dtype} of the shape {shape}")
    if place.fs.size(place.path) < offset + prod(shape) * dtype.itemsize:
        raise ValueError(f"{place} is damaged: it is too short for the shape {shape}")
    stored = shape[::-1] if by_column else shape
    chunks = row_chunks(stored, dtype.itemsize)
    meta = np.empty((0,) * len(shape), dtype.newbyteorder("="))
    values = from_reader(
        partial(stamp.call, _read_npy, place, offset, stored, dtype), chunks, meta, place
    )
    return xr.DataArray(values.T if by_column else values, dims=default_dims(len(shape))).rename(
        None
    )


def _read_npy(
    place: Location,
    offset: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    where: tuple[slice, ...],
) -> Array:
    """Chunks grow from the last axis, so each is one run of bytes."""
    out = np.empty([part.stop - part.start for part in where], dtype)
    first = int(np.ravel_multi_index([part.start for part in where], shape)) if out.size else 0
    with place.fs.open(place.path, "rb") as file:
        file.seek(offset + first * dtype.itemsize)
        if file.readinto(out.reshape(-1).view(np.uint8)) < out.nbytes:
            raise ValueError(f"{place} has become shorter since it was opened")
    return out.astype(dtype.newbyteorder("="), copy=False)


def open_netcdf(place: Location, name: str | None, engine: str) -> xr.DataArray | xr.Dataset:
    stamp = Stamp.of(place)
    source = place.path if place.local else place.fs.open(place.path, "rb")
    options = {"phony_dims": "sort"} if engine == "h5netcdf" else {}
    dataset = xr.open_dataset(source, engine=engine, cache=False, **options)  # type: ignore[arg-type]
    for key, variable in dataset.data_vars.items():
        if variable.ndim and variable.dtype.kind in "biufc":
            stored = variable.encoding.get("chunksizes")
            chunks = row_chunks(variable.shape, variable.dtype.itemsize, stored)
            read = partial(stamp.call, _read_variable, variable.variable)
            lazy = from_reader(read, chunks, np.empty((0,) * variable.ndim, variable.dtype), place)
            dataset[key] = variable.variable.copy(data=lazy)
    return pick(dataset, name, place)


def _read_variable(variable: xr.Variable, where: tuple[slice, ...]) -> Array:
    return variable[where].to_numpy()


def open_parquet(place: Location, labels: Sequence[str] | None) -> xr.DataArray:
    """A file, or a folder of them. A chunk is some columns of one row group."""
    names = [] if place.fs.isfile(place.path) else sorted(place.files(), key=natural_sort_key)
    files = [place / name for name in names if name.endswith(".parquet")] or [place]
    stamps = {file.path: Stamp.of(file) for file in files}
    footers = [_footer(file) for file in files]
    schema = footers[0].schema.to_arrow_schema()
    described = _label_columns(schema, labels, place)
    data = [field for field in schema if field.name not in described]
    if not data:
        raise ValueError(f"{place} has no column of numbers; it has {schema.names[:5]}")
    dtype = np.dtype("f4" if all(field.type == pa.float32() for field in data) else "f8")
    groups = [
        (file, i, footer.row_group(i).num_rows)
        for file, footer in zip(files, footers, strict=True)
        for i in range(footer.num_row_groups)
    ]
    heights, columns = tuple(rows for *_, rows in groups), [field.name for field in data]
    if not sum(heights):
        raise ValueError(f"{place} has no rows")
    widths = even(len(data), chunk_bytes() / dtype.itemsize / max(heights))
    bands = [columns[i : i + widths[0]] for i in range(0, len(data), widths[0])]
    alone = len(groups) * len(bands) == 1
    calls = [
        (stamps[file.path].call, _read_group, file, i, band, dtype, alone)
        for file, i, _ in groups
        for band in bands
    ]
    values = from_calls(calls, (heights, widths), np.empty((0, 0), dtype), place)
    about = pd.concat([_read_labels(file, described) for file in files], ignore_index=True)
    return labelled_table(values, [about[name] for name in described], columns)


def _footer(place: Location) -> Any:
    try:
        return pq.read_metadata(place.path, filesystem=place.fs)
    except pa.ArrowInvalid as error:
        raise ValueError(f"{place} is damaged: {error}") from None


def _label_columns(schema: Any, labels: Sequence[str] | None, place: Location) -> list[str]:
    """pandas' index, those asked for, and all that are not numbers."""
    if lost := [name for name in labels or () if name not in schema.names]:
        raise ValueError(f"{place} has no column named {lost[0]!r}")
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    named = [name for name in index if isinstance(name, str)]
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    text = [field.name for field in schema if not any(kind(field.type) for kind in kinds)]
    first = schema[0]
    keys = labels is None and pa.types.is_integer(first.type) and names_rows(first.name)
    leading = [first.name] * (keys or first.name in text)
    return list(dict.fromkeys([*named, *leading, *(labels or ()), *text]))


def _read_labels(place: Location, names: list[str]) -> pd.DataFrame:
    with place.fs.open(place.path, "rb") as file:
        return (
            pq.ParquetFile(file).read(names).to_pandas(ignore_metadata=True, date_as_object=False)
        )


def _read_group(
    place: Location, group: int, names: list[str], dtype: np.dtype[Any], alone: bool
) -> Array:
    """Only a chunk that is `alone` may take every core."""
    with place.fs.open(place.path, "rb") as file:
        table = pq.ParquetFile(file).read_row_group(group, names, use_threads=alone)
    if lost := set(names) - set(table.column_names):
        raise ValueError(f"{place} lacks the column {min(lost)!r}, which the files before it have")
    out, kind = np.empty((len(names), table.num_rows), dtype), pa.from_numpy_dtype(dtype)
    for row, name in zip(out, names, strict=True):
        row[:] = table[name].cast(kind, safe=False).to_numpy()
    return out.T
