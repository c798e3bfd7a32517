"""An AnnData as a `Matrix` of cells by genes, whose coordinates are its ``obs`` and ``var``."""

from collections.abc import Collection, Mapping
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse as sp
import xarray as xr

from dfactor.engine.plan import holds_sparse, row_bytes
from dfactor.io.lazy_arrays import declare_row_bytes
from dfactor.io.regroup import in_rows, is_in_columns
from dfactor.labels.axes import COMPONENT, Axis, Part, coordinates
from dfactor.labels.matrix import Matrix
from dfactor.ops.counts import LogMark

CELL, GENE = "cell", "gene"

_DIMS = {None: CELL, CELL: CELL, "obs": CELL, GENE: GENE, "var": GENE}
_RESERVED = (CELL, GENE, COMPONENT, "scores")


def from_anndata(adata: Any, dim: Any, features: Axis | None) -> Matrix:
    from dfactor.io.anndata_reading import matrix_of

    dims = list(dim) if isinstance(dim, list | tuple) else [dim]
    if len(dims) != 1 or dims[0] not in _DIMS:
        raise ValueError(f"dim={dim!r} must be {CELL!r} or {GENE!r} for an AnnData")
    values = matrix_of(adata)
    values = values if sp.issparse(values) or isinstance(values, da.Array) else np.asarray(values)
    axes = axes_of(adata)
    cells_are_features = dim is None and features is not None and features.dims == (CELL,)
    if _DIMS[dims[0]] == GENE or cells_are_features:
        values, axes = _transposed(values), axes[::-1]
    if is_in_columns(values) and holds_sparse(values):
        values = in_rows(values)
    return Matrix(values, *axes, log_marks=(_log_mark(adata),))


def _log_mark(adata: Any) -> LogMark | None:
    """From what scanpy's ``log1p`` and ``scale`` leave behind."""
    if not isinstance(logged := adata.uns.get("log1p"), Mapping):
        return None
    return LogMark(logged.get("base") or np.e, scaled={"mean", "std"} <= set(adata.var.columns))


def axes_of(adata: Any) -> tuple[Axis, Axis]:
    """A column that both tables have, such as ``total_counts``, is ``gene_...`` for the genes."""
    obs, var = (t.to_memory() if hasattr(t, "to_memory") else t for t in (adata.obs, adata.var))
    return _axis(obs, CELL, _RESERVED), _axis(var, GENE, {*_RESERVED, *obs.columns})


def _axis(table: pd.DataFrame, dim: str, taken: Collection[str]) -> Axis:
    names = pd.Index(np.asarray(table.index, object), object)
    columns = coordinates([column for _, column in table.items()], dim, taken)
    return Axis("xarray", (Part((dim,), (len(names),)),), xr.Dataset(coords={dim: names} | columns))


def _transposed(values: Any) -> Any:
    if isinstance(values, da.Array) and holds_sparse(values):
        return declare_row_bytes(values.T, row_bytes(values) * values.shape[0] / values.shape[1])
    return values.T
