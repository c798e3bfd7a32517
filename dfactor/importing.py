"""Imports on first use, without the garbage collector."""

import gc
import importlib
import sys
from types import ModuleType


def import_module(name: str) -> ModuleType:
    """Imports make no garbage, yet searching for it takes a sixth of their time."""
    pause = gc.isenabled() and name not in sys.modules
    try:
        if pause:
            gc.disable()
        return importlib.import_module(name)
    finally:
        if pause:
            gc.enable()
