"""Reads plain local Zarr chunks directly, wherever they stand in a Dask graph.

Zarr's own pipeline hands each chunk to an event loop and copies it after decoding. Decoding it
in the calling thread, straight into the result, takes about half as long.
"""

import os
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import dask.array as da
import numcodecs
import numpy as np
import xarray as xr
import zarr
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from numcodecs.checksum32 import CRC32C
from zarr.storage import FsspecStore, LocalStore

from dfactor.engine.plan import SOURCES
from dfactor.ops.arrays import Array
from dfactor.store import Location
from dfactor.store.stamps import Stamp

# The wrappers that xarray puts around a Zarr array when it has nothing to decode.
_TRANSPARENT = {
    "ImplicitToExplicitIndexingAdapter",
    "CopyOnWriteArray",
    "MemoryCachedArray",
    "LazilyIndexedArray",
}


class _Checked:
    """An array that was replaced, or that a worker cannot see, would read as other values."""

    def __init__(self, array: Any, stored: zarr.Array[Any], place: Location) -> None:
        self.array, self.shape, self.dtype, self.ndim = array, array.shape, array.dtype, array.ndim
        # Rewriting an array rewrites its first chunk. Appending to it mostly does not.
        self._stamp = Stamp.of(place / stored.metadata.encode_chunk_key((0,) * stored.ndim), place)
        if self._stamp.seen is None:
            document = "zarr.json" if stored.metadata.zarr_format == 3 else ".zarray"
            self._stamp = Stamp.of(place / document, place)

    def __getitem__(self, key: Any) -> Any:
        return self._stamp.call(self._read, key)

    def _read(self, key: Any) -> Any:
        found = self.array[key]
        return found if isinstance(self.array, zarr.Array) else np.asarray(found)


class DirectArray(_Checked):
    """A Zarr array that answers slices itself, and leaves other selections to Zarr."""

    def __init__(self, array: zarr.Array[Any], folder: Path, codec: Any) -> None:
        super().__init__(array, array, Location.of(folder))
        self._folder, self._codec = folder, codec
        self._order: Any = getattr(array.metadata, "order", "C")  # Only format 2 has one.
        self._sharded, whole = array.shards is not None, array.shards or array.chunks
        self._grid = [size // own for size, own in zip(whole, array.chunks, strict=True)]

    def _read(self, key: Any) -> Any:
        if not (isinstance(key, tuple) and len(key) == self.ndim and all(map(_is_range, key))):
            return super()._read(key)
        spans = [part.indices(size)[:2] for part, size in zip(key, self.shape, strict=True)]
        out = np.empty([max(stop - start, 0) for start, stop in spans], self.dtype, self._order)
        chunks = self.array.chunks
        for overlap in product(*map(_overlaps, spans, chunks)):
            position, source, target = zip(*overlap, strict=True)
            if out[target].shape == chunks and out[target].flags[self._order]:
                self._decode(position, out[target])
            else:
                whole = np.empty(chunks, self.dtype, self._order)
                out[target] = self._decode(position, whole)[source]
        return out

    def _decode(self, position: tuple[int, ...], out: Array) -> Array:
        shard, inner = zip(*map(divmod, position, self._grid), strict=True)
        path = self._folder / self.array.metadata.encode_chunk_key(shard)
        try:
            stored = self._from_shard(path, inner) if self._sharded else np.fromfile(path, np.uint8)
        except FileNotFoundError:
            out[...] = self.array.fill_value or 0
            return out
        try:
            if self._codec is None:
                out[...] = stored.view(self.dtype).reshape(out.shape, order=self._order)
            else:
                self._codec.decode(stored, out)
        except (RuntimeError, ValueError, OSError, EOFError) as error:
            raise ValueError(f"The chunk {path} is damaged: {error}") from error
        return out

    def _from_shard(self, path: Path, position: tuple[int, ...]) -> Array:
        """A shard ends in the offset and length of each chunk, and a checksum of those."""
        size = 16 * prod(self._grid) + 4
        with path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - size, 0))
            try:
                index = np.frombuffer(CRC32C().decode(file.read()), "<i8").reshape(*self._grid, 2)
            except (RuntimeError, ValueError) as error:
                raise ValueError(f"The shard {path} is damaged: {error}") from error
            offset, length = index[position]
            if offset == -1:
                raise FileNotFoundError(path)  # Left out, like any chunk of only the fill value.
            file.seek(offset)
            return np.frombuffer(file.read(length), np.uint8)


