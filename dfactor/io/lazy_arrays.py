"""Dask arrays, dense or sparse, whose chunks are read from a file in sizes that suit the memory."""

import atexit
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise, product
from math import prod
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeAlias
from uuid import uuid4

import dask
import dask.array as da
import numpy as np
import numpy.typing as npt
import scipy.sparse as sp
import xarray as xr
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task

from dfactor.engine.backends import active_backend
from dfactor.engine.plan import REMOTE, ROW_BYTES, SOURCES
from dfactor.io.internals import is_in_memory
from dfactor.ops.arrays import Array, Rows, csr, float_type
from dfactor.store import Location
from dfactor.store.location import at_once

Chunks: TypeAlias = tuple[tuple[int, ...], ...]

_CHUNK_BYTES = 2**25
_CHUNKS_PER_THREAD = 16

# A small matrix is still cut up, so that every core has some of it.
_FEWEST_CHUNKS, _SMALLEST_BYTES = 16, 2**22


def chunk_bytes() -> int:
    """A size that leaves each thread room for its working copies, beside the cache."""
    backend = active_backend()
    return max(min(_CHUNK_BYTES, backend.memory // (_CHUNKS_PER_THREAD * backend.threads)), 1)


def even(size: int, step: float) -> tuple[int, ...]:
    """`size` in parts of `step`, of which only the last is shorter."""
    whole, rest = divmod(size, step := max(int(step), 1))
    return (step,) * whole + (rest,) * (rest > 0 or not whole)


def row_chunks(
    shape: Sequence[int],
    itemsize: int,
    stored: Sequence[int] | None = None,
    most: int = _CHUNK_BYTES,
) -> Chunks:
    """Whole rows where they fit, in multiples of the `stored` chunks so that none is read twice."""
    sizes, room = list(stored or [1] * len(shape)), min(chunk_bytes(), most) / itemsize
    for axis in reversed(range(len(shape))):
        sizes[axis] = min(sizes[axis] * max(int(room // prod(sizes)), 1), max(shape[axis], 1))
    return tuple(map(even, shape, sizes))


def from_reader(
    read: Callable[[tuple[slice, ...]], Any],
    chunks: Chunks,
    meta: Any,
    source: Location | str | None,
    row_bytes: float | None = None,
) -> da.Array:
    """Each chunk is ``read(slices)``. Workers call it, so it must hold no open file."""
    spans = [[slice(*span) for span in pairwise([0, *accumulate(chunk)])] for chunk in chunks]
    calls = [(read, where) for where in product(*spans)]
    return from_calls(calls, chunks, meta, source, row_bytes)


def from_calls(
    calls: Sequence[tuple[Any, ...]],
    chunks: Chunks,
    meta: Any,
    source: Location | str | None,
    row_bytes: float | None = None,
) -> da.Array:
    """A function and its arguments for each chunk, in C order."""
    name = f"dfactor-read-{uuid4().hex}"
    keys = [(name, *index) for index in np.ndindex(*map(len, chunks))]
    notes = {SOURCES: source and (str(source),), ROW_BYTES: row_bytes}
    notes[REMOTE] = isinstance(source, Location) and not source.local
    layer = MaterializedLayer(
        {key: Task(key, *call) for key, call in zip(keys, calls, strict=True)},
        annotations={note: value for note, value in notes.items() if value},
    )
    return da.Array(HighLevelGraph({name: layer}, {name: set()}), name, chunks, meta=meta)


def declare_row_bytes(array: da.Array, row_bytes: float) -> da.Array:
    """Tells the engine the size of a sparse array that the caller has just made."""
    array.dask.layers[array.name].annotations = {ROW_BYTES: row_bytes}
    return array


class Scratch:
    """A folder for what was costly to prepare. It lasts as long as this object, but not a copy of
    it, and a worker on another machine may not see it: a reader must be able to start anew."""

    def __init__(self) -> None:
        parent = Path(dask.config.get("temporary-directory", None) or tempfile.gettempdir())
        parent.mkdir(parents=True, exist_ok=True)
        self.folder = Path(tempfile.mkdtemp(prefix="dfactor-", dir=parent.resolve()))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)

    def ensure(self) -> None:
        """Make the folder if this machine lacks it. It then lasts as long as this process."""
        with suppress(FileExistsError):
            self.folder.mkdir(0o700, parents=True)
            atexit.register(shutil.rmtree, self.folder, ignore_errors=True)

    def append(self, name: str, values: Any) -> None:
        with Location.of(self.folder).writing(), (self.folder / name).open("ab") as file:
            file.write(values.tobytes())


def spooled(values: Any) -> Any:
    """A lazy matrix, computed now, a few chunks at a time, and then read from this disk."""
    if not isinstance(values, da.Array) or values.nbytes <= (room := chunk_bytes()):
        return np.asarray(values)
    scratch, step = Scratch(), max(room // (values.chunksize[0] * values[0].nbytes), 1)
    for first in range(0, values.numblocks[0], step):
        scratch.append("rows", values.blocks[first : first + step].compute())
    chunks = even(len(values), room / values[0].nbytes), (values.shape[1],)
    read = partial(_read_spooled, scratch, values.dtype)
    return from_reader(read, chunks, np.empty((0, 0), values.dtype), None)


def _read_spooled(scratch: Scratch, dtype: np.dtype[Any], where: tuple[slice, ...]) -> Array:
    rows, width = where[0], where[1].stop
    count, offset = (rows.stop - rows.start) * width, rows.start * width * dtype.itemsize
    return np.fromfile(scratch.folder / "rows", dtype, count, offset=offset).reshape(-1, width)


def chunked_if_stored(variable: xr.Variable) -> xr.Variable:
    """A file opened without chunks would otherwise be loaded whole."""
    if variable.chunks is None and not is_in_memory(variable):
        stored = variable.encoding.get("preferred_chunks") or {variable.dims[0]: "auto"}
        return variable.chunk({d: size for d, size in stored.items() if d in variable.dims})
    return variable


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
    calls = [
        (read, data, indices, indptr[a : b + 1], width, dtype, str(place), not place.local)
        for a, b in spans
    ]
    chunks = tuple(b - a for a, b in spans), (width,)
    meta = (sp.csc_matrix if by_column else sp.csr_matrix)((0, 0), dtype=dtype)
    row_bytes = float(ends[-1]) / max(shape[0], 1)
    return from_calls(calls, chunks[::-1] if by_column else chunks, meta, place, row_bytes)


def _read_rows(
    data: Any,
    indices: Any,
    indptr: Array,
    width: int,
    dtype: np.dtype[Any],
    place: str,
    remote: bool,
) -> Rows:
    where = (slice(int(indptr[0]), int(indptr[-1])),)
    columns, values = (at_once if remote else map)(itemgetter(where), (indices, data))
    # Compiled kernels trust the indices. As unsigned numbers, negative ones are the largest.
    if columns.size and columns.view(columns.dtype.str.replace("i", "u")).max() >= width:
        raise ValueError(f"{place} is damaged: it has an index beyond its shape")
    index_type = np.int32 if max(width, columns.size) < 2**31 else np.int64
    rows = csr(
        values.astype(dtype, copy=False),
        columns.astype(index_type, copy=False),
        (indptr - indptr[0]).astype(index_type),
        width,
    )
    return sp.csr_matrix(rows)


def _read_columns(*arguments: Any) -> Any:
    return _read_rows(*arguments).T
