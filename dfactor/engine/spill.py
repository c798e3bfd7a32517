"""Values that wait on local disk, for as long as something refers to them."""

import dataclasses
import mmap
import pickle
import tempfile
import weakref
from pathlib import Path
from typing import Any

import dask
import numpy as np
from dask.sizeof import sizeof


class Spilled:
    def __init__(self, value: Any) -> None:
        self._mappable = type(value) is np.ndarray and value.size and not value.dtype.hasobject
        folder = dask.config.get("temporary-directory", None) or tempfile.gettempdir()
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(prefix="dfactor-", dir=folder, delete=False) as file:
                self._path = Path(file.name)
                weakref.finalize(self, self._path.unlink, missing_ok=True)
                if self._mappable:
                    self._layout = value.dtype, value.shape
                    file.write(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
                else:
                    pickle.dump(value, file, protocol=5)
        except OSError as error:
            raise OSError(
                f"Cannot spill data to {folder} ({error}). Point Dask's 'temporary-directory' "
                "at a disk with more room, or raise 'dfactor.memory-limit'"
            ) from error

    def load(self) -> Any:
        with self._path.open("rb") as file:
            if not self._mappable:
                return pickle.load(file)
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # A slice reads its own.
        return np.frombuffer(pages, self._layout[0]).reshape(self._layout[1])

    def __reduce__(self) -> tuple[Any, ...]:
        # Workers need share no disk: the value travels, and is spilled again where it lands.
        return Spilled, (self.load(),)


def hold(value: Any, allowance: float) -> Any:
    """`value` itself if it fits the allowance, or else its place on disk."""
    return value if _size(value) <= allowance else Spilled(value)


def _size(value: Any) -> int:
    """Dask's estimate does not look inside a dataclass."""
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    return sum(map(_size, value)) if isinstance(value, list | tuple) else int(sizeof(value))


def fetch(held: Any) -> Any:
    return held.load() if isinstance(held, Spilled) else held
