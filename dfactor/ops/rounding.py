"""The one rule for a spread that is only the rounding of the values."""

from typing import Any

import numpy as np
import numpy.typing as npt

from dfactor.ops.arrays import Array

# In units of the last place. float64 has digits to spare, so it allows for a long computation.
_DISTURBED = {4: 4, 8: 256}


def resolution(dtype: npt.DTypeLike) -> float:
    """The share of a value that arithmetic in this type, before the fit, may have disturbed."""
    return float(np.finfo(dtype).eps) * _DISTURBED[np.dtype(dtype).itemsize]


def real_squares(squares: Array, mean: Array, count: Any, dtype: npt.DTypeLike) -> Array:
    """Each feature's sum of squares about its mean, or 0 if it is constant but for rounding."""
    return np.where(squares > count * (resolution(dtype) * mean) ** 2, squares, 0)
