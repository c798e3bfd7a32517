"""The labels of a matrix's rows or columns, and how to put them back on a result."""

import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, Literal, TypeAlias

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

Container: TypeAlias = Literal["array", "frame", "xarray"]

SAMPLE, FEATURE, COMPONENT = "sample", "feature", "component"
ROW, COLUMN = "row", "column"

_KEY = re.compile(
    r"(?i:(.*[ _.-])?id|index|row|sample|cell|gene|entrez\w*|unnamed: 0)|.*[a-z]I[Dd]"
)


@dataclass(frozen=True)
class Part:
    """The dims that one variable has along an axis. Only a Dataset's variables have a name."""

    dims: tuple[Hashable, ...]
    shape: tuple[int, ...]
    name: Hashable | None = None

    @property
    def size(self) -> int:
        return prod(self.shape)


@dataclass(frozen=True, eq=False)
class Axis:
    """One side of a matrix: the dims of each variable, flattened in C order, end to end."""

    container: Container
    parts: tuple[Part, ...]
    coords: xr.Dataset | None = None
    partitions: Any = None
    """Those of a Dask DataFrame, which hold its index."""

    @classmethod
    def plain(cls, dim: str, size: int) -> "Axis":
        return cls("array", (Part((dim,), (size,)),))

    @classmethod
    def of_index(cls, index: pd.Index, dim: str, container: Container = "frame") -> "Axis":
        """An axis with these labels, whose dim is the index's name or else `dim`."""
        if isinstance(index, pd.MultiIndex):
            coords = xr.Coordinates.from_pandas_multiindex(index, dim)
        else:
            dim = index.name if isinstance(index.name, str) else dim
            coords = xr.Coordinates({dim: index})
        return cls(container, (Part((dim,), (len(index),)),), coords.to_dataset())

    @cached_property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @cached_property
    def dims(self) -> tuple[Hashable, ...]:
        return tuple(dict.fromkeys(dim for part in self.parts for dim in part.dims))

    def labels(self, dim: Hashable) -> pd.Index | None:
        return None if self.coords is None else self.coords.indexes.get(dim)

    @property
    def index(self) -> pd.Index:
        """A pandas label for each position."""
        if len(self.parts) > 1 or len(self.dims) != 1:
            return pd.RangeIndex(self.size)
        (dim,) = self.dims
        labels = self.labels(dim)
        if labels is None:
            labels = pd.RangeIndex(self.size, name=dim)
        return labels.rename(None) if labels.names in ([SAMPLE], [FEATURE]) else labels

    def describe(self, position: int) -> str:
        """A position in the user's terms, such as ``lat=10.0, lon=3.5``."""
        for part in self.parts:
            if position < part.size:
                break
            position -= part.size
        words = [] if part.name is None else [f"variable {part.name!r}"]
        for dim, at in zip(part.dims, np.unravel_index(position, part.shape), strict=True):
            labels = self.labels(dim)
            words.append(f"{dim}={at if labels is None else labels[at]}")
        return ", ".join(words)


def label(values: Any, axes: Sequence[Axis], container: Container) -> Any:
    """`values`, which has one dimension for each axis, in the given kind of container."""
    if container == "array" or not axes:
        return values
    if container == "frame":
        return _as_frame(values, axes)
    several = next((i for i, axis in enumerate(axes) if axis.parts[0].name is not None), None)
    if several is None:
        return _as_variable(values, axes, [axis.parts[0] for axis in axes])
    variables, start = {}, 0
    for part in axes[several].parts:
        part_values = values[(slice(None),) * several + (slice(start, start + part.size),)]
        parts = [part if i == several else axis.parts[0] for i, axis in enumerate(axes)]
        variables[part.name] = _as_variable(part_values, axes, parts)
        start += part.size
    return xr.Dataset(variables)


def default_dims(ndim: int) -> list[str]:
    """For an array that names none."""
    return [ROW, COLUMN] if ndim == 2 else [f"dim_{i}" for i in range(ndim)]


