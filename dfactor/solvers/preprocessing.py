"""Library-size normalisation, log1p, variable features and scaling, in one pass or two.

Dispersions are those of the normalised values before the logarithm, and these are proportional
to the target sum. So the pass that finds the median library size also ranks the features. Only
the spread of the logarithms has to wait for that median.
"""

from dataclasses import dataclass
from itertools import pairwise, zip_longest

import numpy as np

from dfactor.engine import Block, Blocks, CellError
from dfactor.ops.arrays import Array, Rows, divide, is_sparse, join
from dfactor.ops.cells import split_gaps
from dfactor.ops.counts import (
    PROBE_ROWS,
    LogMark,
    as_counts,
    pick_scaled,
    row_totals,
    scaled_moments,
)
from dfactor.ops.moments import Moments
from dfactor.ops.rounding import real_squares
from dfactor.solvers.screening import Survey, screen, screened_moments

_BINS = 20


class RawCellError(CellError):
    """A cell whose column is its place in the data as it was given, before any step."""


@dataclass(frozen=True)
class TableSteps:
    """The steps for one set of features that share a library size."""

    columns: Array
    """Those that are kept, by their place in the data."""
    target: float | None
    library: Array | None = None
    """The columns that count towards the library size, if not all."""

    def normalized(self, x: Rows, totals: Array) -> Rows:
        if self.target is None:
            return pick_scaled(x, self.columns, np.ones(x.shape[0]))
        if self.library is not None:
            totals = row_totals(x[:, self.library])[0]
        if np.isnan(totals).any():
            totals = row_totals(split_gaps(x if self.library is None else x[:, self.library])[0])[0]
        return pick_scaled(x, self.columns, divide(self.target, totals))


@dataclass(frozen=True)
class Steps:
    """Everything that is done to a block. Zeros stay zeros."""

    tables: tuple[TableSteps, ...]
    log1p: bool
    scaling: Array | None = None
    """For each kept feature: its standard deviation, and the least and most that it may be."""

    def __call__(self, block: Block) -> Block:
        totals, plain = row_totals(block.x)
        if not plain:
            self._check(block)
        x = join([table.normalized(block.x, totals) for table in self.tables], axis=1)
        values = x.data if is_sparse(x) else x
        if self.log1p:
            np.log1p(values, out=values)
        if self.scaling is not None:
            at = x.indices if is_sparse(x) else slice(None)
            deviation, low, high = self.scaling.astype(x.dtype)
            if np.isfinite(high).any():
                np.clip(values, low[at], high[at], out=values)
                values -= np.clip(0, low, high)[at]
            values /= deviation[at]
        return block.with_x(x)

    def _check(self, block: Block) -> None:
        """Only the columns that are used must hold counts."""
        first = self.tables[0]
        if first.target is None:
            used = np.concatenate([table.columns for table in self.tables])
        elif first.library is None:
            used = np.arange(block.x.shape[1])
        else:
            used = np.concatenate([t.library for t in self.tables if t.library is not None])
        try:
            screen(block.with_x(block.x[:, used]), non_negative=self.log1p or bool(first.target))
        except CellError as error:
            raise RawCellError(error.cause, error.row, int(used[error.column])) from None


