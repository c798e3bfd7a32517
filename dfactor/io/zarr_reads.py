"""Zarr arrays in a Dask graph: finding them, checking their reads, and reading them in batches."""

import gzip
import zlib
from collections.abc import Iterator
from itertools import product, zip_longest
from math import prod
from typing import Any
from uuid import uuid4

import dask.array as da
import numpy as np
import xarray as xr
import zarr
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from zarr.storage import FsspecStore, LocalStore, MemoryStore, ZipStore

from dfactor.engine.plan import REMOTE, SLICED, SOURCES, sliced_source
from dfactor.io.internals import unwrapped
from dfactor.io.lazy_arrays import chunk_bytes, row_chunks
from dfactor.io.zarr_chunks import is_usual, read_usual
from dfactor.store import Location
from dfactor.store.stamps import Stamp

_DAMAGE = (RuntimeError, ValueError, EOFError, zlib.error, gzip.BadGzipFile)
# Zarr decodes the chunks of one read side by side, and each read costs it a millisecond.
_BATCH_BYTES = 2**23
# A small array still leaves some to every core.
_FEWEST_BATCHES, _LEAST_BYTES = 16, 2**19
# Of one read, Zarr has only ten requests in flight.
_BATCH_REQUESTS = 8


class _Checked:
    """An array that was replaced, or that a worker cannot see, would read as other values."""

    def __init__(self, array: Any, stored: zarr.Array[Any]) -> None:
        self.array, self.shape, self.dtype, self.ndim = array, array.shape, array.dtype, array.ndim
        self.stored, self.place = stored, location_of(stored)
        self._stamp = self.place and _stamp(stored, self.place)
        usual = array is stored and is_usual(stored)
        self._folder = self.place.path if usual and self.place and self.place.local else None

    def __getitem__(self, key: Any) -> Any:
        return self._stamp.call(self._read, key) if self._stamp else self._read(key)

    def _read(self, key: Any) -> Any:
        if (
            self._folder
            and _is_box(key, self.ndim)
            and (box := read_usual(self.stored, self._folder, key)) is not None
        ):
            return box
        try:
            values = self.array[key]
            return values if self.array is self.stored else np.asarray(values)
        except _DAMAGE:
            self._name_damage(key if self.array is self.stored else ())
            raise

    def _name_damage(self, key: Any) -> None:
        """Zarr does not say which chunk it could not decode."""
        for position, where in _stored_objects(self.stored, key):
            try:
                self.stored[where]
            except _DAMAGE as error:
                path = (
                    self.place or self.stored.store_path
                ) / self.stored.metadata.encode_chunk_key(position)
                kind = "shard" if self.stored.shards else "chunk"
                raise ValueError(f"The {kind} {path} is damaged: {error}") from error


def _is_box(key: Any, ndim: int) -> bool:
    parts = key if isinstance(key, tuple) else ()
    return 0 < len(parts) == ndim and all(
        isinstance(p, slice) and p.step in (None, 1) for p in parts
    )


def _stamp(stored: zarr.Array[Any], place: Location) -> Stamp:
    """Rewriting an array rewrites its first chunk. Appending to it mostly does not."""
    stamp = Stamp.of(place / stored.metadata.encode_chunk_key((0,) * stored.ndim), place)
    document = "zarr.json" if stored.metadata.zarr_format == 3 else ".zarray"
    return Stamp.of(place / document, place) if stamp.seen is None else stamp


def checked(array: zarr.Array[Any]) -> Any:
    return _Checked(array, array)


def _is_remote(array: zarr.Array[Any]) -> bool:
    """A store that dfactor does not know may be anywhere."""
    place = location_of(array)
    return not (place.local if place else isinstance(array.store, MemoryStore | ZipStore))


def with_checked_reads(array: da.Array) -> tuple[da.Array, tuple[str, ...]]:
    """The same array with its reads of Zarr checked, and the places that it reads from."""
    graph = array.__dask_graph__()
    if not isinstance(graph, HighLevelGraph):
        return array, ()
    layers, places = dict(graph.layers), []
    for name, layer in graph.layers.items():
        places += (layer.annotations or {}).get(SOURCES, ())
        if not (isinstance(name, str) and name.startswith("original-") and name in layer):
            continue
        stored, unchanged = unwrapped(layer[name])
        if not isinstance(stored, zarr.Array):
            continue
        if not isinstance(reader := layer[name], _Checked):
            reader = _Checked(stored if unchanged else reader, stored)
            notes = {SLICED: True} | ({REMOTE: True} if _is_remote(stored) else {})
            layers[name] = MaterializedLayer({name: reader}, annotations=notes)
        places += [str(reader.place)] if reader.place else []
    graph = HighLevelGraph(layers, graph.dependencies)
    return da.Array(graph, array.name, array.chunks, meta=array._meta), tuple(places)


def in_batches(array: da.Array) -> da.Array:
    """In fewer and larger chunks, if all that `array` does is a checked read of small ones."""
    if (reader := sliced_source(array)) is None:
        return array
    unit, remote = tuple(map(int, array.chunksize)), _is_remote(reader.stored)
    most = min(_BATCH_BYTES, max(int(array.nbytes) // _FEWEST_BATCHES, _LEAST_BYTES))
    if (shards := reader.stored.shards) and prod(shards) * array.itemsize <= chunk_bytes():
        unit = shards if reader.stored.shape == array.shape else unit
    if remote:
        most = min(most, _BATCH_REQUESTS * prod(unit) * array.itemsize)
    chunks = row_chunks(array.shape, array.itemsize, unit, most)
    if prod(map(len, chunks)) >= array.npartitions:
        return array
    name, notes = (
        f"dfactor-read-{uuid4().hex}",
        array.dask.layers[f"original-{array.name}"].annotations,
    )
    batched: da.Array = da.from_array(reader, chunks, name, fancy=False, meta=array._meta)
    batched.dask.layers[f"original-{name}"].annotations = notes | {
        SOURCES: (str(reader.place),) if reader.place else ()
    }
    return batched


def with_checked_variables(data: xr.DataArray | xr.Dataset) -> xr.DataArray | xr.Dataset:
    if isinstance(data, xr.Dataset):
        return data.assign({name: with_checked_variables(node) for name, node in data.items()})
    return data.copy(deep=False, data=with_checked_reads(data.data)[0]) if data.chunks else data


def location_of(array: zarr.Array[Any] | zarr.Group) -> Location | None:
    store = array.store
    if isinstance(store, LocalStore):
        return Location.of(store.root / array.path)
    if isinstance(store, FsspecStore):
        fs = getattr(store.fs, "sync_fs", store.fs)
        if getattr(fs, "asynchronous", False):  # Which only Zarr's event loop can use.
            fs = type(fs)(*fs.storage_args, **fs.storage_options | {"asynchronous": False})
        place = Location(fs, f"{store.path}/{array.path}".rstrip("/"))
        return Location.of(place.path) if place.local else place
    return None


def _stored_objects(array: zarr.Array[Any], key: Any) -> Iterator[tuple[Any, tuple[slice, ...]]]:
    """The position and the extent of each chunk, or shard, that the slices in `key` touch."""
    sizes, parts = array.shards or array.chunks, key if isinstance(key, tuple) else (key,)
    spans = []
    for part, length, size in zip_longest(parts, array.shape, sizes):
        start, stop, _ = (part if isinstance(part, slice) else slice(None)).indices(length)
        spans.append(range(start // size, -(-stop // size)))
    for position in product(*spans):
        extent = zip(position, sizes, strict=True)
        yield position, tuple(slice(at * size, (at + 1) * size) for at, size in extent)
