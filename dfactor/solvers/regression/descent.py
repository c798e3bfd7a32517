"""The steps that the regression solvers share."""

from dataclasses import replace

import numpy as np

from dfactor.ops import nnls
from dfactor.ops.arrays import Array, divide
from dfactor.solvers.regression.sums import RegressionFactors

_SWEEPS = 6
_LIFT = 0.01


def descend(grams: Array, rhs: Array, start: Array) -> Array:
    """Coordinate descent on v'Av - 2b'v, v >= 0, for each row b of `rhs` with its own A."""
    used = grams.diagonal(axis1=1, axis2=2) > 0
    return nnls.descend(grams, rhs, start * used, _SWEEPS, shuffled=True)


def multiply(gram: Array, rhs: Array, start: Array) -> Array:
    """The multiplicative step on the same problem, for rows that share A."""
    return np.asarray(start * divide(np.maximum(rhs, 0), start @ gram))


def ratio(rhs: Array, positive: Array, negative: Array) -> Array:
    """What that step multiplies by where A has entries of both signs, given v times each part of A
    (Sha, Saul and Lee, 2002). Without negative entries it is the usual ratio."""
    return divide(
        rhs + np.sqrt(np.maximum(rhs**2 + 4 * positive * negative, 0)), 2 * positive
    ).clip(0)


def lifted(factors: RegressionFactors, norms: Array) -> RegressionFactors:
    """A start for multiplicative steps, under which a zero would stay zero for ever."""
    w, d = factors.w * norms[:, None], factors.d
    sizes = w.mean(axis=0)
    w = w + _LIFT * np.where(sizes > 0, sizes, _LIFT * sizes.mean())
    d = d + _LIFT * divide(sizes @ d, sizes.sum())
    return replace(factors, w=divide(w, norms[:, None]), d=d)
