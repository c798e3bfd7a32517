"""What the benchmarks run on."""

import os
import platform
import re
import time
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import numpy as np
import psutil
from llvmlite.binding import get_host_cpu_name

_LIBRARIES = (
    "dfactor",
    "numpy",
    "scipy",
    "numba",
    "dask",
    "xarray",
    "zarr",
    "pandas",
    "pyarrow",
    "anndata",
)
_PEERS = ("scikit-learn", "scanpy", "dask-ml", "xeofs", "tensorly", "ikpls", "python-picard")


def gigaflops():
    """Of a large float32 product, on all cores."""
    a, times = np.ones((2000, 2000), "f4"), []
    for _ in range(3):
        began = time.perf_counter()
        a @ a
        times.append(time.perf_counter() - began)
    return 2 * len(a) ** 3 / min(times) / 1e9


def processor():
    with suppress(OSError, TypeError):
        return re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    return platform.processor()


def versions(names):
    found = []
    for name in names:
        with suppress(PackageNotFoundError):
            found.append(f"{name} {version(name)}")
    return ", ".join(found)


def description(rates):
    low, middle, high = np.quantile(rates, [0.1, 0.5, 0.9])
    return (
        f"- **Hardware:** {os.cpu_count()} cores of {processor()} ({get_host_cpu_name()}), with "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB. Between cases, a float32 product ran at "
        f"{middle:.0f} GFLOP/s ({low:.0f} to {high:.0f} in four of five).\n"
        f"- **Software:** Python {platform.python_version()}, {versions(_LIBRARIES)}.\n"
        f"- **Peers:** {versions([*_PEERS, 'nmf-torch'])}."
    )
