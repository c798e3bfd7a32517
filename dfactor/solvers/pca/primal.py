"""PCA over blocks of samples, and which route to the components is expected to finish first."""

from typing import Literal, TypeAlias

import numpy as np

from dfactor.engine import Block, Blocks
from dfactor.ops.arrays import Array
from dfactor.ops.moments import SCATTER_COST, Moments
from dfactor.ops.rounding import real_squares
from dfactor.ops.spectrum import signs
from dfactor.solvers.pca.eigen import Eigen, Scatter, by_krylov, by_matrix, sandwich, start_width
from dfactor.solvers.pca.krylov import KRYLOV_PASSES
from dfactor.solvers.pca.problem import Components, PCAProblem
from dfactor.solvers.screening import Survey, screened_moments

_BY_KRYLOV = "Use solver='randomized'"
_FAINT = 1e-3

Solver: TypeAlias = Literal["covariance", "gram", "randomized"]

# Costs are in units of one dense flop, on one core.
_EIGEN = 25
_READ_BYTE, _REMOTE_BYTE = 300, 1500
_SPARSE_FLOP = 3.5
_SPARSE_ITEM = 8
_KRYLOV_PASSES = 8
_SMALL = 64


def complete(data: Blocks, problem: PCAProblem, remedy: str = _BY_KRYLOV) -> Components:
    """By whichever route over these blocks is expected to finish first."""
    if choose_solver(data, problem, can_transpose=False) == "randomized":
        return randomized(data, problem)
    return covariance(data, problem, *moments_of(data, remedy=remedy))


def moments_of(
    data: Blocks, *, exact: bool = False, remedy: str = _BY_KRYLOV
) -> tuple[Moments, Survey]:
    """The mean and scatter matrix in one pass; with `exact`, all in float64."""
    size = data.shape[1]
    data.require(8 * size**2, f"a {size} x {size} covariance", remedy)
    data.announce("covariance", "1")
    moments, survey = data.reduce("covariance", _moments, exact, last=True)
    survey.require_complete(data.run.method)
    return moments, survey


def covariance(data: Blocks, problem: PCAProblem, moments: Moments, survey: Survey) -> Components:
    """From `moments_of(data)`, which is read again only if a wanted variance is lost in them."""
    problem.check_size(survey.rows, int(survey.present.sum()))
    eps = float(np.finfo(data.dtype).eps)
    return _from_matrix(survey.cleaned(data), problem, moments, survey.present, eps)


def from_moments(data: Blocks, problem: PCAProblem, moments: Moments, present: Array) -> Components:
    """From float64 moments alone, of which `data` is only the latest batch."""
    return _from_matrix(data, problem, moments, present, None)


def randomized(data: Blocks, problem: PCAProblem) -> Components:
    width = start_width(problem, data)
    data.require(16 * data.shape[1] * width, f"a block of {width} axes", "Ask for fewer components")
    data.announce("randomized", KRYLOV_PASSES)
    noise = np.random.default_rng(problem.seed).standard_normal((data.shape[1], width), "f")
    moments, survey, products = data.reduce("moments", _first_pass, noise.astype(data.dtype))
    survey.require_complete(data.run.method)
    problem.check_size(survey.rows, int(survey.present.sum()))
    scatter = _scatter(survey.cleaned(data), problem, moments, survey.present)

    # The first pass was a power iteration too, though on data that was not yet centred.
    start = noise.T[:, scatter.live].astype(np.float64)
    if np.isfinite(products).all() and scatter.total > 1e-4 * scatter.energy.sum():
        products -= moments.count * np.outer(scatter.centre, scatter.centre @ noise)
        image = (products.T * scatter.factor)[:, scatter.live]
        start = image + start * (1e-6 * np.abs(image).mean() or 1)
    eigen = by_krylov(scatter, problem, start[: len(scatter.live)])
    return _components(scatter, eigen, problem, moments, survey.present)


def _moments(block: Block, exact: bool) -> tuple[Moments, Survey]:
    block = block.with_x(block.x.astype(np.float64, copy=False)) if exact else block
    _, survey, moments = screened_moments(block, full=True)
    return moments, survey


def _first_pass(block: Block, noise: Array) -> tuple[Moments, Survey, Array]:
    block, survey, moments = screened_moments(block, full=False)
    with np.errstate(over="ignore", invalid="ignore"):
        products = sandwich(block, noise, np.zeros(noise.shape[1]))[0]
    products[~np.isfinite(products)] = np.nan  # Infinities of both signs would warn as they merge.
    return moments, survey, products


def _from_matrix(
    data: Blocks, problem: PCAProblem, moments: Moments, present: Array, eps: float | None
) -> Components:
    scatter = _scatter(data, problem, moments, present)
    products = moments.scatter if problem.center else moments.about(scatter.centre)
    eigen = by_matrix(scatter, products, problem, eps)
    return _components(scatter, eigen, problem, moments, present)


def _scatter(data: Blocks, problem: PCAProblem, moments: Moments, present: Array) -> Scatter:
    n = int(moments.count)
    energy = moments.diagonal + n * moments.mean**2
    spread = real_squares(moments.diagonal, moments.mean, n, data.dtype)
    squares = spread if problem.center else energy
    factor = problem.factor(problem.scale(spread, n)) * (present & (squares > 0))
    faint = None
    if (weights := problem.weights) is not None:
        sizes = squares * factor**2
        faint = (weights < _FAINT * weights.max()) & (sizes < _FAINT * sizes.mean())
    return Scatter(
        data,
        centre=moments.mean * problem.center,
        factor=factor,
        energy=energy * factor**2,
        total=float(squares @ factor**2),
        rank=min(n - problem.center, int(np.count_nonzero(factor))),
        samples=n,
        faint=None if faint is None else faint[factor > 0],
        centred=problem.center,
    )


def _components(
    scatter: Scatter, eigen: Eigen, problem: PCAProblem, moments: Moments, present: Array
) -> Components:
    n = scatter.samples
    eigen = scatter.finish(eigen, problem, problem.count or min(n, int(present.sum())))
    blank = np.where(present, 0, np.nan)
    return Components(
        n,
        scatter.centre + blank,
        problem.scale(real_squares(moments.diagonal, moments.mean, n, scatter.data.dtype), n)
        + blank,
        eigen.vectors * signs(eigen.vectors)[:, None] + blank,
        eigen.values,
        scatter.total,
        eigen.converged,
    )


def choose_solver(data: Blocks, problem: PCAProblem, can_transpose: bool) -> Solver:
    n, p = data.shape
    by_gram = can_transpose and p > max(n, _SMALL) and problem.components != "mle"
    short = n if by_gram else p
    direct: Solver = "gram" if by_gram else "covariance"
    if problem.components in (None, "mle") or short <= _SMALL:
        return direct
    if not data.fits(8 * short**2):
        return "randomized"
    density = min(data.row_bytes / _SPARSE_ITEM / p, 1) if data.sparse else 1
    matrix = n * p * short * min(1, density**2 * SCATTER_COST) + _EIGEN * short**3
    krylov = 4 * n * p * start_width(problem, data) * (density * _SPARSE_FLOP if data.sparse else 1)
    if not data.resident:
        krylov += (_REMOTE_BYTE if data.remote else _READ_BYTE) * n * data.row_bytes
    return direct if matrix <= _KRYLOV_PASSES * krylov else "randomized"
