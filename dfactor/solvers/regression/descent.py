"""The steps that the regression solvers share."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import TypeVar

import numpy as np

from dfactor.ops.arrays import Array, divide
from dfactor.ops.jit import kernel
from dfactor.solvers.regression.sums import Factors

T = TypeVar("T")

_SWEEPS = 6
_LIFT = 0.01


def descend(grams: Array, rhs: Array, start: Array) -> Array:
    """Coordinate descent on v'Av - 2b'v, v >= 0, for each row b of `rhs` with its own A."""
    out = np.array(start, np.float64, order="C")
    _descend(np.ascontiguousarray(grams), np.ascontiguousarray(rhs), out, _orders(rhs.shape[1]))
    return out


def multiply(gram: Array, rhs: Array, start: Array) -> Array:
    """The multiplicative step on the same problem, for rows that share A."""
    return np.asarray(start * divide(np.maximum(rhs, 0), start @ gram))


def lifted(factors: Factors, norms: Array) -> Factors:
    """A start for multiplicative steps, under which a zero would stay zero for ever."""
    w, d = factors.w * norms[:, None], factors.d
    sizes = w.mean(axis=0)
    w = w + _LIFT * np.where(sizes > 0, sizes, _LIFT * sizes.mean())
    return Factors(divide(w, norms[:, None]), d + _LIFT * divide(sizes @ d, sizes.sum()))


def extrapolated(
    step: Callable[[T], tuple[T, float, T]], start: T, ahead: Callable[[T, T, float], T]
) -> Iterator[tuple[T, float]]:
    """Steps with momentum, dropped when the loss rises (after Ang and Gillis, 2019).

    `step` returns a model, its loss, and where it would go next. ``ahead(a, b, m)`` is the point
    that lies beyond `a` by `m` times the way from `b`.
    """
    best, lowest, latest = step(start)
    trial, streak = latest, 0
    while True:
        yield best, lowest
        model, loss, following = step(trial)
        if loss <= lowest:
            streak += 1
            trial = ahead(following, latest, streak / (streak + 3))
            best, lowest, latest = model, loss, following
        else:
            latest = latest if streak else ahead(latest, best, -0.5)
            trial, streak = latest, 0


@cache
def _orders(size: int) -> Array:
    # Non-negative inputs are all correlated, and then sweeps in one fixed order are up to `size`
    # times slower than shuffled ones (Lee and Wright, 2019).
    rng = np.random.default_rng(size)
    return np.concatenate([rng.permutation(size) for _ in range(_SWEEPS)])


@kernel
def _descend(grams: Array, rhs: Array, v: Array, order: Array) -> None:
    for j in range(len(v)):
        gram, own, slope = grams[j], v[j], rhs[j].copy()
        for k in range(len(own)):
            if own[k] != 0:
                _subtract(slope, own[k], gram[k])
        for k in order:
            value = max(own[k] + slope[k] / gram[k, k], 0.0) if gram[k, k] > 0 else 0.0
            if value != own[k]:
                _subtract(slope, value - own[k], gram[k])
                own[k] = value


@kernel
def _subtract(total: Array, weight: float, line: Array) -> None:
    for i in range(len(total)):
        total[i] -= weight * line[i]
