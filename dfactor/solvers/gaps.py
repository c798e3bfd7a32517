"""Scores of new samples that may have gaps, and the samples with their gaps filled.

A complete sample takes the model's `Projection`. One with gaps has the same right-hand side, but
its Gram matrix lacks what the missing features would have added.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dfactor.engine import Block, Blocks
from dfactor.ops import grams
from dfactor.ops.arrays import Array, Rows, dense, tiles
from dfactor.ops.cells import split_gaps
from dfactor.ops.products import transposed_times
from dfactor.solvers import projection
from dfactor.solvers.projection import Projection
from dfactor.solvers.screening import GapError, screen

_TILE_CELLS = 2**18


@dataclass(frozen=True, eq=False)
class GapProjection:
    complete: Projection
    design: Array
    """Each feature adds the outer product of its row here to a sample's Gram matrix."""
    finish: Callable[[Array, Array], Array]
    """The scores, from the right-hand sides and the packed Gram matrices of what is missing."""


def project(data: Blocks, model: GapProjection) -> Any:
    """Scores in the data's float type, lazy if the data is; NaN for a sample that is all NaN."""
    width = model.design.shape[1]
    if not data.transposed:
        return data.map("transform", scores, model, width=width, dtype=data.dtype)
    finish, shape = partial(_finish_sum, model=model, dtype=data.dtype), (data.shape[1], width)
    return data.reduce_lazily(
        "transform", _partial_sum, model, finish=finish, shape=shape, dtype=data.dtype
    )


def scores(block: Block, model: GapProjection) -> Array:
    try:
        return projection.scores(block, model.complete)
    except GapError:
        used, x = model.complete.used, block.x
    lifted, basis = grams.pairs(model.design[used]), model.complete.basis[used]
    found = []
    for tile in tiles(x, max(_TILE_CELLS // max(lifted.shape), 64)):
        values, missing = _centred(dense(tile)[:, used], _centre(model)[used])
        found.append(_solved(model, values @ basis, missing @ lifted, missing.sum(axis=1)))
    return np.concatenate(found).astype(x.dtype)


def filled(
    block: Block, score: Callable[[Block], Array], basis: Array, offset: Array, ceiling: float
) -> Array:
    """The block, with ``score(block) @ basis + offset`` in place of its NaN."""
    x = np.array(dense(block.x))
    missing = np.isnan(x)
    holed = missing.any(axis=1)
    if holed.any():
        estimates = score(block.select(holed)) @ basis.astype(x.dtype) + offset.astype(x.dtype)
        x[missing] = np.minimum(estimates[missing[holed]], ceiling)
    return x


def _centre(model: GapProjection) -> Array:
    centre = model.complete.centre
    return np.zeros(len(model.design)) if centre is None else centre


def _centred(x: Rows, centre: Array) -> tuple[Array, Array]:
    values, missing = split_gaps(x - centre)
    return values, missing.astype(np.float64)


def _solved(model: GapProjection, rhs: Array, lost: Array | None, counts: Array) -> Array:
    out = np.full(rhs.shape, np.nan)
    out[counts == 0] = model.complete.finish(rhs[counts == 0])
    if lost is not None:
        partly = (counts > 0) & (counts < model.complete.used.sum())
        out[partly] = model.finish(rhs[partly], lost[partly])
    return out


def _partial_sum(block: Block, model: GapProjection) -> tuple[Array, Array | None, Array]:
    """On the transpose: what this block's features add to, or lack for, every sample."""
    block = block.select(model.complete.used[block.index])
    survey = screen(block, non_negative=model.complete.non_negative, keep_empty=True).survey
    basis, centre = model.complete.basis[block.index], _centre(model)[block.index]
    if survey.gaps is None:
        return transposed_times(block.x, basis) - centre @ basis, None, np.zeros(survey.width)
    values, missing = _centred(dense(block.x), centre[:, None])
    return values.T @ basis, missing.T @ grams.pairs(model.design[block.index]), survey.gaps


def _finish_sum(
    total: tuple[Array, Array | None, Array], model: GapProjection, dtype: Any
) -> Array:
    return _solved(model, *total).astype(dtype)
