"""What the estimators that can fill gaps share."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from dfactor.engine import Block, Blocks
from dfactor.labels.axes import label
from dfactor.labels.matrix import Matrix
from dfactor.ops.arrays import Array
from dfactor.solvers.projection import filled


def imputed(
    like: Any,
    matrix: Matrix,
    data: Blocks,
    score: Callable[[Block], Array],
    basis: Array,
    offset: Array | float = 0.0,
    ceiling: float = np.inf,
) -> Any:
    """The matrix with ``scores @ basis + offset`` in its gaps, in the layout of `like`."""
    model = score, basis, np.asarray(offset), ceiling
    values = data.map("impute", filled, *model, width=matrix.shape[1], dtype=matrix.dtype)
    labelled = label(values, [matrix.samples, matrix.features], matrix.samples.container)
    if isinstance(labelled, xr.DataArray) and isinstance(like, xr.DataArray):
        return labelled.transpose(*like.dims).rename(like.name).assign_attrs(like.attrs)
    return labelled


def named(result: xr.DataArray | xr.Dataset) -> dict[str, Any]:
    """What `impute` returned, as outputs."""
    if isinstance(result, xr.Dataset):
        return {f"imputed.{name}": variable for name, variable in result.items()}
    return {"imputed": result}
