"""The first pass, which checks the data and takes its sums, and the pass that gaps add."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from dfactor.engine import Block
from dfactor.ops.arrays import Array, Rows, dense, is_sparse, scale_columns, tiles
from dfactor.ops.cells import split_gaps
from dfactor.ops.divergence import Divergence
from dfactor.solvers.regression.pair import Pair, PerTarget, View
from dfactor.solvers.regression.sums import Sums
from dfactor.solvers.regression.targets import Negatives, screen_targets
from dfactor.solvers.screening import Survey, screen

# Tall enough that adding a tile's product to the float64 total costs little beside it.
_TILE = 8192


@dataclass(frozen=True)
class Reading:
    pair: Pair
    """Without the times that were left out."""
    edges: Sequence[int]
    folds: list[Sums]
    """The sums of the times between each two edges."""
    present: Array
    """Which inputs hold a value."""
    negatives: Negatives | None
    exact: bool = False
    """Whether the folds, and their sums, hold what gaps take from the Gram matrix."""

    def history(self) -> list[Sums]:
        """The sums up to the end of each fold."""
        return list(accumulate(self.folds, partial(Sums.plus, exact=self.exact)))

    @cached_property
    def total(self) -> Sums:
        return reduce(partial(Sums.plus, exact=self.exact), self.folds)

    def made_exact(self, *earlier: Sums) -> "Reading":
        """One more pass, if there are gaps. The `earlier` sums, already exact, come first."""
        folds, blocks = self.folds, self.pair.blocks
        gappy = len(replace(self, folds=[*earlier, *folds], exact=False).total.gappy)
        blocks.require(
            8 * gappy * self.pair.inputs**2 * len(folds),
            f"a Gram matrix for each of the {gappy} targets that have gaps",
            "Use fit with solver='auto', which reads y again instead, or fewer inputs",
        )
        if not all(fold.exact for fold in folds):
            views = _views(self.pair.view, self.edges)
            found = blocks.reduce("gaps", _lost, views, [fold.gappy for fold in folds])
            folds = [
                fold if fold.exact else replace(fold, lost=np.ascontiguousarray(lost.joined().T))
                for fold, lost in zip(folds, found, strict=True)
            ]
        return replace(self, folds=[*earlier, *folds], exact=True)


def read(pair: Pair, loss: Divergence, folds: int = 1) -> Reading:
    view, q = pair.view, pair.inputs
    edges = [view.stop * i // folds for i in range(folds + 1)]
    pair.blocks.require(
        8 * q * folds * (q + pair.targets / (1 if view.x is None else 2)),
        "the products of the inputs with themselves and with the targets",
        "Use fewer inputs or targets",
    )
    if view.x is None:
        survey, negatives, dropped, found = pair.blocks.reduce("sums", _by_time, view, edges, loss)
        view = replace(view, dropped=np.sort(np.concatenate(dropped)), x_has_nan=_has_nan(survey))
    else:
        view, survey, negatives, found = _read_by_target(pair, view.x, edges, loss)
    survey.require_complete(pair.blocks.run.method)
    if negatives:
        negatives.require_noise()
    sums = []
    for gram, rows, cross, counts, energy in found:
        sums.append(Sums(gram, cross.joined(), energy, rows, counts.joined()))
    if not any(fold.rows for fold in sums):
        raise ValueError("Every value of y is NaN, at the samples where X has values")
    return Reading(replace(pair, view=view), edges, sums, survey.present, negatives)


def _read_by_target(
    pair: Pair, x: Array, edges: Sequence[int], loss: Divergence
) -> tuple[View, Survey, Negatives | None, list[Any]]:
    survey, empty = _screen_inputs(Block(0, (x,)))
    view = replace(pair.view, x=split_gaps(x)[0], dropped=np.flatnonzero(empty))
    gaps, negatives, found = pair.blocks.reduce("sums", _by_target, _views(view, edges), loss)
    view = replace(view, dropped=np.flatnonzero(empty | (gaps == pair.targets)))
    grams = [_gram(own.used(view.x)) for own in _views(view, edges)]
    return view, survey, negatives, [(*gram, *own) for gram, own in zip(grams, found, strict=True)]


def _by_time(block: Block, view: View, edges: Sequence[int], loss: Divergence) -> tuple[Any, ...]:
    survey, empty = _screen_inputs(block.with_x(block.arrays[1]))
    energy, gaps, negatives = screen_targets(block, loss)
    if gaps is not None:
        empty |= gaps.sum(axis=1) == block.x.shape[1]
    view = replace(view, dropped=block.index[empty], x_has_nan=_has_nan(survey))
    found = []
    for own in _views(view, edges):
        patch = own.patch(block)
        total = float(own.used(energy, block.start).sum())
        found.append((*_gram(patch.x), *_cross(patch.x, patch.y, 0, gaps is not None), total))
    return survey, negatives, [view.dropped], tuple(found)


def _by_target(block: Block, views: list[View], loss: Divergence) -> tuple[Any, ...]:
    energy, gaps, negatives = screen_targets(block, loss)
    found = []
    for view in views:
        patch = view.patch(block)
        if patch.y.shape[0] < block.x.shape[1]:
            energy = screen(Block(0, (patch.y,))).energy
        found.append((*_cross(patch.x, patch.y, patch.first, gaps is not None), energy.sum()))
    return 0 if gaps is None else gaps.sum(axis=0), negatives, tuple(found)


def _screen_inputs(block: Block) -> tuple[Survey, Array]:
    """The survey, and which rows are all NaN."""
    screened = screen(Block(block.start, (block.x,)), non_negative=True)
    empty = np.ones(block.x.shape[0], bool)
    empty[screened.block.index - block.start] = False
    return screened.survey, empty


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
        # Inputs are scaled, by powers of two, so far that no float32 sum of a tile can overflow.
        peak = dense(inputs.max(axis=0)).ravel()
        unit = np.ldexp(float(_TILE), np.frexp(peak)[1].clip(np.finfo(inputs.dtype).minexp, None))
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
