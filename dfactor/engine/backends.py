"""Runs task graphs in this process, on Dask's threads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import dask
import dask.local
import dask.threaded
from dask.typing import Key
from dask.utils import parse_bytes
from distributed.system import MEMORY_LIMIT

from dfactor.engine.cancelling import cancelled_on_error
from dfactor.engine.process_settings import one_blas_thread
from dfactor.engine.threads import local_threads

Graph: TypeAlias = dict[Key, Any]

_DEFAULT_SHARE = 0.6


@dataclass(frozen=True)
class Job:
    graph: Graph
    fetch: Sequence[Key]
    """Results to bring to the driver."""
    keep: Sequence[Key] = ()
    """Results to leave where they are; their handles can be arguments of later tasks."""
    watch: Sequence[Key] = ()
    tick: Callable[[], None] = lambda: None
    """Called as each task in `watch` ends."""


@dataclass(frozen=True)
class Backend:
    threads: int
    """In each process."""
    memory: int
    """The bytes of data that each process may hold."""
    processes: int = 1

    def compute(self, job: Job) -> tuple[list[Any], list[Any]]:
        """The fetched values and the handles of those kept."""
        watch = set(job.watch)

        def finished(key: Key, *_: Any) -> None:
            if key in watch:
                job.tick()

        with one_blas_thread(), cancelled_on_error():
            get: Any = dask.threaded.get if self.threads > 1 else dask.local.get_sync
            fetched, kept = get(
                job.graph,
                [list(job.fetch), list(job.keep)],
                num_workers=self.threads,
                callbacks=[(None, None, None, finished, None)] if watch else None,
            )
        return list(fetched), list(kept)

    def holders(self, keys: Sequence[Key]) -> dict[Key, str]:
        """The worker that holds each of those `keys` that are already computed."""
        return {}

    def close(self) -> None:
        """Let go of whatever was kept."""


def local_backend() -> Backend:
    return Backend(local_threads(), memory_limit(MEMORY_LIMIT))


def memory_limit(available: int) -> int:
    setting = dask.config.get("dfactor.memory-limit", "auto")
    if setting in (None, "auto"):
        return int(available * _DEFAULT_SHARE)
    try:
        limit = parse_bytes(setting)
    except (ValueError, AttributeError):
        limit = 0
    if limit <= 0:
        raise ValueError(f"dfactor.memory-limit must be a size such as '2GB', not {setting!r}")
    return limit
