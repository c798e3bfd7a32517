"""A place on a local disk or in object storage."""

import asyncio
import errno
import os
import re
import shutil
import socket
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias, TypeVar
from uuid import uuid4

import fsspec
from fsspec.implementations.local import LocalFileSystem
from zarr.storage import FsspecStore, LocalStore

from dfactor.urls import redacted

T = TypeVar("T")

_ZARR_MARKERS = ("zarr.json", ".zgroup", ".zarray")
_PASSWORD = re.compile(r"://[^/:]*:(?!\d+/).*@")
_REQUESTS, _CONNECTIONS = 32, 128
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


class _ExactNames(FsspecStore):
    """Zarr's own deletes by pattern, so that ``run[1]`` would stand for ``run1``."""

    async def delete_dir(self, prefix: str) -> None:
        names = await self.fs._find(f"{self.path}/{prefix}".rstrip("/"))
        await asyncio.gather(*map(self.fs._rm_file, names))

    async def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            await self.fs._rm_file(f"{self.path}/{key}")


def with_connections(fs: Any) -> Any:
    """S3's client keeps ten connections unless it is told otherwise, too few to hide its delay."""
    if type(fs).__module__ != "s3fs.core" or "max_pool_connections" in fs.config_kwargs:
        return fs
    config = {**fs.config_kwargs, "max_pool_connections": _CONNECTIONS}
    return type(fs)(*fs.storage_args, **fs.storage_options | {"config_kwargs": config})


def not_visible(path: Path) -> str:
    return (
        f"{path} is not visible from this worker ({socket.gethostname()}). On a cluster, use a "
        "disk that the workers share, or object storage"
    )


@dataclass(frozen=True, repr=False)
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
        text = os.fspath(path)
        if "://" in text or text.startswith("file:"):
            fs, inner = fsspec.core.url_to_fs(text)
            fs = with_connections(fs)
        else:  # Where fsspec would take "::" for a chain of file systems.
            fs, inner = fsspec.filesystem("file"), str(Path(text).expanduser())
        # A worker's current folder is not the client's, and a link must not hide an overlap.
        return cls(fs, os.path.realpath(inner) if isinstance(fs, LocalFileSystem) else inner)

    @property
    def local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    def __truediv__(self, name: str) -> "Location":
        path, mark, query = self.path.partition("?") if "://" in self.path else (self.path, "", "")
        return replace(self, path=f"{path.rstrip('/')}/{name}{mark}{query}")

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    @contextmanager
    def private(self) -> Iterator[None]:
        """Keeps a token in this URL out of the errors of the libraries that are given it."""
        try:
            yield
        except Exception as error:
            url = self.fs.unstrip_protocol(self.path)
            if self.local or redacted(url) == url:
                raise
            kinds = (FileNotFoundError, FileExistsError, MemoryError, ImportError, ValueError)
            kind = next((kind for kind in kinds if isinstance(error, kind)), OSError)
            raise kind(redacted(str(error))) from None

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
            with self.private():
                return bool(self.fs.exists(self.path))
        except Exception as error:  # Each storage client has errors of its own.
            raise OSError(f"Cannot reach {self}: {error}") from error

    def read(self, start: int | None = None, stop: int | None = None) -> bytes:
        with self.private():
            return bytes(self.fs.cat_file(self.path, start=start, end=stop))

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
                (os.replace if self.local else self.fs.cp_file)(stage.path, self.path)
        finally:
            stage.remove()

    def staging(self) -> "Location":
        return self.sibling(f"{uuid4().hex[:8]}.partial")

    def require_writable(self) -> None:
        """Try it, so that a place that cannot be written is found before any work is done."""
        probe = self.staging()
        if self.local:  # The folders that are missing will be made.
            path = Path(probe.path)
            folder = next(parent for parent in path.parents if parent.exists())
            probe = replace(self, path=str(folder / path.name))
        try:
            probe.fs.pipe_file(probe.path, b"")
            probe.fs.rm_file(probe.path)
        except Exception as error:  # Each storage client has errors of its own.
            cause = getattr(error, "strerror", None) or str(error) or "it is read-only storage"
            kind = PermissionError if isinstance(error, PermissionError) else OSError
            raise kind(f"Cannot write {self}: {redacted(cause)}") from None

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
        markers = [self / marker for marker in _ZARR_MARKERS]
        return any((map if self.local else at_once)(Location.exists, markers))

    def files(self) -> list[str]:
        """Every file below, by its relative name."""
        self.fs.invalidate_cache(self.path)
        start = len(self.path.rstrip("/")) + 1
        return sorted(name[start:] for name in self.fs.find(self.path))

    def remove(self) -> None:
        """By name. fsspec's own ``rm`` and ``copy`` would take one with brackets for a pattern."""
        if not self.exists():
            return
        if self.local and Path(self.path).is_dir():
            shutil.rmtree(self.path)
        elif self.fs.isfile(self.path):
            self.fs.rm_file(self.path)
        else:
            self.remove_files(self.files())

    def remove_files(self, names: Iterable[str]) -> None:
        at_once(lambda name: self.fs.rm_file((self / name).path), names)
        self.fs.invalidate_cache(self.path)

    def copy_files(self, names: Iterable[str], target: "Location") -> None:
        """Each whole or not at all."""
        if target.local:
            at_once(lambda name: (target / name).write((self / name).read()), names)
        else:
            at_once(lambda name: self.fs.cp_file((self / name).path, (target / name).path), names)

    def holds(self, other: str) -> bool:
        """Whether that place is this one, under any name, or lies inside it."""
        if PurePosixPath(other).is_relative_to(str(self)):
            return True
        a, b = Path(self.path), Path(other)
        return self.local and a.exists() and b.exists() and a.samefile(b)

    def overlaps(self, other: str) -> bool:
        """Whether either place lies inside the other."""
        return self.holds(other) or PurePosixPath(str(self)).is_relative_to(other)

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
        return _ExactNames.from_mapper(self.fs.get_mapper(self.path), read_only=read_only)


def at_once(request: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """Map over threads, for requests that mostly wait."""
    with ThreadPoolExecutor(_REQUESTS) as pool:
        return list(pool.map(request, items))


PathLike: TypeAlias = str | os.PathLike[str] | Location
