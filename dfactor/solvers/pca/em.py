"""PCA of the observed cells alone: probabilistic PCA by EM (Tipping and Bishop, 1999).

    z = offset + W s + noise,    s ~ N(0, I)

`posterior` finds each sample's s, and `regression` each feature's row of [W, offset]. A pass does
the one for the rows of its blocks, and the driver the other. Rows without a gap share one system,
and a row with gaps takes what they would have added from it: so few gaps cost little.

The mean and covariance of s are estimated too and folded back into the model, which makes EM
converge far sooner (Liu, Rubin and Wu, 1998). EM turns the axes as slowly as power iteration, so
it starts from the PCA of the data with means in its gaps, and its steps have momentum.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Protocol, TypeVar

import numpy as np

from dfactor.ops import grams
from dfactor.ops.arrays import Array, divide
from dfactor.ops.spectrum import graded_eigen, orthonormal_in_order
from dfactor.solvers.pca.problem import Components, PCAProblem

_ROUGH_TOL = 0.01
_MOST_PASSES = 300
_LEAST_NOISE = 1e-13
# A matrix that is found by subtraction holds rounding where it should be zero.
_DAMPING = 1e-14
# EM closes the remaining distance slowly, so its last step must be well under `tol`.
_STEP = 0.05


@dataclass(frozen=True)
class Totals:
    """Of the observed cells, centred and scaled. Only `live` features have any variance."""

    samples: int
    features: int
    live: int
    cells: float
    squares: float
    logs: float
    """The sum of the logarithms of the live features' squares."""

    @property
    def typical(self) -> float:
        """A feature's variance, which one in much larger units does not decide."""
        return float(np.exp(self.logs / self.live) * self.live / self.cells)

    @property
    def least_noise(self) -> float:
        return _LEAST_NOISE * self.typical

    def noise(self, residual: float) -> float:
        return max(residual / self.cells, self.least_noise)

    def first_noise(self, squares: Array) -> float:
        """From the start's sums of squares. With no noise at all, EM could not move."""
        left = (self.squares - squares.sum()) / max(self.live - len(squares), 1)
        share = min(1 - self.cells / self.samples / self.live, _ROUGH_TOL)
        return float(
            max(min(left, squares[-1]) / self.samples, share * self.typical, self.least_noise)
        )


@dataclass(frozen=True)
class Posterior:
    """Of (s, 1), for some samples."""

    means: Array
    spread: Array
    """The sum of their covariances."""
    holed: Array
    """Which samples have gaps."""
    covariances: Array
    """Of those, packed."""

    @property
    def moments(self) -> Array:
        return np.asarray(self.means.T @ self.means + self.spread)

    @property
    def holed_moments(self) -> Array:
        return np.asarray(grams.pairs(self.means[self.holed]) + self.covariances)


class EMIterate(Protocol):
    @property
    def variances(self) -> Array: ...

    @property
    def noise(self) -> float: ...


T = TypeVar("T", bound=EMIterate)


def start_problem(problem: PCAProblem, share: float) -> PCAProblem:
    """The PCA to start from. It need not be more accurate than that `share` of gaps leaves it."""
    components = None if problem.components == "mle" else problem.components
    return replace(problem, components=components, tol=max(problem.tol, min(share, _ROUGH_TOL)))


def posterior(
    gram: Array, cross: Array, holed: Array, lost: Array, noise: float
) -> tuple[Posterior, float]:
    """From the Gram matrix of [W, offset], the samples' products with it, and what the `holed`
    ones lack of the former. Also their part of `loss`."""
    n, k = len(cross), len(gram) - 1
    size = grams.packed_size(k)
    common = gram[:k, :k] + np.diag(noise + _DAMPING * gram.diagonal()[:k])
    rhs = cross[:, :k] - gram[k, :k]
    rhs[holed] += lost[:, size:-1]
    inverse = np.linalg.inv(common)
    inverses, volume = grams.inverse_each(grams.packed(common) - lost[:, :size])
    means = np.ones((n, k + 1))
    means[:, :k] = rhs @ inverse
    means[holed, :k] = grams.times_each(inverses, rhs[holed])
    covariances = np.pad(noise * inverses, ((0, 0), (0, k + 1)))
    whole = n - len(holed)
    spread = grams.unpacked(covariances.sum(axis=0)) + np.pad(whole * noise * inverse, (0, 1))
    offsets = whole * gram[k, k] + (gram[k, k] - lost[:, -1]).sum() - 2 * cross[:, k].sum()
    part = (offsets - np.vdot(rhs, means[:, :k])) / noise + volume
    return Posterior(means, spread, holed, covariances), part + whole * np.linalg.slogdet(common)[1]


