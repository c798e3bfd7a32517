"""Where task graphs run: on Dask's threads in this process, or on a ``distributed`` cluster."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, TypeAlias
from weakref import WeakSet

import dask
import dask.local
import dask.threaded
import distributed
from dask.typing import Key
from dask.utils import parse_bytes
from distributed.system import MEMORY_LIMIT

from dfactor.engine.process_settings import one_blas_thread
from dfactor.engine.snapshots import Snapshot
from dfactor.engine.threads import cancelled_on_error, local_threads
from dfactor.version import VERSION

Graph: TypeAlias = dict[Key, Any]

_DEFAULT_SHARE = 0.6

# An adaptive cluster starts empty, and grows only if there are tasks to grow for.
_EXPECTED_WORKERS = 8
_EXPECTED_MEMORY = 2**32


@dataclass(frozen=True)
class GraphJob:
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

    def compute(self, job: GraphJob) -> tuple[list[Any], list[Any]]:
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

    def snapshot(self, handles: Sequence[Any]) -> Snapshot | None:
        """None if they have no history to cut, and cannot be lost."""
        return None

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


class RestartError(ConnectionError):
    """The cluster was restarted, and has forgotten every task."""


class LostSnapshotError(RestartError):
    """A worker died with part of a snapshot, which the scheduler cannot make again."""


@dataclass(frozen=True, kw_only=True)
class Cluster(Backend):
    client: distributed.Client
    _kept: WeakSet[Any] = field(default_factory=WeakSet)

    def compute(self, job: GraphJob) -> tuple[list[Any], list[Any]]:
        keys, fetched = [list(job.fetch), list(job.keep), list(job.watch)], []
        # Dask's advice on a large graph is to scatter, which would not survive a lost worker.
        quiet = {"distributed.admin.large-graph-warning-threshold": "1TB"}
        try:
            with self._waiting():
                with dask.config.set(quiet):
                    fetched, kept, watched = self.client.get(job.graph, keys, sync=False)
                self._kept.update([*kept, *watched])
                while watched:  # Let go of each as it ends: it may be a large sum.
                    watched.pop().add_done_callback(lambda _: job.tick())
                return self.client.gather(fetched), kept
        finally:
            for future in fetched:
                future.release()

    def snapshot(self, handles: Sequence[Any]) -> Snapshot:
        with self._waiting():
            self._kept.add(snapshot := Snapshot(self.client, handles))
        return snapshot

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        try:
            with _thread_freed():
                yield
        except CancelledError as error:
            snapshots = [kept for kept in self._kept if isinstance(kept, Snapshot)]
            restarted, running = "restart" in str(error), self.client.status == "running"
            if running and not restarted and any(kept.is_damaged() for kept in snapshots):
                raise LostSnapshotError("Workers keep dying during the fit") from error
            if restarted or "lost dependencies" in str(error):
                raise RestartError("The cluster was restarted during the fit") from error
            raise ConnectionError(
                "The cluster dropped the fit: its scheduler has gone, or the work was cancelled. "
                "With checkpoint=, the same call resumes"
            ) from error
        except distributed.KilledWorker as error:
            raise MemoryError(
                f"Workers keep dying in the task {error.task}, most often for lack of memory. "
                "Lower 'dfactor.memory-limit', or give the workers more"
            ) from error

    def holders(self, keys: Sequence[Key]) -> dict[Key, str]:
        workers_of = self.client.who_has([distributed.Future(key, self.client) for key in keys])
        return {key: min(workers) for key, workers in workers_of.items() if workers}

    def close(self) -> None:
        """A traceback would otherwise keep them alive, as it does after Ctrl-C in a notebook."""
        for future in list(self._kept):
            future.release()


def active_backend() -> Backend:
    """The cluster that Dask itself would use, or else this process."""
    client = _active_client()
    if client is None:
        return local_backend()
    _require_same_version(client)
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    memory = [worker["memory_limit"] or MEMORY_LIMIT for worker in workers]
    return Cluster(
        threads=max((worker["nthreads"] for worker in workers), default=1),
        memory=memory_limit(min(memory, default=_EXPECTED_MEMORY)),
        processes=len(workers) or _EXPECTED_WORKERS,
        client=client,
    )


def other_version(who: str, theirs: str | None, ours: str) -> ImportError:
    installed = f"dfactor {theirs}" if theirs else "no dfactor"
    return ImportError(
        f"{who} has {installed}, but the client has {ours}. Install the same version on the "
        "client, the scheduler and every worker"
    )


def _active_client() -> distributed.Client | None:
    chosen = dask.config.get("scheduler", None)
    if isinstance(chosen, distributed.Client):
        return chosen
    if chosen not in (None, "distributed", "dask.distributed"):
        return None
    try:
        return distributed.get_client()
    except ValueError:
        return None


def _require_same_version(client: distributed.Client) -> None:
    def version() -> str | None:  # Nested, so that it travels by value to where dfactor is not.
        try:
            return str(import_module("dfactor.version").VERSION)
        except ImportError:
            return None

    versions = client.run(version, on_error="ignore")  # A worker may be leaving.
    versions = {f"The worker at {address}": theirs for address, theirs in versions.items()}
    for who, theirs in {"The scheduler": client.run_on_scheduler(version), **versions}.items():
        if theirs != VERSION:
            raise other_version(who, theirs, VERSION)


def _thread_freed() -> AbstractContextManager[Any]:
    """Inside a task, give the worker its thread back, or a lone thread would wait for itself."""
    try:
        distributed.get_worker()
    except ValueError:
        return nullcontext()
    return distributed.worker_client()
