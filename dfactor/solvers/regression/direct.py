"""The direct form: minimise |Y - X W D|^2 + ridge |diag(norms of X) W D|^2 from the sums alone."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from dfactor.ops import nnls
from dfactor.ops.arrays import Array, divide
from dfactor.solvers.loop import Outcome, Stop, extrapolated, iterate
from dfactor.solvers.regression.descent import descend, lifted, ratio
from dfactor.solvers.regression.sums import RegressionFactors, RegressionSums

_D_SWEEPS = 10


def solve(
    sums: RegressionSums,
    start: RegressionFactors | int,
    ridge: float,
    stop: Stop,
    *,
    seed: int | None = None,
    plain: bool = False,
) -> Outcome[RegressionFactors]:
    """By HALS with momentum, or by `plain` multiplicative updates.

    `start` is a model to go on from, or the number of components of a new one: random if there
    is a `seed`.
    """
    norms, unit = sums.norms, np.sqrt(sums.energy) or 1.0
    scaled = sums.scaled(divide(1.0, norms), 1 / unit)
    scaled = replace(scaled, gram=scaled.gram + ridge * np.diag(norms > 0))
    if isinstance(start, RegressionFactors):
        start = RegressionFactors(start.w * norms[:, None] / unit, start.d)
    elif seed is None:
        start = _extreme_start(scaled, start)
    else:
        start = _random_start(scaled, start, np.random.default_rng(seed))
    if plain:
        steps = _multiplicative(scaled, lifted(start, scaled.norms))
    else:
        steps = extrapolated(partial(_hals, scaled), start.normalized(), _ahead)
    outcome = iterate(steps, replace(stop, noise=1e-12))
    factors = outcome.model.normalized()
    alive = factors.w.max(axis=0) > 0
    factors = RegressionFactors(
        divide(factors.w * unit, norms[:, None]), factors.d * alive[:, None]
    )
    return Outcome(factors, [loss * unit**2 for loss in outcome.losses], outcome.converged)


def update_weights(
    gram: Array, cross: Array, w: Array, d: Array, lost: tuple[Array, Array] | None = None
) -> Array:
    """Improve each column of W in turn, given G, H and D.

    `lost` is the L_j of those targets that have gaps, and their columns of D.
    """
    w, m, target = w.T.copy(), d @ d.T, d @ cross.T
    for k in range(len(w)):
        if not m[k, k]:
            w[k] = 0
            continue
        w[k], start = 0, w[k].copy()
        target_gram, rhs = gram, (target[k] - m[k] @ w @ gram) / m[k, k]
        if lost is not None:
            grams, columns = lost
            target_gram = gram - np.tensordot(columns[k] ** 2 / m[k, k], grams, 1)
            others = (columns * (columns[k] / m[k, k])).T @ w
            rhs += others.ravel() @ grams.reshape(-1, len(gram))
        w[k] = descend(target_gram[None], rhs[None], start[None])[0]
    return w.T


def _hals(
    sums: RegressionSums, trial: RegressionFactors
) -> tuple[RegressionFactors, float, RegressionFactors]:
    gappy = sums.gappy
    lost = None if sums.lost is None else (sums.lost, trial.d[:, gappy])
    w = update_weights(sums.gram, sums.cross, trial.w, trial.d, lost)
    gram, rhs = w.T @ sums.gram @ w, sums.cross.T @ w
    d = nnls.sweep(gram, rhs, trial.d.T, _D_SWEEPS)
    loss = sums.energy
    if sums.lost is not None:
        grams = w.T @ sums.lost @ w
        d[gappy] = solved = descend(gram - grams, rhs[gappy], trial.d.T[gappy])
        loss -= np.einsum("jk,jkl,jl->", solved, grams, solved)
    loss += np.vdot(gram, d.T @ d) - 2 * np.vdot(rhs, d)
    improved = RegressionFactors(w, d.T).normalized()
    return improved, max(float(loss), 0.0), _revived(sums, improved)


def _revived(sums: RegressionSums, factors: RegressionFactors) -> RegressionFactors:
    """Point each row of D that has died at what one input still leaves unexplained."""
    dead = np.flatnonzero(~factors.d.any(axis=1))
    if not len(dead):
        return factors
    left = np.maximum(sums.cross - sums.fitted_cross(factors), 0)
    d = factors.d.copy()
    d[dead] = left[np.argsort(-np.einsum("ij,ij->i", left, left), kind="stable")[: len(dead)]]
    return RegressionFactors(factors.w, d).normalized()


def _ahead(new: RegressionFactors, old: RegressionFactors, momentum: float) -> RegressionFactors:
    w, d = (np.maximum(a + momentum * (a - b), 0) for a, b in ((new.w, old.w), (new.d, old.d)))
    return RegressionFactors(w, d)


def _multiplicative(
    sums: RegressionSums, factors: RegressionFactors
) -> Iterator[tuple[RegressionFactors, float]]:
    parts = sums.by_sign()
    while True:
        w, d = factors.w, factors.d
        w = w * ratio(sums.cross @ d.T, *(part.fitted_cross(factors) @ d.T for part in parts))
        d = d * ratio(
            w.T @ sums.cross, *(w.T @ part.fitted_cross(RegressionFactors(w, d)) for part in parts)
        )
        factors = RegressionFactors(w, d)
        yield factors, sums.squared_error(factors)


def _extreme_start(sums: RegressionSums, components: int) -> RegressionFactors:
    """A component for each of the inputs whose rows of H are least like mixtures of the others.

    This is the successive projection algorithm (Araujo et al., 2001), on the rows' Gram matrix.
    """
    rows = np.maximum(sums.cross, 0)
    shrink = divide(1.0, rows.sum(axis=1))
    left, chosen = rows @ rows.T * np.outer(shrink, shrink), list[int]()
    # Of rows that are alike, the largest: or rounding would choose.
    preference = 1e-9 * left.max() * divide(rows.sum(axis=1), rows.sum())
    for _ in range(components):
        lengths = np.diag(left).copy()
        lengths[chosen] = -np.inf
        chosen.append(at := int((lengths + preference).argmax()))
        left -= np.outer(left[at], divide(left[at], max(lengths[at], 0)))
    w = np.zeros((len(rows), components))
    w[chosen, range(components)] = 1 / components
    return RegressionFactors(w, rows[chosen])


def _random_start(
    sums: RegressionSums, components: int, rng: np.random.Generator
) -> RegressionFactors:
    # The fourth power makes the columns of X W unlike each other.
    w = rng.random((len(sums.gram), components)) ** 4 * (sums.norms > 0)[:, None]
    d = rng.random((components, len(sums.counts))) * np.maximum(sums.cross, 0).sum(axis=0)
    return RegressionFactors(
        w, d * divide(abs(np.vdot(w.T @ sums.cross, d)), np.vdot(w.T @ sums.gram @ w, d @ d.T))
    )
