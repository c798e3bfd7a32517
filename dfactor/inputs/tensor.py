"""Any input as a tensor: a matrix unfolded along one dim, and the labels of every dim."""

import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
import zarr

from dfactor.inputs.containers import as_matrix
from dfactor.io import opening
from dfactor.io.zarr_stores import from_zarr_array
from dfactor.labels.axes import COMPONENT, Axis, Container, Part
from dfactor.labels.matrix import Matrix
from dfactor.store import Location


@dataclass(frozen=True, eq=False)
class Named:
    """A tensor whose dims have names, whether or not the user gave them any."""

    array: xr.DataArray
    container: Container
    sources: tuple[str, ...] = ()

    @classmethod
    def of(cls, data: Any, dims: Sequence[Hashable] = ()) -> "Named":
        """An array without names takes `dims`, or else dim_0, dim_1 and so on."""
        if isinstance(data, str | os.PathLike):
            return replace(cls.of(opening.open(data), dims), sources=(str(Location.of(data)),))
        if isinstance(data, xr.Dataset):
            raise ValueError(
                "A tensor is one array: select a variable of the Dataset, or give ids and value "
                "if it is a table of cells"
            )
        if isinstance(data, xr.DataArray):
            if dims and data.dims == _unnamed(len(dims)) and not set(dims) & set(data.dims):
                data = data.rename(dict(zip(data.dims, dims, strict=True)))
            tensor = cls(data, "xarray")
        else:
            values = _values(data)
            if dims and len(dims) != values.ndim:
                raise ValueError(f"X has {values.ndim} dims, but the model has {len(dims)}")
            tensor = cls(xr.DataArray(values, dims=dims or _unnamed(values.ndim)), "array")
        if tensor.array.ndim < 2 or COMPONENT in tensor.array.dims:
            raise ValueError(
                f"A tensor needs two or more dims, none named {COMPONENT!r}, "
                f"not {tensor.array.dims}"
            )
        return tensor

    def unfolded(self, dim: Hashable, features: Axis | None = None) -> Matrix:
        matrix = as_matrix(self.array, [dim], features)
        return replace(matrix, sources=(*self.sources, *matrix.sources))


def modes_of(matrix: Matrix, dims: Sequence[Hashable], container: Container) -> Axis:
    """The dims end to end, each as a variable named by its number."""
    sides = matrix.samples, matrix.features
    sizes = {d: n for side in sides for d, n in zip(side.dims, side.parts[0].shape, strict=True)}
    coords = xr.merge([side.coords for side in sides if side.coords is not None], compat="override")
    coords = coords.drop_vars([name for name, coord in coords.coords.items() if coord.ndim > 1])
    parts = (Part((dim,), (sizes[dim],), str(number)) for number, dim in enumerate(dims))
    return Axis(container, tuple(parts), coords)


def along(modes: Axis, dims: Sequence[Hashable]) -> Axis:
    """Every combination of the labels of `dims`, in C order."""
    sizes = {part.dims[0]: part.size for part in modes.parts}
    coords = modes.coords if modes.coords is not None else xr.Dataset()
    coords = coords.drop_dims([dim for dim in coords.dims if dim not in dims])
    return Axis("xarray", (Part(tuple(dims), tuple(sizes[dim] for dim in dims)),), coords)


def _unnamed(order: int) -> tuple[str, ...]:
    return tuple(f"dim_{number}" for number in range(order))


def _values(data: Any) -> Any:
    if isinstance(data, zarr.Array):
        return from_zarr_array(data).data
    if isinstance(data, da.Array):
        return data.copy().compute_chunk_sizes() if np.isnan(data.shape).any() else data
    if hasattr(data, "nnz") or hasattr(data, "columns"):
        raise ValueError(
            f"A {type(data).__name__} is not a dense tensor. For a table of cells, give ids and "
            "value; for a matrix, use NMF"
        )
    return data if np.ma.isMaskedArray(data) else np.asarray(data)
