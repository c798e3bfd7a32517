"""Randomized block Krylov (Musco and Musco, 2015), stopped on measured convergence.

The basis grows by the residuals of the leading Ritz vectors, which span the same space as the
next Krylov block. Those that have converged are no longer sent, so later passes are thinner.
"""

from collections.abc import Callable
from typing import Literal

import numpy as np

from dfactor.ops.arrays import Array, divide
from dfactor.ops.simd import WIDTH
from dfactor.ops.spectrum import top_eigen

KRYLOV_PASSES = "until tol is met, mostly 4 to 15"

_MAX_PASSES = 300
_MAX_BLOCKS = 8
_SPARE = 8
_LEAST_SIZE, _SIZE_PER_VALUE, _EXACT, _EXACT_PASSES = 600, 50, 1e-12, 25
# Both estimates of the error can fall short: by up to three times, on clustered spectra.
_CAUTION = 4
_NEW = {4: 1e-5, 8: 1e-12}
"""The least squared length of a direction that is not rounding, by the bytes of its type."""


def block_width(count: int) -> int:
    """Spare vectors speed convergence, and up to a whole register they cost little."""
    return -(-(count + max(_SPARE, count // 5)) // WIDTH) * WIDTH


def leading_eigen(matrix: Array, count: int | None) -> tuple[Array, Array]:
    """`top_eigen` of a positive semi-definite matrix, sooner if it is large and few are wanted."""
    size = len(matrix)
    if count and size >= max(_LEAST_SIZE, _SIZE_PER_VALUE * count):
        start = np.random.default_rng(0).standard_normal((count + _SPARE // 2, size)) @ matrix
        roughness = np.finfo(np.float64).eps * np.sqrt(max(matrix.trace(), 0))
        values, vectors, state = block_krylov(
            lambda rows: rows @ matrix, start, count, _EXACT, roughness, size, passes=_EXACT_PASSES
        )
        if state == "converged" and values[count - 1] > 0:
            return values[:count], vectors[:count]
    return top_eigen(matrix, count)


def block_krylov(
    apply: Callable[[Array], Array],
    start: Array,
    count: int,
    tol: float,
    roughness: float,
    room: int,
    report: Callable[[float, str], None] = lambda *_: None,
    *,
    impatient: bool = True,
    passes: int = _MAX_PASSES,
) -> tuple[Array, Array, Literal["converged", "too rough", "unconverged"]]:
    """Leading eigenvalues, with their vectors as rows, of the symmetric map `apply` on rows.

    The first `count` are refined to the relative error `tol`, unless they are lost in the rounding
    error of ``roughness * sqrt(largest)``; `impatient` gives up as soon as that shows. `room` is
    how many vectors the basis may hold, in the float type of `start`.
    """
    width, size = start.shape
    limit = min(max(min(room, _MAX_BLOCKS * width), 3 * width), size)
    basis, image = np.empty((2, limit, size), start.dtype)
    projected, used = np.empty((limit, limit)), 0
    new, history = _orthonormal(start, basis[:0]) if start.dtype == np.float32 else start[:0], []
    if len(new) < width:  # Householder's method is slower, but makes up for rows that are alike.
        new = np.linalg.qr(start.T)[0].T
    for _ in range(passes):
        first, used = used, used + len(new)
        basis[first:used], image[first:used] = new, apply(new)
        projected[first:used, :used] = image[first:used] @ basis[:used].T
        ritz, rotation = top_eigen(projected[:used, :used])  # Reads the lower triangle.
        rotation = rotation.astype(basis.dtype, copy=False)
        values, vectors = ritz[:width], rotation[:width] @ basis[:used]
        residuals = rotation[:width] @ image[:used] - values[:, None].astype(basis.dtype) * vectors
        history.append(values[:count])

        error = _error(values, np.linalg.norm(residuals, axis=1), history) * (used < size)
        rough = tol * values[:count] <= roughness * np.sqrt(max(values[0], 0))
        unsettled = (error > tol) & ~rough
        report(float(error[~rough].max(initial=0)), "error")
        if rough.any() and (not unsettled.any() or (impatient and len(history) > 1)):
            return values, vectors, "too rough"
        if not unsettled.any():
            return values, vectors, "converged"

        active = int((error > tol / 10).argmax())
        narrow = min(block_width(count - active), len(residuals))
        residuals = residuals[min(active, len(residuals) - narrow) :][:narrow]
        if used + len(residuals) > limit and limit < size:
            kept = rotation[: limit // 2]
            basis[: len(kept)], image[: len(kept)] = kept @ basis[:used], kept @ image[:used]
            used = len(kept)
            projected[:used, :used] = np.diag(ritz[:used])
        new = _orthonormal(residuals, basis[:used])[: limit - used]
        if not len(new):
            return values, vectors, "too rough" if rough.any() else "converged"
    return values, vectors, "unconverged"


def _error(values: Array, residuals: Array, history: list[Array]) -> Array:
    """The relative error of each wanted value, by the smaller of two estimates."""
    count = len(history[-1])
    # A residual r bounds the error by r, and by r^2 / gap from what lies outside the block.
    gap = values - (values[-1] + 2 * residuals[-1])
    bound = (residuals * divide(residuals, np.maximum(gap, residuals)))[:count]
    error = _CAUTION * divide(bound, np.abs(values[:count]))
    if len(history) < 3:
        return error
    # In a cluster there is no gap. Ritz values only rise, so sum what is left of the rise.
    # A restart slows one step, so the rate is the worst of the last few.
    rises = np.abs(divide(np.diff(history[-5:], axis=0), history[-1]))
    rises = np.maximum.accumulate(rises, axis=1)
    rate = np.clip(divide(rises[1:], rises[:-1]).max(axis=0), 0.5, 0.95)
    return np.asarray(np.minimum(error, _CAUTION * rises[-1] * rate / (1 - rate)))


def _orthonormal(vectors: Array, basis: Array) -> Array:
    """Orthonormal rows for what `vectors` add to the basis. Twice is enough."""
    for _ in range(2):
        vectors = divide(vectors, np.linalg.norm(vectors, axis=1, keepdims=True))
        vectors = vectors - (vectors @ basis.T) @ basis
        values, rotation = top_eigen((vectors @ vectors.T).astype(np.float64, copy=False))
        kept = values > _NEW[basis.itemsize]
        vectors = (rotation[kept] / np.sqrt(values[kept])[:, None]).astype(basis.dtype) @ vectors
    return vectors
