"""The leading eigenpairs of Z'Z, where Z is the data centred and scaled but never formed.

Squaring the data squares its condition number. So each route knows its own rounding floor, and
takes further passes only when a wanted value is too close to it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dfactor.engine import Block, Blocks
from dfactor.ops.arrays import Array, divide, is_sparse, tiles
from dfactor.ops.products import tile_height, times, transposed_times
from dfactor.ops.spectrum import graded_eigen, orthonormal_in_order, top_eigen
from dfactor.solvers.pca.krylov import block_krylov, block_width, leading_eigen
from dfactor.solvers.pca.problem import PCAProblem

_EPS = float(np.finfo(np.float64).eps)
_FIRST_GUESS = 24
_POLISH_PASSES = 30
_LONG_CELLS, _NARROW_TOL = 2**19, 1e-4


@dataclass(frozen=True)
class Eigen:
    values: Array
    vectors: Array
    """As rows."""
    converged: bool = True

    def first(self, count: int) -> "Eigen":
        return replace(self, values=self.values[:count], vectors=self.vectors[:count])


@dataclass(frozen=True)
class Scatter:
    """Z = (X - centre) diag(factor), less its projection on the unit vector `removed`."""

    data: Blocks
    centre: Array
    factor: Array
    """Zero for a column that has nothing to give."""
    energy: Array
    """Of each column, scaled but not centred: what the data's own rounding is relative to."""
    total: float
    """The trace of Z'Z."""
    rank: int
    """At most."""
    samples: int
    removed: Array | None = None
    faint: Array | None = None
    """Which live columns have so little weight that an axis's error would swamp their loadings."""
    centred: bool = False
    """Whether `centre` is the mean, to within the rounding of its sums."""

    @cached_property
    def live(self) -> Array:
        return np.flatnonzero(self.factor)

    @property
    def rounding(self) -> float:
        """Of a product in float64, or of the data's values if its columns are the features."""
        eps = 0 if self.data.transposed else np.finfo(self.data.dtype).eps
        return max(float(eps), 30 * _EPS)

    def restrict(self, vectors: Array) -> Array:
        """Rows over the live columns, with nothing along `removed`."""
        if self.removed is None:
            return vectors
        removed = self.removed[self.live]
        return np.asarray(vectors - np.outer(vectors @ removed, removed))

    def apply(self, vectors: Array, dtype: type | np.dtype) -> tuple[Array, Array]:
        """One pass, for rows V over the live columns: V Z'Z and V Z'Z V'."""
        unit = np.sqrt(self.energy.sum() / self.data.shape[0])  # Keeps float32 in range.
        thin = np.zeros((len(self.factor), len(vectors)), dtype)
        live = slice(None) if len(self.live) == len(self.factor) else self.live
        thin[live] = self.restrict(vectors).T * (self.factor[live, None] / unit).astype(
            vectors.dtype
        )
        products, sums, gram = self.data.reduce("krylov", sandwich, thin, self.centre @ thin)
        products = products - np.outer(self.centre, sums) if self.centre.any() else products
        image = (products * (self.factor * unit)[:, None]).T
        if self.centred:  # The error of the mean would pass for variance where there is none.
            gram = gram - np.outer(sums, sums / self.samples)
        return self.restrict(image[:, live]), gram * unit**2

    def with_faint_loadings(self, eigen: Eigen, apply: Callable[[Array], Array]) -> Eigen:
        """Taken again from v = v Z'Z / value, whose error is in proportion to each column."""
        if self.faint is None or not self.faint.any() or not len(eigen.values):
            return eigen
        again = divide(apply(eigen.vectors), eigen.values[:, None])
        return replace(eigen, vectors=np.where(self.faint, again, eigen.vectors))

    def finish(self, eigen: Eigen, problem: PCAProblem, size: int) -> Eigen:
        """The wanted pairs over all columns, with zeros for what rounding alone could explain."""
        eigen = replace(eigen, vectors=self.restrict(eigen.vectors)).first(self.rank)
        noise = self.rounding**2 * (eigen.vectors**2 @ self.energy[self.live])
        real = eigen.values > np.maximum(noise, (30 * _EPS) ** 2 * self.total)
        count = min(int(real.sum()), size)
        values, vectors = np.zeros(size), np.zeros((size, len(self.factor)))
        values[:count] = eigen.values[real][:count]
        vectors[:count, self.live] = eigen.vectors[real][:count]
        kept = problem.keep(values, self.total, self.samples)
        return Eigen(values[:kept], vectors[:kept], eigen.converged)


def sandwich(block: Block, thin: Array, offset: Array) -> tuple[Array, Array, Array]:
    """X'Y, the column sums of Y, and Y'Y, for Y = X thin - offset, in one read of each tile."""
    (p, k), products = thin.shape, None
    sums, gram = np.zeros(k), np.zeros((k, k))
    for tile in tiles(block.x, tile_height(block.x)):
        tile = tile if is_sparse(tile) else tile.astype(thin.dtype, copy=False)
        y = times(tile, thin) - offset.astype(thin.dtype)
        term = transposed_times(tile, y)
        products = term if products is None else np.add(products, term, out=products)
        sums += y.sum(axis=0, dtype=np.float64)
        gram += y.T @ y
    return np.zeros((p, k)) if products is None else products, sums, gram