def direct_if_plain(array: zarr.Array[Any]) -> Any:
    place = location_of(array)
    if place is None:
        return array
    return (place.local and _direct(array, Path(place.path))) or _Checked(array, array, place)


def read_directly(array: da.Array) -> tuple[da.Array, tuple[str, ...]]:
    """The same array with direct readers in its graph, and the places that it reads from."""
    graph = array.__dask_graph__()
    if not isinstance(graph, HighLevelGraph):
        return array, ()
    layers, places = dict(graph.layers), []
    for name, layer in graph.layers.items():
        places += (layer.annotations or {}).get(SOURCES, ())
        if not (isinstance(name, str) and name.startswith("original-") and name in layer):
            continue
        stored, unchanged = _unwrap(layer[name])
        if stored is None or (place := location_of(stored)) is None:
            continue
        places.append(str(place))
        if not isinstance(layer[name], _Checked):
            reader = direct_if_plain(stored) if unchanged else _Checked(layer[name], stored, place)
            layers[name] = MaterializedLayer({name: reader})
    graph = HighLevelGraph(layers, graph.dependencies)
    return da.Array(graph, array.name, array.chunks, meta=array._meta), tuple(places)


def with_direct_readers(data: xr.DataArray | xr.Dataset) -> xr.DataArray | xr.Dataset:
    if isinstance(data, xr.Dataset):
        return data.assign({name: with_direct_readers(own) for name, own in data.items()})
    return data.copy(deep=False, data=read_directly(data.data)[0]) if data.chunks else data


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


def _unwrap(source: Any) -> tuple[zarr.Array[Any] | None, bool]:
    """The Zarr array under xarray's wrappers, and whether they pass its values on as they are."""
    unchanged = True
    while hasattr(source, "array"):
        selection = getattr(getattr(source, "key", None), "tuple", ())
        unchanged &= type(source).__name__ in _TRANSPARENT
        unchanged &= all(isinstance(part, slice) and part == slice(None) for part in selection)
        source = source.array
    if hasattr(source, "get_array"):
        source = source.get_array()
    return (source if isinstance(source, zarr.Array) else None), unchanged


def _direct(array: zarr.Array[Any], folder: Path) -> DirectArray | None:
    """A direct reader, if chunks are plain numbers under at most one known compressor."""
    plain = array.dtype.kind in "biuf" and array.dtype.isnative and array.ndim
    if not plain or array.filters or len(array.compressors) > 1:
        return None
    described: Any = array.metadata.to_dict()
    if array.metadata.zarr_format == 2:
        return DirectArray(array, folder, next(iter(array.compressors), None))
    layout, *compressors = described["codecs"]
    if layout["name"] == "sharding_indexed" and not compressors:
        shards = layout["configuration"]
        index = [codec["name"] for codec in shards["index_codecs"]], shards["index_location"]
        if index != (["bytes", "crc32c"], "end"):
            return None
        layout, *compressors = shards["codecs"]
    if layout["name"] != "bytes" or layout.get("configuration", {}).get("endian") == "big":
        return None
    if described["chunk_grid"]["name"] != "regular":
        return None
    if not compressors:
        return DirectArray(array, folder, None)
    if compressors[0]["name"] in ("zstd", "blosc", "gzip"):
        return DirectArray(array, folder, numcodecs.get_codec({"id": compressors[0]["name"]}))
    return None


def _is_range(part: Any) -> bool:
    return isinstance(part, slice) and part.step in (None, 1)


def _overlaps(span: tuple[int, int], size: int) -> list[tuple[int, slice, slice]]:
    """For each chunk that the span touches: its number, the part of it, and where that goes."""
    start, stop = span
    found = []
    for number in range(start // size, -(-stop // size)):
        first = number * size
        low, high = max(start, first), min(stop, first + size)
        found.append((number, slice(low - first, high - first), slice(low - start, high - start)))
    return found