@dataclass(frozen=True)
class Tally:
    """How often each library size occurs: far fewer numbers than there are samples."""

    sizes: Array
    counts: Array

    @classmethod
    def of(cls, sizes: Array, counts: Array | None = None) -> "Tally":
        distinct, which = np.unique(sizes, return_inverse=True)
        return cls(distinct, np.bincount(which, counts, len(distinct)))

    def __add__(self, other: "Tally") -> "Tally":
        return Tally.of(np.r_[self.sizes, other.sizes], np.r_[self.counts, other.counts])

    @property
    def median(self) -> float:
        ends = np.cumsum(self.counts)
        middle = np.searchsorted(ends, [(ends[-1] - 1) // 2, ends[-1] // 2], "right")
        return float(self.sizes[middle].mean())


@dataclass(frozen=True)
class Profile:
    """What the first pass found, for each feature of the data."""

    targets: Array | None
    """The library size that each table is brought to."""
    mean: Array
    variance: Array
    stored: Array
    """The share of the samples in which it takes memory."""
    logged: tuple[Array, Array] | None
    """The mean and variance after log1p, if they were asked for and could be known."""


def profile(
    data: Blocks, edges: Array, normalize: bool, target: float | None, log1p: bool, scale: bool
) -> Profile:
    """One pass. Table i is the columns from ``edges[i]`` to ``edges[i + 1]``."""
    ahead = None
    if scale and log1p and not (normalize and target is None):
        ranges = [np.arange(*pair) for pair in pairwise(edges)]
        ahead = Steps(
            tuple(TableSteps(r, target, r if len(ranges) > 1 else None) for r in ranges), True
        )
    survey, tables, logged = data.reduce(
        "profile", _profile, edges, normalize, normalize or log1p, ahead, last=True
    )
    if not survey.rows:
        raise ValueError("Every value of the data is NaN")
    moments, stored, tallies = zip(*tables, strict=True)
    targets, units = None, np.ones(edges[-1])
    if normalize:
        if not all(len(tally.sizes) for tally in tallies):
            raise ValueError("Every value of a table is zero, so it has no library sizes")
        targets = np.array([target or tally.median for tally in tallies])
        units = np.repeat(targets, np.diff(edges))
    mean = np.concatenate([moment.mean for moment in moments]) * units
    scatter = np.concatenate([moment.diagonal for moment in moments]) * units**2
    return Profile(
        targets,
        *_observed(Moments(survey.rows, mean, scatter), survey, data),
        np.concatenate(stored) / survey.rows,
        _observed(logged, survey, data) if logged else None,
    )


def spread_after(data: Blocks, steps: Steps) -> tuple[Array, Array]:
    """One pass: the mean and variance of what `steps` leave."""
    survey, moments = data.with_step(steps).reduce("scale", _moments, last=True)
    return _observed(moments, survey, data)


def dispersions(mean: Array, variance: Array) -> tuple[Array, Array]:
    """log(variance / mean), and its z-score among features of a like mean (Satija et al., 2015).

    Both are NaN for a constant feature.
    """
    varies = (variance > 0) & (mean > 0)
    raw, score = np.full((2, len(mean)), np.nan)
    raw[varies] = np.log(variance[varies] / mean[varies])
    if not varies.any():
        return raw, score
    level = np.log1p(np.maximum(mean, 0))
    inner = np.linspace(np.nanmin(level), np.nanmax(level), _BINS + 1)[1:-1]
    bins, values = np.searchsorted(inner, level[varies]), raw[varies]
    sizes = np.bincount(bins)
    offsets = values - divide(np.bincount(bins, values), sizes)[bins]
    deviation = np.sqrt(divide(np.bincount(bins, offsets**2), np.maximum(sizes - 1, 0)))
    score[varies] = np.where(sizes[bins] == 1, 1.0, divide(offsets, deviation[bins]))
    return raw, score


def most_variable(score: Array, count: int) -> Array:
    """The mask of the `count` highest scores, and of any that tie with the last of them."""
    ranked = np.sort(score[~np.isnan(score)])[::-1][:count]
    if not len(ranked):
        raise ValueError("No feature has a positive mean and any variance, so none can be chosen")
    # Features with the same counts tie, and the order of the sums must not part them.
    return np.asarray(score >= ranked[-1] - 1e-9)


def scaling(mean: Array, variance: Array, most: float | None) -> Array:
    deviation = np.where(variance > 0, np.sqrt(variance), 1)
    reach = deviation * (most or np.inf)
    return np.stack([deviation, np.nan_to_num(mean) - reach, np.nan_to_num(mean) + reach])


def _profile(
    block: Block, edges: Array, normalize: bool, counts: bool, ahead: Steps | None
) -> tuple[Survey, tuple[tuple[Moments, Array, Tally], ...], Moments | None]:
    (totals, plain), (n, p) = row_totals(block.x), block.x.shape
    survey = Survey(p, n, 0, 0.0)
    if not plain:
        screened = screen(block, non_negative=counts)
        block, survey = screened.block, screened.survey
    tables = []
    for start, stop in pairwise(edges):
        x = block.x if stop - start == p else block.x[:, start:stop]
        totals = totals if plain and x is block.x else row_totals(x)[0]
        if normalize:
            sums = *scaled_moments(x, divide(1.0, totals)), Tally.of(totals[totals > 0])
        else:
            stored = np.bincount(x.indices, minlength=x.shape[1]) if is_sparse(x) else len(totals)
            sums = Moments.of(x, full=False), stored + np.zeros(x.shape[1]), Tally.of(totals[:0])
        tables.append(sums)
    return survey, tuple(tables), Moments.of(ahead(block).x, full=False) if ahead else None


def _moments(block: Block) -> tuple[Survey, Moments]:
    return screened_moments(block, full=False)[1:]


def _observed(moments: Moments, survey: Survey, data: Blocks) -> tuple[Array, Array]:
    """The mean and variance of the observed cells, from moments that took the gaps for zeros."""
    n, mean, scatter = survey.rows, moments.mean, moments.diagonal
    count = n - (0 if survey.gaps is None else survey.gaps) + np.zeros(len(mean))
    mean = mean * divide(n, count)
    variance = divide(scatter - mean**2 * count * (1 - count / n), np.maximum(count - 1, 0))
    return np.where(count, mean, np.nan), real_squares(variance, mean, 1, data.dtype)


@dataclass(frozen=True)
class AsCounts:
    """Table i is the columns from ``edges[i]`` to ``edges[i + 1]``."""

    edges: tuple[int, ...]
    marks: tuple[LogMark | None, ...]

    def __call__(self, block: Block) -> Block:
        x = block.x if any(self.marks) else block.x[:PROBE_ROWS]
        parts = [
            as_counts(x if stop - start == x.shape[1] else x[:, start:stop], mark)
            for (start, stop), mark in zip_longest(pairwise(self.edges), self.marks)
        ]
        return block.with_x(join(parts, axis=1)) if any(self.marks) else block
