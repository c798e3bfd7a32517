"""Random draws that depend on the global row alone, and so not on how the data is chunked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dfactor.ops.arrays import Array, Rows, join


def mix(index: Array, seed: int = 0) -> Array:
    """The SplitMix64 hash of each integer (Steele et al., 2014)."""
    start = np.uint64((seed * 0xD1342543DE82EF95 + 1) % 2**64)
    return np.asarray(scrambled(index.astype(np.uint64) + start))


def scrambled(z: Any) -> Any:
    """Of an array, or, once compiled, of one number."""
    z = z * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def uniform(seed: int, index: Array) -> Array:
    """A number in (0, 1] for each index."""
    return np.asarray(((mix(index, seed) >> np.uint64(11)) + np.uint64(1)) * 2.0**-53)


@dataclass(frozen=True)
class Sample:
    """A priority sample of rows (Duffield, Lund and Thorup, 2007), in their order in the data.

    A row is drawn with a chance in proportion to its mass: a heavy one for certain, and one of
    no mass never. The samples of two blocks add up to the sample of both.
    """

    size: int
    x: Rows
    index: Array
    mass: Array
    priority: Array
    threshold: float
    """The highest priority left out; 0 while the sample holds every row that has mass."""
    share: float = 0.0
    """The least chance that any row with mass had, once the sample has been `widened`."""

    @classmethod
    def draw(cls, x: Rows, index: Array, mass: Array, size: int, seed: int) -> "Sample":
        return cls(size, x, index, mass, mass / uniform(seed, index), 0.0)._trimmed()

    def __add__(self, other: "Sample") -> "Sample":
        return Sample(
            self.size,
            join([self.x, other.x]),
            np.concatenate([self.index, other.index]),
            np.concatenate([self.mass, other.mass]),
            np.concatenate([self.priority, other.priority]),
            max(self.threshold, other.threshold),
        )._trimmed()

    @property
    def weights(self) -> Array:
        """How many rows of the data each row stands for."""
        weights = np.maximum(1, self.threshold / self.mass)
        return np.minimum(weights, 1 / self.share) if self.share else weights

    @classmethod
    def even(cls, x: Rows, index: Array, mass: Array, share: float, seed: int) -> "Sample":
        """That share of the rows, whatever their mass. Blocks need not know of each other."""
        draws = uniform(seed, index)
        kept = np.flatnonzero((draws < share) & (mass > 0))
        return cls(len(kept), x[kept], index[kept], mass[kept], (mass / draws)[kept], 0.0, share)

    def widened(self, parts: Sequence["Sample"], seed: int) -> "Sample":
        """With the rows of the `even` samples of all the blocks, drawn with the same seed."""
        share = parts[0].share
        heavy = np.flatnonzero(uniform(seed, self.index) >= share)
        parts = sorted((part for part in parts if part.size), key=lambda part: part.index[0])
        index, mass, priority = (
            np.concatenate([getattr(self, name)[heavy], *(getattr(part, name) for part in parts)])
            for name in ("index", "mass", "priority")
        )
        x = join([self.x[heavy], *(part.x for part in parts)])
        return Sample(len(index), x, index, mass, priority, self.threshold, share)

    def _trimmed(self) -> "Sample":
        threshold = self.threshold
        if (extra := len(self.index) - self.size) > 0:
            threshold = max(threshold, float(np.partition(self.priority, extra - 1)[extra - 1]))
        kept = np.flatnonzero(self.priority > threshold)
        kept = kept[np.argsort(self.index[kept], kind="stable")]
        whole = np.array_equal(kept, np.arange(len(self.index)))
        return Sample(
            self.size,
            self.x if whole else self.x[kept],
            self.index[kept],
            self.mass[kept],
            self.priority[kept],
            threshold,
        )
