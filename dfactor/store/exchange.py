"""Swaps two folders in one step, which Python's own library cannot."""

import ctypes
import os
import sys
import tempfile
from pathlib import Path

_CURRENT_FOLDER, _SWAP = -100, 2


def exchange(one: str, other: str) -> bool:
    """False, with nothing changed, on a system or a file system that cannot, such as NFS."""
    if sys.platform not in ("linux", "darwin"):
        return False
    system, a, b = ctypes.CDLL(None), os.fsencode(one), os.fsencode(other)
    if hasattr(system, "renameat2"):
        return not system.renameat2(_CURRENT_FOLDER, a, _CURRENT_FOLDER, b, _SWAP)
    return hasattr(system, "renamex_np") and not system.renamex_np(a, b, _SWAP)


def can_exchange(folder: Path) -> bool:
    """Whether folders in this one can be swapped."""
    with tempfile.TemporaryDirectory(".partial", ".", folder) as probe:
        one, other = (tempfile.mkdtemp(dir=probe) for _ in range(2))
        return exchange(one, other)
