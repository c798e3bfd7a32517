"""Where a task graph runs: in the calling thread, on Dask's threads, or on a cluster."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

import dask
import dask.local
import dask.threaded
import distributed
from dask.typing import Key
from dask.utils import parse_bytes
from distributed.system import MEMORY_LIMIT

from dfactor.engine.threads import local_threads, one_blas_thread

Graph: TypeAlias = dict[Key, Any]

_DEFAULT_SHARE = 0.6
_EXPECTED_WORKERS = 8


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

        with one_blas_thread():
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


@dataclass(frozen=True)
class Inline(Backend):
    """For small data in memory, whose graph is the engine's own and so already in order."""

    def compute(self, job: Job) -> tuple[list[Any], list[Any]]:
        values: dict[Key, Any] = {}
        with one_blas_thread():
            for key, task in job.graph.items():
                values[key] = task(values)
        return [values[key] for key in job.fetch], [values[key] for key in job.keep]


@dataclass(frozen=True, kw_only=True)
class Cluster(Backend):
    client: distributed.Client

    def compute(self, job: Job) -> tuple[list[Any], list[Any]]:
        keys = [list(job.fetch), list(job.keep), list(job.watch)]
        fetched, kept, watched = self.client.get(job.graph, keys, sync=False)
        while watched:  # Let go of each as it ends: it may be a large sum, waiting to be merged.
            watched.pop().add_done_callback(lambda _: job.tick())
        try:
            with _thread_freed():
                return self.client.gather(fetched), kept
        except BaseException:
            self.client.cancel([*fetched, *kept])
            raise

    def holders(self, keys: Sequence[Key]) -> dict[Key, str]:
        found = self.client.who_has([distributed.Future(key, self.client) for key in keys])
        return {key: min(workers) for key, workers in found.items() if workers}


def local_backend() -> Backend:
    return Backend(local_threads(), _memory_limit(MEMORY_LIMIT))


def active_backend() -> Backend:
    """The cluster that Dask itself would use, if any."""
    chosen = dask.config.get("scheduler", None)
    if isinstance(chosen, distributed.Client):
        client = chosen
    elif chosen not in (None, "distributed", "dask.distributed"):
        return local_backend()
    else:
        try:
            client = distributed.get_client()
        except ValueError:
            return local_backend()
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    return Cluster(
        threads=max((worker["nthreads"] for worker in workers), default=1),
        memory=_memory_limit(
            min((worker["memory_limit"] or MEMORY_LIMIT for worker in workers), default=2**32)
        ),
        # An adaptive cluster starts empty, and grows only if there are tasks to grow for.
        processes=len(workers) or _EXPECTED_WORKERS,
        client=client,
    )


def _memory_limit(available: int) -> int:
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


def _thread_freed() -> AbstractContextManager[Any]:
    """Inside a task, give the worker its thread back, or a lone thread would wait for itself."""
    try:
        distributed.get_worker()
    except ValueError:
        return nullcontext()
    return distributed.worker_client()
