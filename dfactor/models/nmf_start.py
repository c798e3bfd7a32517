"""A start that the user gives to NMF."""

from typing import Any

import numpy as np

from dfactor.data.companions import aligned
from dfactor.data.containers import as_matrix
from dfactor.data.matching import positions
from dfactor.data.matrix import Matrix
from dfactor.ops.arrays import Array


def given_start(matrix: Matrix, W: Any, H: Any, *, use_w: bool) -> tuple[Array | None, list[Any]]:
    """The user's H in the order of the features, and their W to ride with the blocks."""
    if H is None:
        if W is not None:
            raise ValueError("A start needs H; W alone is not enough")
        return None, []
    given = as_matrix(H, None, matrix.features)
    order = positions(matrix.features, given.features, "features", "H")
    h = np.asarray(given.values, np.float64)[:, slice(None) if order is None else order]
    companions = [aligned(W, matrix, "W")] if W is not None and use_w else []
    for name, factor in zip("HW", [np.nan_to_num(h, posinf=-1), *companions], strict=False):
        if not 0 <= factor.min() <= factor.max() < np.inf or not factor.max():
            raise ValueError(f"{name} must be finite and non-negative, and not all zero")
    if companions and companions[0].shape[1:] != (len(h),):
        raise ValueError(f"W must have a column for each of the {len(h)} rows of H")
    return h, companions
