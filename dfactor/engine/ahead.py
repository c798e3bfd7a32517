"""Reads of a remote store mostly wait, so a task keeps many in flight while it computes."""

import os
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from typing import Any, TypeAlias

from dask.task_spec import DataNode
from dask.typing import Key

from dfactor.engine.recipes import BlockRecipe
from dfactor.engine.threads import local_threads

_READS, _READS_PER_THREAD = 32, 8

Started: TypeAlias = tuple[Any, dict[Key, Future[Any]]]


def read_ahead(pieces: Sequence[Any], blocks: int) -> Generator[Any, None, None]:
    """Each piece, with its remote reads done. Those of so many later `blocks` have begun."""
    started: deque[Started] = deque()
    try:
        for piece in pieces:
            started.append(_start(piece))
            while started and (not started[0][1] or sum(bool(r) for _, r in started) > blocks):
                yield _finish(*started.popleft())
        while started:
            yield _finish(*started.popleft())
    finally:
        for _, reads in started:
            for read in reads.values():
                read.cancel()


def _start(piece: Any) -> Started:
    if not isinstance(piece, BlockRecipe):
        return piece, {}
    piece = piece.with_tasks()
    return piece, {key: _pool(os.getpid()).submit(piece.compute, key) for key in piece.remote}


def _finish(piece: Any, reads: dict[Key, Future[Any]]) -> Any:
    if not reads:
        return piece
    chunks = {key: DataNode(key, read.result()) for key, read in reads.items()}
    return replace(piece, graph=piece.graph | chunks)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool a process: a forked child inherits none of its parent's threads."""
    return ThreadPoolExecutor(max(_READS, _READS_PER_THREAD * local_threads()), "dfactor-read")
