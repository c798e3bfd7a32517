"""A remote file for a reader that holds a lock, as h5py does: it is never made to wait.

The reader fails at the first bytes that have not been fetched. They are fetched outside its lock,
and it tries again. So many reads of one file can be in flight, each of only what it needs.
"""

import io
from collections.abc import Callable
from typing import Any, TypeVar

from dfactor.store import Location

T = TypeVar("T")

_PAGE, _SHARED = 2**14, 16
# A read of more is of data, and not of the records that say where data lies.
_RECORD = 2**12


class FetchedFile(io.RawIOBase):
    def __init__(self, place: Location, size: int, pages: dict[int, bytes]) -> None:
        """`pages` keeps the first few records, which every read of the file needs."""
        self._place, self._size, self._pages, self._position = place, size, pages, 0
        self._spans: dict[int, bytes] = {}
        self._missing: tuple[int, int] | None = None

    def read_with(self, reader: Callable[[], T], more: Callable[[], int]) -> T:
        """The data that is missing comes with so many `more` pieces of its size after it."""
        while True:
            self._missing = None
            try:
                return reader()
            except Exception:
                if self._missing is None:
                    raise
            start, length = self._missing
            held = self._pages if length <= _RECORD and len(self._pages) < _SHARED else self._spans
            stop = min(start + (_PAGE if length <= _RECORD else length * (1 + more())), self._size)
            held[start] = self._place.read(start, stop)
            if len(held[start]) != stop - start:
                raise OSError(f"{self._place} did not give the range of bytes that was asked for")

    def readinto(self, buffer: Any) -> int:
        out, at = memoryview(buffer).cast("B"), self._position
        length = max(min(len(out), self._size - at), 0)
        for start, content in (*self._spans.items(), *self._pages.copy().items()):
            if start <= at <= at + length <= start + len(content):
                out[:length] = memoryview(content)[at - start : at - start + length]
                self._position += length
                return length
        if length:
            self._missing = self._missing or (at, length)
            raise BlockingIOError
        return 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position
