"""A second matrix, of targets, with its rows in the order of the first one's samples."""

import os
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from dfactor.data import opening
from dfactor.data.companions import aligned
from dfactor.data.containers import as_matrix, without_component_dim
from dfactor.data.labels import FEATURE, Axis, Part
from dfactor.data.matching import positions
from dfactor.data.matrix import Matrix
from dfactor.data.partitions import Partitions
from dfactor.store import Location

TARGET = "target"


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
