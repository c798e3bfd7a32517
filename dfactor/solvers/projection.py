"""Scores of new samples: a linear map, then a step on each row of the thin result.

A sample with gaps has the same right-hand side as a complete one, but its Gram matrix lacks what
the missing features would have added.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from dfactor.engine import Block, Blocks
from dfactor.ops.arrays import Array, Rows, dense, is_sparse, tiles
from dfactor.ops.gaps import fill_gaps, gap_grams, gap_rows, holed_rows, locate_gaps
from dfactor.ops.products import centred_times, transposed_times
from dfactor.solvers.screening import GapError, Survey, clean, screen

_TILE_CELLS, _GAP_CELLS = 2**16, 2**19
_GAPS = "A sample has NaN in only some of the model's features. Fill or drop them"


@dataclass(frozen=True, eq=False)
class Gaps:
    """How a model scores a sample that lacks some features."""

    design: Array
    """Each feature adds the outer product of its row here to a sample's Gram matrix."""
    finish: Callable[[Array, Array], Array]
    """The scores, from the right-hand sides and the packed Gram matrices of what is missing."""


@dataclass(frozen=True, eq=False)
class Projection:
    """``finish((x - centre) @ basis)``. Features whose row of `basis` is NaN are ignored."""

    basis: Array
    centre: Array | None = None
    finish: Callable[[Array], Array] = np.asarray
    non_negative: bool = False
    gaps: Gaps | None = None
    """Without it, a sample must have all of the features or none."""

    @cached_property
    def used(self) -> Array:
        return ~np.isnan(self.basis[:, 0])

    def times(self, x: Rows) -> Array:
        if self.used.all():
            return centred_times(x, self.centre, self.basis)
        centre = None if self.centre is None else np.nan_to_num(self.centre)
        return centred_times(x, centre, np.nan_to_num(self.basis))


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
    x = block.x
    if not projection.non_negative and (values := if_finite(projection.times, x)) is not None:
        return projection.finish(values).astype(x.dtype, copy=False)
    screened = screen(block, non_negative=projection.non_negative, keep_empty=True)
    gaps = screened.survey.gaps
    if gaps is None or not gaps[projection.used].any():
        return projection.finish(projection.times(screened.block.x)).astype(x.dtype, copy=False)
    if projection.gaps is None:
        observed = _complete(block, projection.used)
        values = projection.finish(projection.times(screened.block.x[observed]))
        return with_empty_rows(values.astype(x.dtype), observed)
    return _around_gaps(x, projection, projection.gaps.design)


def if_finite(linear: Callable[[Rows], Array], x: Rows) -> Array | None:
    """``linear(x)``, if all of `x` is finite. Any NaN or infinity would show in that thin result,
    which spares a read of `x`."""
    if not is_sparse(x) and not np.isfinite(x[:1]).all():
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        values = linear(x)
        return values if np.isfinite(values.sum()) else None


def complete_rows(block: Block, used: Array) -> tuple[Rows, Array]:
    """The rows that have every `used` feature, with zeros for other NaN, and their mask.

    Each other row must have none of them.
    """
    screened = screen(block, keep_empty=True)
    x, gaps = screened.block.x, screened.survey.gaps
    if gaps is None or not gaps[used].any():
        return x, np.ones(x.shape[0], bool)
    observed = _complete(block, used)
    return x[observed], observed


def with_empty_rows(values: Array, observed: Array) -> Array:
    if observed.all():
        return values
    out = np.full((len(observed), *values.shape[1:]), np.nan, values.dtype)
    out[observed] = values
    return out


