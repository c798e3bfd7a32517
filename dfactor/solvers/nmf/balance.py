"""Weights under which tables of any size and unit count equally in one loss."""

import numpy as np

from dfactor.engine import Block, Blocks
from dfactor.ops.arrays import Array, is_sparse, tiles, with_values
from dfactor.ops.products import tile_height
from dfactor.solvers.screening import screen


def feature_masses(data: Blocks, beta: float) -> Array:
    """One pass: the sum of x^beta for each feature, which is how its beta-divergence scales."""
    masses: Array = data.reduce("balance", _masses, beta, last=True)
    return masses


def _masses(block: Block, beta: float) -> Array:
    x = screen(block, non_negative=True).block.x
    masses = np.zeros(x.shape[1])
    for tile in tiles(x, tile_height(x)):
        values = tile.data if is_sparse(x) else tile
        powers = np.power(values, beta, np.zeros(values.shape), where=values > 0, dtype=np.float64)
        masses += (with_values(tile, powers) if is_sparse(x) else powers).sum(axis=0)
    return masses
