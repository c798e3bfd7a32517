"""Settings of the whole process that a task needs while it runs, and then gives back."""

import ctypes
import platform
import threading
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, Self

import psutil
import scipy.linalg  # noqa: F401  Loads SciPy's own BLAS, for the controller to find.
from threadpoolctl import ThreadpoolController

_KEPT, _LARGEST = 2**26, 2**24
# For glibc's mallopt: each parameter's number, the variable that sets it, and what a task wants.
_MALLOC = ((-1, "MALLOC_TRIM_THRESHOLD_", _KEPT), (-3, "MALLOC_MMAP_THRESHOLD_", _LARGEST))
_MALLOC_DEFAULT = 2**17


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


class _OneBlasThread(_Setting):
    def __call__(self) -> Self:
        return self

    @cached_property
    def _libraries(self) -> list[Any]:
        return list(ThreadpoolController().select(user_api="blas").lib_controllers)

    def _apply(self) -> None:
        self._before = [(library, library.get_num_threads()) for library in self._libraries]
        for library in self._libraries:
            library.set_num_threads(1)

    def _restore(self) -> None:
        for library, threads in self._before:
            library.set_num_threads(threads)


class _ReusedMemory(_Setting):
    """Dask starts a worker with glibc told to return freed memory at once. Every working array of
    every tile is then paged in anew, which takes up to twice as long as the work itself."""

    def __call__(self, memory: int) -> AbstractContextManager[None]:
        """Only under a memory limit beside which what glibc then keeps is small."""
        return self if memory >= 8 * _KEPT else nullcontext()

    @cached_property
    def _given(self) -> list[tuple[int, int, int]]:
        """Empty if glibc adapts by itself, which any call to mallopt would end for good."""
        at_start = psutil.Process().environ() if platform.libc_ver()[0] == "glibc" else {}
        if _MALLOC[0][1] not in at_start:
            return []
        return [
            (key, wanted, int(at_start.get(name, _MALLOC_DEFAULT))) for key, name, wanted in _MALLOC
        ]

    @cached_property
    def _mallopt(self) -> Any:
        return ctypes.CDLL(None).mallopt

    def _apply(self) -> None:
        for key, wanted, before in self._given:
            self._mallopt(key, max(wanted, before))

    def _restore(self) -> None:
        for key, _, before in self._given:
            self._mallopt(key, before)


one_blas_thread, reused_memory = _OneBlasThread(), _ReusedMemory()
