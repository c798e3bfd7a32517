"""Notices that a file which is read lazily has changed since it was opened."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from dfactor.store.location import Location, not_visible

T = TypeVar("T")

_VERSIONS = ("ETag", "etag", "generation", "mtime", "LastModified", "created")
# Asking a remote store takes as long as a read, so it is given this share of the time.
_SHARE_OF_TIME = 0.05
_WHILE_ASKING = 1.0
"""Seconds in which the other reads in flight do not ask too."""


@dataclass(frozen=True)
class Stamp:
    file: Location
    seen: tuple[Any, ...] | None
    name: str
    """What the user opened."""

    @classmethod
    def of(cls, file: Location, name: Location | None = None) -> "Stamp":
        return cls(file, version_of(file), str(name or file))

    @contextmanager
    def unchanged(self, excused: Callable[[], bool] = lambda: False) -> Iterator[None]:
        """Around a read. A change explains whatever else went wrong with it."""
        try:
            with self.file.private():
                yield
        except Exception:
            self._verify(excused)
            raise
        due, began = _next_check(self.file.path, self.seen), time.monotonic()
        if self.file.local or began >= due[0]:
            due[0] = began + _WHILE_ASKING
            self._verify(excused)
            due[0] = began + (time.monotonic() - began) / _SHARE_OF_TIME

    def call(self, read: Callable[..., T], *arguments: Any) -> T:
        with self.unchanged():
            return read(*arguments)

    def _verify(self, excused: Callable[[], bool]) -> None:
        if version_of(self.file) == self.seen:
            return
        if self.file.local and not Path(self.name).exists():
            raise FileNotFoundError(not_visible(Path(self.name))) from None
        if not excused():
            raise OSError(f"{self.name} has changed since it was opened. Open it again") from None


def version_of(file: Location) -> tuple[Any, ...] | None:
    """What changes whenever the file is written; None if there is none."""
    try:
        if file.local:
            status = Path(file.path).stat()
            return status.st_size, status.st_mtime_ns
        file.fs.invalidate_cache(file.path)
        with file.private():
            info = file.fs.info(file.path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return info["size"], next((str(info[key]) for key in _VERSIONS if key in info), None)


@lru_cache(1024)
def _next_check(path: str, seen: Any) -> list[float]:
    return [0.0]
