"""HDF5 files that any worker can read, and that a change replaces whole or not at all."""

import json
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dfactor.io.byte_ranges import FetchedFile
from dfactor.store import Location
from dfactor.store.location import not_visible
from dfactor.store.stamps import Stamp, version_of

_HISTORY, _REMEMBERED = "dfactor-history", 20
# In nanoseconds: a time that most file systems keep exactly.
_TICK = 10**6
_BLOCKS, _BLOCK_BYTES = 500, (2**14, 2**23)


@contextmanager
def reading(place: Location) -> Iterator[Any]:
    """Through a Python file, so that it may be remote, or be open elsewhere as a backed AnnData."""
    if place.local and not place.exists():
        raise FileNotFoundError(not_visible(Path(place.path)))
    # Its records lie all over the file, so fsspec's long reads ahead would fetch it many times.
    size = 0 if place.local else place.fs.size(place.path)
    block = int(np.clip(size // _BLOCKS, *_BLOCK_BYTES))
    options = {} if place.local else {"cache_type": "blockcache", "block_size": block, "size": size}
    with place.fs.open(place.path, "rb", **options) as stream:
        try:
            file = h5py.File(stream, "r")
        except OSError as error:
            raise ValueError(f"{place} is damaged: {error}") from None
        with file:
            yield file


@dataclass(frozen=True)
class StoredArray:
    """An array that opens its file for each slice."""

    place: Location
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    stamp: Stamp
    chunks: tuple[int, ...] | None
    pages: dict[int, bytes] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def of(cls, dataset: Any, place: Location) -> "StoredArray":
        dtype = dataset.dtype.newbyteorder("=")
        return cls(place, dataset.name, dataset.shape, dtype, Stamp.of(place), dataset.chunks)

    def __getitem__(self, where: tuple[slice, ...]) -> Any:
        with self.stamp.unchanged(self._carried_over):
            if not self.place.local and self.stamp.seen:
                return self._fetch(where, self.stamp.seen[0]).astype(self.dtype, copy=False)
            with reading(self.place) as file:
                return file[self.name][where].astype(self.dtype, copy=False)

    def _fetch(self, where: tuple[slice, ...], size: int) -> Any:
        """Chunks that follow each other mostly lie so in the file, and one request gets them."""
        stream = FetchedFile(self.place, size, self.pages)
        starts = (
            range(part.start // step * step, part.stop, step)
            for part, step in zip(where, self.chunks or (), strict=False)
        )
        waiting = list(product(*starts))[::-1] if self.chunks else []

        def read() -> Any:
            with h5py.File(stream, "r") as file:
                dataset = file[self.name]
                while waiting:  # Nothing is decoded until all of it has come.
                    with suppress(RuntimeError):  # A chunk that was never written.
                        dataset.id.read_direct_chunk(waiting[-1])
                    waiting.pop()
                return dataset[where]

        return stream.read_with(read, lambda: max(len(waiting) - 1, 0))

    def _carried_over(self) -> bool:
        """Whether the file has since been changed by `changing` alone, and not in this array."""
        try:
            with reading(self.place) as file:
                earlier = _history(file, self.place)
        except ValueError:
            return False
        changed = next((names for seen, names in earlier if tuple(seen) == self.stamp.seen), [""])
        return not any(f"{self.name}/".startswith(f"{name}/") for name in changed)


@contextmanager
def changing(place: Location, names: Sequence[str]) -> Iterator[Any]:
    """A copy of the file, in which to change these nodes. It takes the file's place once the block
    succeeds: HDF5 has no transactions, and a file that it was stopped in does not open."""
    with reading(place) as file:
        earlier: list[Any] = [*_history(file, place), (version_of(place), [])][-_REMEMBERED:]
    with _kept_from_writers(place), place.replaced() as stage:
        shutil.copyfile(place.path, stage.path)
        shutil.copymode(place.path, stage.path)
        # Through a Python file, whose errors, such as that of a full disk, come out as they are.
        with Path(stage.path).open("r+b") as stream:
            with h5py.File(stream, "r+") as file:
                yield file
                moment = time.time_ns() // _TICK * _TICK
                file.attrs[_HISTORY] = json.dumps([moment, [(s, [*n, *names]) for s, n in earlier]])
            stream.flush()
            os.fsync(stream.fileno())
        os.utime(stage.path, ns=(moment, moment))


def require_changeable(place: Location) -> None:
    if not place.local:
        raise ValueError(f"{place} cannot be changed in object storage. Convert it to Zarr")
    if not os.access(place.path, os.W_OK):
        raise PermissionError(f"Cannot write {place}: it is read-only")
    place.require_writable()


def require_closed(place: Location) -> None:
    for file in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
        with suppress(ValueError):  # Another thread has closed it since.
            if place.holds(os.fsdecode(file.name)):
                raise OSError(
                    f"Cannot write {place} while it is open elsewhere, as a backed AnnData is"
                )


def _kept_from_writers(place: Location) -> Any:
    """HDF5 locks a file that it reads. What another program wrote meanwhile would be lost."""
    try:
        return h5py.File(place.path, "r")
    except OSError as error:
        raise OSError(f"Cannot write {place}. Is it open elsewhere? ({error})") from None


def _history(file: Any, place: Location) -> list[Any]:
    """The versions that `changing` made this file from, each with the nodes changed since."""
    moment, earlier = json.loads(file.attrs.get(_HISTORY, "[null, []]"))
    return list(earlier) if moment == (version_of(place) or [0])[-1] else []
