"""The iteration loop that every solver shares, and momentum for its steps."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np

from dfactor.ops.arrays import Array

T = TypeVar("T")

_MOST_GROWTH = 2.0


@dataclass(frozen=True)
class Stop:
    tol: float
    """The relative fall in loss at which to stop. With 0, every iteration runs."""
    max_iter: int
    noise: float = 0.0
    """A fall that rounding alone could cause."""
    patience: int = 1
    """Over how many iterations the fall is taken. Cheap ones can afford to cross a plateau."""

    def reached(self, losses: list[float]) -> bool:
        if not self.tol or len(losses) <= self.patience:
            return False
        fall = losses[-1 - self.patience] - losses[-1]
        return fall <= max(self.tol * abs(losses[-1]), self.noise)


@dataclass(frozen=True)
class Outcome(Generic[T]):
    model: T
    losses: list[float]
    converged: bool


def iterate(
    steps: Iterator[tuple[T, float]], stop: Stop, report: Callable[[float], None] = lambda _: None
) -> Outcome[T]:
    """Follow a solver, which yields its model and loss after each iteration, until it stops."""
    losses: list[float] = []
    for model, loss in islice(steps, stop.max_iter):
        losses.append(loss)
        report(loss)
        if stop.reached(losses):
            return Outcome(model, losses, True)
    return Outcome(model, losses, len(losses) < stop.max_iter)


def momentum_after(streak: Any, lag: int = 3) -> Any:
    """Nesterov's, after that many steps in a row have lowered the loss."""
    return streak / (streak + lag)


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
            trial = ahead(following, latest, momentum_after(streak))
            best, lowest, latest = model, loss, following
        else:
            latest = latest if streak else ahead(latest, best, -0.5)
            trial, streak = latest, 0


def pushed(now: Array, before: Array, momentum: float, floor: Array | float) -> Array:
    """A positive factor, further along its last step in logarithms."""
    if not momentum:
        return now
    growth = np.clip(now / np.maximum(before, floor), 1 / _MOST_GROWTH, _MOST_GROWTH)
    return np.asarray(now * growth**momentum)
