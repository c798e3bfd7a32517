"""CSR and CSC matrices that are stored as three arrays, as in AnnData and 10x files."""

from itertools import pairwise
from typing import Any

import dask.array as da
import numpy as np
import numpy.typing as npt
import scipy.sparse as sp

from dfactor.data.chunked import chunk_bytes, from_calls
from dfactor.ops.arrays import Array, Rows, csr, float_type
from dfactor.store import Location

# A small matrix is still cut up, so that every core has some of it.
_FEWEST_CHUNKS, _SMALLEST_BYTES = 16, 2**22


def lazy_compressed(
    data: Any,
    indices: Any,
    indptr: Array,
    shape: tuple[int, int],
    place: Location,
    *,
    by_column: bool = False,
    dtype: npt.DTypeLike | None = None,
) -> da.Array:
    """CSR chunks of whole rows, or CSC chunks of whole columns, of about the same bytes each.

    `data` and `indices` answer slices in any process. The chunks are SciPy's matrices, since
    AnnData cannot save its sparse arrays from Dask, nor scanpy normalize them.
    """
    length, width = shape[::-1] if by_column else shape
    indptr, dtype = indptr.astype(np.int64), np.dtype(dtype or data.dtype)
    stored = min(data.shape[0], indices.shape[0])
    if len(indptr) != length + 1 or (np.diff(indptr) < 0).any() or indptr[-1] > stored:
        raise ValueError(f"{place} is damaged: its indptr does not fit its shape and its data")
    ends = indptr * (float_type(dtype).itemsize + 4) + 4 * np.arange(length + 1)
    step = min(chunk_bytes(), max(ends[-1] // _FEWEST_CHUNKS, _SMALLEST_BYTES))
    edges = sorted({*np.searchsorted(ends, np.arange(0, ends[-1], step)).tolist(), 0, length})
    spans = list(pairwise(edges)) or [(0, 0)]
    read = _read_columns if by_column else _read_rows
    calls = [(read, data, indices, indptr[a : b + 1], width, dtype, str(place)) for a, b in spans]
    chunks = tuple(b - a for a, b in spans), (width,)
    meta = (sp.csc_matrix if by_column else sp.csr_matrix)((0, 0), dtype=dtype)
    row_bytes = float(ends[-1]) / max(shape[0], 1)
    return from_calls(calls, chunks[::-1] if by_column else chunks, meta, place, row_bytes)


def _read_rows(
    data: Any, indices: Any, indptr: Array, width: int, dtype: np.dtype[Any], place: str
) -> Rows:
    where = (slice(int(indptr[0]), int(indptr[-1])),)
    columns = indices[where]
    # Compiled kernels trust the indices. As unsigned numbers, negative ones are the largest.
    if columns.size and columns.view(columns.dtype.str.replace("i", "u")).max() >= width:
        raise ValueError(f"{place} is damaged: it has an index beyond its shape")
    index_type = np.int32 if max(width, columns.size) < 2**31 else np.int64
    rows = csr(
        data[where].astype(dtype, copy=False),
        columns.astype(index_type, copy=False),
        (indptr - indptr[0]).astype(index_type),
        width,
    )
    return sp.csr_matrix(rows)


def _read_columns(*arguments: Any) -> Any:
    return _read_rows(*arguments).T
