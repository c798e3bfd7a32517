"""Count, mean and scatter of the rows, or of each class of them, merged without losing digits."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dfactor.ops.arrays import Array, Rows, by_column, dense, divide, is_sparse, tiles, with_values
from dfactor.ops.jit import kernel

_TILE_ROWS = 4096
_CACHED_CELLS = 2**17
_PROBE_ROWS, _PROBE_STEP = 32, 128
# One scattered multiply-add costs as much as this many inside BLAS.
SCATTER_COST = 50

_TILE_CELLS = 2**20
_CLASS_PROBE_ROWS = 32


@dataclass(frozen=True)
class Moments:
    count: Any
    """Of the rows. With gaps it is an array, by column, and `scatter` only the diagonal."""
    mean: Array
    scatter: Array
    """Sums of products about the mean: p x p, or only their diagonal."""

    @classmethod
    def of(cls, x: Rows, *, full: bool = True) -> "Moments":
        n, p = x.shape
        if n == 0:
            return cls(0, np.zeros(p), np.zeros((p, p) if full else p))
        if is_sparse(x) and not (full and (x.nnz / n / p) ** 2 * SCATTER_COST > 1):
            return _about_shift(n, *_sparse_sums(x, full))
        return _about_shift(n, *_dense_sums(x, full))

    def __add__(self, other: "Moments") -> "Moments":
        """Chan, Golub and LeVeque (1979)."""
        count, step = self.count + other.count, other.mean - self.mean
        scatter, share = self.scatter + other.scatter, divide(other.count, count)
        _add_square(scatter, step, self.count * share)
        return Moments(count, self.mean + step * share, scatter)

    @property
    def diagonal(self) -> Array:
        squares: Array = self.scatter.diagonal() if self.scatter.ndim == 2 else self.scatter
        return np.maximum(squares, 0)

    def about(self, point: Array) -> Array:
        """The sums of products about `point` instead of the mean."""
        scatter = self.scatter.copy()
        _add_square(scatter, self.mean - point, self.count)
        return scatter


def probe(x: Rows) -> Array:
    """Some rows: so many that an outlier among them hardly moves their mean."""
    return dense(x[:: min(max(x.shape[0] // _PROBE_ROWS, 1), _PROBE_STEP)])


def rough_mean(x: Rows) -> Array:
    """Close enough to the mean to shift by, and exactly the value of a constant column."""
    rows = probe(x)
    return np.asarray(rows[0] + (rows - rows[0]).sum(axis=0, dtype=np.float64) / len(rows), x.dtype)


def shift_full_columns(x: Rows) -> tuple[Rows, Array]:
    """Sparse `x` less the first value of each column that stores every row, and those values.

    Only such a column can have a mean that dwarfs its spread.
    """
    shift = np.zeros(x.shape[1], x.dtype)
    full = _column_sums(x)[0] == x.shape[0]
    if not x.shape[0] or not full.any():
        return x, shift
    shift[full] = dense(x[:1])[0, full]
    return with_values(x, x.data - shift[x.indices]), shift


def _about_shift(count: int, shift: Array, sums: Array, products: Array) -> Moments:
    scatter = np.asarray(products, np.float64)
    _add_square(scatter, sums / count, -count)
    return Moments(count, shift + sums / count, scatter)


def _dense_sums(x: Rows, full: bool) -> tuple[Array, Array, Array]:
    (n, p), shift = x.shape, rough_mean(x)
    # Adding a tile's products to the total costs as much as a few hundred of its rows.
    height = min(n, _TILE_ROWS, max(_CACHED_CELLS // p, 4 * p if full else 1))
    buffer = np.empty((height, p), x.dtype, order="F" if by_column(x) else "C")
    sums, products = np.zeros(p), np.zeros((p, p) if full else p)
    ones = np.ones(height, x.dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        for tile in tiles(x, height):
            rest = np.subtract(dense(tile), shift, out=buffer[: tile.shape[0]])
            sums += ones[: len(rest)] @ rest
            products += _products(rest, full)
    return shift, sums, products


def _products(x: Array, full: bool) -> Array:
    products: Array = x.T @ x if full else np.einsum("ij,ij->j", x, x)
    if x.dtype == np.float32:
        squares = products.diagonal() if full else products
        if not squares.max() < 1e37 or (squares.min() < 1e-24 and x[:, squares < 1e-24].any()):
            return _products(x.astype(np.float64), full)  # They are out of float32's range.
    return products


def _sparse_sums(x: Rows, full: bool) -> tuple[Array, Array, Array]:
    x, shift = shift_full_columns(x)
    _, sums, squares = _column_sums(x)
    if not full:
        return shift, sums, squares
    upper = np.zeros((x.shape[1], x.shape[1]))
    _add_pairs(x.data, x.indices, x.indptr, upper)
    products = upper + upper.T
    np.fill_diagonal(products, squares)
    return shift, sums, products


def _add_square(scatter: Array, vector: Array, weight: Any) -> None:
    if scatter.ndim == 1:
        scatter += weight * vector * vector
        return
    height = max(_CACHED_CELLS // 4 // len(vector), 1)
    for lines, scaled in zip(tiles(scatter, height), tiles(weight * vector, height), strict=True):
        lines += scaled[:, None] * vector


def _column_sums(x: Rows) -> Array:
    """Of each column: the stored cells, their sum and their sum of squares."""
    _add_columns(x.data, x.indices, out := np.zeros((3, x.shape[1])))
    return out


@kernel
def _add_columns(data: Array, indices: Array, out: Array) -> None:
    counts, sums, squares = out[0], out[1], out[2]
    for s in range(len(data)):
        j, value = np.uint64(indices[s]), np.float64(data[s])
        counts[j] += 1
        sums[j] += value
        squares[j] += value * value


@kernel
def _add_pairs(data: Array, indices: Array, indptr: Array, upper: Array) -> None:
    for i in range(len(indptr) - 1):
        values, columns = data[indptr[i] : indptr[i + 1]], indices[indptr[i] : indptr[i + 1]]
        for a in range(len(values)):
            line, value = upper[columns[a]], np.float64(values[a])
            for b in range(np.uint64(a + 1), np.uint64(len(values))):
                line[np.uint64(columns[b])] += value * values[b]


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
            by_class = [Moments.of(x[rows]) for rows in members]
            means, scatters = (
                np.array([moments.mean for moments in by_class]),
                [moments.scatter for moments in by_class],
            )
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
    return [at.item() if isinstance(at, np.generic) else at for at in place], codes


def as_scalars(labels: Array) -> list[Any]:
    """A time becomes a count of its unit, and no time becomes None."""
    if labels.dtype.kind in "mM":
        return list(np.where(np.isnat(labels), np.array(None), labels.astype(np.int64)))
    return list(labels.tolist())


def _pool_dense(x: Array, codes: Array, members: list[Array], counts: Array) -> tuple[Array, Array]:
    """One product for all classes, of each row less a rough mean of its own class."""
    p = x.shape[1]
    shifts = np.array(
        [rough_mean(x[rows[:: len(rows) // _CLASS_PROBE_ROWS + 1]]) for rows in members]
    )
    sums, scatter, height = np.zeros(shifts.shape), np.zeros((p, p)), max(_TILE_CELLS // p, 2048)
    buffer = np.empty((min(height, len(x)), p), x.dtype)
    for tile, tile_codes in zip(tiles(x, height), tiles(codes, height), strict=True):
        rest = buffer[: len(tile)]
        _subtract_class(np.ascontiguousarray(tile), tile_codes, shifts, rest, sums)
        scatter += rest.T @ rest
    roots = sums / np.sqrt(counts)[:, None]
    return shifts + sums / counts[:, None], scatter - roots.T @ roots


def _pool_sparse(x: Rows, _: Array, members: list[Array], counts: Array) -> tuple[Array, Array]:
    """The total scatter less that between the classes, a difference that needs float64."""
    x = x.astype(np.float64, copy=False)
    total, means = (
        Moments.of(x),
        np.array([Moments.of(x[member], full=False).mean for member in members]),
    )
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
