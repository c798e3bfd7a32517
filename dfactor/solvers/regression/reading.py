"""The first pass, which checks the data and takes its sums, and the pass that gaps add."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from dfactor.engine import Block, CellError
from dfactor.ops.arrays import Array, Rows, dense, is_sparse, scale_columns, tiles
from dfactor.ops.cells import first_cell, split_gaps
from dfactor.solvers.regression.pair import Pair, PerTarget, View
from dfactor.solvers.regression.sums import Sums
from dfactor.solvers.screening import Survey, screen

# Tall enough that adding a tile's product to the float64 total costs little beside it.
_TILE = 8192


class TargetError(CellError):
    """A cell of Y, not of X, that the method cannot use."""


@dataclass(frozen=True)
class Domain:
    """The values that a loss allows, beyond their being finite and not negative."""

    zero: bool = True
    above_one: bool = True


@dataclass(frozen=True)
class Reading:
    pair: Pair
    """Without the times that were left out."""
    edges: Sequence[int]
    folds: list[Sums]
    """The sums of the times between each two edges."""
    present: Array
    """Which inputs hold a value."""

    @property
    def total(self) -> Sums:
        return sum(self.folds[1:], self.folds[0])

    def with_lost(self) -> "Reading":
        """One more pass, after which the sums are exact in spite of gaps."""
        found = self.pair.blocks.reduce(
            "gaps", _lost, _views(self.pair.view, self.edges), [f.gappy for f in self.folds]
        )
        folds = [
            fold if fold.exact else replace(fold, lost=lost.joined().T)
            for fold, lost in zip(self.folds, found, strict=True)
        ]
        return replace(self, folds=folds)


def read(pair: Pair, domain: Domain, folds: int = 1) -> Reading:
    view, q = pair.view, pair.inputs
    edges = [view.stop * i // folds for i in range(folds + 1)]
    pair.blocks.require(
        8 * q * folds * (q + pair.targets / (1 if view.x is None else 2)),
        "the products of the inputs with themselves and with the targets",
        "Use fewer inputs or targets",
    )
    if view.x is None:
        survey, dropped, found = pair.blocks.reduce("sums", _by_time, view, edges, domain)
        view = replace(view, dropped=np.sort(np.concatenate(dropped)), x_has_nan=_has_nan(survey))
    else:
        view, survey, found = _read_by_target(pair, view.x, edges, domain)
    survey.require_complete(pair.blocks.run.method)
    sums = []
    for gram, rows, cross, counts, energy in found:
        sums.append(Sums(gram, cross.joined(), energy, rows, counts.joined()))
    if not any(fold.rows for fold in sums):
        raise ValueError("Every value of y is NaN, at the samples where X has values")
    return Reading(replace(pair, view=view), edges, sums, survey.present)


def _read_by_target(
    pair: Pair, x: Array, edges: Sequence[int], domain: Domain
) -> tuple[View, Survey, list[Any]]:
    survey, empty = _screen_inputs(Block(0, (x,)))
    view = replace(pair.view, x=split_gaps(x)[0], dropped=np.flatnonzero(empty))
    gaps, found = pair.blocks.reduce("sums", _by_target, _views(view, edges), domain)
    view = replace(view, dropped=np.flatnonzero(empty | (gaps == pair.targets)))
    grams = [_gram(own.used(view.x)) for own in _views(view, edges)]
    return view, survey, [(*gram, *own) for gram, own in zip(grams, found, strict=True)]


def _by_time(block: Block, view: View, edges: Sequence[int], domain: Domain) -> tuple[Any, ...]:
    survey, empty = _screen_inputs(block.with_x(block.arrays[1]))
    energy, gaps = _screen_targets(block, domain)
    if gaps is not None:
        empty |= gaps.sum(axis=1) == block.x.shape[1]
    view = replace(view, dropped=block.index[empty], x_has_nan=_has_nan(survey))
    found = []
    for own in _views(view, edges):
        patch = own.patch(block)
        total = float(own.used(energy, block.start).sum())
        found.append((*_gram(patch.x), *_cross(patch.x, patch.y, 0, gaps is not None), total))
    return survey, [view.dropped], tuple(found)


def _by_target(block: Block, views: list[View], domain: Domain) -> tuple[Any, ...]:
    energy, gaps = _screen_targets(block, domain)
    found = []
    for view in views:
        patch = view.patch(block)
        if patch.y.shape[0] < block.x.shape[1]:
            energy = screen(Block(0, (patch.y,))).energy
        found.append((*_cross(patch.x, patch.y, patch.first, gaps is not None), energy.sum()))
    return 0 if gaps is None else gaps.sum(axis=0), tuple(found)


def _screen_inputs(block: Block) -> tuple[Survey, Array]:
    """The survey, and which rows are all NaN."""
    screened = screen(Block(block.start, (block.x,)), non_negative=True)
    empty = np.ones(block.x.shape[0], bool)
    empty[screened.block.index - block.start] = False
    return screened.survey, empty


def _screen_targets(block: Block, domain: Domain) -> tuple[Array, Rows | None]:
    """The energy of each row, and the mask of the gaps if there are any."""
    y = block.x
    with _about_targets():
        screened = screen(block, non_negative=True, keep_empty=True)
        if not domain.above_one and (cell := first_cell(y, lambda v: v > 1)):
            raise block.error(f"This loss needs values from 0 to 1, not {y[cell]:.6g}", *cell)
        if not domain.zero and (cell := _first_zero(y)):
            raise block.error("This loss is infinite where a value is zero", *cell)
    return screened.energy, None if screened.survey.gaps is None else y != y


def _first_zero(y: Rows) -> tuple[int, int] | None:
    rows = np.flatnonzero((y != 0).sum(axis=1) < y.shape[1])
    return (int(rows[0]), int((dense(y[rows[:1]]) == 0).argmax())) if len(rows) else None


@contextmanager
def _about_targets() -> Iterator[None]:
    try:
        yield
    except CellError as error:
        raise TargetError(error.cause, error.row, error.column) from None


def _gram(x: Rows) -> tuple[Array, int]:
    gram = np.zeros((x.shape[1],) * 2)
    for tile in tiles(x, _TILE):
        tile = tile.astype(np.float64, copy=False)
        gram += dense(tile.T @ tile)
    return gram, x.shape[0]


def _cross(x: Rows, y: Rows, first: int, has_gaps: bool) -> tuple[PerTarget, PerTarget]:
    """X'Y in the float type of Y, and the count of each target's values."""
    cross, counts = np.zeros((x.shape[1], y.shape[1])), np.full(y.shape[1], y.shape[0])
    for inputs, targets in zip(tiles(x, _TILE), tiles(y, _TILE), strict=True):
        if has_gaps:
            targets, gaps = split_gaps(targets)
            counts -= gaps.sum(axis=0)
        # Inputs near 1, by powers of two, so that their units cannot overflow float32.
        peak = dense(inputs.max(axis=0)).ravel()
        unit = np.ldexp(1.0, np.frexp(peak)[1].clip(np.finfo(inputs.dtype).minexp, None))
        product = dense(scale_columns(inputs, 1 / unit).astype(y.dtype, copy=False).T @ targets)
        cross += product * unit[:, None]
    return PerTarget.of(first, cross), PerTarget.of(first, counts)


def _lost(block: Block, views: list[View], gappy: list[Array]) -> tuple[PerTarget, ...]:
    found = []
    for view, targets in zip(views, gappy, strict=True):
        patch = view.patch(block)
        own = targets[(targets >= patch.first) & (targets < patch.targets.stop)] - patch.first
        chosen = patch.y[:, own]
        gaps = (chosen != chosen).T
        gaps = gaps.tocsr() if is_sparse(gaps) else np.ascontiguousarray(gaps)
        lost = np.zeros((len(own), *(patch.x.shape[1],) * 2))
        for j in np.flatnonzero(gaps.sum(axis=1)):
            lost[j] = _gram(patch.x[gaps[j : j + 1].nonzero()[1]])[0]
        found.append(patch.per_target(lost.T))
    return tuple(found)


def _views(view: View, edges: Sequence[int]) -> list[View]:
    return [replace(view, start=start, stop=stop) for start, stop in pairwise(edges)]


def _has_nan(survey: Survey) -> bool:
    return survey.gaps is not None
