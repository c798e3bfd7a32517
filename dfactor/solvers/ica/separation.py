"""From the data to its sources, by any of the algorithms."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, TypeAlias

import numpy as np

from dfactor.engine import Blocks
from dfactor.ops.arrays import Array
from dfactor.ops.spectrum import signs
from dfactor.solvers import pca
from dfactor.solvers.ica.objectives import Negativity, Reconstruction, SourceLikelihood, unit_rows
from dfactor.solvers.ica.optimizers import UnmixingObjective, descend, fixed_point
from dfactor.solvers.ica.signals import Contrast, WhitenedSignals, orthonormal, whitened
from dfactor.solvers.loop import Outcome, Stop, iterate

Algorithm: TypeAlias = Literal[
    "picard", "infomax", "fastica", "deflation", "reconstruction", "non-negative"
]

_MEMORY = 7
# A sample's own error is larger than this, so a finer tolerance would be wasted on it.
_ROUGH = 1e-3


@dataclass(frozen=True)
class ICAProblem:
    components: int | None
    algorithm: Algorithm
    contrast: Contrast
    alpha: float
    tol: float
    max_iter: int
    seed: int


@dataclass(frozen=True)
class Separation:
    """sources = unmixing (x - mean) + source_mean. Features that were left out are NaN."""

    count: int
    mean: Array
    unmixing: Array
    mixing: Array
    source_mean: Array
    variances: Array
    """What each source alone explains."""
    total: float
    iterations: int
    converged: bool


def separate(data: Blocks, problem: ICAProblem) -> Separation:
    data.announce(problem.algorithm, "2, then one of the cached whitened data an iteration")
    principal = _principal(data, problem)
    real = principal.squares > 0
    axes, spreads = principal.axes[real], np.sqrt(principal.squares[real] / principal.count)
    k = problem.components or len(axes)
    if not len(axes):
        raise ValueError("Every feature is constant, so the data's rank is 0 and it has no sources")
    if k > len(axes) and problem.algorithm != "reconstruction":
        raise ValueError(
            f"n_components={problem.components} is more than the data can give: its rank is "
            f"{len(axes)}, with {principal.count} sample(s) and {data.shape[1]} feature(s). "
            "Ask for fewer, or use algorithm='reconstruction'"
        )
    scale = principal.scale[:, None]
    basis, non_negative = axes.T / spreads / scale, problem.algorithm == "non-negative"
    offset = np.nan_to_num(principal.mean) @ np.nan_to_num(basis) * non_negative
    sample, signals = whitened(data, principal.mean, basis, offset, problem.seed)

    # Drawn among the features, because rounding can turn axes of equal variance any way.
    present = np.isfinite(principal.mean)
    noise = np.random.default_rng(problem.seed).standard_normal((k, present.sum()))
    w = orthonormal(noise @ axes.T[present])
    if non_negative:
        w *= np.where(w @ offset < 0, -1, 1)[:, None]
    if fixed := problem.algorithm in ("fastica", "deflation"):
        # Far from a solution FastICA is chaotic, and rounding would choose the optimum it reaches.
        w = _solve(sample or signals, w, replace(problem, algorithm="picard"), _ROUGH).model
        w = unit_rows(w)
        # Deflation passes its errors on to later sources, so chance must not decide their order.
        w = w[np.argsort(-np.nansum((axes.T * spreads @ np.linalg.pinv(w)) ** 2, axis=0))]
    if sample is not None:
        w = _solve(sample, w, problem, max(problem.tol, _ROUGH)).model
        w = w @ sample.correction @ np.linalg.inv(signals.correction)
    quantity = "change" if fixed else "loss"
    outcome = _solve(signals, w, problem, problem.tol, partial(data.report, quantity=quantity))

    # Unit variance with n - 1 degrees of freedom, like the scores of a whitened PCA.
    w = unit_rows(outcome.model) @ signals.correction * np.sqrt(1 - 1 / principal.count)
    mixing = scale * axes.T * spreads @ np.linalg.pinv(w)
    variances = np.nansum(mixing**2, axis=0)
    order = np.argsort(-variances, kind="stable")
    flips = np.ones(k) if non_negative else signs(np.nan_to_num(mixing.T))
    w, mixing = (w * flips[:, None])[order], (mixing * flips)[:, order]
    # Where the features were standardized, the axes hold all of the variance.
    total = (
        principal.total
        if _reduced(data, problem)
        else np.nansum((scale * axes.T) ** 2 @ principal.squares[real])
    )
    return Separation(
        principal.count,
        principal.mean,
        w @ basis.T,
        mixing,
        w @ offset,
        variances[order],
        total / (principal.count - 1),
        len(outcome.losses),
        outcome.converged,
    )


def _principal(data: Blocks, problem: ICAProblem) -> pca.Components:
    if data.shape[0] < 2:
        raise ValueError("ICA needs at least 2 samples to centre, but the data has 1 sample")
    count = problem.components if _reduced(data, problem) else None
    # If no axis is dropped, scaling changes only what rounding can do to features in small units.
    whitening = pca.PCAProblem(count, standardize=count is None, seed=problem.seed)
    return pca.complete(data, whitening, "Ask for fewer components")


def _reduced(data: Blocks, problem: ICAProblem) -> bool:
    return (problem.components or data.shape[1]) < min(data.shape)


def _solve(
    signals: WhitenedSignals,
    w: Array,
    problem: ICAProblem,
    tol: float,
    report: Callable[[float], None] = lambda _: None,
) -> Outcome[Array]:
    def follow(steps: Iterator[tuple[Array, float]]) -> Outcome[Array]:
        return iterate(steps, Stop(0, problem.max_iter), report)

    if problem.algorithm == "fastica":
        return follow(fixed_point(signals, w, problem.contrast, tol, w[:0]))
    if problem.algorithm == "deflation":
        rows, outcomes = w[:0], []
        for start in w:
            outcomes.append(follow(fixed_point(signals, start[None], problem.contrast, tol, rows)))
            rows = np.vstack([rows, outcomes[-1].model])
        longest = max((outcome.losses for outcome in outcomes), key=len)
        return Outcome(rows, longest, all(outcome.converged for outcome in outcomes))
    objective: UnmixingObjective
    if problem.algorithm == "reconstruction":
        objective, w = Reconstruction(signals, problem.alpha), unit_rows(w)
    elif problem.algorithm == "non-negative":
        objective, w = Negativity(signals), orthonormal(w)
    else:
        objective = SourceLikelihood(signals, np.zeros(len(w), bool), problem.algorithm == "picard")
    return follow(descend(objective, w, tol, 0 if problem.algorithm == "infomax" else _MEMORY))
