"""X and Y as passes see them: Y cut by time with X beside it, or by target with X sent whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import numpy.typing as npt
import scipy.sparse as sp

from dfactor.engine import Block, Blocks
from dfactor.engine.partition import merge
from dfactor.ops.arrays import Array, Rows, as_rows, dense, is_sparse, row_range
from dfactor.ops.cells import split_gaps

_TILE_CELLS = 2**17
_LEAST_LINES = 16


@dataclass(frozen=True)
class PerTarget:
    """Values whose last axis runs over targets. Parts of the same targets add, others join."""

    parts: tuple[tuple[int, Array], ...]

    @classmethod
    def of(cls, first: int, values: Array) -> "PerTarget":
        return cls(((first, values),))

    def __add__(self, other: "PerTarget") -> "PerTarget":
        parts = dict(self.parts)
        for first, values in other.parts:
            parts[first] = parts[first] + values if first in parts else values
        return PerTarget(tuple(sorted(parts.items())))

    def joined(self) -> Array:
        return np.concatenate([values for _, values in self.parts], axis=-1)


@dataclass(frozen=True)
class Patch:
    """Some targets at some times, with the inputs of those times."""

    x: Rows
    y: Rows
    first: int

    @property
    def targets(self) -> slice:
        return slice(self.first, self.first + self.y.shape[1])

    def per_target(self, values: Array) -> PerTarget:
        return PerTarget.of(self.first, values)


@dataclass(frozen=True)
class View:
    """What a kernel needs, beside its block, to find the times in use and their inputs."""

    start: int
    stop: int
    x: Array | None = None
    """All the inputs, when blocks are of targets."""
    dropped: Array = field(default_factory=lambda: np.zeros(0, np.intp))
    """Times whose inputs, or whose targets, are all NaN."""
    x_has_nan: bool = False
    origin: Array | None = None
    """What is taken from the inputs."""

    def used(self, rows: Rows, offset: int = 0) -> Rows:
        """Those of `rows`, the first of which is time `offset`, that are in use."""
        low, high = np.clip([self.start, self.stop], offset, offset + rows.shape[0])
        rows = row_range(rows, low - offset, high - offset) if high > low else rows[:0]
        dropped = self.dropped[slice(*np.searchsorted(self.dropped, [low, high]))]
        return rows[np.delete(np.arange(high - low), dropped - low)] if len(dropped) else rows

    def inputs(self, x: Rows) -> Rows:
        x = split_gaps(x)[0] if self.x_has_nan else x
        if self.origin is None or not self.origin.any():
            return x
        if not is_sparse(x):
            return x - self.origin
        return as_rows(x - sp.csr_array(np.ones((x.shape[0], 1))) @ sp.csr_array(self.origin[None]))

    def patch(self, block: Block) -> Patch:
        if self.x is not None:
            return Patch(self.inputs(self.used(self.x)), self.used(as_rows(block.x.T)), block.start)
        y, x = (self.used(array, block.start) for array in (block.x, block.aux["inputs"]))
        return Patch(self.inputs(x), y, 0)

    def tiles(self, block: Block) -> Iterator[Patch]:
        """The block in dense float64 pieces that stay in cache."""
        patch = self.patch(block)
        by_time = self.x is None
        lines = patch.y if by_time else as_rows(patch.y.T)
        width = lines.shape[1] + by_time * patch.x.shape[1]
        height = max(_TILE_CELLS // max(width, 1), _LEAST_LINES)
        for at in range(0, lines.shape[0], height):
            y = _exact(row_range(lines, at, at + height))
            if by_time:
                yield Patch(_exact(row_range(patch.x, at, at + height)), y, 0)
            else:
                yield Patch(patch.x, y.T, patch.first + at)


@dataclass(frozen=True)
class Pair:
    blocks: Blocks
    """Of (Y, X), or of Y' alone."""
    view: View
    inputs: int
    targets: int
    dtype: np.dtype[Any]
    """Of Y."""
    input_dtype: npt.DTypeLike = np.float64

    def about(self, origin: Array | None) -> "Pair":
        return replace(self, view=replace(self.view, origin=origin))

    def during(self, start: int, stop: int) -> "Pair":
        return replace(self, view=replace(self.view, start=start, stop=stop))

    def reduce(self, name: str, kernel: Callable[..., Any], *model: Any) -> Any:
        """One pass: the sum of ``kernel(tile, *model)``."""
        return self.blocks.reduce(name, _over_tiles, self.view, kernel, model)


def _over_tiles(
    block: Block, view: View, kernel: Callable[..., Any], model: tuple[Any, ...]
) -> Any:
    total = None
    for tile in view.tiles(block):
        total = merge(total, kernel(tile, *model))
    return total


def _exact(rows: Rows) -> Array:
    return dense(rows).astype(np.float64, copy=False)
