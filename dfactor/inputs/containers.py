"""Turns each kind of container that users hold into a `Matrix`."""

import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse as sp
import xarray as xr
import zarr

from dfactor.inputs.annotated import from_anndata
from dfactor.inputs.side_by_side import side_by_side
from dfactor.io import opening
from dfactor.io.dask_frames import Partitions, is_dask_frame, to_numpy, together
from dfactor.io.lazy_arrays import chunked_if_stored
from dfactor.io.opening import is_anndata
from dfactor.io.sources import noted_sources
from dfactor.io.zarr_reads import in_batches, with_checked_reads
from dfactor.io.zarr_stores import from_zarr_array, with_zeros_restored
from dfactor.labels.axes import COMPONENT, FEATURE, SAMPLE, Axis, Dims, Part, named_dims
from dfactor.labels.matching import positions, renamed, some
from dfactor.labels.matrix import Matrix
from dfactor.ops.arrays import as_rows
from dfactor.store import Location


def as_matrix(data: Any, dim: Dims = None, features: Axis | None = None) -> Matrix:
    """`data` with its samples along `dim`: by default the first dim, or those not in `features`."""
    if isinstance(data, str | os.PathLike):
        matrix = as_matrix(opening.open(data), dim, features)
        return replace(matrix, sources=(str(Location.of(data)), *matrix.sources))
    if isinstance(data, xr.DataArray | xr.Dataset):
        matrix = _from_xarray(data, dim, features)
    elif is_anndata(data):
        matrix = from_anndata(data, dim, features)
    elif dim is not None:
        raise ValueError(
            f"dim={dim!r} needs data with named dims, such as a DataArray. "
            f"A {type(data).__name__} has its samples in rows"
        )
    elif isinstance(data, pd.DataFrame):
        matrix = _from_frame(data if (used := _used(data, features)) is None else data[used])
    elif is_dask_frame(data) or isinstance(data, Partitions):
        matrix = _from_partitions(Partitions.of(data) if is_dask_frame(data) else data, features)
    else:
        matrix = _from_array(data)
    return _checked(matrix)


def _from_array(data: Any) -> Matrix:
    if isinstance(data, zarr.Array):
        data = from_zarr_array(data).data
    elif isinstance(data, da.Array):
        if np.isnan(data.shape).any():
            data = data.copy().compute_chunk_sizes()
    elif np.ma.isMaskedArray(data):
        data = as_rows(data)
    elif not sp.issparse(data) and not hasattr(data, "to_scipy_sparse"):
        data = np.asarray(data)
        data = data.astype(np.float64) if data.dtype == object else data
    if data.ndim != 2:
        raise ValueError(
            f"Expected a 2-D array of samples by features, not the shape {data.shape}. "
            "Reshape your data, or name its dims with an xarray.DataArray"
        )
    return Matrix(data, Axis.plain(SAMPLE, data.shape[0]), Axis.plain(FEATURE, data.shape[1]))


def _from_frame(frame: pd.DataFrame) -> Matrix:
    dtype = _numeric_type(frame)
    if frame.shape[1] and all(isinstance(dtype, pd.SparseDtype) for dtype in frame.dtypes):
        zero_filled = all(dtype.fill_value == 0 for dtype in frame.dtypes)
        values = frame.sparse.to_coo() if zero_filled else frame.to_numpy(dtype)
    else:
        values = to_numpy(frame, dtype)
    return Matrix(values, Axis.of_index(frame.index, SAMPLE), _columns(frame))


def _from_partitions(data: Partitions, features: Axis | None) -> Matrix:
    if data.ndim != 2:
        raise ValueError("Expected a DataFrame of samples by features, not a Series")
    used = _used(data.meta, features)
    meta = data.meta if used is None else data.meta[used]
    values = data.values(_numeric_type(meta), used)
    return Matrix(values, data.samples, _columns(meta), sources=data.sources)


def _used(frame: pd.DataFrame, features: Axis | None) -> list[Hashable] | None:
    """The columns, unless it is all of them, without any of text that the model has no use for."""
    if features is None or features.container == "array" or len(features.dims) != 1:
        return None
    if all(map(pd.api.types.is_numeric_dtype, set(frame.dtypes))):
        return None
    numeric = frame.dtypes.map(pd.api.types.is_numeric_dtype).to_numpy(bool)
    return list(frame.columns[numeric | frame.columns.isin(features.index)].unique())


def _columns(frame: Any) -> Axis:
    columns = frame.columns
    clash = columns.name is not None and columns.name == frame.index.name
    return Axis.of_index(columns.rename(None) if clash else columns, FEATURE)


def _numeric_type(frame: Any) -> np.dtype[Any]:
    dtypes = set(frame.dtypes)
    if not all(map(pd.api.types.is_numeric_dtype, dtypes)):
        text = frame.columns[[not pd.api.types.is_numeric_dtype(dtype) for dtype in frame.dtypes]]
        raise ValueError(
            f"These columns are not numeric: {some(text)}. Drop them or make them the index"
        )
    plain = (getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype)) for dtype in dtypes)
    return np.result_type(np.float32, *plain)


