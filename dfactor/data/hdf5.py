"""HDF5 files that any worker can read, and that a failed change leaves as they were."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dfactor.store import Location
from dfactor.store.location import not_visible


@contextmanager
def reading(place: Location) -> Iterator[Any]:
    """Through a Python file, so that it may be remote, or be open elsewhere as a backed AnnData."""
    if place.local and not place.exists():
        raise FileNotFoundError(not_visible(Path(place.path)))
    with place.fs.open(place.path, "rb") as stream:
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

    @classmethod
    def of(cls, dataset: Any, place: Location) -> "StoredArray":
        return cls(place, dataset.name, dataset.shape, dataset.dtype.newbyteorder("="))

    def __getitem__(self, where: tuple[slice, ...]) -> Any:
        with reading(self.place) as file:
            return file[self.name][where].astype(self.dtype, copy=False)


@contextmanager
def changing(place: Location) -> Iterator[Any]:
    """The file, open for writing. None of its present bytes change until the block succeeds."""
    if not place.local:
        raise ValueError(f"{place} cannot be changed in object storage. Convert it to Zarr")
    try:
        h5py.File(place.path, "r+").close()
    except OSError as error:
        raise OSError(f"Cannot write {place}. Is it open elsewhere? ({error})") from None
    with place.writing(), Path(place.path).open("r+b", buffering=0) as raw:
        held = _HeldBack(raw)
        try:
            with h5py.File(held, "r+") as file:
                yield file
            held.settle()
        except BaseException:
            raw.truncate(held.size)
            raise
        held.commit()


class _HeldBack(io.RawIOBase):
    """HDF5 has no transactions. So what it adds past the file's end, where no reader looks, is
    written at once, and its few changes to what was there wait in memory for `commit`."""

    def __init__(self, file: io.FileIO) -> None:
        self._file, self.size = file, file.seek(0, os.SEEK_END)
        self._changes: list[tuple[int, bytes]] = []
        self._error: OSError | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()

    def truncate(self, size: int | None = None) -> int:
        return self.size if self._error else self._file.truncate(max(size or 0, self.size))

    def readinto(self, buffer: Any) -> int:
        start, view = self.tell(), memoryview(buffer).cast("B")
        count = self._file.readinto(view) or 0
        for at, content in self._changes:
            low, high = max(at, start), min(at + len(content), start + len(view))
            if low < high:
                view[low - start : high - start] = content[low - at : high - at]
                count = max(count, high - start)
        return count

    def write(self, buffer: Any) -> int:
        start, content = self.tell(), bytes(buffer)
        held = content if self._error else content[: max(self.size - start, 0)]
        try:
            self._put(start + len(held), content[len(held) :])
        except OSError as error:  # HDF5 cannot close a file after a failed write: tell it later.
            self._error, held = error, content
        if held:
            self._changes.append((start, held))
        return len(content)

    def settle(self) -> None:
        if self._error:
            raise self._error
        os.fsync(self._file.fileno())

    def commit(self) -> None:
        # The header says where the file ends, so it goes before what points past the old end.
        for at, content in sorted(self._changes, key=lambda change: change[0] > 0):
            self._put(at, content)
        os.fsync(self._file.fileno())

    def _put(self, at: int, content: bytes) -> None:
        self._file.seek(at)
        rest = memoryview(content)
        while rest:
            rest = rest[self._file.write(rest) :]
