"""Zarr arrays in a Dask graph: finding them, checking their reads, and reading them in batches."""

import gzip
import zlib
from collections.abc import Iterator
from itertools import product, zip_longest
from math import prod
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
import zarr
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from zarr.storage import FsspecStore, LocalStore

from dfactor.engine.plan import SOURCES
from dfactor.io.internals import unwrapped
from dfactor.io.lazy_arrays import from_reader, row_chunks
from dfactor.store import Location
from dfactor.store.stamps import Stamp

_DAMAGE = (RuntimeError, ValueError, EOFError, zlib.error, gzip.BadGzipFile)
# Zarr decodes the chunks of one read side by side, and each read costs it a millisecond.
_BATCH_BYTES = 2**23


class _Checked:
    """An array that was replaced, or that a worker cannot see, would read as other values."""

    def __init__(self, array: Any, stored: zarr.Array[Any], place: Location) -> None:
        self.array, self.shape, self.dtype, self.ndim = array, array.shape, array.dtype, array.ndim
        self.stored, self.place = stored, place
        # Rewriting an array rewrites its first chunk. Appending to it mostly does not.
        self._stamp = Stamp.of(place / stored.metadata.encode_chunk_key((0,) * stored.ndim), place)
        if self._stamp.seen is None:
            document = "zarr.json" if stored.metadata.zarr_format == 3 else ".zarray"
            self._stamp = Stamp.of(place / document, place)

    def __getitem__(self, key: Any) -> Any:
        return self._stamp.call(self._read, key)

    def _read(self, key: Any) -> Any:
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
                path = self.place / self.stored.metadata.encode_chunk_key(position)
                kind = "shard" if self.stored.shards else "chunk"
                raise ValueError(f"The {kind} {path} is damaged: {error}") from error


def checked(array: zarr.Array[Any]) -> Any:
    place = location_of(array)
    return array if place is None else _Checked(array, array, place)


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
        if not isinstance(stored, zarr.Array) or (place := location_of(stored)) is None:
            continue
        places.append(str(place))
        if not isinstance(layer[name], _Checked):
            reader = _Checked(stored if unchanged else layer[name], stored, place)
            layers[name] = MaterializedLayer({name: reader})
    graph = HighLevelGraph(layers, graph.dependencies)
    return da.Array(graph, array.name, array.chunks, meta=array._meta), tuple(places)


def in_batches(array: da.Array) -> da.Array:
    """In fewer and larger chunks, if all that `array` does is a checked read of small ones."""
    layers = getattr(array.dask, "layers", {})
    reader = layers.get(source := f"original-{array.name}", {}).get(source)
    if len(layers) != 2 or not isinstance(reader, _Checked) or reader.shape != array.shape:
        return array
    chunks = row_chunks(
        array.shape, array.dtype.itemsize, tuple(map(int, array.chunksize)), _BATCH_BYTES
    )
    if prod(map(len, chunks)) >= array.npartitions:
        return array
    return from_reader(reader.__getitem__, chunks, array._meta, reader.place)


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
