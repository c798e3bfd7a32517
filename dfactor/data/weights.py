"""Weights as users give them, to one number for each feature."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from dask.base import compute

from dfactor.data.labels import FEATURE, Axis, Part
from dfactor.data.matching import positions
from dfactor.data.partitions import is_partitioned
from dfactor.ops.arrays import Array, unmasked
from dfactor.urls import redacted


def feature_weights(weights: Any, features: Axis) -> Array:
    """From a DataArray over some feature dims, a coordinate's name, a Series, an array, or a
    Dataset or dict of those by variable. NaN or a mask, as over land in a sea, counts as 0."""
    by_variable = isinstance(weights, xr.Dataset | dict)
    found = []
    for part in features.parts:
        if by_variable and part.name not in weights:
            raise ValueError(f"weights lacks the variable {part.name!r}")
        own = _for_part(weights[part.name] if by_variable else weights, part, features)
        own = np.nan_to_num(own, nan=0, posinf=-np.inf)
        own[(own < 0) & (own > -1e-7 * own.max())] *= -1  # cos(90 degrees) is -4e-8 in float32.
        found.append(own)
    values: Array = np.concatenate(found)
    if (values < 0).any():
        where = features.describe(int(values.argmin()))
        raise ValueError(f"weights must be finite and not negative; see {where}")
    if not values.any():
        raise ValueError("Every weight is zero")
    return values


def _for_part(weights: Any, part: Part, features: Axis) -> Array:
    weights = weights.compute() if is_partitioned(weights) else weights
    if isinstance(weights, str):
        if features.coords is None or weights not in features.coords:
            raise ValueError(f"weights={redacted(weights)!r} is not a coordinate of the features")
        weights = features.coords[weights]
    if isinstance(weights, pd.Series) and len(part.dims) == 1:
        given = Axis.of_index(weights.index, FEATURE)
        order = positions(replace(features, parts=(part,)), given, "features", "weights")
        weights = weights.to_numpy(np.float64, na_value=np.nan)[
            slice(None) if order is None else order
        ]
    elif isinstance(weights, xr.DataArray) and features.container != "array":
        return _by_label(weights, part, features)
    values = np.asarray(unmasked(np.asanyarray(compute(weights)[0])), np.float64)
    if values.shape not in ((), part.shape, (part.size,)):
        raise ValueError(f"weights has the shape {values.shape}, but the features {part.shape}")
    return np.broadcast_to(values.ravel(), part.size)


def _by_label(weights: xr.DataArray, part: Part, features: Axis) -> Array:
    if not set(weights.dims) <= set(part.dims):
        raise ValueError(f"weights has the dims {weights.dims}, but the features {part.dims}")
    sizes = dict(zip(part.dims, part.shape, strict=True))
    values = weights.to_numpy().astype(np.float64)
    if weights.dims:
        wanted = Part(weights.dims, tuple(sizes[dim] for dim in weights.dims))
        given = Axis("xarray", (Part(weights.dims, weights.shape),), weights.coords.to_dataset())
        order = positions(replace(features, parts=(wanted,)), given, "features", "weights")
        values = values if order is None else values.ravel()[order].reshape(wanted.shape)
    return np.ravel(xr.Variable(weights.dims, values).set_dims(sizes))
