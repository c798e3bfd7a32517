"""A place on a local disk or in object storage."""

import errno
import os
import re
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias
from uuid import uuid4

import fsspec
from fsspec.implementations.local import LocalFileSystem
from zarr.storage import FsspecStore, LocalStore

_ZARR_MARKERS = ("zarr.json", ".zgroup", ".zarray")
_PASSWORD = re.compile(r"://[^/:]*:(?!\d+/).*@")
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


class _PreparedFolder(LocalStore):
    """A worker that cannot see the root fails, where it would write to a disk of its own."""

    async def set(self, key: str, value: Any, *args: Any) -> None:
        if not self.root.is_dir():
            raise FileNotFoundError(not_visible(self.root.parent))
        await super().set(key, value, *args)

    async def delete_dir(self, prefix: str) -> None:
        await super().delete_dir(prefix)
        self.root.mkdir(exist_ok=True)


def not_visible(path: Path) -> str:
    return (
        f"{path} is not visible from this worker ({socket.gethostname()}). On a cluster, use a "
        "disk that the workers share, or object storage"
    )


@dataclass(frozen=True)
class Location:
    fs: Any
    path: str

    @classmethod
    def of(cls, path: "PathLike") -> "Location":
        if isinstance(path, Location):
            return path
        if _PASSWORD.search(os.fspath(path)):
            raise ValueError(
                "A URL must not hold a password, which would end up in logs. Give credentials "
                "through the environment or fsspec's configuration"
            )
        fs, inner = fsspec.core.url_to_fs(os.fspath(path))
        # A worker's current folder is not the client's, and a link must not hide an overlap.
        return cls(fs, os.path.realpath(inner) if isinstance(fs, LocalFileSystem) else inner)

    @property
    def local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    def __truediv__(self, name: str) -> "Location":
        return replace(self, path=f"{self.path.rstrip('/')}/{name}")

    def __str__(self) -> str:
        """The path or URL, without any password or signed query."""
        if self.local:
            return self.path
        return re.sub(r"(?<=://)[^/]*@|\?.*", "", self.fs.unstrip_protocol(self.path))

    def sibling(self, suffix: str) -> "Location":
        """A hidden name beside this one."""
        parent, slash, name = self.path.rstrip("/").rpartition("/")
        return replace(self, path=f"{parent}{slash}.{name}.{suffix}")

    def exists(self) -> bool:
        self.fs.invalidate_cache(self.path)
        try:
            return bool(self.fs.exists(self.path))
        except Exception as error:  # Each storage client has errors of its own.
            raise OSError(f"Cannot reach {self}: {error}") from error

    def read(self) -> bytes:
        return bytes(self.fs.cat_file(self.path))

    def write(self, content: bytes) -> None:
        """Write one file, whole or not at all."""
        if self.local:
            with self.replaced() as stage:
                Path(stage.path).write_bytes(content)
        else:
            with self.writing():
                self.fs.pipe_file(self.path, content)

    @contextmanager
    def replaced(self, check: Callable[[], None] = lambda: None) -> Iterator["Location"]:
        """A hidden file to write, which takes this name once the block and then `check` succeed."""
        stage = self.staging()
        try:
            with self.writing():
                if self.local:
                    Path(self.path).parent.mkdir(parents=True, exist_ok=True)
                yield stage
                check()
                (os.replace if self.local else self.fs.mv)(stage.path, self.path)
        finally:
            stage.remove()

    def staging(self) -> "Location":
        return self.sibling(f"{uuid4().hex[:8]}.partial")

    def refuse_existing(self, overwrite: bool, *, folders: bool = False) -> None:
        """Unless `folders` are what is written here, none is ever replaced."""
        if not self.exists():
            return
        if not folders and self.fs.isdir(self.path):
            raise FileExistsError(f"{self} is a folder, so it is not replaced")
        if not overwrite:
            raise FileExistsError(
                f"{self} exists. To replace it, pass overwrite=True (--overwrite in the shell)"
            )

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Names this place in the error of a disk that is full or closed to us."""
        try:
            yield
        except OSError as error:
            if error.errno not in _CANNOT_WRITE:
                raise
            raise type(error)(
                f"Cannot write {self}: {error.strerror}. What was stored before is unchanged"
            ) from error

    def is_zarr(self) -> bool:
        return any((self / marker).exists() for marker in _ZARR_MARKERS)

    def files(self) -> list[str]:
        """Every file below, by its relative name."""
        self.fs.invalidate_cache(self.path)
        start = len(self.path.rstrip("/")) + 1
        return sorted(name[start:] for name in self.fs.find(self.path))

    def remove(self) -> None:
        if self.exists():
            self.fs.rm(self.path, recursive=True)

    def overlaps(self, other: str) -> bool:
        """Whether either place lies inside the other."""
        a, b = PurePosixPath(str(self)), PurePosixPath(other)
        return a.is_relative_to(b) or b.is_relative_to(a)

    def refuse_overlap(self, inputs: Iterable[str]) -> None:
        for source in inputs:
            if self.overlaps(source):
                raise FileExistsError(f"{self} overlaps the input {source}. Choose another place")

    def store(self, *, read_only: bool = True) -> LocalStore | FsspecStore:
        if self.local and read_only:
            return LocalStore(self.path, read_only=True)
        if self.local:
            Path(self.path).mkdir(parents=True, exist_ok=True)
            return _PreparedFolder(self.path)
        return FsspecStore.from_mapper(self.fs.get_mapper(self.path), read_only=read_only)


PathLike: TypeAlias = str | os.PathLike[str] | Location
