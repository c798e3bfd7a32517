"""Targets, and other arrays with a row for each sample, put in the order of the samples."""

import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse as sp
import xarray as xr

from dfactor.engine import Block, Blocks, Run
from dfactor.engine.partition import Step
from dfactor.engine.plan import holds_sparse, is_lazy, row_bytes
from dfactor.inputs.containers import as_matrix, without_component_dim
from dfactor.io import opening
from dfactor.io.dask_frames import Partitions
from dfactor.labels.axes import FEATURE, SAMPLE, Axis, Part
from dfactor.labels.matching import positions
from dfactor.labels.matrix import Matrix
from dfactor.ops.arrays import Array, as_rows, dense, unmasked
from dfactor.store import Location
from dfactor.urls import redacted

TARGET = "target"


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
    target_part = Part(dims, values.shape[: len(dims)])
    flat = values.data.reshape(target_part.size, *([-1] if values.ndim > len(dims) else []))
    return flat, replace(
        samples, container="xarray", parts=(target_part,), coords=values.coords.to_dataset()
    )


def as_targets(y: Any, inputs: Matrix) -> Matrix:
    """`y`, matched to the samples by label. A lone target has an axis without dims.

    A string is a coordinate of the samples, or else a path.
    """
    if y is None:
        raise ValueError("A regression requires y to be passed, but the target y is None")
    samples = inputs.samples
    if isinstance(y, str) and samples.coords is not None and y in samples.coords:
        y = samples.coords[y]
    if isinstance(y, str | os.PathLike):
        matrix = as_targets(opening.open(y), inputs)
        return replace(matrix, sources=(str(Location.of(y)), *matrix.sources))
    if isinstance(y, xr.DataArray | xr.Dataset):
        matrix = as_matrix(y, samples.dims if set(samples.dims) <= set(y.dims) else None)
    elif (y := y if hasattr(y, "shape") else np.asarray(y)).ndim == 1:
        column = aligned(y, inputs, "y")
        nullable = isinstance(y, Partitions) and column.dtype == object
        matrix = as_matrix((column.astype(float) if nullable else column)[:, None])
        return replace(matrix, samples=samples, features=Axis("array", (Part((), ()),)))
    else:
        matrix = as_matrix(y)
    matrix = without_component_dim(matrix)
    if (order := positions(samples, matrix.samples, "samples", "y")) is not None:
        matrix = replace(matrix, values=matrix.values[order], samples=samples)
    return matrix


def in_order(targets: Matrix, wanted: Axis) -> Matrix:
    """With exactly the `wanted` columns, and no step left to apply."""
    order = positions(wanted, targets.features, "targets", "y")
    values = targets.values if order is None else targets.values[:, order]
    return replace(targets, values=values, features=wanted)


def apart_from(targets: Axis, features: Axis) -> dict[Hashable, Hashable]:
    """New names for the dims and coordinates of the targets, so that one Dataset holds both."""
    same = targets.parts == features.parts and (
        targets.coords is None
        if features.coords is None
        else targets.coords is not None and targets.coords.equals(features.coords)
    )
    taken = () if same else _names(features)
    names: dict[Hashable, Hashable] = {n: f"{TARGET}_{n}" for n in _names(targets) if n in taken}
    return names | ({FEATURE: TARGET} if FEATURE in targets.dims else {})


def as_named(axis: Axis, names: Mapping[Hashable, Hashable]) -> Axis:
    parts = tuple(replace(p, dims=tuple(names.get(d, d) for d in p.dims)) for p in axis.parts)
    if axis.coords is None:
        return replace(axis, parts=parts)
    known = {*axis.coords.coords, *axis.coords.dims}
    coords = axis.coords.rename({old: new for old, new in names.items() if old in known})
    return replace(axis, parts=parts, coords=coords)


def _names(axis: Axis) -> list[Hashable]:
    return [*axis.dims, *(() if axis.coords is None else axis.coords.coords)]


def paired(inputs: Matrix, targets: Matrix, run: Run) -> tuple[Blocks, Array | None]:
    """Blocks of the targets with their inputs; or of their transpose, and all the inputs."""
    n, q = inputs.shape
    if targets.wide and targets.shape[1] > q:
        blocks = targets.transposed(run)
        blocks.require(8 * n * q, "X, which every task needs whole,", "Use fewer inputs")
        whole = inputs.blocks(run).collect("inputs", _dense, last=True)
        run.passes -= 1  # X is small beside y, whose reads are the ones that count.
        return blocks, whole
    # The engine cuts blocks along the chunks of the first array.
    x, y = inputs.values, targets.values
    x_first = (is_lazy(x), row_bytes(x)) > (is_lazy(y), row_bytes(y))
    first, second = (x, y) if x_first else (y, x)
    arrange = partial(_arranged, x_first=x_first, steps=inputs.steps)
    return Blocks(run, first, {"second": _sliceable(second)}, prepare=[arrange]), None


def _sliceable(values: Any) -> Any:
    if not isinstance(values, da.Array) or not holds_sparse(values):
        return values
    return values.map_blocks(as_rows, meta=sp.csr_array((0, 0)), token="dfactor-rows")


def _dense(block: Block) -> Array:
    return dense(block.x).astype(np.float64)


def _arranged(block: Block, x_first: bool, steps: Sequence[Step]) -> Block:
    x, y = map(as_rows, block.arrays if x_first else block.arrays[::-1])
    inputs = Block(block.start, x)
    for step in steps:
        inputs = step(inputs)
    return Block(block.start, y, {"inputs": inputs.x})
