"""A pool of threads for the driver's own work, whose tasks stop once nobody waits for them."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from threading import Event
from typing import Any, TypeVar

import dask
import dask.system
import distributed
from distributed.utils import thread_state  # type: ignore[attr-defined]

from dfactor.engine.process_settings import one_blas_thread

T = TypeVar("T")


_alone = ContextVar("alone", default=False)

_abandoned: ContextVar[tuple[Event, ...]] = ContextVar("abandoned", default=())


@contextmanager
def one_thread() -> Iterator[None]:
    """For work inside a task, whose neighbours have the other cores."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def local_threads() -> int:
    if _alone.get():
        return 1
    if dask.config.get("scheduler", None) in ("sync", "synchronous", "single-threaded"):
        return 1
    return int(dask.config.get("num_workers", None) or dask.system.CPU_COUNT)


def spread(function: Callable[[Any], T], items: Sequence[Any], threads: int = 0) -> list[T]:
    """Map over this process's threads, for work that needs no task graph."""
    threads = min(threads or local_threads(), len(items)) if len(items) > 1 else 1
    if threads == 1:
        return [function(item) for item in items]
    waiting, results = list(enumerate(items))[::-1], dict[int, T]()

    def work() -> None:
        try:
            with one_blas_thread():
                while waiting:
                    try:
                        number, item = waiting.pop()
                    except IndexError:  # Another thread took the last.
                        return
                    results[number] = function(item)
        finally:
            waiting.clear()

    helpers: list[Future[None]] = []
    try:
        with cancelled_on_error():
            pool = _pool(os.getpid())
            helpers += [pool.submit(copy_context().run, work) for _ in range(threads - 1)]
            work()
    finally:
        # One that has not started is waiting behind other callers, perhaps behind this one.
        errors = [helper.exception() for helper in helpers if not helper.cancel()]
    for error in filter(None, errors):
        raise error
    return [results[number] for number in range(len(items))]


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool a process: a forked child inherits none of its parent's threads."""
    return ThreadPoolExecutor(max(dask.system.CPU_COUNT, local_threads()), "dfactor")


@contextmanager
def cancelled_on_error() -> Iterator[None]:
    """For the threads that are given this context meanwhile."""
    token = _abandoned.set((*_abandoned.get(), event := Event()))
    try:
        yield
    except BaseException:
        event.set()
        raise
    finally:
        _abandoned.reset(token)


def stop_if_cancelled() -> None:
    if any(event.is_set() for event in _abandoned.get()):
        raise CancelledError
    if (key := getattr(thread_state, "key", None)) is not None:
        task = distributed.get_worker().state.tasks.get(key)
        if task is not None and task.state == "cancelled":
            raise distributed.Reschedule  # It is no error, and the scheduler may want it after all.
