"""Non-negative principal axes of a covariance S (Asteris, Papailiopoulos and Dimakis, 2014).

Each maximises v'Sv over v >= 0 of unit length, and then S <- (I - vv') S (I - vv'). The problem
is NP-hard. For S = aa' its answer is the positive or the negative part of a, so the candidates
are those parts of vectors near the leading eigenspace, each raised to a local optimum.
"""

import numpy as np

from dfactor.engine import Blocks
from dfactor.ops.arrays import Array, divide
from dfactor.ops.rounding import real_squares
from dfactor.solvers import pca

_DRAWS = 16
_POWERS = 4
_TRIAL_STEPS = 30
_FINALISTS = 4
_MAX_STEPS = 5000
_EPS = float(np.finfo(np.float64).eps)


def non_negative_components(data: Blocks, problem: pca.PCAProblem) -> pca.Components:
    """In one pass."""
    moments, survey = pca.moments_of(data, exact=True, remedy="Select fewer features")
    n, present = survey.rows, int(survey.present.sum())
    problem.check_size(n, present)
    squares = real_squares(moments.diagonal, moments.mean, n, data.dtype)
    scale = problem.scale(squares, n)
    factor = (squares > 0) / scale
    s = moments.scatter * factor * factor[:, None]
    total = float(np.trace(s))
    noise = (np.finfo(data.dtype).eps * factor) ** 2 * (squares + n * moments.mean**2)
    axes, values = _axes(s, problem.count or min(n, present), noise, problem.seed)
    blank = np.where(survey.present, 0, np.nan)
    return pca.Components(n, moments.mean + blank, scale + blank, axes + blank, values, total)


def _axes(s: Array, count: int, noise: Array, seed: int) -> tuple[Array, Array]:
    """The axes as rows, and v'Sv of each; zeros once only the features' rounding is left."""
    rng = np.random.default_rng(seed)
    axes, values = np.zeros((count, len(s))), np.zeros(count)
    noise = noise + 100 * _EPS * s.diagonal()
    for i in range(count):
        if not (s.diagonal() > noise).any():
            break
        v = _best_axis(s / s.diagonal().max(), rng)
        image = s @ v
        if v @ image <= v**2 @ noise:
            break
        axes[i], values[i] = v, v @ image
        half = np.outer(v, image - values[i] / 2 * v)
        s -= half + half.T
    return axes, values


def _best_axis(s: Array, rng: np.random.Generator) -> Array:
    draws = [rng.standard_normal((_DRAWS, len(s)))]
    for _ in range(_POWERS):
        draws.append(_unit(draws[-1] @ s))
    singles = np.argsort(-s.diagonal(), kind="stable")[:_DRAWS, None] == np.arange(len(s))
    near = np.vstack([draws[1], draws[-1]])
    candidates = _ascend(s, _unit(np.vstack([near, -near, singles]).clip(min=0)), _TRIAL_STEPS)
    finalists = _ascend(s, _ranked(s, candidates)[:_FINALISTS], _MAX_STEPS)
    return np.asarray(_ranked(s, finalists)[0])


def _ascend(s: Array, v: Array, steps: int) -> Array:
    """v <- the positive part of Sv, at unit length, which never lowers v'Sv."""
    for _ in range(steps):
        previous, v = v, _unit((v @ s).clip(min=0))
        if np.abs(v - previous).max() < 1e-10:
            break
    return v


def _ranked(s: Array, v: Array) -> Array:
    return v[np.argsort(-((v @ s) * v).sum(axis=1), kind="stable")]


def _unit(v: Array) -> Array:
    return divide(v, np.linalg.norm(v, axis=1, keepdims=True))
