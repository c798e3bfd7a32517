"""Turns chunks of whole columns into chunks of whole rows, by way of the local disk.

Dask's rechunk would hold the whole matrix in memory. Here the first readers on each machine put
each band of columns into a file in row order, and a chunk of rows reads its part of every file.
"""

from bisect import bisect_left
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
from dfactor.ops.arrays import Array, Rows, join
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
    """A band's file holds its dense rows, or else its entries in the order of their rows."""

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
        rows, widths = where[0], self.array.chunks[1]
        if not holds_sparse(self.array):
            return join([self._dense(*band, rows) for band in zip(paths, widths, strict=True)], 1)
        entries = np.concatenate([self._entries(path, rows) for path in paths])
        places = entries["row"] - rows.start, entries["column"]
        return sp.csr_array((entries["value"], places), (rows.stop - rows.start, sum(widths)))

    @property
    def _entry(self) -> np.dtype[Any]:
        index = "i4" if max(self.array.shape) < 2**31 else "i8"
        return np.dtype([("row", index), ("column", index), ("value", self.array.dtype)])

    def _write(self, band: int, path: Path) -> None:
        if path.exists():
            return
        x = self.array.blocks[0, band].compute(scheduler="sync")
        if holds_sparse(self.array):
            cells = sp.coo_array(x.to_scipy_sparse() if hasattr(x, "to_scipy_sparse") else x)
            x, order = np.empty(cells.nnz, self._entry), np.argsort(cells.row, kind="stable")
            x["row"], x["column"], x["value"] = (a[order] for a in (*cells.coords, cells.data))
            x["column"] += sum(self.array.chunks[1][:band])
        else:
            x = np.asarray(x, self.array.dtype)
        Location.of(path).write(x.tobytes())

    def _dense(self, path: Path, width: int, rows: slice) -> Array:
        dtype, height = self.array.dtype, rows.stop - rows.start
        values = np.fromfile(
            path, dtype, height * width, offset=rows.start * width * dtype.itemsize
        )
        return values.reshape(height, width)

    def _entries(self, path: Path, rows: slice) -> Array:
        if not path.stat().st_size:
            return np.empty(0, self._entry)
        entries = np.memmap(path, self._entry, "r")
        numbers = np.asarray(entries)["row"]  # Strided, so that NumPy's search would copy it.
        return np.array(entries[bisect_left(numbers, rows.start) : bisect_left(numbers, rows.stop)])
