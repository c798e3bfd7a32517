"""Scores of new samples: a linear map, then a step on each row of the thin result."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dfactor.engine import Block, Blocks
from dfactor.ops.arrays import Array, Rows, is_sparse, join, tiles
from dfactor.ops.products import tile_height, times, transposed_times
from dfactor.solvers.screening import GapError, Survey, screen


@dataclass(frozen=True)
class Projection:
    """``finish((x - centre) @ basis)``. Features whose row of `basis` is NaN are ignored."""

    basis: Array
    centre: Array | None = None
    finish: Callable[[Array], Array] = np.asarray
    non_negative: bool = False

    @property
    def used(self) -> Array:
        return ~np.isnan(self.basis[:, 0])


def project(data: Blocks, projection: Projection, width: int | None = None) -> Any:
    """Scores in the data's float type, lazy if the data is; NaN for a sample that is all NaN."""
    width = width or projection.basis.shape[1]
    if not data.transposed:
        return data.map("transform", scores, projection, width=width, dtype=data.dtype)
    finish = partial(_finish_sum, projection=projection, dtype=data.dtype)
    shape = (data.shape[1], width)
    return data.reduce_lazily(
        "transform", _partial_sum, projection, finish=finish, shape=shape, dtype=data.dtype
    )


def scores(block: Block, projection: Projection) -> Array:
    x, observed = complete_rows(block, projection.used, non_negative=projection.non_negative)
    centre = None if projection.centre is None else np.nan_to_num(projection.centre)
    values = projection.finish(centred_times(x, centre, np.nan_to_num(projection.basis)))
    return with_empty_rows(values.astype(x.dtype, copy=False), observed)


def complete_rows(block: Block, used: Array, *, non_negative: bool = False) -> tuple[Rows, Array]:
    """The rows that have every `used` feature, with zeros for other NaN, and their mask.

    Each other row must have none of them.
    """
    screened = screen(block, non_negative=non_negative, keep_empty=True)
    x, gaps = screened.block.x, screened.survey.gaps
    if gaps is None or not gaps[used].any():
        return x, np.ones(x.shape[0], bool)
    missing = (block.x != block.x)[:, used]
    counts = missing.sum(axis=1)
    if (partly := (counts > 0) & (counts < used.sum())).any():
        row = int(partly.argmax())
        column = int(np.flatnonzero(used)[missing[row : row + 1].argmax()])
        raise GapError(_GAPS, int(block.index[row]), column)
    return x[counts == 0], counts == 0


def with_empty_rows(values: Array, observed: Array) -> Array:
    if observed.all():
        return values
    out = np.full((len(observed), *values.shape[1:]), np.nan, values.dtype)
    out[observed] = values
    return out


def centred_times(x: Rows, centre: Array | None, basis: Array) -> Array:
    """(x - centre) basis, without losing digits to a large centre or making sparse `x` dense."""
    if centre is None or not x.shape[0]:
        return times(x, basis.astype(x.dtype))
    if is_sparse(x):
        return np.asarray(times(x, basis) - centre @ basis)
    rough, own = centre.astype(x.dtype), basis.astype(x.dtype)
    out: Array = join([(tile - rough) @ own for tile in tiles(x, tile_height(x))])
    out -= ((centre - rough) @ basis).astype(x.dtype)
    return out


_GAPS = "A sample has NaN in only some of the model's features. Fill or drop them"


def _partial_sum(block: Block, projection: Projection) -> tuple[Array, Survey]:
    """On the transpose: what this block's features add to every sample's scores."""
    block = block.select(~np.isnan(projection.basis[block.index, 0]))
    screened = screen(block, non_negative=projection.non_negative, keep_empty=True)
    basis = projection.basis[block.index]
    total = transposed_times(screened.block.x, basis)
    if projection.centre is not None:
        total -= projection.centre[block.index] @ basis
    return total, screened.survey


def _finish_sum(total: tuple[Array, Survey], projection: Projection, dtype: Any) -> Array:
    sums, survey = total
    survey.require_complete("transform")
    return with_empty_rows(projection.finish(sums[survey.present]).astype(dtype), survey.present)
