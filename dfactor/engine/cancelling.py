"""Lets a task that is running see that nobody waits for it any more, as after Ctrl-C."""

from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Event

import distributed
from distributed.utils import thread_state  # type: ignore[attr-defined]

_abandoned: ContextVar[tuple[Event, ...]] = ContextVar("abandoned", default=())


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
