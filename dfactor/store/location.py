"""A place on a local disk or in object storage."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any, TypeAlias

import fsspec
from fsspec.implementations.local import LocalFileSystem
from zarr.storage import FsspecStore, LocalStore

PathLike: TypeAlias = str | os.PathLike[str]

_ZARR_MARKERS = ("zarr.json", ".zgroup", ".zarray")


@dataclass(frozen=True)
class Location:
    fs: Any
    path: str

    @classmethod
    def of(cls, path: "PathLike | Location") -> "Location":
        if isinstance(path, Location):
            return path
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
        return bool(self.fs.exists(self.path))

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

    def store(self, *, read_only: bool = True) -> LocalStore | FsspecStore:
        if self.local:
            return LocalStore(self.path, read_only=read_only)
        return FsspecStore.from_mapper(self.fs.get_mapper(self.path), read_only=read_only)
