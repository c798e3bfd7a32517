"""FastICA (Hyvarinen, 1999): w <- E[z g(w'z)] - E[g'(w'z)] w, then orthonormalise."""

from collections.abc import Iterator

import numpy as np

from dfactor.ops.arrays import Array
from dfactor.ops.contrasts import Contrast
from dfactor.solvers.ica.signals import Signals, orthonormal


def fixed_point(
    signals: Signals, w: Array, contrast: Contrast, tol: float, found: Array
) -> Iterator[tuple[Array, float]]:
    """Rows orthogonal to each other and to `found`, and how far the worst of them just turned.

    A step that undoes the last one shows a cycle, which shorter steps break.
    """
    w = orthonormal(w - w @ found.T @ found)
    stride, last = 1.0, np.zeros_like(w)
    while True:
        means = signals.means(w, contrast)
        new = means.cross - means.slope[:, None] * w
        # Makes each row lean towards its old self, so that a part of the step makes sense.
        new *= np.where((new * w).sum(axis=1) < 0, -1, 1)[:, None]
        step = orthonormal(new - new @ found.T @ found) - w
        turn = float(np.linalg.norm(step, axis=1).max())
        if np.vdot(step, last) < -0.9 * np.vdot(last, last):
            stride = max(stride / 2, 1 / 16)
        else:
            stride = min(stride * 1.1, 1)
        w, last = orthonormal(w + stride * step), step
        yield w, turn
        if turn < tol:
            return
