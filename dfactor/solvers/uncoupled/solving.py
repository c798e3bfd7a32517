"""Fits the targets with the weighted solver, and then the rows that had no comparison.

The blocks hold what `Targets` returns: b, and the auxiliary `weights`, `counts` and `summary`.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dfactor.engine import Block, Blocks
from dfactor.ops.arrays import Array, divide, scale_rows, with_values
from dfactor.ops.divergence import Divergence
from dfactor.solvers.nmf import weighted
from dfactor.solvers.nmf.problem import NMFProblem
from dfactor.solvers.uncoupled.targets import COMPARISONS, MEAN, SIZE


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
    problem: NMFProblem,
    even_rows: bool,
) -> Fit:
    """With `even_rows`, every row is fitted at the size of a typical one."""
    units, counts, typical = np.ones(len(summary)), summary[:, SIZE], 0.0
    if even_rows and (real := (counts > 0) & (summary[:, COMPARISONS] > 0)).any():
        typical = float(np.median(counts[real]))
        units[real] = counts[real] / typical
    layout = weighted.CellLayout(sizes, listed=True)
    targets = data.with_step(partial(_targets_only, typical=typical))
    tensor = weighted.Tensor.of(targets, layout, divergence, clip=True)
    fit = weighted.solve(tensor, problem)
    w, *others = fit.factors(fill=fit.centre)
    w *= units[:, None]
    if (idle := summary[:, COMPARISONS] == 0).any():
        means = data.collect("means", _mean_prediction, sizes, others, last=True)
        w[idle] = divide(summary[idle, MEAN], means[idle])[:, None]
    return Fit([w, *others], fit.ridge, fit.losses, fit.converged)


def _targets_only(block: Block, typical: float) -> Block:
    b = scale_rows(block.x, divide(typical, block.aux["summary"][:, SIZE])) if typical else block.x
    return replace(block, x=b, aux={"weights": block.aux["weights"]})


def _summary(block: Block) -> Array:
    return np.asarray(block.aux["summary"])


def _mean_prediction(block: Block, sizes: tuple[int, ...], others: list[Array]) -> Array:
    """What a row of ones predicts, over the row's indexed cells; over all if it has none."""
    counts = block.aux["counts"]
    y = weighted.predict(others, np.unravel_index(counts.indices, sizes))
    totals, n = with_values(counts, counts.data * y).sum(axis=1), counts.sum(axis=1)
    everywhere = np.prod([factor.mean(axis=0) for factor in others], axis=0).sum()
    return np.where(totals > 0, divide(totals, n), everywhere)
