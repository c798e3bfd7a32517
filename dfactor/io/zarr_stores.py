"""Zarr stores as lazy xarray objects."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
import zarr

from dfactor.labels.axes import default_dims
from dfactor.store import Location

_PACKING = ("scale_factor", "add_offset")


def open_zarr(place: Location, name: str | None) -> xr.DataArray | xr.Dataset:
    node = zarr.open(place.store(), mode="r")
    if isinstance(node, zarr.Array):
        if name is not None:
            raise ValueError(f"{place} is a single array, so it has no variable {name!r}")
        return _from_parent(place) if _dims_of(node) else from_zarr_array(node)
    arrays = dict(node.arrays())
    if name is not None and name not in arrays:
        if "/" in name or name in node:
            return open_zarr(place / name, None)
        raise ValueError(f"{place} has no variable {name!r}; it has {sorted(node.keys())}")
    if arrays and all(_dims_of(array) or not array.ndim for array in arrays.values()):
        return pick(_open_dataset(place, node), name, place)
    names = [name] if name else [n for n, array in arrays.items() if array.ndim > 1]
    if len(names) != 1:
        raise ValueError(_choose(place, node.keys()))
    return from_zarr_array(arrays[names[0]])


def pick(dataset: xr.Dataset, name: str | None, place: Location) -> xr.DataArray | xr.Dataset:
    """The variable of that name, or else the one matrix, or else all of them."""
    if name is not None and name not in dataset.variables:
        raise ValueError(f"{place} has no variable {name!r}; it has {list(dataset.data_vars)}")
    bounds = {coord.attrs.get("bounds") for coord in dataset.coords.values()}
    matrices = [n for n, v in dataset.data_vars.items() if v.ndim > 1 and n not in bounds]
    names = [name] if name else matrices
    if not names:
        raise ValueError(_choose(place, map(str, dataset.variables)))
    return dataset[names[0]] if len(names) == 1 else dataset


def _choose(place: Location, names: Iterable[str]) -> str:
    return (
        f"{place} holds no single matrix. Choose one of {sorted(names)} with name= "
        "(--name in the shell)"
    )


def from_zarr_array(array: zarr.Array[Any]) -> xr.DataArray:
    """A bare array, with packed integers and declared missing values decoded."""
    attrs = {key: array.attrs[key] for key in (*_PACKING, "missing_value") if key in array.attrs}
    if isinstance(array.attrs.get("_FillValue"), int | float):
        attrs["_FillValue"] = array.attrs["_FillValue"]
    elif array.metadata.zarr_format == 2 and array.fill_value and _dims_of(array):
        attrs["_FillValue"] = array.fill_value  # As xarray writes it.
    raw = xr.Variable(_dims_of(array) or default_dims(array.ndim), da.from_zarr(array), attrs)
    return xr.decode_cf(xr.Dataset({"values": raw}))["values"].rename(None)


def with_zeros_restored(variable: xr.DataArray) -> xr.DataArray:
    """In Zarr format 2, xarray takes the fill value for a missing one, and 0 is the default."""
    encoding = variable.encoding
    format_2 = "compressors" in encoding and encoding.get("serializer") is None
    masked = format_2 and np.array_equal(encoding.get("_FillValue", 1), 0)
    if masked and not any(key in encoding for key in (*_PACKING, "missing_value")):
        return variable.fillna(0).drop_encoding()
    return variable


def _open_dataset(place: Location, group: zarr.Group) -> xr.Dataset:
    consolidated = group.metadata.consolidated_metadata is not None
    dataset: xr.Dataset = xr.open_zarr(place.store(), consolidated=consolidated, decode_cf=False)
    if group.metadata.zarr_format == 2:
        for variable in dataset.variables.values():
            packed = any(key in variable.attrs for key in _PACKING)
            if not packed and np.array_equal(variable.attrs.get("_FillValue", 1), 0):
                del variable.attrs["_FillValue"]
    return xr.decode_cf(dataset)


def _from_parent(place: Location) -> xr.DataArray | xr.Dataset:
    """A variable named by its own path keeps the coordinates of the group around it."""
    folder, _, name = place.path.rstrip("/").rpartition("/")
    parent = replace(place, path=folder)
    if parent.is_zarr():
        return open_zarr(parent, name)
    return from_zarr_array(zarr.open_array(place.store(), mode="r"))


def _dims_of(array: zarr.Array[Any]) -> Any:
    dims: Any = getattr(array.metadata, "dimension_names", None)
    dims = dims or array.attrs.get("_ARRAY_DIMENSIONS")
    return dims if dims and all(dims) else None
