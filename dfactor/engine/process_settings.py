"""Settings of the whole process that a task needs while it runs, and then gives back."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, cached_property
from typing import Any

import psutil
import scipy.linalg  # noqa: F401  Loads SciPy's own BLAS, for the controller to find.
from threadpoolctl import OpenBLASController, ThreadpoolController

_TRIM, _KEPT, _LARGEST, _DEFAULT = "MALLOC_TRIM_THRESHOLD_", 2**26, 2**24, 2**17
# For glibc's mallopt: each parameter's number, the variable that sets it, and what a task wants.
_MALLOC = ((-1, _TRIM, _KEPT), (-3, "MALLOC_MMAP_THRESHOLD_", _LARGEST))


class _Setting:
    """In force from when the first holder enters until the last leaves."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._apply()
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._restore()

    def _apply(self) -> None:
        raise NotImplementedError

    def _restore(self) -> None:
        raise NotImplementedError


@cache
def _blas(per_thread: bool) -> list[Any]:
    """The libraries that keep a count for each thread, or those that keep one for the process."""
    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    return [library for library in libraries if per_thread == _counts_by_thread(library.info())]


def _counts_by_thread(library: dict[str, Any]) -> bool:
    return library["internal_api"] == "mkl" or library.get("threading_layer") == "openmp"


class _OneBlasThread(_Setting):
    per_thread = False

    def _apply(self) -> None:
        self._before = [(library, library.get_num_threads()) for library in _blas(self.per_thread)]
        self._set([(library, 1) for library, _ in self._before])

    def _restore(self) -> None:
        self._set(self._before)

    def _set(self, counts: list[tuple[Any, int]]) -> None:
        for library, count in counts:
            library.set_num_threads(count)
        if counts:  # Or threadpoolctl would ignore all other threads from now on.
            OpenBLASController.clear_controlling_thread()


class _OneOwnBlasThread(_OneBlasThread, threading.local):
    per_thread = True


@cache
def _malloc_at_start() -> list[tuple[int, int, int]]:
    """Empty if glibc adapts by itself, which any call to mallopt would end for good."""
    given = psutil.Process().environ() if platform.libc_ver()[0] == "glibc" else {}
    if _TRIM not in given:
        return []
    return [(key, wanted, int(given.get(name, _DEFAULT))) for key, name, wanted in _MALLOC]


class _ReusedMemory(_Setting):
    """Dask starts a worker with glibc told to return freed memory at once. Every working array of
    every tile is then paged in anew, which takes up to twice as long as the work itself."""

    @cached_property
    def _mallopt(self) -> Any:
        return ctypes.CDLL(None).mallopt

    def _apply(self) -> None:
        for key, wanted, before in _malloc_at_start():
            self._mallopt(key, max(wanted, before))

    def _restore(self) -> None:
        for key, _, before in _malloc_at_start():
            self._mallopt(key, before)


_shared_blas, _own_blas, _memory = _OneBlasThread(), _OneOwnBlasThread(), _ReusedMemory()


def one_blas_thread() -> AbstractContextManager[None]:
    return _both() if _blas(True) else _shared_blas


@contextmanager
def _both() -> Iterator[None]:
    with _shared_blas, _own_blas:
        yield


def reused_memory(limit: int) -> AbstractContextManager[None]:
    """Only under a memory limit beside which what glibc then keeps is small."""
    return _memory if limit >= 8 * _KEPT and _malloc_at_start() else nullcontext()
