"""Which cells were observed and how much each counts: weights by cell, and tables of cells."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse as sp
import xarray as xr

from dfactor.data import opening
from dfactor.data.containers import as_matrix
from dfactor.data.labels import Axis
from dfactor.data.matching import positions
from dfactor.data.matrix import Matrix
from dfactor.data.partitions import Partitions, together
from dfactor.data.records import as_cells
from dfactor.data.weights import feature_weights
from dfactor.engine import Blocks, Run
from dfactor.engine.plan import holds_sparse
from dfactor.ops.arrays import Array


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
        dense = self.by_cell is None or not any(map(holds_sparse, self._arrays))
        return self.matrix.wide and dense and not self.listed

    def blocks(self, run: Run, *companions: Any) -> Blocks:
        return self.matrix.blocks(run, *self._arrays[1:], *companions)

    def transposed(self, run: Run) -> Blocks:
        if self.by_cell is None:
            return self.matrix.transposed(run)
        return Blocks(run, *(array.T for array in self._arrays), transposed=True)

    @property
    def _arrays(self) -> list[Any]:
        return [array for array in (self.matrix.values, self.by_cell) if array is not None]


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
