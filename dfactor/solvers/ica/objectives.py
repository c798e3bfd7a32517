"""The losses that ICA minimises by descent. The data z is white, and the sources are y = W z."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
from scipy.linalg import expm

from dfactor.ops.arrays import Array
from dfactor.solvers.ica.optimizers import UnmixingPoint
from dfactor.solvers.ica.signals import ContrastSums, WhitenedSignals

_LEAST_CURVATURE = 0.01
_SWITCHES = 10


@dataclass
class SourceLikelihood:
    """Extended Infomax: -log |det W| + sum of E G(y), with the gradient relative to W.

    G is log cosh y for a peaked (super-Gaussian) source and y^2 / 2 - log cosh y for a flat one.
    With `preconditioned`, this is Picard (Ablin, Cardoso and Gramfort, 2018).
    """

    signals: WhitenedSignals
    flat: Array
    preconditioned: bool
    _switches: Array | int = field(default=0, init=False)
    _means: ContrastSums = field(init=False)

    def at(self, w: Array) -> UnmixingPoint:
        self._means = self.signals.means(w, "logcosh")
        return self._point(w)

    def move(self, w: Array, step: Array) -> Array:
        return np.asarray(w + step @ w)

    def settle(self, point: UnmixingPoint) -> UnmixingPoint:
        """Give each source the density under which it is stable (Lee, Girolami and Sejnowski,
        1999). A nearly Gaussian one could switch for ever, so it may do so only a few times."""
        w, means = point.w, self._means
        peakedness = means.slope * (w * w).sum(axis=1) - (means.cross * w).sum(axis=1)
        switch = ((peakedness < 0) != self.flat) & (self._switches < _SWITCHES)
        if not switch.any():
            return point
        self.flat, self._switches = self.flat ^ switch, self._switches + switch
        return self._point(w)

    def _point(self, w: Array) -> UnmixingPoint:
        means, flat, sign = self._means, self.flat, np.where(self.flat, -1, 1)
        covariance = w @ w.T
        variance = covariance.diagonal()
        loss = sign @ means.value + flat @ variance / 2 - np.linalg.slogdet(w)[1]
        moment = sign[:, None] * (means.cross @ w.T) + flat[:, None] * covariance
        curvature = np.outer(sign * means.slope + flat, variance)
        # 1 + E[G''(y) y^2], for which these are typical: it only sets the sources' scale.
        np.fill_diagonal(curvature, np.where(flat, 2.7, 1.25))
        solve = partial(_solve_pairs, curvature) if self.preconditioned else None
        return UnmixingPoint(w, float(loss), moment - np.eye(len(w)), solve)


def _solve_pairs(curvature: Array, gradient: Array) -> Array:
    """Were the sources independent, the Hessian would be a block [[h_ij, 1], [1, h_ji]] for each
    pair. Each is made positive definite, and solved."""
    smaller = (curvature + curvature.T - np.hypot(curvature - curvature.T, 2)) / 2
    h = curvature + np.maximum(_LEAST_CURVATURE - smaller, 0)
    step: Array = (h.T * gradient - gradient.T) / (h * h.T - 1)
    np.fill_diagonal(step, gradient.diagonal() / curvature.diagonal())
    return step


@dataclass
class Reconstruction:
    """alpha E|c W'W z - z|^2 + sum of E log cosh(W z) (Le et al., 2011), over unit rows.

    With longer and shorter rows allowed, the extra sources would shrink to nothing.
    c = dimensions / sources lets unit rows reconstruct exactly.
    """

    signals: WhitenedSignals
    alpha: float

    def at(self, w: Array) -> UnmixingPoint:
        means, (k, d) = self.signals.means(w, "logcosh"), w.shape
        misfit = d / k * w.T @ w - np.eye(d)
        gradient = 4 * self.alpha * d / k * w @ misfit + means.cross
        gradient -= (gradient * w).sum(axis=1, keepdims=True) * w
        return UnmixingPoint(w, float(self.alpha * (misfit**2).sum() + means.value.sum()), gradient)

    def move(self, w: Array, step: Array) -> Array:
        return unit_rows(w + step)

    def settle(self, point: UnmixingPoint) -> UnmixingPoint:
        return point


@dataclass
class Negativity:
    """E|min(W z, 0)|^2 / 2 over rotations W, where z is white but not centred (Plumbley, 2003)."""

    signals: WhitenedSignals

    def at(self, w: Array) -> UnmixingPoint:
        means = self.signals.means(w, "negative")
        moment = means.cross @ w.T
        return UnmixingPoint(w, float(means.value.sum()), (moment - moment.T) / 2)

    def move(self, w: Array, step: Array) -> Array:
        return np.asarray(expm(step) @ w)

    def settle(self, point: UnmixingPoint) -> UnmixingPoint:
        return point


def unit_rows(w: Array) -> Array:
    return np.asarray(w / np.linalg.norm(w, axis=1, keepdims=True))
