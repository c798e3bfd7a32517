"""Arrays with a row for each sample, such as targets, put in the order of the samples."""

from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from dfactor.data.labels import SAMPLE, Axis, Part
from dfactor.data.matching import positions
from dfactor.data.matrix import Matrix
from dfactor.data.partitions import Partitions
from dfactor.ops.arrays import unmasked
from dfactor.urls import redacted


def aligned(values: Any, matrix: Matrix, name: str) -> Any:
    """A NumPy or Dask array of any type, 1-D or 2-D, whose row i belongs to sample i.

    Labelled `values` are matched by label. A string names a coordinate of the samples.
    """
    samples = matrix.samples
    if isinstance(values, str):
        if samples.coords is None or values not in samples.coords:
            known = [] if samples.coords is None else list(samples.coords.coords)
            raise ValueError(
                f"{name}={redacted(values)!r} is not a coordinate of the samples, as are {known}"
            )
        values = samples.coords[values]
    if isinstance(values, xr.DataArray):
        values, given = _from_xarray(values, samples)
    elif isinstance(values, pd.Series | pd.DataFrame):
        values, given = values.to_numpy(), Axis.of_index(values.index, SAMPLE)
    elif isinstance(values, Partitions):
        values, given = values.values(), values.samples
    else:
        if isinstance(values, da.Array) and np.isnan(values.shape).any():
            values = values.copy().compute_chunk_sizes()
        if not isinstance(values, da.Array):
            values = np.asarray(unmasked(values))
        elif np.ma.isMaskedArray(values._meta) and values.dtype.kind == "f":
            values = da.ma.filled(values, np.nan)
        if not values.ndim:
            raise ValueError(f"{name} must have a value for each sample")
        given = Axis.plain(SAMPLE, len(values))
    order = positions(samples, given, "samples", name)
    return values if order is None else values[order]


def _from_xarray(values: xr.DataArray, samples: Axis) -> tuple[Any, Axis]:
    (part,) = samples.parts
    dims = part.dims if set(part.dims) & set(values.dims) else values.dims[:1]
    lacking = {d: n for d, n in zip(part.dims, part.shape, strict=True) if d not in values.dims}
    if dims is part.dims and lacking:
        values = values.expand_dims(lacking)
    values = values.transpose(*dims, ...)
    own = Part(dims, values.shape[: len(dims)])
    flat = values.data.reshape(own.size, *([-1] if values.ndim > len(dims) else []))
    return flat, replace(
        samples, container="xarray", parts=(own,), coords=values.coords.to_dataset()
    )
