"""Two row-aligned matrices as blocks, cut along whichever axis of the targets is long."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse as sp

from dfactor.data.matrix import Matrix
from dfactor.engine import Block, Blocks, Run
from dfactor.engine.partition import Step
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
    x_first = (is_lazy(x), row_bytes(x)) > (is_lazy(y), row_bytes(y))
    first, second = (x, y) if x_first else (y, x)
    arrange = partial(_arranged, x_first=x_first, steps=inputs.steps)
    return Blocks(run, first, _sliceable(second), prepare=[arrange]), None


def _sliceable(values: Any) -> Any:
    if not isinstance(values, da.Array) or not holds_sparse(values):
        return values
    return values.map_blocks(as_rows, meta=sp.csr_array((0, 0)), token="dfactor-rows")


def _dense(block: Block) -> Array:
    return dense(block.x).astype(np.float64)


def _arranged(block: Block, x_first: bool, steps: Sequence[Step]) -> Block:
    x, y = map(as_rows, block.arrays if x_first else block.arrays[::-1])
    inputs = Block(block.start, (x,))
    for step in steps:
        inputs = step(inputs)
    return Block(block.start, (y, inputs.x))