def filled(
    block: Block, score: Callable[[Block], Array], basis: Array, offset: Array, ceiling: float
) -> Array:
    """The block, with ``score(block) @ basis + offset`` in place of its NaN."""
    x = np.array(dense(block.x))
    holed = np.isnan(x).any(axis=1)
    if not holed.any():
        return x
    scores = np.zeros((len(x), len(basis)), x.dtype)
    scores[holed] = score(block.select(holed))
    basis, offset, height = basis.astype(x.dtype), offset.astype(x.dtype), _height(x.shape[1])
    for tile, out in zip(tiles(x, height), tiles(scores, height), strict=True):
        np.putmask(tile, np.isnan(tile), np.minimum(out @ basis + offset, x.dtype.type(ceiling)))
    return x


def _height(width: int) -> int:
    return max(_TILE_CELLS // width, 128)


def _complete(block: Block, used: Array) -> Array:
    missing = (block.x != block.x)[:, used]
    counts = missing.sum(axis=1)
    if (partly := (counts > 0) & (counts < used.sum())).any():
        row = int(partly.argmax())
        column = int(np.flatnonzero(used)[missing[row : row + 1].argmax()])
        raise GapError(_GAPS, int(block.index[row]), column)
    return np.asarray(counts == 0)


def _around_gaps(x: Rows, projection: Projection, design: Array) -> Array:
    used, scores = projection.used, []
    centre = np.zeros(len(used)) if projection.centre is None else np.nan_to_num(projection.centre)
    design = np.nan_to_num(np.ascontiguousarray(design, np.float64))
    height = min(max(_GAP_CELLS // len(used), 8), max(_GAP_CELLS // design.shape[1] ** 2, 1))
    for tile in tiles(x, _height(design.shape[1] ** 2) if is_sparse(x) else height):
        tile = clean(Block(0, tile), used, drop=False).x
        gaps = locate_gaps(tile)
        # A gap that holds the centre adds nothing.
        tile = fill_gaps(tile.astype(np.float64, copy=False), gaps, centre[gaps.indices])
        lost, counts = gap_grams(holed_rows(gaps)[1], design), np.diff(gaps.indptr)
        scores.append(_solved(projection, projection.times(tile), lost, counts))
    return np.concatenate(scores, dtype=x.dtype)


def _solved(projection: Projection, rhs: Array, lost: Array | None, counts: Array) -> Array:
    """`counts` are of each sample's gaps, and `lost` is of the samples that have any."""
    out = np.full(rhs.shape, np.nan)
    if (whole := counts == 0).any():
        out[whole] = projection.finish(rhs[whole])
    if lost is not None and projection.gaps is not None:
        partly = ~whole & (counts < projection.used.sum())
        out[partly] = projection.gaps.finish(rhs[partly], lost[partly[~whole]])
    return out


def _partial_sum(block: Block, projection: Projection) -> tuple[Array, Any, Survey]:
    """On the transpose: what this block's features add to every sample, and the packed Gram
    matrices that their gaps take from it, as sparse rows."""
    block = block.select(projection.used[block.index])
    survey = screen(block, non_negative=projection.non_negative, keep_empty=True).survey
    x, basis, lost = block.x, projection.basis[block.index], None
    centre = np.zeros(len(basis)) if projection.centre is None else projection.centre[block.index]
    if survey.gaps is not None:
        gaps = locate_gaps(x)
        x = fill_gaps(x.astype(np.float64, copy=False), gaps, centre[gap_rows(gaps)])
        if projection.gaps:
            holed, column_gaps = holed_rows(gaps.T.tocsr())
            sums = gap_grams(column_gaps, projection.gaps.design[block.index])
            lost = sp.eye_array(x.shape[1], format="csc")[:, holed] @ sp.csr_array(sums)
    return transposed_times(x, basis) - centre @ basis, lost, survey


def _finish_sum(total: tuple[Array, Any, Survey], projection: Projection, dtype: Any) -> Array:
    sums, lost, survey = total
    if projection.gaps is None:
        survey.require_complete("transform")
    counts = np.zeros(len(sums)) if survey.gaps is None else survey.gaps
    lost = None if lost is None else dense(lost.tocsr()[counts > 0])
    return _solved(projection, sums, lost, counts).astype(dtype)
