"""The losses. Each is the Bregman divergence of a target t from a prediction y.

d(t | y) = phi(t) - phi(y) - phi'(y) (t - y),    with the slope  phi''(y) (y - t)  in y
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from dfactor.ops.arrays import Array

_TINY = float(np.finfo(np.float64).tiny)
_MARGIN = 1e-3


class Divergence(Protocol):
    """What the solvers ask of a loss. A new one is a class like `Logistic`, listed in `_NAMED`."""

    ceiling: ClassVar[float] = np.inf
    """What every prediction must stay below."""

    @property
    def degree(self) -> float:
        """d(c t | c y) = c^degree d(t | y); 0 too for a loss that has no such power."""
        return 0.0

    @property
    def is_quadratic(self) -> bool:
        """Whether least squares minimises it."""
        return self == SQUARED

    @property
    def skips_zeros(self) -> bool:
        """Whether it is Kullback-Leibler, under which all the zeros can be summed at once."""
        return self == KULLBACK_LEIBLER

    @property
    def is_bounded(self) -> bool:
        return self.ceiling < np.inf

    @property
    @abstractmethod
    def convex(self) -> bool:
        """In y."""

    @property
    @abstractmethod
    def domain(self) -> str:
        """Which targets it takes, as the start of an error message."""

    @abstractmethod
    def outside(self, t: Array) -> Array:
        """Which targets it cannot take."""

    @abstractmethod
    def clip(self, t: Array, typical: float) -> Array:
        """The nearest targets for which the loss is bounded below."""

    @abstractmethod
    def loss(self, t: Array, y: Array) -> Array: ...

    @abstractmethod
    def curvature(self, y: Any) -> Any:
        """phi''(y)"""

    @abstractmethod
    def convexity(self, t: Array, y: Array) -> Array:
        """The loss's second derivative in y where that cannot be negative, else its expectation."""

    @abstractmethod
    def exponent(self, penalised: bool = False) -> float:
        """The power of the multiplicative ratio that cannot raise the loss. 1/2 or less is
        usual; `Beta.exponent` shows how to derive one."""


@dataclass(frozen=True)
class Beta(Divergence):
    """phi'' = y^(beta - 2) (Fevotte and Idier, 2011)."""

    beta: float

    @property
    def degree(self) -> float:
        return self.beta

    @property
    def domain(self) -> str:
        name = {0.0: "Itakura-Saito", 1.0: "Kullback-Leibler", 2.0: "squared"}.get(self.beta)
        bound = "above 0" if self.beta <= 0 else "of 0 or more"
        return f"The {name or f'beta={self.beta:g}'} loss needs values {bound}"

    def outside(self, t: Array) -> Array:
        return t <= 0 if self.beta <= 0 else t < 0

    def clip(self, t: Array, typical: float) -> Array:
        return t if self.beta == 2 else np.maximum(t, _MARGIN * typical * (self.beta <= 0))

    def loss(self, t: Array, y: Array) -> Array:
        beta = self.beta
        if beta == 2:
            return np.asarray((t - y) ** 2 / 2)
        if beta == 1:
            losses = _relative_entropy(t, y)
            losses -= t
            losses += y
            return losses
        if beta == 0:
            ratio: Array = t / y
            ratio -= np.log(ratio)
            ratio -= 1
            return ratio
        mixed = y ** (beta - 1) * ((beta - 1) * y - beta * t)
        return np.asarray((t**beta + mixed) / (beta * (beta - 1)))

    def curvature(self, y: Any) -> Any:
        if self.beta in (0, 1):  # A division is several times quicker than a power.
            return 1 / y if self.beta else 1 / (y * y)
        return y ** (self.beta - 2)

    def convexity(self, t: Array, y: Array) -> Array:
        if self.beta == 1:
            return np.asarray(t / (y * y))
        curvature: Array = self.curvature(y)
        return curvature * (self.beta - 1 + (2 - self.beta) * t / y) if self.convex else curvature

    @property
    def convex(self) -> bool:
        return 1 <= self.beta <= 2

    def exponent(self, penalised: bool = False) -> float:
        """One over the span of the powers of y in the loss; a penalty brings the power 2."""
        return 1 / (max(self.beta, 2 if penalised else 1) - min(self.beta - 1, 1))


@dataclass(frozen=True)
class Logistic(Divergence):
    """phi'' = 1 / (y (1 - y)): the prediction is itself the probability."""

    ceiling = 1.0
    convex = True
    domain = "The logistic loss needs values from 0 to 1"

    def outside(self, t: Array) -> Array:
        return (t < 0) | (t > 1)

    def clip(self, t: Array, typical: float) -> Array:
        return np.clip(t, 0, 1)

    def loss(self, t: Array, y: Array) -> Array:
        inside = _relative_entropy(t, y) + _relative_entropy(1 - t, _complement(y))
        return np.where(y < 1, inside, np.inf)

    def curvature(self, y: Any) -> Any:
        return 1 / (y * _complement(y))

    def convexity(self, t: Array, y: Array) -> Array:
        return np.asarray(t / y**2 + (1 - t) / _complement(y) ** 2)

    def exponent(self, penalised: bool = False) -> float:
        """No power is safe, so a solver must backtrack from this one."""
        return 1.0


SQUARED, KULLBACK_LEIBLER = Beta(2.0), Beta(1.0)
_NAMED: dict[str, Divergence] = {
    "frobenius": SQUARED,
    "kullback-leibler": KULLBACK_LEIBLER,
    "itakura-saito": Beta(0.0),
    "logistic": Logistic(),
}


def divergence_of(loss: str | float) -> Divergence:
    """From the value of an estimator's `loss`."""
    return _NAMED[loss] if isinstance(loss, str) else Beta(float(loss))


def _relative_entropy(t: Array, y: Array) -> Array:
    """t log(t / y), and 0 where t is. NumPy's logarithm is vectorised; SciPy's xlogy is not."""
    terms = np.asarray(t / y)
    terms += _TINY
    np.log(terms, out=terms)
    terms *= t
    return terms


def _complement(y: Any) -> Any:
    return np.maximum(1 - y, 1e-17)
