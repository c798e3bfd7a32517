"""The private names of other libraries that reading depends on, each used here alone.

``tests/io/test_internals.py`` fails when a library changes one.
"""

from typing import Any

import numpy as np
import xarray as xr

# The wrappers that xarray puts around a Zarr array when it has nothing to decode.
_TRANSPARENT = {
    "ImplicitToExplicitIndexingAdapter",
    "CopyOnWriteArray",
    "MemoryCachedArray",
    "LazilyIndexedArray",
}


def is_in_memory(variable: xr.Variable) -> bool:
    """Whether its values can be had without a read. Those of ``sparse`` can."""
    return bool(variable._in_memory or hasattr(variable._data, "nnz"))


def unwrapped(source: Any) -> tuple[Any, bool]:
    """The array under xarray's lazy wrappers, and whether they pass its values on as they are."""
    unchanged = True
    while hasattr(source, "array"):
        selection = getattr(getattr(source, "key", None), "tuple", ())
        unchanged &= type(source).__name__ in _TRANSPARENT
        unchanged &= all(isinstance(part, slice) and part == slice(None) for part in selection)
        source = source.array
    return (source.get_array() if hasattr(source, "get_array") else source), unchanged


def viewed(adata: Any) -> tuple[Any, Any, Any]:
    """The AnnData that this is a view of, and the rows and the columns that it takes."""
    rows, columns = (
        i if isinstance(i, slice) else np.asarray(i) for i in (adata._oidx, adata._vidx)
    )
    return adata._adata_ref, rows, columns


def operands_of(step: Any) -> dict[str, Any]:
    """Of one step of a Dask DataFrame's expression, by name."""
    return dict(zip(step._parameters, step.operands, strict=False))
