"""What NMF and NTF share: their ridge, starts, tables of cells, and the scores of new samples."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from dfactor.engine import Blocks, Run
from dfactor.inputs.containers import as_matrix
from dfactor.inputs.targets import aligned
from dfactor.inputs.weights import Observed, id_columns
from dfactor.io.dask_frames import is_dask_frame
from dfactor.labels.axes import Dims
from dfactor.labels.matching import positions
from dfactor.labels.matrix import Matrix
from dfactor.models import imputing
from dfactor.models.base import Estimator
from dfactor.models.learned import Fitted
from dfactor.models.parameters import Amount, Loss, seed_of
from dfactor.ops.arrays import Array, divide
from dfactor.ops.divergence import divergence_of
from dfactor.solvers.nmf.penalty import Terms
from dfactor.solvers.nmf.problem import NMFProblem, NMFResult
from dfactor.solvers.nmf.weighted import CellLayout, predict
from dfactor.solvers.nmf.weighted.scores import RowProblem
from dfactor.solvers.nmf.weighted.tensor import within_memory

Ridge: TypeAlias = Literal["auto"] | Amount
Ids: TypeAlias = str | Sequence[str] | None


class NonNegativeEstimator(Estimator):
    """The parameters, results and outputs that NMF and NTF both have."""

    loss: Loss
    solver: Literal["auto", "hals", "mu"]
    ridge: Ridge

    reconstruction_err_ = Fitted()
    n_iter_ = Fitted()
    ridge_ = Fitted()
    had_gaps = Fitted()
    table_columns = Fitted()

    def outputs(self, X: Any, dim: Dims = None) -> dict[str, Any]:
        fitted, outputs = self.learned.values, {"scores": self.transform(X, dim=dim)}
        if fitted.had_gaps and not is_table(X, fitted.table_columns):
            outputs |= imputing.named(self.impute(X, dim=dim))
        return outputs

    def _problem_of(self, observed: Observed, components: int, **more: Any) -> NMFProblem:
        divergence = divergence_of(self.loss)
        if self.solver == "hals" and not divergence.is_quadratic:
            raise ValueError(
                f"solver='hals' cannot minimise loss={self.loss!r}. Use 'auto' or 'mu'"
            )
        return NMFProblem(
            components,
            divergence,
            solver="mu" if self.solver == "mu" else "auto",
            restarts=self.n_init,
            ridge=self.ridge,
            tol=self.tol,
            max_iter=self.max_iter,
            seed=seed_of(self.random_state),
            listed=observed.listed,
            feature_weights=observed.by_feature,
            **more,
        )


def fitted_values(result: NMFResult, run: Run, columns: list[str] | None) -> dict[str, Any]:
    return {
        "loss_curve_": np.array(result.losses),
        "reconstruction_err_": result.error,
        "n_iter_": len(result.losses),
        "n_passes_": run.passes,
        "ridge_": result.ridge,
        "had_gaps": result.gaps,
        "table_columns": columns,
    }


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
    sparse_zeros = divergence.skips_zeros and observed.by_cell is None
    ceiling = divergence.ceiling
    layout = CellLayout(sizes, observed.listed, feature_weights, sparse_zeros, ceiling=ceiling)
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


def given_start(
    matrix: Matrix, W: Any, H: Any, *, use_w: bool
) -> tuple[Array | None, dict[str, Any]]:
    """The user's H in the order of the features, and their W as the blocks' auxiliary `start`."""
    if H is None:
        if W is not None:
            raise ValueError("A start needs H; W alone is not enough")
        return None, {}
    given = as_matrix(H, None, matrix.features)
    order = positions(matrix.features, given.features, "features", "H")
    h = np.asarray(given.values, np.float64)[:, slice(None) if order is None else order]
    aux = {"start": aligned(W, matrix, "W")} if W is not None and use_w else {}
    for name, factor in zip("HW", [np.nan_to_num(h, posinf=-1), *aux.values()], strict=False):
        if not 0 <= factor.min() <= factor.max() < np.inf or not factor.max():
            raise ValueError(f"{name} must be finite and non-negative, and not all zero")
    if aux and aux["start"].shape[1:] != (len(h),):
        raise ValueError(f"W must have a column for each of the {len(h)} rows of H")
    return h, aux
