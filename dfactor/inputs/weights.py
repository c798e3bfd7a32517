"""Which cells were observed, and how much each counts: weights by feature or by cell."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse as sp
import xarray as xr
from dask.base import compute

from dfactor.engine import Blocks, Run
from dfactor.engine.plan import holds_sparse
from dfactor.inputs.containers import as_matrix
from dfactor.io import opening
from dfactor.io.dask_frames import Partitions, is_partitioned, together
from dfactor.labels.axes import FEATURE, Axis, Part
from dfactor.labels.matching import positions
from dfactor.labels.matrix import Matrix
from dfactor.ops.arrays import Array, unmasked
from dfactor.records.cells import as_cells
from dfactor.urls import redacted


@dataclass(frozen=True, eq=False)
class Observed:
    matrix: Matrix
    by_cell: Any = None
    """Weights, in the form and order of the matrix."""
    by_feature: Array | None = None
    listed: bool = False
    """Whether only the stored cells exist. With weights, those are already multiplied by them."""

    @property
    def wide(self) -> bool:
        """Whether passes are cheaper over the transpose."""
        dense = self.by_cell is None or not any(
            map(holds_sparse, (self.matrix.values, self.by_cell))
        )
        return self.matrix.wide and dense and not self.listed

    def blocks(self, run: Run, **aux: Any) -> Blocks:
        weights = {} if self.by_cell is None else {"weights": self.by_cell}
        return self.matrix.blocks(run, **weights, **aux)

    def transposed(self, run: Run) -> Blocks:
        if self.by_cell is None:
            return self.matrix.transposed(run)
        return Blocks(run, self.matrix.values.T, {"weights": self.by_cell.T}, transposed=True)


def beside_weights(X: Any, weights: Any, *others: Any) -> tuple[Any, ...]:
    """`together`, in which weights count only if they are by cell."""
    if getattr(weights, "ndim", None) == 2:
        return together(X, weights, *others)
    X, *rest = together(X, *others)
    return X, weights, *rest


def with_weights(matrix: Matrix, weights: Any, like: Any = None) -> Observed:
    """`weights` are by cell if they vary along the samples, else by feature.

    An unlabelled array in the shape of the DataArray `like` takes its dims.
    """
    if weights is None:
        return Observed(matrix)
    samples, features = matrix.samples, matrix.features
    if isinstance(weights, str | os.PathLike):
        if samples.coords is not None and weights in samples.coords:
            weights = samples.coords[str(weights)]
        elif isinstance(weights, os.PathLike) or (
            "." in weights and not _is_coord(weights, features)
        ):
            weights = opening.open(weights)
    plain = isinstance(weights, np.ndarray | da.Array)
    if plain and isinstance(like, xr.DataArray) and weights.shape == like.shape:
        weights = xr.DataArray(weights, dims=like.dims)
    if isinstance(weights, xr.DataArray) and set(weights.dims) & set(samples.dims):
        given = _broadcast(weights, matrix)
    elif isinstance(weights, pd.DataFrame | Partitions) or np.shape(weights) == matrix.shape:
        given = as_matrix(weights)
    else:
        return Observed(matrix, by_feature=feature_weights(weights, features))
    rows = positions(samples, given.samples, "samples", "weights")
    columns = positions(features, given.features, "features", "weights")
    values = sp.csr_array(given.values) if sp.issparse(given.values) else given.values
    values = values if rows is None else values[rows]
    matrix = replace(matrix, sources=(*matrix.sources, *given.sources))
    return Observed(matrix, values if columns is None else values[:, columns])


def id_columns(ids: str | Sequence[str]) -> list[str]:
    """The command line gives them as one text, with commas."""
    names = ids.split(",") if isinstance(ids, str) else list(ids)
    if len(set(names)) < max(len(names), 2):
        raise ValueError(f"ids must name two or more different columns, not {names}")
    return names


def from_table(
    data: Any,
    ids: Sequence[str],
    value: str,
    weights: Any = None,
    known: Sequence[pd.Index] | None = None,
) -> Observed:
    """A table of the observed cells, as `as_cells` reads it."""
    if weights is not None and not isinstance(weights, str):
        raise ValueError("For a table of cells, weights must be the name of a column")
    matrix, by_cell = as_cells(data, ids, value, weights, known=known)
    return Observed(matrix, by_cell, listed=True)


def _is_coord(name: str, axis: Axis) -> bool:
    return axis.coords is not None and name in axis.coords


def _broadcast(weights: xr.DataArray, matrix: Matrix) -> Matrix:
    if len(matrix.features.parts) > 1:
        raise ValueError("Weights for each cell need a DataArray, not a Dataset of several")
    parts = (*matrix.samples.parts, *matrix.features.parts)
    sizes = {dim: size for part in parts for dim, size in zip(part.dims, part.shape, strict=True)}
    if not set(weights.dims) <= set(sizes):
        raise ValueError(f"weights has the dims {weights.dims}, but the data {tuple(sizes)}")
    if lacking := {dim: size for dim, size in sizes.items() if dim not in weights.dims}:
        weights = weights.expand_dims(lacking)
        if isinstance(matrix.values, da.Array):  # Or it would be as large as the data, in memory.
            weights = weights.chunk({matrix.samples.dims[0]: "auto"})
    return as_matrix(weights, matrix.samples.dims, matrix.features)


def feature_weights(weights: Any, features: Axis) -> Array:
    """From a DataArray over some feature dims, a coordinate's name, a Series, an array, or a
    Dataset or dict of those by variable. NaN or a mask, as over land in a sea, counts as 0."""
    by_variable = isinstance(weights, xr.Dataset | dict)
    by_variable_weights = []
    for part in features.parts:
        if by_variable and part.name not in weights:
            raise ValueError(f"weights lacks the variable {part.name!r}")
        part_weights = _for_part(weights[part.name] if by_variable else weights, part, features)
        part_weights = np.nan_to_num(part_weights, nan=0, posinf=-np.inf)
        part_weights[
            (part_weights < 0) & (part_weights > -1e-7 * part_weights.max())
        ] *= -1  # cos(90 degrees) is -4e-8 in float32.
        by_variable_weights.append(part_weights)
    values: Array = np.concatenate(by_variable_weights)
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
