"""Turns thin scores back into rows as wide as the data, in chunks of a bounded size."""

from typing import Any

import dask.array as da
import numpy as np

from dfactor.engine.backends import active_backend
from dfactor.ops.arrays import Array

_CHUNK_BYTES = 2**26
_LEAST_ROWS = 64


def expand(scores: Any, basis: Array, offset: Array, least: Array | None = None) -> Any:
    """``scores @ basis + offset`` in the float type of `basis`: lazy if the scores are.

    No column falls under its entry of `least`.
    """
    if not isinstance(scores, da.Array):
        return _affine(scores, basis, offset, least)
    backend = active_backend()
    cells = min(_CHUNK_BYTES, backend.memory // (8 * backend.threads)) // basis.itemsize
    width = min(basis.shape[1], max(cells // min(_LEAST_ROWS, len(scores)), 1))
    rows = scores.rechunk((max(min(cells // width, scores.chunksize[0]), 1), -1))
    return da.blockwise(
        _affine,
        "ij",
        *(rows, "ik"),
        *(da.from_array(basis, (-1, width)), "kj"),
        *(da.from_array(offset, width), "j"),
        *((None, None) if least is None else (da.from_array(least, width), "j")),
        concatenate=True,
        meta=np.empty((0, 0), basis.dtype),
        token="dfactor-expand",
    )


def _affine(scores: Any, basis: Array, offset: Array, least: Array | None) -> Array:
    out: Array = scores.astype(basis.dtype, copy=False) @ basis
    if offset.any():
        out += offset
    return out if least is None else np.maximum(out, least, out=out)
