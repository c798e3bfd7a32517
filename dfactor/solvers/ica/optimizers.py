"""Two ways to improve an unmixing matrix: L-BFGS with a backtracking line search, and FastICA.

FastICA (Hyvarinen, 1999) takes w <- E[z g(w'z)] - E[g'(w'z)] w, then orthonormalises.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np

from dfactor.ops.arrays import Array
from dfactor.solvers.ica.signals import Contrast, WhitenedSignals, orthonormal

_TRIES = 10
_LONGEST = 1.0
_ROUNDING = 30

CurvaturePair: TypeAlias = tuple[Array, Array, float]
"""A step, the change of the gradient along it, and their product."""


@dataclass(frozen=True)
class UnmixingPoint:
    w: Array
    loss: float
    gradient: Array
    solve: Callable[[Array], Array] | None = None
    """Applies the inverse of an approximate Hessian, if one is known."""


class UnmixingObjective(Protocol):
    signals: WhitenedSignals

    def at(self, w: Array, /) -> UnmixingPoint: ...

    def move(self, w: Array, step: Array, /) -> Array: ...

    def settle(self, point: UnmixingPoint, /) -> UnmixingPoint:
        """`point`, or the same place under another loss that should be used from here on."""


def descend(
    objective: UnmixingObjective, w: Array, tol: float, memory: int
) -> Iterator[tuple[Array, float]]:
    """Each iterate and its loss, until no entry of the gradient or the next step reaches `tol`.

    With no memory, this is gradient descent with Barzilai and Borwein's step.
    """
    point, stride = objective.settle(objective.at(w)), 1.0
    pairs: deque[CurvaturePair] = deque(maxlen=memory)
    yield point.w, point.loss
    while True:
        step = -_inverse_hessian(point, pairs, stride)
        if max(np.abs(point.gradient).max(), np.abs(step).max()) < tol:
            return
        step_taken = _search(objective, point, step / max(np.abs(step).max() / _LONGEST, 1))
        if step_taken is None:
            if not pairs and tol:  # Even the gradient leads nowhere: rounding is all that is left.
                return
            pairs.clear()
        else:
            step, reached = step_taken
            change, point = reached.gradient - point.gradient, objective.settle(reached)
            if point is not reached:
                pairs.clear()
            elif (curvature := float(np.vdot(step, change))) > 0:
                pairs.append((step, change, curvature))
                stride = float(curvature / np.vdot(change, change))
            else:
                stride *= 2
        yield point.w, point.loss


def _inverse_hessian(point: UnmixingPoint, pairs: deque[CurvaturePair], stride: float) -> Array:
    """Times the gradient, by the two-loop recursion (Nocedal, 1980)."""
    q, shares = point.gradient, []
    for step, change, curvature in reversed(pairs):
        shares.append(np.vdot(step, q) / curvature)
        q = q - shares[-1] * change
    q = point.solve(q) if point.solve else stride * q
    for (step, change, curvature), share in zip(pairs, reversed(shares), strict=True):
        q = q + (share - np.vdot(change, q) / curvature) * step
    return q


def _search(
    objective: UnmixingObjective, point: UnmixingPoint, step: Array
) -> tuple[Array, UnmixingPoint] | None:
    noise = _ROUNDING * objective.signals.eps * abs(point.loss)
    for _ in range(_TRIES):
        trial = objective.at(objective.move(point.w, step))
        rise = trial.loss - point.loss
        if abs(rise) <= noise:  # The slopes at both ends tell the change better than the loss.
            rise = float(np.vdot(point.gradient + trial.gradient, step)) / 2
        if rise < 0:
            return step, trial
        step = step / 2
    return None


def fixed_point(
    signals: WhitenedSignals, w: Array, contrast: Contrast, tol: float, earlier: Array
) -> Iterator[tuple[Array, float]]:
    """Rows orthogonal to each other and to `earlier`, and how far the worst of them just turned.

    A step that undoes the last one shows a cycle, which shorter steps break.
    """
    w = orthonormal(w - w @ earlier.T @ earlier)
    stride, last = 1.0, np.zeros_like(w)
    while True:
        means = signals.means(w, contrast)
        new = means.cross - means.slope[:, None] * w
        # Makes each row lean towards its old self, so that a part of the step makes sense.
        new *= np.where((new * w).sum(axis=1) < 0, -1, 1)[:, None]
        step = orthonormal(new - new @ earlier.T @ earlier) - w
        turn = float(np.linalg.norm(step, axis=1).max())
        if np.vdot(step, last) < -0.9 * np.vdot(last, last):
            stride = max(stride / 2, 1 / 16)
        else:
            stride = min(stride * 1.1, 1)
        w, last = orthonormal(w + stride * step), step
        yield w, turn
        if turn < tol:
            return
