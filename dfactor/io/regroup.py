"""Turns chunks of whole columns into chunks of whole rows, by way of the local disk.

Dask's rechunk would hold the whole matrix in memory. Here the first readers on each machine put
each band of columns into a file in row order, and a chunk of rows reads its part of every file.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse as sp
from distributed import futures_of
from filelock import FileLock, Timeout

from dfactor.engine.plan import holds_sparse, row_bytes
from dfactor.io.lazy_arrays import Scratch, chunk_bytes, even, from_reader, row_chunks
from dfactor.io.zarr_reads import with_checked_reads
from dfactor.ops.arrays import Rows, csr, join
from dfactor.store import Location

_STRIPE_CHUNKS = 2


def is_in_columns(array: Any) -> bool:
    """Whether `in_rows` is worth it. What a cluster holds already is left where it is."""
    blocks: Any = array.numblocks if isinstance(array, da.Array) else ()
    return len(blocks) == 2 and blocks[0] == 1 < blocks[1] and not futures_of(array)


def in_rows(array: da.Array) -> da.Array:
    """The same matrix in even chunks of rows. `array` has one chunk along its rows."""
    array, sources = with_checked_reads(array)
    size, sparse = row_bytes(array), holds_sparse(array)
    chunks = even(array.shape[0], chunk_bytes() / max(size, 1)), (array.shape[1],)
    meta = sp.csr_array((0, 0), dtype=array.dtype) if sparse else array._meta
    source = next(iter(sources), None)
    return from_reader(
        _Bands(array, Scratch()).read, chunks, meta, source, size if sparse else None
    )


def well_chunked(values: Any) -> Any:
    """A dense array in even chunks, of whole rows unless that would take too much memory."""
    if not isinstance(values, da.Array):
        values = da.from_array(values, row_chunks(values.shape, values.itemsize), name=False)
    lazy: Any = with_checked_reads(values)[0]
    stripe, stored = lazy.nbytes * lazy.chunksize[0] / lazy.shape[0], None
    if lazy.npartitions > lazy.numblocks[0] and stripe > _STRIPE_CHUNKS * chunk_bytes():
        stripes = [lazy.blocks[i] for i in range(lazy.numblocks[0])]
        if is_in_columns(stripes[0]):
            lazy = da.concatenate([in_rows(stripe) for stripe in stripes])
        else:
            stored = lazy.chunksize
    return lazy.rechunk(row_chunks(lazy.shape, lazy.dtype.itemsize, stored))


def row_pieces(array: da.Array) -> Iterator[Rows]:
    """A sparse matrix in any chunks, as one CSR array of whole rows after another."""
    for stripe in (in_rows(array) if is_in_columns(array) else array).to_delayed():
        yield join([sp.csr_array(chunk.tocsr()) for chunk in da.compute(*stripe)], axis=1)


@dataclass(frozen=True, eq=False)
class _Bands:
    """A band's file holds its dense rows, or else its indptr, its indices and its data."""

    array: da.Array
    scratch: Scratch

    def read(self, where: tuple[slice, ...]) -> Rows:
        paths = [self.scratch.folder / str(i) for i in range(self.array.numblocks[1])]
        for blocking in (False, True):  # Readers that come together share the work.
            for band, path in enumerate(paths):
                if not path.exists():
                    self.scratch.ensure()
                    with suppress(Timeout), FileLock(f"{path}.lock", blocking=blocking):
                        self._write(band, path)
        widths = self.array.chunks[1]
        parts = [
            self._rows(path, where[0], width) for path, width in zip(paths, widths, strict=True)
        ]
        return join(parts, axis=1)

    def _write(self, band: int, path: Path) -> None:
        if path.exists():
            return
        x, dtype = self.array.blocks[0, band].compute(scheduler="sync"), self.array.dtype
        if holds_sparse(self.array):
            x = x.tocsr()
            parts = [(x.indptr, "i8"), (x.indices[: x.nnz], "i4"), (x.data[: x.nnz], dtype)]
        else:
            parts = [(x, dtype)]
        Location.of(path).write(b"".join(np.asarray(part, kind).tobytes() for part, kind in parts))

    def _rows(self, path: Path, rows: slice, width: int) -> Rows:
        dtype, height = self.array.dtype, rows.stop - rows.start
        with path.open("rb") as file:

            def take(kind: Any, offset: int, first: int, count: int) -> Any:
                file.seek(offset + first * np.dtype(kind).itemsize)
                return np.fromfile(file, kind, count)

            if not holds_sparse(self.array):
                return take(dtype, 0, rows.start * width, height * width).reshape(height, width)
            n, indptr = self.array.shape[0], take("i8", 0, rows.start, height + 1)
            first, count, stored = int(indptr[0]), int(indptr[-1] - indptr[0]), take("i8", 0, n, 1)
            indices = take("i4", 8 * (n + 1), first, count)
            data = take(dtype, 8 * (n + 1) + 4 * int(stored[0]), first, count)
        return csr(data, indices, (indptr - first).astype(np.int32), width)
