"""Some rows of a large tensor, in memory: enough to choose the ridge and a start from."""

from dataclasses import replace
from functools import partial

import numpy as np

from dfactor.engine import Block, Blocks, Run
from dfactor.ops.arrays import Array, as_rows, divide, join, scale_rows
from dfactor.ops.sampling import uniform
from dfactor.solvers.nmf.weighted.descent import CPPoint, FirstFactors
from dfactor.solvers.nmf.weighted.layout import CellLayout
from dfactor.solvers.nmf.weighted.tensor import Tensor

_CELLS, _SMALL_CELLS = 2**18, 2**21
_ROWS = 1000
_ROWS_PER_COMPONENT = 50
_DEPTH = 25
"""The fewest cells that the sample should leave to a column."""
_CELL_BYTES = 24
_HEAVY = 10
"""A row whose targets have this many times the usual mean square is drawn more often."""
_LEANING = 30
"""And so is one whose score on some component has this many times the mean square."""


def sampled(tensor: Tensor, rank: int, seed: int, run: Run) -> Tensor | None:
    """One pass, unless the sample would be most of the data or would not fit."""
    cells, rows = max(_CELLS, _DEPTH * max(tensor.shape[1:])), _ROWS_PER_COMPONENT * rank
    share = max(cells / tensor.cells, max(rows, _ROWS) / tensor.rows)
    return None if share > 0.4 else _drawn(tensor, share, seed, run)


def at_hand(tensor: Tensor, run: Run) -> Tensor:
    """A small tensor, in memory. Scheduling a pass over it would cost more than the pass."""
    copy = _drawn(tensor, 1.0, 0, run) if tensor.cells <= _SMALL_CELLS else None
    return copy or tensor


def standing_for(
    tensor: Tensor, point: CPPoint, share: float, seed: int, run: Run
) -> Tensor | None:
    """One pass: a sample with the same optimum. It has every group that holds up a component."""
    typical = _LEANING * point.sizes[0].lengths ** 2 / tensor.rows
    model = typical, share, tensor.divergence.degree, seed
    sample = _joined(
        tensor, tensor.data.reduce_with_state("sample", _draw_leaning, point.state, *model), run
    )
    return sample and replace(sample, share=share)


def _drawn(tensor: Tensor, share: float, seed: int, run: Run) -> Tensor | None:
    data, layout = tensor.data, tensor.layout
    size = tensor.cells * _CELL_BYTES if layout.listed else 2 * data.shape[0] * data.row_bytes
    if not data.fits(share * size / 4):
        return None
    heavy, beta = _HEAVY * tensor.energy / tensor.weight, tensor.divergence.degree
    parts = data.reduce("sample", _draw, layout, share, heavy if beta >= 1 else np.inf, beta, seed)
    return _joined(tensor, parts, run)


def _joined(tensor: Tensor, parts: list[Block], run: Run) -> Tensor | None:
    data, layout = tensor.data, tensor.layout
    parts.sort(key=lambda part: part.start)
    renumber = partial(_renumbered, index=np.concatenate([part.index for part in parts]))
    x = join([part.x for part in parts])
    aux = {name: join([part.aux[name] for part in parts]) for name in parts[0].aux}
    rows_in_memory = Blocks(run, x, aux, prepare=[renumber], transposed=data.transposed)
    if not rows_in_memory.reduce("values", _holds_values, layout):
        return None
    return Tensor.of(rows_in_memory, layout, tensor.divergence, clip=layout.clip is not None)


def _draw(
    block: Block, layout: CellLayout, share: float, heavy: float, beta: float, seed: int
) -> list[Block]:
    excess = np.ones(block.x.shape[0])
    for rows, cells in layout.tiles(block) if heavy < np.inf else ():
        weights = cells.margin(cells.a, 0) if cells.zeros is None else cells.zeros.sum()
        excess[rows] = divide(cells.margin(cells.b * cells.t, 0), heavy * weights).clip(
            1, 1 / share
        )
    return _chosen(block, excess, share, beta, seed)


def _draw_leaning(
    block: Block, held: FirstFactors, typical: Array, share: float, beta: float, seed: int
) -> list[Block]:
    excess = divide(held.updated**2, typical).max(axis=1, initial=0).clip(1, 1 / share)
    return _chosen(block, excess, share, beta, seed)


def _chosen(block: Block, excess: Array, share: float, beta: float, seed: int) -> list[Block]:
    """The loss has degree beta, so shrinking a row that is drawn more often restores its weight."""
    chosen = np.flatnonzero(uniform(seed - 1, block.index) < share * excess)
    x = scale_rows(block.x[chosen], excess[chosen] ** (-1 / max(beta, 1)))
    aux = {name: as_rows(rows)[chosen] for name, rows in block.aux.items()}
    return [Block(block.start, x, aux, kept=block.index[chosen])]


def _renumbered(block: Block, index: Array) -> Block:
    return replace(block, kept=index[block.index])


def _holds_values(block: Block, layout: CellLayout) -> int:
    return sum(bool(cells.b.sum() > 0) for _, cells in layout.tiles(block))
