"""Threads of this process: one for BLAS inside a task, and a pool for the driver's own work."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, TypeVar

import dask
import dask.system
import scipy.linalg  # noqa: F401  Loads SciPy's own BLAS, for the controller to find.
from threadpoolctl import ThreadpoolController

T = TypeVar("T")


def local_threads() -> int:
    if dask.config.get("scheduler", None) in ("sync", "synchronous", "single-threaded"):
        return 1
    return int(dask.config.get("num_workers", None) or dask.system.CPU_COUNT)


def spread(function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """Map over this process's threads, for steps too short to be worth a task graph."""
    threads = min(local_threads(), len(items))
    if threads <= 1:
        return [function(item) for item in items]

    def share(first: int) -> list[T]:
        return [function(item) for item in items[first::threads]]

    with one_blas_thread():
        others = [_pool(os.getpid()).submit(share, first) for first in range(1, threads)]
        shares = [share(0), *(other.result() for other in others)]
    return [shares[i % threads][i // threads] for i in range(len(items))]


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool a process: a forked child inherits none of its parent's threads."""
    return ThreadPoolExecutor(dask.system.CPU_COUNT, "dfactor")


class _BlasLimit:
    """BLAS has one setting a process, so it is lifted only when the last holder leaves."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._limit = ExitStack()
        self._controller: ThreadpoolController | None = None

    @contextmanager
    def hold(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._controller = self._controller or ThreadpoolController().select(
                    user_api="blas"
                )
                self._limit.enter_context(self._controller.limit(limits=1))
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._limit.close()


one_blas_thread = _BlasLimit().hold
