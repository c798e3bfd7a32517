"""The work that no method can avoid, shared out over all cores."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numcodecs
import numpy as np
import zarr

from dfactor.engine import one_blas_thread

_POOL = ThreadPoolExecutor()


def on_all_cores(work, items):
    """`work` gets an even share of `items`."""
    cores = os.cpu_count()
    with one_blas_thread():
        return list(_POOL.map(work, (items[first::cores] for first in range(cores))))


def over_tiles(x, work, height=4096):
    tiles = [x[start : start + height] for start in range(0, len(x), height)]
    return on_all_cores(lambda share: [work(tile) for tile in share], tiles)


def over_chunks(path, work=lambda _: None):
    """Decode each chunk of a plain store into one buffer."""
    array = zarr.open_array(path)

    def decode(files):
        chunk = np.empty(array.chunks, array.dtype)
        for file in files:
            work(numcodecs.Zstd().decode(np.fromfile(file, np.uint8), chunk))

    return on_all_cores(decode, sorted(Path(path).glob("c/*/*")))


def square(x):
    return x.T @ x
