"""PCA of the observed cells alone: probabilistic PCA by EM (Tipping and Bishop, 1999).

    x = mean + W s + noise,    s ~ N(0, I)

A pass finds each sample's posterior over s from its observed features, and sums what each
feature's regression on (s, 1) needs. The mean and covariance of s are estimated too and folded
back into the model, which makes EM converge far sooner (Liu, Rubin and Wu, 1998). On complete data
the result is ordinary PCA.

EM turns the axes as slowly as power iteration. So it starts from the axes of the data with zeros in
its gaps, and its steps have momentum.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from dfactor.engine import Block, Blocks, one_blas_thread
from dfactor.engine.partition import merge
from dfactor.ops import grams
from dfactor.ops.arrays import Array, dense, divide, tiles
from dfactor.ops.cells import split_gaps
from dfactor.ops.moments import Moments
from dfactor.ops.spectrum import signs
from dfactor.ops.weighing import weighed
from dfactor.solvers.loop import extrapolated
from dfactor.solvers.pca.primal import complete
from dfactor.solvers.pca.problem import Components, Problem

_TILE_CELLS = 2**16
_START_TOL = 0.01
_MOST_PASSES = 300
_EVERY_COMPONENT = 64
_LEAST_NOISE = 1e-10
# EM closes the remaining distance slowly, so its last step must be well under `tol`.
_STEP = 0.05


@dataclass(frozen=True)
class _Model:
    """Of ``(x - centre) * factor``. Features whose factor is 0 are ignored."""

    centre: Array
    factor: Array
    loadings: Array
    offset: Array
    noise: float


def gappy(data: Blocks, problem: Problem) -> Components:
    spread, rows = data.reduce("spread", _spread)
    present = spread.count > 0
    problem.check_size(rows, int(present.sum()))
    squares = divide(spread.scatter, spread.count - 1) * (rows - 1)
    scale = problem.scale(squares, rows)
    squares = squares if problem.center else squares + rows * spread.mean**2
    factor = problem.factor(scale) * (squares > 0)
    live = int(np.count_nonzero(factor))
    wanted = problem.count or min(rows, int(present.sum()))
    if not problem.count and wanted > _EVERY_COMPONENT:
        raise ValueError("The data has scattered gaps, so n_components must be a whole number")
    k = min(wanted, live, rows - problem.center)
    data.require(8 * len(factor) * (k + 1) ** 2, "each feature's sums", "Ask for fewer components")

    variances, axes = np.zeros(wanted), np.zeros((wanted, len(factor)))
    mean, total, converged = spread.mean * problem.center, 0.0, True
    if k:
        unit = np.sqrt(squares @ factor**2 / rows / live)
        with one_blas_thread():
            start = _start(
                data, mean, factor / unit, spread.count / rows, replace(problem, components=k)
            )
            model, converged = _converge(data, start, problem, rows)
        left, singular, _ = np.linalg.svd(model.loadings, full_matrices=False)
        variances[:k], axes[:k] = (singular**2 + model.noise) * unit**2, left.T
        total = float(variances.sum() + (live - k) * model.noise * unit**2)
        mean = mean + divide(model.offset, model.factor)
        null = variances < 100 * _LEAST_NOISE * unit**2
        variances[null], axes[null] = 0, 0
    kept, blank = problem.keep(variances, total, rows), np.where(present, 0, np.nan)
    axes = (axes * signs(axes)[:, None])[:kept] + blank
    sums = variances[:kept] * rows, total * rows
    return Components(rows, mean + blank, scale + blank, axes, *sums, converged)


def signal_share(variances: Array, noise: float) -> Array:
    """The share of each component's variance that is not noise."""
    noise = max(noise, _LEAST_NOISE * variances[0])
    return divide(np.maximum(variances - noise, 0), variances)


def expected_scores(
    variances: Array, noise: float, spread: Array, seen: Array, lost: Array
) -> Array:
    """The scores of samples whose gaps hold their expected values, over `spread`.

    `seen` is what the observed features add to those, and `lost` the packed Gram matrix of the
    axes over the gaps. The gaps add ``lost @ (share * scores)``.
    """
    system = np.eye(len(variances)) - grams.unpacked(lost) * signal_share(variances, noise)
    system += _LEAST_NOISE * np.eye(len(variances))
    return divide(np.linalg.solve(system, (seen * spread)[:, :, None])[:, :, 0], spread)


def _start(data: Blocks, centre: Array, factor: Array, seen: Array, problem: Problem) -> _Model:
    """`seen` is the share of each feature that was observed."""
    zeroed = data.through(partial(_zeroed, centre=centre, factor=factor))
    found = complete(
        zeroed, Problem(problem.count, center=False, tol=_START_TOL, seed=problem.seed)
    )
    variances, live = found.squares / found.count, factor > 0
    noise = max((found.total / found.count - variances.sum()) / live.sum(), _START_TOL)
    # An axis of no length would stay so.
    jitter = np.random.default_rng(problem.seed).standard_normal(found.axes.T.shape) * _START_TOL
    loadings = found.axes.T * np.sqrt(variances) / seen[live].mean() + jitter * np.sqrt(noise)
    return _Model(centre, factor, loadings * live[:, None], np.zeros(len(factor)), noise)


