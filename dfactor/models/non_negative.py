"""What NMF and NTF share: their ridge, their tables of cells, and the scores of new samples."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from dfactor.data.observed import Observed, id_columns
from dfactor.data.partitions import is_dask_frame
from dfactor.engine import Blocks
from dfactor.models.parameters import Amount, Loss
from dfactor.ops.arrays import Array, divide
from dfactor.ops.divergence import KULLBACK_LEIBLER, SQUARED, Divergence, divergence_of
from dfactor.solvers.weighted import Layout, predict
from dfactor.solvers.weighted.penalty import Terms
from dfactor.solvers.weighted.scores import RowProblem
from dfactor.solvers.weighted.tensor import within_memory

Ridge: TypeAlias = Literal["auto"] | Amount
Ids: TypeAlias = str | Sequence[str] | None


def checked_divergence(loss: Loss, solver: str) -> Divergence:
    divergence = divergence_of(loss)
    if solver == "hals" and divergence != SQUARED:
        raise ValueError(f"solver='hals' cannot minimise loss={loss!r}. Use 'auto' or 'mu'")
    return divergence


def table_columns(ids: Ids, value: str | None, dim: Any) -> list[str] | None:
    """The ids and then the value, if the data is a table of cells."""
    if ids is None and value is None:
        return None
    if ids is None or value is None or dim is not None:
        raise ValueError("A table of cells needs both ids and value, and takes no dim")
    return [*id_columns(ids), value]


def is_table(X: Any, columns: list[str] | None) -> bool:
    """Whether `X` is in the form of the table, with these columns, that the model was fitted to."""
    if columns is None or isinstance(X, xr.DataArray):
        return False
    if isinstance(X, pd.DataFrame) or is_dask_frame(X):
        return bool(set(columns) & set(X.columns))
    return isinstance(X, str | os.PathLike | Mapping)


def row_problem(
    observed: Observed,
    data: Blocks,
    others: Sequence[Array],
    loss: Loss,
    quadratic: Array,
    linear: Array,
    feature_weights: Array | None,
) -> RowProblem:
    divergence, sizes = divergence_of(loss), tuple(map(len, others))
    sparse_zeros = divergence == KULLBACK_LEIBLER and observed.by_cell is None
    ceiling = divergence.ceiling
    layout = Layout(sizes, observed.listed, feature_weights, sparse_zeros, ceiling=ceiling)
    layout = within_memory(layout, data)
    return RowProblem(layout, divergence, tuple(others), Terms(np.diag(quadratic), linear))


def at_cells(codes: Sequence[Array], factors: Sequence[Array], ceiling: float) -> Array:
    return np.minimum(predict(factors, codes), ceiling)


def norms_of(vectors: Array, normalize: str) -> Array:
    """Of the rows, in the sense of the parameter `normalize`. NaN counts for nothing."""
    power = 1 if normalize == "l1" else 2
    return np.asarray(np.nansum(vectors**power, axis=1) ** (1 / power))


def ranked(h: Array, lengths: Array, totals: Array, normalize: str) -> tuple[Array, ...]:
    """From H and the lengths and totals of W's columns: the order, heaviest first; and in that
    order the normalised components, their weights, and what they were divided by."""
    h = h * (lengths > 0)[:, None]
    norms = norms_of(h, normalize)
    weights = norms * (totals if normalize == "l1" else lengths)
    order = np.argsort(-weights, kind="stable")
    return order, divide(h, norms[:, None])[order], weights[order], norms[order]


def require_rank(k: int, samples: int, features: int) -> None:
    if k > min(samples, features):
        raise ValueError(
            f"n_components={k} is more than the data can give: it has {samples} sample(s) and "
            f"{features} feature(s)"
        )