def loss(parts: float, noise: float, k: int, totals: Totals) -> float:
    """Twice the negative log likelihood, from the sum of the parts that `posterior` gave."""
    logs = (totals.cells - k * totals.samples) * np.log(noise)
    return float(parts + totals.squares / noise + logs)


def regression(moments: Array, cross: Array, holed: Array, lost: Array, center: bool) -> Array:
    """[W, offset] for some features, from the moments of (s, 1), the features' products with its
    means, and what the `holed` ones lack of the former."""
    size = len(moments) - (not center)
    common = (moments + _DAMPING * np.diag(moments.diagonal()))[:size, :size]
    solved = np.zeros(cross.shape)
    solved[:, :size] = cross[:, :size] @ np.linalg.inv(common)
    inverses = grams.inverse_each(grams.packed(common) - lost[:, : grams.packed_size(size)])[0]
    solved[holed, :size] = grams.times_each(inverses, cross[holed, :size])
    return solved


def residual(squares: Array, solved: Array, cross: Array) -> float:
    """What `regression` leaves of the features' `squares`, beyond the rounding of each."""
    return float(np.maximum(squares * (1 - _DAMPING) ** 4 - np.vecdot(solved, cross), 0).sum())


def folding(moments: Array, center: bool) -> Array:
    """The matrix F for which (s, 1) = F (t, 1), where t has the mean 0 and the covariance I."""
    k, moments = len(moments) - 1, moments / moments[-1, -1]
    fold = np.eye(k + 1)
    fold[:k, k] = shift = moments[k, :k] * center
    fold[:k, :k] = np.linalg.cholesky(moments[:k, :k] - np.outer(shift, shift))
    return fold


def variances_of(gram: Array, noise: float) -> Array:
    """From the Gram matrix of [W, offset]."""
    return np.asarray(graded_eigen(gram[:-1, :-1])[0] + noise)


def converge(
    steps: Iterator[tuple[T, float]],
    before: Array,
    problem: PCAProblem,
    totals: Totals,
    report: Callable[[float, str], None],
) -> tuple[T, bool]:
    """Until the variances that will be kept, and the noise, have settled. `before` are the
    start's variances and then its noise."""
    best, failures = None, 0
    for model, _ in islice(steps, _MOST_PASSES):
        failures = failures + 1 if model is best else 0
        if failures > 1:  # The step had no momentum, so only rounding can have raised the loss.
            return model, True
        if failures:
            continue
        best, now = model, np.append(model.variances, model.noise)
        changes = np.abs(now - before) / np.maximum(before, 100 * totals.least_noise)
        if len(model.variances) >= min(totals.live, totals.samples - problem.center):
            changes[-1] = 0  # No variance is left for the noise, which any value then fits.
        report(change := float(changes.max()), "change")
        if change < _STEP * problem.tol:
            return model, True
        before = now
    return model, False


def components(
    problem: PCAProblem, totals: Totals, table: Array, noise: float, eps: float, converged: bool
) -> Components:
    """`table` has each feature's mean, scale and row of W, or NaN for one that was left out."""
    n, loadings = totals.samples, np.nan_to_num(table[:, 2:])
    variances, turn = graded_eigen(loadings.T @ loadings)
    variances += noise
    total = float(variances.sum() + (totals.live - len(variances)) * noise)
    axes = turn @ loadings.T
    factor = problem.factor(np.nan_to_num(table[:, 1]))
    levels = divide(axes**2 @ (np.nan_to_num(table[:, 0]) * factor) ** 2, np.vecdot(axes, axes))
    null = variances < np.maximum(100 * totals.least_noise, eps**2 * levels)
    variances[null], axes[null] = 0, 0
    size = problem.count or min(n, totals.features)
    kept = problem.keep(np.pad(variances, (0, size - len(variances))), total, n)
    spare = max(kept - len(axes), 0)
    axes = np.pad(orthonormal_in_order(axes[:kept]), ((0, spare), (0, 0)))
    axes[:, np.isnan(table[:, 0])] = np.nan
    squares = np.pad(variances[:kept], (0, spare)) * n
    return Components(n, table[:, 0], table[:, 1], axes, squares, total * n, converged, True)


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
    system += 1e-10 * np.eye(len(variances))
    return divide(np.linalg.solve(system, (seen * spread)[:, :, None])[:, :, 0], spread)
