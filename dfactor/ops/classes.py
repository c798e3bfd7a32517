"""Count, mean and scatter of each class of rows, in a form that merges without losing digits."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dfactor.ops.arrays import Array, Rows, is_sparse, tiles
from dfactor.ops.jit import kernel
from dfactor.ops.moments import Moments, rough_mean

_TILE_CELLS = 2**20
_PROBE_ROWS = 32


@dataclass(frozen=True)
class ClassMoments:
    labels: list[Any]
    counts: Array
    means: Array
    scatters: list[Array]
    """Sums of products about the class means: p x p for each class, or one for them all."""
    pooled: bool

    @classmethod
    def of(cls, x: Rows, labels: list[Any], codes: Array, *, pooled: bool) -> "ClassMoments":
        """Row i is of the class ``labels[codes[i]]``, and each class has a row."""
        counts = np.bincount(codes, minlength=len(labels))
        members = np.split(np.argsort(codes, kind="stable"), np.cumsum(counts)[:-1])
        if not pooled:
            found = [Moments.of(x[rows]) for rows in members]
            means, scatters = np.array([own.mean for own in found]), [own.scatter for own in found]
            return cls(labels, counts, means, scatters, pooled)
        means, scatter = (_pool_sparse if is_sparse(x) else _pool_dense)(x, codes, members, counts)
        return cls(labels, counts, means, [scatter], pooled)

    def __add__(self, other: "ClassMoments") -> "ClassMoments":
        labels = list(dict.fromkeys([*self.labels, *other.labels]))
        a, b = self.over(labels), other.over(labels)
        counts, steps = a.counts + b.counts, b.means - a.means
        share = b.counts / np.maximum(counts, 1)
        roots = steps * np.sqrt(a.counts * share)[:, None]
        groups = [roots] if self.pooled else list(roots[:, None])
        scatters = [
            first + second + root.T @ root
            for first, second, root in zip(a.scatters, b.scatters, groups, strict=True)
        ]
        return ClassMoments(labels, counts, a.means + steps * share[:, None], scatters, self.pooled)

    def over(self, labels: list[Any]) -> "ClassMoments":
        """In the order of `labels`, which may name classes that have no rows."""
        place = {label: i for i, label in enumerate(self.labels)}
        order = [place.get(label, -1) for label in labels]
        means = np.vstack([self.means, np.zeros(self.means.shape[1])])[order]
        scatters = self.scatters
        if not self.pooled:
            scatters = [*scatters, np.broadcast_to(0.0, scatters[0].shape)]
            scatters = [scatters[i] for i in order]
        return ClassMoments(labels, np.append(self.counts, 0)[order], means, scatters, self.pooled)


def factorize(labels: Array) -> tuple[list[Any], Array]:
    """The distinct labels as Python's own scalars, and the place of each row's among them."""
    if labels.dtype.kind != "O":
        distinct, codes = np.unique(labels, return_inverse=True)
        return as_scalars(distinct), codes
    place = {label: i for i, label in enumerate(dict.fromkeys(labels))}
    codes = np.fromiter(map(place.__getitem__, labels), np.intp, len(labels))
    return [own.item() if isinstance(own, np.generic) else own for own in place], codes


def as_scalars(labels: Array) -> list[Any]:
    """A time becomes a count of its unit, and no time becomes None."""
    if labels.dtype.kind in "mM":
        return list(np.where(np.isnat(labels), np.array(None), labels.astype(np.int64)))
    return list(labels.tolist())


def _pool_dense(x: Array, codes: Array, members: list[Array], counts: Array) -> tuple[Array, Array]:
    """One product for all classes, of each row less a rough mean of its own class."""
    p = x.shape[1]
    shifts = np.array([rough_mean(x[rows[:: len(rows) // _PROBE_ROWS + 1]]) for rows in members])
    sums, scatter, height = np.zeros(shifts.shape), np.zeros((p, p)), max(_TILE_CELLS // p, 2048)
    buffer = np.empty((min(height, len(x)), p), x.dtype)
    for tile, own in zip(tiles(x, height), tiles(codes, height), strict=True):
        rest = buffer[: len(tile)]
        _subtract_class(np.ascontiguousarray(tile), own, shifts, rest, sums)
        scatter += rest.T @ rest
    roots = sums / np.sqrt(counts)[:, None]
    return shifts + sums / counts[:, None], scatter - roots.T @ roots


def _pool_sparse(x: Rows, _: Array, members: list[Array], counts: Array) -> tuple[Array, Array]:
    """The total scatter less that between the classes, a difference that needs float64."""
    x = x.astype(np.float64, copy=False)
    total, means = Moments.of(x), np.array([Moments.of(x[own], full=False).mean for own in members])
    roots = (means - total.mean) * np.sqrt(counts)[:, None]
    return means, total.scatter - roots.T @ roots


@kernel
def _subtract_class(x: Array, codes: Array, shifts: Array, out: Array, sums: Array) -> None:
    for i in range(len(x)):
        row, shift, rest, total = x[i], shifts[codes[i]], out[i], sums[codes[i]]
        for j in range(len(row)):
            value = row[j] - shift[j]
            rest[j] = value
            total[j] += value
