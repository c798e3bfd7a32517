"""Each module here lists its benchmarks in ``CASES``. Peers are imported only when they run."""

import pkgutil
from importlib import import_module


def all_cases():
    modules = [
        import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    ]
    return {case.name: case for module in modules for case in module.CASES}