def _from_xarray(data: xr.DataArray | xr.Dataset, dim: Dims, features: Axis | None) -> Matrix:
    variables: dict[Hashable, xr.DataArray] = (
        {None: data} if isinstance(data, xr.DataArray) else _measurements(data)
    )
    samples = _sample_dims(max(variables.values(), key=lambda v: v.size), data, dim, features)
    variables = {name: v for name, v in variables.items() if set(samples) <= set(v.dims)}
    if not variables:
        raise ValueError(f"No numeric variable has all of the sample dims {samples}")
    shape = tuple(data.sizes[name] for name in samples)
    order = features.dims if features else ()
    parts, columns = [], []
    for name, variable in variables.items():
        feature_dims = [d for d in dict.fromkeys((*order, *variable.dims)) if d in variable.dims]
        feature_dims = [d for d in feature_dims if d not in samples]
        parts.append(
            Part(tuple(feature_dims), tuple(variable.sizes[d] for d in feature_dims), name)
        )
        values = chunked_if_stored(with_zeros_restored(variable).variable)
        values = values.transpose(*samples, *feature_dims).data
        columns.append(values.reshape((prod(shape), parts[-1].size)))
    across = Axis("xarray", tuple(parts))
    return Matrix(
        side_by_side(columns),
        Axis("xarray", (Part(samples, shape),), _coords_along(data, samples)),
        replace(across, coords=_coords_along(data, across.dims)),
        sources=noted_sources(data),
    )


def _measurements(dataset: xr.Dataset) -> dict[Hashable, xr.DataArray]:
    bounds = {coord.attrs.get("bounds") for coord in dataset.coords.values()}
    measured = {
        name: variable
        for name, variable in dataset.data_vars.items()
        if variable.dtype.kind in "biufc" and name not in bounds
    }
    if not measured:
        raise ValueError("The Dataset has no numeric variable")
    return measured


def _sample_dims(
    largest: xr.DataArray, data: Any, dim: Dims, features: Axis | None
) -> tuple[Hashable, ...]:
    if dim is None:
        if features and features.dims and set(features.dims) <= set(data.dims):
            return tuple(d for d in largest.dims if d not in features.dims)
        return largest.dims[:1]
    return named_dims(data, dim)


def _coords_along(data: xr.DataArray | xr.Dataset, dims: Sequence[Hashable]) -> xr.Dataset:
    """Scalar coordinates are dropped: they describe this input, not the next one."""
    others = [n for n, c in data.coords.items() if not c.dims or not set(c.dims) <= set(dims)]
    return data.coords.to_dataset().drop_vars(others).drop_encoding()


def _checked(matrix: Matrix) -> Matrix:
    values, shape = matrix.values, matrix.shape
    if values.dtype.kind == "c":
        raise ValueError("Complex data not supported. Take its real part or its absolute value")
    if values.dtype.kind not in "biuf":
        raise ValueError(f"The data must be numeric, not {values.dtype}")
    for size, what in zip(shape, ("sample", "feature"), strict=True):
        if not size:
            raise ValueError(
                f"Found data with 0 {what}(s) (shape={shape}) while a minimum of 1 is required."
            )
    if isinstance(values, da.Array):
        values, sources = with_checked_reads(values)
        return replace(matrix, values=in_batches(values), sources=(*matrix.sources, *sources))
    if isinstance(values, np.ndarray) or getattr(values, "format", None) == "csr":
        return matrix
    return replace(matrix, values=as_rows(values))


def without_component_dim(matrix: Matrix) -> Matrix:
    """Scores of one model can be the input of another, whose own components need that name."""

    def renamed(axis: Axis) -> Axis:
        if COMPONENT not in axis.dims:
            return axis
        names: dict[Hashable, Hashable] = {COMPONENT: f"input_{COMPONENT}"}
        parts = tuple(replace(p, dims=tuple(names.get(d, d) for d in p.dims)) for p in axis.parts)
        has_coords = axis.coords is not None and COMPONENT in axis.coords.dims
        coords = axis.coords.rename(names) if axis.coords is not None and has_coords else None
        return replace(axis, parts=parts, coords=coords if has_coords else axis.coords)

    if COMPONENT not in (*matrix.samples.dims, *matrix.features.dims):
        return matrix
    return replace(matrix, samples=renamed(matrix.samples), features=renamed(matrix.features))


def as_joined(tables: Mapping[Hashable, Any], dim: Dims) -> Matrix:
    """The samples are in the order of the first table; the others are matched by label.

    Each table's name goes before its feature dims, as in ``rna_gene``.
    """
    if not tables:
        raise ValueError("The dict of tables is empty")
    paired = zip(tables, together(*tables.values(), spare_rows=False), strict=True)
    matrices = {name: as_matrix(table, dim) for name, table in paired}
    samples, values, parts, coords = next(iter(matrices.values())).samples, [], [], []
    for name, matrix in matrices.items():
        if len(matrix.features.parts) > 1:
            raise ValueError(f"The table {name!r} has several variables. Give each its own name")
        order = positions(samples, matrix.samples, "samples", f"The table {name!r}")
        if (extra := matrix.shape[0] - samples.size) > 0:
            raise ValueError(
                f"The table {next(iter(tables))!r} lacks {extra} of the samples of {name!r}. Keep "
                "the samples that all tables have, or add the others as rows of NaN"
            )
        values.append(matrix.values if order is None else matrix.values[order])
        features = renamed(matrix.features, add=f"{name}_")
        parts.append(replace(features.parts[0], name=name))
        coords += [] if features.coords is None else [features.coords]
    return Matrix(
        side_by_side(values),
        samples,
        Axis("xarray", tuple(parts), xr.merge(coords)),
        sources=tuple(source for matrix in matrices.values() for source in matrix.sources),
        log_marks=tuple(next(iter(matrix.log_marks), None) for matrix in matrices.values()),
    )
