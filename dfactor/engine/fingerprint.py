"""A hash of every cell and its place, which adds up to the same over any chunking."""

import numpy as np
import pandas as pd

from dfactor.engine.block import Block
from dfactor.ops.arrays import Array, Rows, is_sparse, tiles
from dfactor.ops.sampling import mix

_TILE_CELLS = 2**18


def fingerprint(block: Block) -> Array:
    """One number for each of the block's arrays. Sums wrap around at 2**64."""
    rows = mix(block.index) | np.uint64(1)
    return np.array([mix(_row_hashes(array)) @ rows for array in block.arrays], np.uint64)


def _row_hashes(x: Rows) -> Array:
    if is_sparse(x):
        running = np.cumsum(_bits(x.data) * (mix(x.indices) | np.uint64(1)))
        return np.asarray(np.diff(np.concatenate([np.zeros(1, np.uint64), running])[x.indptr]))
    columns = mix(np.arange(np.prod(x.shape[1:], dtype=int))) | np.uint64(1)
    parts = tiles(x.reshape(len(x), len(columns)), max(_TILE_CELLS // len(columns), 1))
    return np.concatenate([np.zeros(0, np.uint64), *(_bits(tile) @ columns for tile in parts)])


def _bits(values: Array) -> Array:
    flat = values.ravel()
    hashed: Array = pd.util.hash_array(flat.astype(object) if flat.dtype.kind in "SUT" else flat)
    return hashed.reshape(values.shape)
