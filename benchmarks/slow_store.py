"""Local files behind a delay on every request, as object storage has."""

import asyncio
import os
from pathlib import Path
from typing import ClassVar

import fsspec
from fsspec.asyn import AsyncFileSystem
from fsspec.spec import AbstractBufferedFile

DELAY = 0.08


class SlowFileSystem(AsyncFileSystem):
    """``slow:///a/b`` is the file /a/b. `fetched` lists the size of each answer."""

    protocol = "slow"
    root_marker = "/"
    fetched: ClassVar[list[int]] = []

    async def _cat_file(self, path, start=None, end=None, **_):
        await asyncio.sleep(DELAY)
        content = fsspec.filesystem("file").cat_file(self._strip_protocol(path), start, end)
        self.fetched.append(len(content))
        return content

    async def _info(self, path, **_):
        await asyncio.sleep(DELAY)
        if not Path(self._strip_protocol(path)).exists():
            raise FileNotFoundError(path)
        return fsspec.filesystem("file").info(self._strip_protocol(path))

    async def _ls(self, path, detail=True, **_):
        await asyncio.sleep(DELAY)
        return fsspec.filesystem("file").ls(self._strip_protocol(path), detail)

    def _open(self, path, mode="rb", block_size=None, cache_type="readahead", size=None, **_):
        block_size = block_size or 50 * 2**20  # That of s3fs.
        return AbstractBufferedFile(self, path, mode, block_size, cache_type=cache_type, size=size)


fsspec.register_implementation("slow", SlowFileSystem, clobber=True)


def url(path):
    return f"slow://{Path(os.fspath(path)).resolve()}"
