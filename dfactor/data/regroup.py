"""Turns chunks of whole columns into chunks of whole rows, by way of the local disk.

Each band of columns is read once, put in row order and spilled. A chunk of rows then maps only
its own part of every band. Dask's rechunk would hold the whole matrix in memory.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any
from uuid import uuid4

import dask.array as da
import numpy as np
import scipy.sparse as sp
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from dfactor.data.chunked import chunk_bytes, even, from_calls, row_chunks
from dfactor.engine.plan import holds_sparse, row_bytes
from dfactor.engine.spill import Spilled
from dfactor.ops.arrays import Rows, csr, join, row_range

_STRIPE_CHUNKS = 2


def is_in_columns(array: Any) -> bool:
    blocks = array.numblocks if isinstance(array, da.Array) else ()
    return len(blocks) == 2 and blocks[0] == 1 < blocks[1]


def in_rows(array: da.Array) -> da.Array:
    """The same matrix in even chunks of rows. `array` has one chunk along its rows."""
    name = f"spill-columns-{uuid4().hex}"
    (stripe,) = array.__dask_keys__()
    tasks = {(name, i): Task((name, i), _spill, TaskRef(key)) for i, key in enumerate(stripe)}
    graph = HighLevelGraph.from_collections(name, tasks, [array])
    bands = da.Array(graph, name, ((1,) * len(tasks),), meta=np.empty(0, object))
    heights, every = _heights(array), List(*map(TaskRef, tasks))
    calls = [(_gather, every, *span) for span in pairwise([0, *accumulate(heights)])]
    meta = sp.csr_array((0, 0), dtype=array.dtype) if holds_sparse(array) else array._meta
    chunks = heights, (array.shape[1],)
    return from_calls(calls, chunks, meta, None, row_bytes(array), [bands])


def well_chunked(values: Any) -> da.Array:
    """A dense array in even chunks, of whole rows unless that would take too much memory."""
    chunks = row_chunks(values.shape, values.dtype.itemsize)
    if not isinstance(values, da.Array):
        return da.from_array(values, chunks, name=False)  # type: ignore[no-any-return]
    stripe = values.nbytes * values.chunksize[0] / values.shape[0]
    if values.npartitions == values.numblocks[0] or stripe <= _STRIPE_CHUNKS * chunk_bytes():
        return values.rechunk(chunks)
    if is_in_columns(values):
        return in_rows(values)
    return values.rechunk(row_chunks(values.shape, values.dtype.itemsize, values.chunksize))


def row_pieces(array: da.Array) -> Iterator[Rows]:
    """A matrix in any chunks, as one piece of whole rows after another."""
    if not is_in_columns(array):
        for stripe in array.to_delayed():
            yield join([_as_csr_or_dense(chunk) for chunk in da.compute(*stripe)], axis=1)
        return
    bands = [_spill(chunk.compute()) for chunk in array.to_delayed()[0]]
    for start, stop in pairwise([0, *accumulate(_heights(array))]):
        yield _gather(bands, start, stop)


def _heights(array: da.Array) -> tuple[int, ...]:
    return even(array.shape[0], chunk_bytes() / max(row_bytes(array), 1))


def _as_csr_or_dense(chunk: Any) -> Rows:
    return chunk if isinstance(chunk, np.ndarray) else sp.csr_array(chunk.tocsr())


def _spill(chunk: Any) -> tuple[Any, ...]:
    x = _as_csr_or_dense(chunk)
    arrays = (x,) if isinstance(x, np.ndarray) else (x.data, x.indices, x.indptr)
    return x.shape[1], *map(Spilled, arrays)


def _gather(bands: Sequence[tuple[Any, ...]], start: int, stop: int) -> Rows:
    parts = []
    for width, *spilled in bands:
        arrays = [own.load() for own in spilled]
        band = arrays[0] if len(arrays) == 1 else csr(arrays[0], arrays[1], arrays[2], width)
        parts.append(row_range(band, start, stop).copy())  # Each map holds a file open.
    return join(parts, axis=1)
