"""Matrices of the same height joined into one, whichever of them are sparse or lazy."""

from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse as sp

from dfactor.engine.plan import holds_sparse, row_bytes
from dfactor.io.lazy_arrays import declare_row_bytes
from dfactor.ops.arrays import Rows, as_rows, join


def side_by_side(tables: list[Any]) -> Any:
    """Sparse if any table is, and lazy if any is."""
    if len(tables) == 1:
        return tables[0]
    if not any(map(holds_sparse, tables)):
        return np.concatenate(tables, axis=1)
    dtype = np.result_type(*(table.dtype for table in tables), np.float32)
    lazy = [table for table in tables if isinstance(table, da.Array)]
    if not lazy:
        return _join_chunks(*([table] for table in tables), kind=dtype)
    arguments = []
    for number, table in enumerate(tables):
        if not isinstance(table, da.Array):
            table = da.from_array(table, (lazy[0].chunks[0], -1), asarray=False, name=False)
        arguments += [table, ("row", f"own{number}")]
    joined = da.blockwise(
        _join_chunks,
        ("row", "column"),
        *arguments,
        new_axes={"column": sum(table.shape[1] for table in tables)},
        meta=sp.csr_array((0, 0), dtype=dtype),
        token="dfactor-join",
        kind=dtype,
    )
    # A dense table's cells each gain an index.
    sizes = (row_bytes(table) * (1 if holds_sparse(table) else 2) for table in tables)
    return declare_row_bytes(joined, sum(sizes))


def _join_chunks(*stripes: list[Any], kind: np.dtype[Any]) -> Rows:
    chunks = [as_rows(chunk) for stripe in stripes for chunk in stripe]
    return join(chunks, axis=1).astype(kind, copy=False)
