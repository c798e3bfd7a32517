"""The published objective: beta |X W - C|^2 + |Y - C D|^2 + alpha |C|^2 + gamma |D|^2.

An iteration is one pass. The factor along the long axis of Y is updated block by block, and the
others from the sums that come back. A gap is filled with its cell of C D, which bounds the loss
from above. With gamma = 0 the loss has no minimum unless the scale is fixed, so D gets unit rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dfactor.engine import Block
from dfactor.engine.partition import merge
from dfactor.ops import nnls
from dfactor.ops.arrays import Array, divide
from dfactor.solvers.regression.descent import descend, multiply
from dfactor.solvers.regression.pair import Pair, Patch, PerTarget, View
from dfactor.solvers.regression.sums import RegressionFactors

_SWEEPS = 10


@dataclass(frozen=True)
class Joint:
    alpha: float
    beta: float
    gamma: float
    multiplicative: bool = False

    def improve(self, gram: Array, rhs: Array, start: Array) -> Array:
        if self.multiplicative:
            return multiply(gram, rhs, start)
        return nnls.sweep(gram, rhs, start, _SWEEPS)

    def gram_for_c(self, d: Array) -> Array:
        return np.asarray(d @ d.T + (self.alpha + self.beta) * np.eye(len(d)))

    def gram_for_d(self, gram: Array, w: Array, xc: Array, cc: Array) -> Array:
        # Holding a row of D to unit length is the same as charging its length for what a longer
        # column of C would cost.
        ridge = self.gamma or self.costs(gram, w, xc, cc)
        return np.asarray(cc + ridge * np.eye(len(cc)))

    def improve_w(self, gram: Array, xc: Array, w: Array) -> Array:
        if self.multiplicative:
            return multiply(gram, xc.T, w.T).T
        columns = [descend(gram[None], xc.T[[k]], w.T[[k]])[0] for k in range(w.shape[1])]
        return np.column_stack(columns)

    def costs(self, gram: Array, w: Array, xc: Array, cc: Array) -> Array:
        """beta |X w - c|^2 + alpha |c|^2, for each component."""
        misfit = np.einsum("ik,ik->k", w, gram @ w - 2 * xc) + np.diag(cc)
        return np.asarray(self.beta * np.maximum(misfit, 0) + self.alpha * np.diag(cc))

    def balance(self, costs: Array, squares: Array) -> Array:
        """The best s for (s C, s W, D / s), given the `costs` and the squared lengths of D."""
        if not self.gamma:
            return np.asarray(np.sqrt(squares))
        return np.where(costs * squares > 0, divide(self.gamma * squares, costs) ** 0.25, 1.0)


def descent(
    pair: Pair, gram: Array, joint: Joint, start: RegressionFactors
) -> Iterator[tuple[RegressionFactors, float]]:
    """From C = X W, the model and its loss after each iteration."""
    if pair.view.x is None:
        return _by_time(pair, gram, joint, start)
    return _by_target(pair, pair.view.inputs(pair.view.used(pair.view.x)), gram, joint, start)


def _by_time(
    pair: Pair, gram: Array, joint: Joint, factors: RegressionFactors
) -> Iterator[tuple[RegressionFactors, float]]:
    state, scale = None, np.ones(len(factors.d))
    while True:
        state, (cc, yc, xc, energy, by_y, by_c, n) = pair.blocks.update(
            "scores", _improve_c, state, pair.view, joint, factors, scale
        )
        d = joint.improve(joint.gram_for_d(gram, factors.w, xc, cc), yc, factors.d.T).T
        offset = None if factors.offset is None else factors.offset + (by_y - by_c @ d) / n
        factors, scale, loss = _finish(
            joint, gram, RegressionFactors(factors.w, d, None, offset), xc, cc
        )
        yield factors, max(loss + energy - 2 * float(np.vdot(yc.T, d)), 0.0)


def _by_target(
    pair: Pair, x: Array, gram: Array, joint: Joint, factors: RegressionFactors
) -> Iterator[tuple[RegressionFactors, float]]:
    c = x @ factors.w
    _, _, yd, _ = pair.reduce("components", _improve_d, joint, None, c, factors)
    while True:
        c = joint.improve(joint.gram_for_c(factors.d), yd + joint.beta * x @ factors.w, c)
        xc, cc = x.T @ c, c.T @ c
        target_gram = joint.gram_for_d(gram, factors.w, xc, cc)
        d, offset, yd, energy = pair.reduce(
            "components", _improve_d, joint, target_gram, c, factors
        )
        factors = RegressionFactors(factors.w, d.joined(), None, offset and offset.joined())
        factors, scale, loss = _finish(joint, gram, factors, xc, cc)
        yield factors, max(loss + energy - 2 * float(np.vdot(yd, c)), 0.0)
        c, yd = c * scale, divide(yd, scale)


def _finish(
    joint: Joint, gram: Array, factors: RegressionFactors, xc: Array, cc: Array
) -> tuple[RegressionFactors, Array, float]:
    """Update W and rescale. Returns the model, the scale, and the terms of the loss without Y."""
    w, d = joint.improve_w(gram, xc, factors.w), factors.d
    costs, dd = joint.costs(gram, w, xc, cc), d @ d.T
    as_published = joint.multiplicative and joint.gamma
    scale = np.ones(len(d)) if as_published else joint.balance(costs, np.diag(dd))
    penalty = costs @ scale**2 + joint.gamma * divide(np.diag(dd), scale**2).sum()
    return replace(factors, w=w).rescaled(scale), scale, float(penalty + np.vdot(cc, dd))


def _improve_c(
    block: Block,
    state: Array | None,
    view: View,
    joint: Joint,
    factors: RegressionFactors,
    scale: Array,
) -> tuple[Array, Any]:
    w, d = factors.w, factors.d
    gram, rows, at, total = joint.gram_for_c(d), [np.zeros((0, len(d)))], 0, None
    for tile in view.tiles(block):
        prior = tile.x @ w
        c = prior if state is None else state[at : at + len(prior)] * scale
        y, energy = _filled(tile, c, factors)
        c = joint.improve(gram, y @ d.T + joint.beta * prior, c)
        total = merge(total, (c.T @ c, y.T @ c, tile.x.T @ c, energy, y.sum(0), c.sum(0), len(c)))
        rows.append(c)
        at += len(c)
    return np.concatenate(rows), total


def _improve_d(
    tile: Patch, joint: Joint, gram: Array | None, c: Array, factors: RegressionFactors
) -> tuple[PerTarget, PerTarget | None, Array, float]:
    d, offset = factors.d[:, tile.targets], None
    y, energy = _filled(tile, c, factors)
    if gram is not None:
        d = joint.improve(gram, y.T @ c, d.T).T
        if factors.offset is not None:
            step = y.mean(axis=0) - c.mean(axis=0) @ d
            y, offset = y - step, tile.per_target(factors.offset[tile.targets] + step)
            energy = float(np.einsum("ij,ij->", y, y))
    return tile.per_target(d), offset, y @ d.T, energy


def _filled(tile: Patch, c: Array, factors: RegressionFactors) -> tuple[Array, float]:
    """The targets less their intercepts, and their sum of squares."""
    y = tile.y if factors.offset is None else tile.y - factors.offset[tile.targets]
    if np.isnan(energy := np.einsum("ij,ij->", y, y)):
        y = np.where(np.isnan(y), c @ factors.d[:, tile.targets], y)
        energy = np.einsum("ij,ij->", y, y)
    return y, float(energy)
