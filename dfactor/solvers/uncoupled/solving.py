"""Fits the targets with the weighted solver, and then the rows that had no comparison.

The blocks hold the four arrays that `Targets` returns.
"""

from dataclasses import dataclass, replace

import numpy as np

from dfactor.engine import Block, Blocks, Run
from dfactor.ops.arrays import Array, Rows, divide, join, with_values
from dfactor.ops.divergence import Divergence
from dfactor.ops.sampling import uniform
from dfactor.solvers import weighted
from dfactor.solvers.uncoupled.targets import COMPARISONS, MEAN

_SAMPLE_CELLS = 2**19
_SAMPLE_ROWS = 2000
_SAMPLE_DEPTH = 25
"""The fewest cells that the sample should leave to a column."""
_CELL_BYTES = 24


@dataclass(frozen=True)
class Fit:
    factors: list[Array]
    ridge: float
    losses: list[float]
    converged: bool


def summarise(data: Blocks) -> Array:
    """One pass: the summary of every row."""
    data.announce("weighted cells", "2 of the records, then one of the cells an iteration")
    return np.asarray(data.collect("summary", _summary))


def solve(
    data: Blocks,
    summary: Array,
    sizes: tuple[int, ...],
    divergence: Divergence,
    problem: weighted.Problem,
) -> Fit:
    layout = weighted.Layout(sizes, listed=True)
    tensor = weighted.Tensor.of(data.through(_targets_only), layout, divergence, clip=True)
    if problem.ridge == "auto":
        problem = _tuned_on_sample(tensor, problem)
    found = weighted.solve(tensor, problem)
    w, *others = found.factors(fill=found.centre)
    if (idle := summary[:, COMPARISONS] == 0).any():
        means = data.collect("means", _mean_prediction, sizes, others, last=True)
        w[idle] = divide(summary[idle, MEAN], means[idle])[:, None]
    return Fit([w, *others], found.ridge, found.losses, found.converged)


def _tuned_on_sample(tensor: weighted.Tensor, problem: weighted.Problem) -> weighted.Problem:
    """The search for the ridge takes most of the passes, so on large data it gets some rows only.

    The ridge has to outweigh the noise's largest singular value, which grows with the square
    root of each side. It is carried over in that proportion.
    """
    data, cells = tensor.data, max(_SAMPLE_CELLS, _SAMPLE_DEPTH * max(tensor.shape[1:]))
    share = max(cells / tensor.cells, _SAMPLE_ROWS / tensor.rows)
    if share > 0.5 or not data.fits(share * tensor.cells * _CELL_BYTES / 4):
        return problem
    parts = sorted(data.reduce("sample", _sample, share, problem.seed), key=lambda own: own[0])
    b, a = (join([part[i] for part in parts]) for i in (1, 2))
    with Run(data.run.method) as run:
        sample = weighted.Tensor.of(Blocks(run, b, a), tensor.layout, tensor.divergence, clip=True)
        ridge = weighted.solve(sample, replace(problem, max_iter=1, restarts=1)).ridge
    return replace(problem, ridge=ridge * _noise_edge(tensor) / _noise_edge(sample))


def _noise_edge(tensor: weighted.Tensor) -> float:
    return float(np.sqrt(tensor.cells) * sum(size**-0.5 for size in tensor.shape))


def _targets_only(block: Block) -> Block:
    return replace(block, arrays=block.arrays[:2])


def _summary(block: Block) -> Array:
    return np.asarray(block.arrays[3])


def _sample(block: Block, share: float, seed: int) -> list[tuple[int, Rows, Rows]]:
    chosen = np.flatnonzero(uniform(seed - 1, block.index) < share)
    return [(block.start, block.arrays[0][chosen], block.arrays[1][chosen])]


def _mean_prediction(block: Block, sizes: tuple[int, ...], others: list[Array]) -> Array:
    """What a row of ones predicts, over the row's indexed cells; over all if it has none."""
    counts = block.arrays[2]
    y = weighted.predict(others, np.unravel_index(counts.indices, sizes))
    totals, n = with_values(counts, counts.data * y).sum(axis=1), counts.sum(axis=1)
    everywhere = np.prod([factor.mean(axis=0) for factor in others], axis=0).sum()
    return np.where(totals > 0, divide(totals, n), everywhere)