def by_matrix(scatter: Scatter, products: Array, problem: PCAProblem, eps: float | None) -> Eigen:
    """From X'X about the centre, summed with rounding `eps`; None if X cannot be read again."""
    live, factor = scatter.live, scatter.factor[scatter.live]
    matrix = products if len(live) == len(products) else products[np.ix_(live, live)]
    matrix = matrix * factor * factor[:, None] if (factor != 1).any() else matrix
    diagonal = matrix.diagonal()
    matrix = scatter.restrict(scatter.restrict(matrix).T)
    eigen = Eigen(*leading_eigen(matrix, problem.count)).first(scatter.rank)
    if not len(eigen.values):
        return eigen
    floor = 4 * (eps or _EPS) * (eigen.vectors**2 @ diagonal) + 10 * _EPS * eigen.values[0]
    if eps is None:
        if not (problem.tol * eigen.values > floor).all():  # Features may differ in their units.
            eigen = Eigen(*graded_eigen(matrix)).first(len(eigen.values))
            floor = 4 * len(matrix) * _EPS * (eigen.vectors**2 @ diagonal)
        eigen = replace(eigen, values=np.where(eigen.values > floor, eigen.values, 0))
        return scatter.with_faint_loadings(eigen, lambda vectors: vectors @ matrix)
    wanted = len(eigen.values)
    if isinstance(problem.components, float):
        wanted = problem.keep(eigen.values, scatter.total, scatter.samples)
    if not (problem.tol * eigen.values > floor)[:wanted].all():
        eigen = _polish(scatter, top_eigen(matrix)[1], wanted, problem.tol)
    return scatter.with_faint_loadings(eigen, lambda vectors: vectors @ matrix)


def by_krylov(scatter: Scatter, problem: PCAProblem, start: Array | None = None) -> Eigen:
    """From passes alone. For a share of the variance, the count doubles until it is enough."""
    by_share = isinstance(problem.components, float)
    count = min(problem.count or (_FIRST_GUESS if by_share else scatter.rank), scatter.rank)
    rng = np.random.default_rng([problem.seed, 1])
    vectors = np.empty((0, len(scatter.live))) if start is None else start
    while count:
        eigen = _converge(scatter, vectors, count, problem.tol, rng)
        enough = eigen.values[:count].sum() > float(problem.components or 0) * scatter.total
        if not by_share or enough or count == scatter.rank:
            return scatter.with_faint_loadings(
                eigen.first(count), lambda vectors: scatter.apply(vectors, np.float64)[0]
            )
        count, vectors = min(2 * count, scatter.rank), eigen.vectors
    return Eigen(np.empty(0), vectors[:0])


def start_width(problem: PCAProblem, data: Blocks) -> int:
    by_share = isinstance(problem.components, float)
    count = problem.count or (_FIRST_GUESS if by_share else min(data.shape))
    return min(block_width(count), data.shape[1])


def _converge(
    scatter: Scatter, vectors: Array, count: int, tol: float, rng: np.random.Generator
) -> Eigen:
    size = len(scatter.live)
    width = min(block_width(count), size)
    vectors = np.vstack([vectors, rng.standard_normal((max(width - len(vectors), 0), size))])
    room = int(scatter.data.memory / 8 / (16 * size))
    for dtype in dict.fromkeys([scatter.data.dtype, np.dtype(np.float64)]):
        # The rounding error of a value, given the largest.
        roughness = float(np.finfo(dtype).eps * np.sqrt(scatter.energy.sum()))
        # On long vectors, the basis costs the driver more than the passes cost the workers.
        narrow = size * width >= _LONG_CELLS and tol >= _NARROW_TOL and 1e-15 < scatter.total < 1e15
        values, vectors, state = block_krylov(
            lambda basis, dtype=dtype: scatter.apply(basis, dtype)[0],  # type: ignore[misc]
            vectors[:width].astype(dtype if narrow else np.float64),
            count,
            tol,
            roughness,
            room,
            scatter.data.report,
            impatient=dtype == np.float32,
        )
        if vectors.dtype == np.float32:
            vectors = orthonormal_in_order(vectors.astype(np.float64))
        if state != "too rough":
            return Eigen(values, vectors, state == "converged")
    return _polish(scatter, vectors, count, tol)


def _polish(scatter: Scatter, vectors: Array, count: int, tol: float) -> Eigen:
    """Subspace iteration in float64 on the scores of nearly right axes, which keeps each value's
    own digits. A complete basis needs one pass, as in Cholesky QR2."""
    previous = np.full(count, np.inf)
    noise = scatter.rounding**2 * scatter.energy.mean()
    for _ in range(_POLISH_PASSES):
        image, gram = scatter.apply(vectors, np.float64)
        values, rotation = graded_eigen(gram)
        eigen = Eigen(values, rotation @ vectors)
        settled = np.abs(values[:count] - previous) <= tol / 10 * values[:count]
        if len(vectors) == vectors.shape[1] or (settled | (values[:count] < noise)).all():
            return eigen
        previous, vectors = values[:count], np.linalg.qr((rotation @ image).T)[0].T
    return replace(eigen, converged=False)
