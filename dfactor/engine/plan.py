"""How rows are cut into blocks, and blocks grouped into tasks, under the memory limit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from math import ceil, prod
from typing import Any

import numpy as np
import scipy.sparse as sp
from dask.utils import format_bytes

from dfactor.engine.backends import Backend, Cluster
from dfactor.ops.arrays import float_type, nbytes

ROW_BYTES = "dfactor-row-bytes"
"""The Dask annotation by which a lazy sparse array declares the mean size of a row."""

SOURCES = "dfactor-sources"
"""The one that names the places that a layer reads, which no output may replace."""

REMOTE = "dfactor-remote"
"""The one that says that those are not on a disk of this machine."""

SLICED = "dfactor-sliced"
"""The one by which a stored array says that any thread may read any slices of it."""

INLINE_BYTES = 2**21
_BLOCK_BYTES = 2**24
_VIEW_BYTES = 2**27
_PARTITION_BYTES = 2**30
_TASKS_PER_THREAD = 2
_SPARE_BYTES, _SPARE_TASKS = 2**27, 512
_CACHE_SHARE, PLANNED_SHARE = 0.5, 0.8
# A block is held as it was stored, as it was decoded, and once more by the kernel.
_COPIES = 3
# For each thread: the blocks on their way from a remote store, each as stored and as decoded.
_AHEAD_BYTES, _AHEAD_SHARE = 2**28, 0.2
# The size of a lazy sparse chunk is unknown until it is read.
_ASSUMED_DENSITY = 0.1


@dataclass(frozen=True)
class Plan:
    edges: list[int]
    """Block i is rows ``edges[i]`` to ``edges[i + 1]``."""
    partitions: int
    threads: int
    """How many blocks each process works on at once."""
    cache: int
    """Bytes of blocks that each process may keep between passes."""
    working: int
    """Bytes that each process holds of the blocks that it is working on."""
    ahead: int = 0
    """How many more blocks each task is reading meanwhile."""

    def beside(self, totals: float, memory: int) -> "Plan":
        """With no more cache than the blocks at work and these bytes of totals leave room for."""
        free = PLANNED_SHARE * memory - self.working - totals
        return replace(self, cache=int(max(min(self.cache, free), 0)))


def is_lazy(array: Any) -> bool:
    return hasattr(array, "__dask_graph__")


def is_remote(array: Any) -> bool:
    layers = getattr(array.dask, "layers", {}) if is_lazy(array) else {}
    return any(REMOTE in (layer.annotations or ()) for layer in layers.values())


def sliced_source(array: Any) -> Any:
    """The stored array, if all that this Dask array does is to read it."""
    layers = getattr(array.dask, "layers", {})
    layer = layers.get(name := f"original-{array.name}")
    if len(layers) != 2 or layer is None or SLICED not in (layer.annotations or ()):
        return None
    return layer[name] if layer[name].shape == array.shape else None


def holds_sparse(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return False
    sample = array._meta if is_lazy(array) else array
    return sp.issparse(sample) or hasattr(sample, "to_scipy_sparse")


def row_bytes(array: Any) -> float:
    if sp.issparse(array):
        return nbytes(array) / max(array.shape[0], 1)
    if is_lazy(array) and (declared := _declared_row_bytes(array)) is not None:
        return declared
    cells = float(prod(array.shape[1:]))
    size = float_type(array.dtype).itemsize
    return cells * (_ASSUMED_DENSITY * (size + 4) if holds_sparse(array) else size)


def _declared_row_bytes(array: Any) -> float | None:
    layer = getattr(getattr(array, "dask", None), "layers", {}).get(getattr(array, "name", None))
    declared: float | None = (getattr(layer, "annotations", None) or {}).get(ROW_BYTES)
    return declared


def make_plan(arrays: Sequence[Any], backend: Backend) -> Plan:
    x, width = arrays[0], max(sum(row_bytes(array) for array in arrays), 1)
    rows, cores = x.shape[0], backend.threads * backend.processes
    cache = int(backend.memory * _CACHE_SHARE)
    if rows * width <= min(INLINE_BYTES, backend.memory // 16) and not is_lazy(x):
        return Plan([0, rows], 1, 1, cache, int(_COPIES * rows * width))
    size, guessed = rows * width, is_lazy(x) and holds_sparse(x) and not _declared_row_bytes(x)
    largest = backend.memory * (1 - _CACHE_SHARE) / (_COPIES * backend.threads)
    tasks = 1 if size <= INLINE_BYTES else cores * _TASKS_PER_THREAD
    if is_lazy(x):
        _require_chunks_fit(x, backend.memory)
        # Cutting a chunk means keeping it meanwhile. That pays if whole stripes would not fit, or
        # would leave this process's threads idle.
        most = largest if x.numblocks[1] > 1 else np.inf
        if backend.processes == 1 and x.numblocks[0] < cores and not holds_sparse(x):
            most = min(most, max(size / tasks, _BLOCK_BYTES))
        wanted = min(_BLOCK_BYTES, largest * (_ASSUMED_DENSITY if guessed else 1), size / tasks)
        edges = _edges_along_chunks(x, width, wanted, most)
    else:
        blocks = tasks * ceil(size / min(_VIEW_BYTES, largest) / tasks)
        edges = _even_edges(0, rows, blocks)
    working = _COPIES * width * max(stop - start for start, stop in pairwise(edges))
    if guessed:
        working = min(working, _COPIES * largest)  # A guess must not cost threads or the cache.
    threads = int(min(max(backend.memory // max(working, 1), 1), backend.threads))
    partitions = tasks * (max(ceil(size / _PARTITION_BYTES / tasks), 1) if is_lazy(x) else 1)
    if isinstance(backend, Cluster):  # Workers that join later find tasks that have not begun.
        partitions = max(partitions, min(int(size // _SPARE_BYTES), _SPARE_TASKS))
    partitions = min(partitions, len(edges) - 1)
    ahead, block = 0, 2 * working / _COPIES
    if any(map(is_remote, arrays)):
        room = min(_AHEAD_BYTES, _AHEAD_SHARE * backend.memory / threads)
        ahead = min(int(room // max(block, 1)), ceil((len(edges) - 1) / partitions) - 1)
    working = threads * (working + ahead * block)
    return Plan(edges, partitions, threads, cache, int(working), ahead).beside(0, backend.memory)


def cuts_chunks(x: Any, plan: Plan) -> bool:
    """Whether the blocks of a lazy dense array take parts of its chunks."""
    return not holds_sparse(x) and not set(plan.edges) <= {0, *accumulate(x.chunks[0])}


def _even_edges(start: int, stop: int, blocks: int) -> list[int]:
    blocks = max(min(blocks, stop - start), 1)
    return [start + (stop - start) * i // blocks for i in range(blocks + 1)]


def _edges_along_chunks(x: Any, width: float, wanted: float, most: float) -> list[int]:
    """Join stripes of chunks up to `wanted` bytes, and cut those of more than `most`."""
    edges, stop = [0], 0
    for height in x.chunks[0]:
        start, stop = stop, stop + height
        if height * width > most:
            edges += _even_edges(start, stop, ceil(height * width / min(most, _VIEW_BYTES)))
        elif (stop - edges[-1]) * width > wanted:
            edges.append(start)
    return sorted({*edges, stop}) if stop else [0, 0]


def _require_chunks_fit(x: Any, memory: int) -> None:
    size = int(np.prod(x.chunksize, dtype=np.int64)) * x.dtype.itemsize
    if size > memory and not holds_sparse(x):
        raise MemoryError(
            f"One chunk of the input takes {format_bytes(size)}, more than the memory limit of "
            f"{format_bytes(memory)}. Store it in smaller chunks or raise 'dfactor.memory-limit'"
        )