def labelled_table(
    values: Any, about: Sequence[pd.Series], columns: Sequence[str] | None
) -> xr.DataArray:
    """The first of `about` names the rows, and the others become their coordinates."""
    coords = coordinates(about[1:], ROW, (ROW, COLUMN, COMPONENT))
    if about:
        coords[ROW] = ROW, _plain_values(about[0])
        if about[0].name and about[0].duplicated().any():  # A class, then, that `y` may name.
            coords = coordinates(about[:1], ROW, (ROW, COLUMN, COMPONENT)) | coords
    if columns is not None:
        coords[COLUMN] = COLUMN, np.array(columns, object)
    return xr.DataArray(values, coords, (ROW, COLUMN)).rename(None)


def names_rows(column: str) -> bool:
    """Whether whole numbers in a first column of this name are labels, and not data."""
    return _KEY.fullmatch(column) is not None


def coordinates(
    columns: Sequence[pd.Series], dim: str, taken: Collection[str]
) -> dict[str, tuple[str, Any]]:
    """A name that is `taken` gets the dim before it. To Zarr, a slash would start a group."""
    names = [f"{dim}_{c.name}" if c.name in taken or c.name == "" else c.name for c in columns]
    return {
        str(name).replace("/", "_"): (dim, _plain_values(column))
        for name, column in zip(names, columns, strict=True)
    }


def _plain_values(column: pd.Series) -> Any:
    """As a NumPy array: xarray can neither chunk nor store pandas' own types."""
    if isinstance(column.dtype, np.dtype):
        return np.asarray(column)
    if isinstance(column.dtype, pd.DatetimeTZDtype):
        return np.asarray(column.dt.tz_convert(None))
    values = column.to_numpy(object, na_value=np.nan)
    numeric = pd.api.types.infer_dtype(values) in ("boolean", "integer", "floating", "integer-na")
    return np.array(values.tolist()) if numeric else np.asarray(values)


def _as_variable(values: Any, axes: Sequence[Axis], parts: Sequence[Part]) -> xr.DataArray:
    dims = [dim for part in parts for dim in part.dims]
    values = values.reshape([size for part in parts for size in part.shape])
    if isinstance(values, da.Array):  # Zarr can store only chunks of even size.
        values = values.rechunk([max(*chunks, 1) for chunks in values.chunks])
    result = xr.DataArray(values, dims=dims)
    for axis, part in zip(axes, parts, strict=True):
        if axis.coords is not None:
            others = [dim for dim in axis.coords.dims if dim not in part.dims]
            result = result.assign_coords(axis.coords.drop_dims(others).coords)
        elif part.dims == (COMPONENT,):
            result = result.assign_coords({COMPONENT: np.arange(part.size)})
    return result


def _as_frame(values: Any, axes: Sequence[Axis]) -> Any:
    if len(axes) > 2:
        return values
    columns = axes[1].index if len(axes) == 2 else None
    if axes[0].partitions is not None:
        return axes[0].partitions.labelled(values, columns)
    if columns is None:
        return pd.Series(np.asarray(values), axes[0].index)
    return pd.DataFrame(np.asarray(values), axes[0].index, columns)


def joined(results: Mapping[Any, xr.DataArray]) -> xr.Dataset:
    """A coordinate that has the name of a result or its dim, as an earlier prediction may,
    gives way as ``input_...``."""
    taken, renamed = {*results, *(dim for array in results.values() for dim in array.dims)}, {}
    for name, array in results.items():
        clashes = taken & set(array.coords) - set(array.dims)
        renamed[name] = array.rename({clashe: f"input_{clashe}" for clashe in clashes})
    return xr.Dataset(renamed)


Dims: TypeAlias = Hashable | Sequence[Hashable] | None


def named_dims(data: xr.DataArray | xr.Dataset, dim: Dims) -> tuple[Hashable, ...]:
    dims = tuple(dim) if isinstance(dim, list | tuple) else (dim,)
    if not dims or len(set(dims)) < len(dims) or not set(dims) <= set(data.dims):
        raise ValueError(f"dim={dim!r} must name one or more of the dims {tuple(data.dims)}")
    return dims
