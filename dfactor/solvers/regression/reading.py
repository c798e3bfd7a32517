"""The first pass, which checks the data and takes its sums, and the pass that gaps add."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from dfactor.engine import Block
from dfactor.engine.partition import merge
from dfactor.ops.arrays import Array, Rows, dense, is_sparse, join, scale_columns, tiles
from dfactor.ops.cells import row_energy, split_gaps
from dfactor.ops.divergence import Divergence
from dfactor.ops.rounding import resolution
from dfactor.solvers.regression.pair import Pair, Patch, PerTarget, View
from dfactor.solvers.regression.sums import Origin, RegressionSums
from dfactor.solvers.regression.targets import Negatives, screen_targets
from dfactor.solvers.screening import Survey, screen

# Tall enough that adding a tile's product to the float64 total costs little beside it.
_TILE = 8192
_DENSE_CELLS = 2**22
# What rounding may take of the sums about the means, and the least share of X'X that those may be.
_TOL, _LEAST_SPREAD = 1e-5, 1e-6


@dataclass(frozen=True)
class Reading:
    pair: Pair
    """Without the times that were left out."""
    edges: Sequence[int]
    folds: list[RegressionSums]
    """The sums of the times between each two edges."""
    present: Array
    """Which inputs hold a value."""
    negatives: Negatives | None
    exact: bool = False
    """Whether the folds, and their sums, hold what gaps take from the Gram matrix."""

    def history(self) -> list[RegressionSums]:
        """The sums up to the end of each fold."""
        return list(accumulate(self.folds, partial(RegressionSums.plus, exact=self.exact)))

    @cached_property
    def total(self) -> RegressionSums:
        return reduce(partial(RegressionSums.plus, exact=self.exact), self.folds)

    def made_exact(self, *earlier: RegressionSums) -> "Reading":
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
            gaps = [fold.gappy for fold in folds]
            corrections = blocks.reduce("gaps", _lost, views, gaps, folds[0].origin is not None)
            folds = [
                fold if fold.exact else replace(fold, lost=np.ascontiguousarray(lost.joined().T))
                for fold, lost in zip(folds, corrections, strict=True)
            ]
        return replace(self, folds=[*earlier, *folds], exact=True)


@dataclass(frozen=True)
class _Range:
    """Of each input."""

    low: Array
    high: Array

    @classmethod
    def of(cls, x: Rows) -> "_Range":
        if not x.shape[0]:
            return cls(np.full(x.shape[1], np.inf), np.full(x.shape[1], -np.inf))
        return cls(
            *(
                dense(extreme).ravel().astype(np.float64)
                for extreme in (x.min(axis=0), x.max(axis=0))
            )
        )

    def __add__(self, other: "_Range") -> "_Range":
        return _Range(np.minimum(self.low, other.low), np.maximum(self.high, other.high))


def read(pair: Pair, loss: Divergence, folds: int = 1, origin: Origin | None = None) -> Reading:
    """One pass. For a fit with an intercept, the sums are about `origin`."""
    return _read(pair, loss, folds, origin)[0]


def read_for_intercept(pair: Pair, loss: Divergence, folds: int, for_start: bool) -> Reading:
    """About the least value of each input. One pass; or two, if offsets swamp the first's sums.

    Sums that are only `for_start` never learn where the gaps are, and need y about its means.
    """
    zero = Origin(np.zeros(pair.inputs), np.zeros(pair.targets), resolution(pair.input_dtype))
    reading, seen = _read(pair, loss, folds, zero)
    total, constant = reading.total, seen.high - seen.low <= zero.resolution * seen.high
    spread = total.centred.gram.diagonal()[~constant] / total.gram.diagonal()[:-1][~constant]
    by_x = spread.min(initial=1)
    by_y = total.centred.energy / total.energy if total.energy else 1
    gaps = len(total.gappy) > 0
    eps = np.finfo(np.float32 if gaps else pair.dtype).eps
    swamped = min(by_y, np.sqrt(by_x * by_y)) < eps / _TOL or by_x < _LEAST_SPREAD
    if swamped or (gaps and for_start):
        targets = total.means()[2].astype(pair.dtype)
        return read(pair, loss, folds, Origin(seen.low, targets.astype(float), zero.resolution))
    moved = [fold.moved(seen.low, constant) for fold in reading.folds]
    return replace(reading, pair=reading.pair.about(seen.low), folds=moved)


def _read(
    pair: Pair, loss: Divergence, folds: int, origin: Origin | None
) -> tuple[Reading, _Range]:
    pair = pair.about(origin.inputs if origin else None)
    view, q = pair.view, pair.inputs
    edges = [view.stop * i // folds for i in range(folds + 1)]
    pair.blocks.require(
        8 * q * folds * (q + pair.targets / (1 if view.x is None else 2)),
        "the products of the inputs with themselves and with the targets",
        "Use fewer inputs or targets",
    )
    if view.x is None:
        model = view, edges, loss, origin
        survey, negatives, dropped, by_view = pair.blocks.reduce("sums", _by_time, *model)
        view = replace(view, dropped=np.sort(np.concatenate(dropped)), x_has_nan=_has_nan(survey))
    else:
        view, survey, negatives, by_view = _read_by_target(pair, view.x, edges, loss, origin)
    survey.require_complete(pair.blocks.run.method)
    if negatives:
        negatives.require_noise(signed=origin is not None)
    sums = []
    for gram, rows, _, cross, counts, energy in by_view:
        sums.append(
            RegressionSums(gram, cross.joined(), energy, rows, counts.joined(), origin=origin)
        )
    if not any(fold.rows for fold in sums):
        raise ValueError("Every value of y is NaN, at the samples where X has values")
    reading = Reading(replace(pair, view=view), edges, sums, survey.present, negatives)
    return reading, merge(*(view_sums[2] for view_sums in by_view))


def _read_by_target(
    pair: Pair, x: Array, edges: Sequence[int], loss: Divergence, origin: Origin | None
) -> tuple[View, Survey, Negatives | None, list[Any]]:
    survey, empty = _screen_inputs(Block(0, x))
    view = replace(pair.view, x=split_gaps(x)[0], dropped=np.flatnonzero(empty))
    gaps, negatives, by_view = pair.blocks.reduce(
        "sums", _by_target, _views(view, edges), loss, origin
    )
    view = replace(view, dropped=np.flatnonzero(empty | (gaps == pair.targets)))
    grams = [_of_inputs(patch.inputs(patch.used(view.x)), origin) for patch in _views(view, edges)]
    return (
        view,
        survey,
        negatives,
        [(*gram, *sums) for gram, sums in zip(grams, by_view, strict=True)],
    )


def _by_time(
    block: Block, view: View, edges: Sequence[int], loss: Divergence, origin: Origin | None
) -> tuple[Any, ...]:
    survey, empty = _screen_inputs(block.with_x(block.aux["inputs"]))
    energy, gaps, negatives = screen_targets(block, loss)
    if gaps is not None:
        empty |= gaps.sum(axis=1) == block.x.shape[1]
    view = replace(view, dropped=block.index[empty], x_has_nan=_has_nan(survey))
    by_view = []
    for part in _views(view, edges):
        patch = part.patch(block)
        total = float(part.used(energy, block.start).sum())
        by_view.append(
            (*_of_inputs(patch.x, origin), *_cross(patch, origin, gaps is not None, total))
        )
    return survey, negatives, [view.dropped], tuple(by_view)


def _by_target(
    block: Block, views: list[View], loss: Divergence, origin: Origin | None
) -> tuple[Any, ...]:
    energy, gaps, negatives = screen_targets(block, loss)
    by_view = []
    for view in views:
        patch = view.patch(block)
        if patch.y.shape[0] < block.x.shape[1]:
            energy = screen(Block(0, patch.y)).energy
        by_view.append(_cross(patch, origin, gaps is not None, float(energy.sum())))
    return 0 if gaps is None else gaps.sum(axis=0), negatives, tuple(by_view)


def _screen_inputs(block: Block) -> tuple[Survey, Array]:
    """The survey, and which rows are all NaN."""
    screened = screen(Block(block.start, block.x), non_negative=True)
    empty = np.ones(block.x.shape[0], bool)
    empty[screened.block.index - block.start] = False
    return screened.survey, empty


def _of_inputs(x: Rows, origin: Origin | None) -> tuple[Array, int, _Range]:
    return _gram(x, origin is not None), x.shape[0], _Range.of(x[: None if origin else 0])


def _with_ones(x: Rows) -> Rows:
    return join([x, np.ones((x.shape[0], 1), x.dtype)], axis=1)


def _gram(x: Rows, ones: bool) -> Array:
    gram = np.zeros((x.shape[1] + ones,) * 2)
    for tile in tiles(x, _TILE):
        tile = (_with_ones(tile) if ones else tile).astype(np.float64, copy=False)
        gram += dense(tile.T @ tile)
    return gram


def _cross(
    patch: Patch, origin: Origin | None, has_gaps: bool, energy: float
) -> tuple[PerTarget, PerTarget, float]:
    """X'Y in the float type of Y, the count of each target's values, and their sum of squares,
    which about zero is `energy`."""
    x, y, level = patch.x, patch.y, None
    if origin is not None and origin.targets[patch.targets].any():
        level, energy = origin.targets[patch.targets].astype(y.dtype), 0.0
    cross = np.zeros((x.shape[1] + (origin is not None), y.shape[1]))
    counts = np.full(y.shape[1], y.shape[0])
    height = _TILE if level is None else min(_TILE, max(_DENSE_CELLS // y.shape[1], 1))
    for inputs, targets in zip(tiles(x, height), tiles(y, height), strict=True):
        inputs = _with_ones(inputs) if origin else inputs
        targets = targets if level is None else dense(targets) - level
        if has_gaps:
            targets, gaps = split_gaps(targets)
            counts -= gaps.sum(axis=0)
        if level is not None:
            energy += float(row_energy(targets)[0].sum())
        # Inputs are scaled, by powers of two, so far that no float32 sum of a tile can overflow.
        peak = dense(abs(inputs).max(axis=0)).ravel()
        unit = np.ldexp(float(_TILE), np.frexp(peak)[1].clip(np.finfo(inputs.dtype).minexp, None))
        product = dense(scale_columns(inputs, 1 / unit).astype(y.dtype, copy=False).T @ targets)
        cross += product * unit[:, None]
    return patch.per_target(cross), patch.per_target(counts), energy


def _lost(block: Block, views: list[View], gappy: list[Array], ones: bool) -> tuple[PerTarget, ...]:
    corrections = []
    for view, targets in zip(views, gappy, strict=True):
        patch = view.patch(block)
        columns = targets[(targets >= patch.first) & (targets < patch.targets.stop)] - patch.first
        chosen = patch.y[:, columns]
        gaps = (chosen != chosen).T
        gaps = gaps.tocsr() if is_sparse(gaps) else np.ascontiguousarray(gaps)
        lost = np.zeros((len(columns), *(patch.x.shape[1] + ones,) * 2))
        for j in np.flatnonzero(gaps.sum(axis=1)):
            lost[j] = _gram(patch.x[gaps[j : j + 1].nonzero()[1]], ones)
        corrections.append(patch.per_target(lost.T))
    return tuple(corrections)


def _views(view: View, edges: Sequence[int]) -> list[View]:
    return [replace(view, start=start, stop=stop) for start, stop in pairwise(edges)]


def _has_nan(survey: Survey) -> bool:
    return survey.gaps is not None
