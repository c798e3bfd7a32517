"""Two row-aligned matrices as blocks, cut along whichever axis of the targets is long."""

from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse as sp

from dfactor.data.matrix import Matrix
from dfactor.engine import Block, Blocks, Run
from dfactor.engine.plan import holds_sparse, is_lazy, row_bytes
from dfactor.ops.arrays import Array, as_rows, dense


def paired(inputs: Matrix, targets: Matrix, run: Run) -> tuple[Blocks, Array | None]:
    """Blocks of (targets, inputs); or blocks of the targets' transpose, and all the inputs."""
    n, q = inputs.shape
    if targets.wide and targets.shape[1] > q:
        blocks = targets.transposed(run)
        blocks.require(8 * n * q, "X, which every task needs whole,", "Use fewer inputs")
        whole = inputs.blocks(run).collect("inputs", _dense, last=True)
        run.passes -= 1  # X is small beside y, whose reads are the ones that count.
        return blocks, whole
    # The engine cuts blocks along the chunks of the first array.
    x, y = inputs.values, targets.values
    if (is_lazy(x), row_bytes(x)) > (is_lazy(y), row_bytes(y)):
        return Blocks(run, x, _sliceable(y), prepare=[_swapped]), None
    return Blocks(run, y, _sliceable(x), prepare=[_as_floats]), None


def _sliceable(values: Any) -> Any:
    if not isinstance(values, da.Array) or not holds_sparse(values):
        return values
    return values.map_blocks(as_rows, meta=sp.csr_array((0, 0)), token="dfactor-rows")


def _dense(block: Block) -> Array:
    return dense(block.x).astype(np.float64)


def _as_floats(block: Block) -> Block:
    return Block(block.start, tuple(map(as_rows, block.arrays)))


def _swapped(block: Block) -> Block:
    return _as_floats(Block(block.start, block.arrays[::-1]))
