"""NumPy and NetCDF files as lazy xarray objects."""

from functools import partial
from math import prod
from typing import Any

import numpy as np
import xarray as xr

from dfactor.io.lazy_arrays import from_reader, row_chunks
from dfactor.io.zarr_stores import pick
from dfactor.labels.axes import default_dims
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
