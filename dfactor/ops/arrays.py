"""The two forms a block takes, dense and CSR, and how to cut and join them."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import scipy.sparse as sp

Array: TypeAlias = npt.NDArray[Any]
Rows: TypeAlias = Any
"""A 2-D NumPy array or a canonical ``scipy.sparse.csr_array``, one sample a row."""


def is_sparse(x: Rows) -> bool:
    return not isinstance(x, np.ndarray)


def by_column(x: Rows) -> bool:
    """Whether a column's cells lie closer in memory than a row's."""
    return not is_sparse(x) and abs(x.strides[0]) < abs(x.strides[1])


@cache
def float_type(dtype: npt.DTypeLike) -> np.dtype[Any]:
    """The narrower of float32 and float64 that holds every value of `dtype`."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


def unmasked(x: Any) -> Any:
    """A masked array as a plain one, with NaN, or else None, for what was masked."""
    if not np.ma.isMaskedArray(x):
        return x
    if not np.ma.is_masked(x):
        return x.data
    if x.dtype.kind in "biuf":
        return np.ma.filled(x.astype(float_type(x.dtype)), np.nan)
    return np.where(x.mask, np.array(None), x.data)


def as_rows(x: Any) -> Rows:
    """Any dense or sparse chunk as `Rows` of floats. The caller's data is never changed."""
    if type(x) is np.ndarray:
        return x.astype(float_type(x.dtype), copy=False)
    if hasattr(x, "to_scipy_sparse"):
        x = x.to_scipy_sparse()
    if not sp.issparse(x):
        return np.asarray(unmasked(x.astype(float_type(x.dtype), copy=False)))
    if x.dtype != float_type(x.dtype):
        x = x.astype(float_type(x.dtype))  # Before duplicates are summed: small integers wrap.
    if not isinstance(x, sp.csr_array):
        x = sp.csr_array(x)
    if not x.has_canonical_format:
        x = x.copy()
        x.sum_duplicates()
    return x


def nbytes(x: Rows) -> int:
    if sp.issparse(x):
        return int(x.data.nbytes + x.indices.nbytes + x.indptr.nbytes)
    return int(x.nbytes)


def csr(data: Array, indices: Array, indptr: Array, width: int) -> Rows:
    """CSR over the given buffers. SciPy's constructor would copy those that are small views."""
    x = sp.csr_array((len(indptr) - 1, width), dtype=data.dtype)
    x.data, x.indices, x.indptr = data, indices, indptr
    return x


def with_values(x: Rows, values: Array) -> Rows:
    """The sparse `x` with other stored values."""
    return csr(values, x.indices, x.indptr, x.shape[1])


def row_range(x: Rows, start: int, stop: int) -> Rows:
    """Rows `start` to `stop`, as a view."""
    if start == 0 and stop >= x.shape[0]:
        return x
    if getattr(x, "format", None) != "csr":
        return x[start:stop]
    indptr = x.indptr[start : stop + 1]
    stored = slice(indptr[0], indptr[-1])
    return csr(x.data[stored], x.indices[stored], indptr - indptr[0], x.shape[1])


def tiles(x: Rows, height: int) -> Iterator[Rows]:
    for start in range(0, x.shape[0], height):
        yield row_range(x, start, start + height)


def join(parts: Sequence[Rows], axis: int = 0) -> Rows:
    if len(parts) == 1:
        return parts[0]
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts, axis)
    return (sp.hstack if axis else sp.vstack)([sp.csr_array(part) for part in parts], "csr")


def dense(x: Rows) -> Array:
    return np.asarray(x.toarray() if is_sparse(x) else x)


def scale_rows(x: Rows, factors: Array) -> Rows:
    if is_sparse(x):
        return with_values(x, x.data * np.repeat(factors.astype(x.dtype), np.diff(x.indptr)))
    return x * factors.astype(x.dtype)[:, None]


def scale_columns(x: Rows, factors: Array) -> Rows:
    if is_sparse(x):
        return with_values(x, x.data * factors.astype(x.dtype)[x.indices])
    return x * factors.astype(x.dtype)


def divide(a: Any, b: Any) -> Array:
    """a / b, and 0 where b is 0."""
    return np.asarray(a / np.where(b == 0, np.inf, b))