def _zeroed(block: Block, centre: Array, factor: Array) -> Block:
    x = dense(block.x)
    return block.with_x(split_gaps(((x - centre) * factor).astype(x.dtype))[0])


def _converge(data: Blocks, start: _Model, problem: Problem, rows: int) -> tuple[_Model, bool]:
    """Until the variances that will be kept, and the noise, have settled."""
    step, last, best, failures = partial(_step, data, center=problem.center), None, None, 0
    for model, _ in islice(extrapolated(step, start, _ahead), _MOST_PASSES):
        failures = failures + 1 if model is best else 0
        if failures > 1:  # The step had no momentum, so only rounding can have raised the loss.
            return model, True
        if failures:
            continue
        best, variances = model, np.linalg.svd(model.loadings, compute_uv=False) ** 2 + model.noise
        kept = problem.keep(variances, float(variances.sum()), rows)
        noise = model.noise if problem.count else variances.sum()
        watched = np.append(variances[:kept], max(noise, problem.tol * 1e-5))
        if last is not None and len(last) == len(watched):
            data.report(change := float(np.abs(watched / last - 1).max()), "change")
            if change < _STEP * problem.tol:
                return model, True
        last = watched
    return model, False


def _ahead(new: _Model, old: _Model, momentum: float) -> _Model:
    loadings = new.loadings + momentum * (new.loadings - old.loadings)
    return replace(new, loadings=loadings, offset=new.offset + momentum * (new.offset - old.offset))


def _step(data: Blocks, model: _Model, center: bool) -> tuple[_Model, float, _Model]:
    """The next model, which is at least as likely as this one, whose loss stands for it."""
    k, live = model.loadings.shape[1], model.factor > 0
    size = k + center
    moments, cross, overall, energy, cells, loss = data.reduce("em", _expectations, model)
    moments, cross = grams.unpacked(moments[live])[:, :size, :size], cross[live, :size]
    solved = np.zeros((len(live), k + 1))
    damping = 1e-13 * np.eye(size)
    solved[live, :size] = np.linalg.solve(moments + damping, cross[:, :, None])[:, :, 0]
    noise = max((energy - np.vdot(solved[live, :size], cross)) / cells, _LEAST_NOISE)
    overall = grams.unpacked(overall / overall[-1])
    shift = overall[k, :k] * center
    root = np.linalg.cholesky(overall[:k, :k] - np.outer(shift, shift))
    loadings = solved[:, :k] @ root
    offset = model.offset + solved[:, k] + solved[:, :k] @ shift
    following = _Model(model.centre, model.factor, loadings, offset, float(noise))
    return following, loss, following


def _expectations(block: Block, model: _Model) -> Any:
    """Sums for each feature's regression, the moments of (s, 1), the energy, the cells, and
    twice the negative log likelihood. All are about the model's own mean."""
    k, live, noise = model.loadings.shape[1], model.factor > 0, model.noise
    lifted, prior, total = grams.pairs(model.loadings), grams.packed(noise * np.eye(k)), None
    for tile in tiles(block.x, max(_TILE_CELLS // max(lifted.shape), 128)):
        z = dense(tile) - model.centre
        z *= model.factor
        z -= model.offset
        z[:, ~live] = np.nan
        seen, z = weighed(z, None)
        counts = seen @ np.ones(len(live))
        if not counts.all():
            z, seen = z[counts > 0], seen[counts > 0]
        inverse, volume = grams.inverse_each(seen @ lifted + prior)
        rhs, scores = z @ model.loadings, np.ones((len(z), k + 1))
        scores[:, :k] = grams.times_each(inverse, rhs)
        second = grams.pairs(scores)
        second[:, : lifted.shape[1]] += noise * inverse
        energy, cells = np.vdot(z, z), counts.sum()
        loss = (energy - np.vdot(rhs, scores[:, :k])) / noise + volume
        loss += (cells - k * len(z)) * np.log(noise)
        total = merge(
            total, (seen.T @ second, z.T @ scores, second.sum(axis=0), energy, cells, loss)
        )
    return total


def _spread(block: Block) -> Any:
    """With the number of rows that hold a value."""
    total = None
    for tile in tiles(block.x, max(_TILE_CELLS // block.x.shape[1], 1)):
        x = dense(tile).astype(np.float64)
        # Measured from a value of its own, a constant feature has no spread at all.
        origin = np.nan_to_num(np.fmax.reduce(x, axis=0))
        x, missing = split_gaps(x - origin)
        count = len(x) - missing.sum(axis=0)
        mean = divide(x.sum(axis=0), count)
        squares = (((x - mean) * ~missing) ** 2).sum(axis=0)
        rows = int((~missing.all(axis=1)).sum())
        total = merge(total, (Moments(count, origin + mean, squares), rows))
    return total
