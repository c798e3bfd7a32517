"""How loops are compiled: serial, free of the GIL, and cached on disk."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])

# Sums may be reordered so that they vectorise, but NaN and infinity keep their meaning.
_OPTIONS = {"nogil": True, "fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
_OPTIONS |= {"no_cfunc_wrapper": True}


def kernel(function: F) -> F:
    try:
        compiled = numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # Neither the install nor the home folder is writable.
        return cast(F, numba.njit(**_OPTIONS)(function))
    _adopt(Path(function.__code__.co_filename).with_name("__pycache__"), compiled.stats.cache_path)
    return cast(F, compiled)


def inner(function: F) -> F:
    """For what only kernels call. Without a way in from Python, it compiles sooner."""
    return cast(F, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


@cache
def _adopt(installed: Path, target: str) -> None:
    """Numba reads only a folder that it may write, so copy what a read-only install compiled."""
    if os.access(installed, os.W_OK):
        return
    with suppress(OSError):
        for index in installed.glob("*.nbi"):
            if not Path(target, index.name).exists():
                for file in [*installed.glob(f"{index.stem}.*.nbc"), index]:
                    partial = Path(target, f"{file.name}.{os.getpid()}")
                    partial.write_bytes(file.read_bytes())
                    partial.replace(Path(target, file.name))
