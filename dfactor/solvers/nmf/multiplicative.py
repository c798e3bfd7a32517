"""Multiplicative updates (Lee and Seung, 2001), a pass for each iteration.

    W <- W * (X H') / (W H H'),    H <- H * (W'X) / (W'W H)

Each block keeps its own rows of W.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dfactor.engine import Block, Blocks, RowState
from dfactor.ops.arrays import Array, divide
from dfactor.ops.products import times, transposed_times
from dfactor.solvers.nmf.objective import Factor, GramSums, SquaredObjective


@dataclass(frozen=True)
class MultiplicativeIterate:
    best: Factor
    loss: float
    error: float
    totals: Array


@dataclass(frozen=True)
class _Query:
    ht: Array
    gram: Array
    l1: float
    rescale: Array
    """What W must take on, now that the rows of H have unit length again."""


def multiplicative(
    data: Blocks, objective: SquaredObjective, starts: Sequence[Array]
) -> Iterator[tuple[MultiplicativeIterate, float]]:
    """From each H in `starts`, and from the blocks' auxiliary `start` or else a constant W."""
    factors = [Factor.of(h) for h in starts]
    norms = [np.linalg.norm(h, axis=1) for h in starts]
    state: RowState | None = None
    while True:
        queries = [
            _Query(
                np.ascontiguousarray(f.h.T, data.dtype), objective.gram_for_w(f), objective.l1_w, n
            )
            for f, n in zip(factors, norms, strict=True)
        ]
        state, by_query = data.update("multiplicative", _update_w, state, queries)
        iterates = []
        for number, sums in enumerate(by_query):
            gram, l1 = objective.problem_for_h(sums)
            h = factors[number].h
            h = _flushed(h * divide(sums.cross, gram @ h + l1[:, None]), data.dtype)
            factors[number], norms[number] = Factor.of(h, sums.lengths), np.linalg.norm(h, axis=1)
            error, totals = objective.squared_error(sums, h), sums.total * norms[number]
            loss = error / 2 + objective.cost(sums, h)
            iterates.append(MultiplicativeIterate(factors[number], loss, error, totals))
        leader = min(iterates, key=lambda iterate: iterate.loss)
        yield leader, leader.loss


def _update_w(
    block: Block, state: Array | None, queries: list[_Query]
) -> tuple[Array, tuple[GramSums, ...]]:
    x, dtype = block.x, queries[0].ht.dtype
    updated, sums = np.empty((len(queries), x.shape[0], len(queries[0].gram)), dtype), []
    for number, query in enumerate(queries):
        cross = times(x, query.ht)
        if state is not None:
            w = state[number]
        else:
            w = block.aux["start"] if "start" in block.aux else cross.mean(axis=1, keepdims=True)
        w = (w * query.rescale).astype(dtype)
        w *= divide(cross, w @ query.gram.astype(dtype) + query.l1)
        updated[number] = w = _flushed(w, dtype)
        gram = transposed_times(w, w)
        sums.append(GramSums(transposed_times(x, w).T, gram, w.sum(axis=0, dtype=np.float64)))
    return updated, tuple(sums)


def _flushed(factor: Array, dtype: np.dtype) -> Array:
    """Entries decay towards zero without end, and subnormal numbers are very slow."""
    factor[factor < np.sqrt(np.finfo(dtype).tiny)] = 0
    return factor
