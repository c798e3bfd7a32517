"""Losses that no sums stand in for: counts, zero-inflated counts, binary and other targets.

With mu = X W D, the slope of each loss in mu is a difference of two positive terms, down - up.
A pass takes both terms through to W and to D, and each factor is multiplied by their ratio.

An intercept is a third factor, added to mu. It is positive where the inputs are at their least.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from dfactor.ops.arrays import Array, divide
from dfactor.ops.divergence import KULLBACK_LEIBLER, SQUARED, Beta, Divergence, Logistic
from dfactor.solvers.loop import extrapolated
from dfactor.solvers.regression.descent import lifted
from dfactor.solvers.regression.pair import Pair, Patch, PerTarget
from dfactor.solvers.regression.sums import RegressionFactors, RegressionSums

# Of a target's level: keeps the loss finite at times whose inputs are all zero.
_FLOOR = 1e-9
# Of its start: from there, an entry that momentum has driven down can still come back.
_LEAST = 1e-7
# Beyond this, 1 - exp(-mu) is 1 in floating point.
_CERTAIN = 30.0
_FIRST_OFFSET = 0.05
_FIRST_ZEROS, _MOST_ZEROS = 0.2, 1 - 1e-6


@dataclass(frozen=True)
class Family:
    """Under the logistic loss, a target is 1 with the chance 1 - exp(-mu) that a Poisson count is
    not zero. With `inflated`, a target has a chance of being zero whatever mu is."""

    divergence: Divergence = SQUARED
    inflated: bool = False

    @property
    def squared(self) -> bool:
        return self.divergence == SQUARED

    @property
    def binary(self) -> bool:
        return isinstance(self.divergence, Logistic)

    @property
    def beta(self) -> Beta:
        return self.divergence if isinstance(self.divergence, Beta) else KULLBACK_LEIBLER

    def mean(self, mu: Any) -> Any:
        return -np.expm1(-mu) if self.binary else mu

    def terms(self, y: Array, mu: Array, zeros: Array | None) -> tuple[Array, Array, Array]:
        """For each cell: its loss, up and down."""
        if self.binary:
            chance = self.mean(np.minimum(mu, _CERTAIN))
            beyond = (1 - y) * np.maximum(mu - _CERTAIN, 0)
            return self.divergence.loss(y, chance) + beyond, y / chance, np.ones_like(mu)
        loss, curvature = self.divergence.loss(y, mu), self.divergence.curvature(mu)
        if zeros is None:
            return loss, y * curvature, mu * curvature
        counted = (1 - zeros) * np.exp(-mu)
        either = zeros + counted
        loss = np.where(y == 0, -np.log(either), loss - np.log1p(-zeros))
        return loss, y * curvature, np.where(y == 0, counted / either, 1.0)


@dataclass(frozen=True)
class TargetLikelihood:
    """Twice the divergence, which for the squared loss is the squared error, and the ridge."""

    pair: Pair
    family: Family
    sums: RegressionSums
    ridge: float
    levels: Array
    """The rough size of each target, which sets its weight in the ridge."""
    lift: Array | None = None
    """Under the squared loss, what is added to the targets to make their intercepts positive."""

    @classmethod
    def of(
        cls, pair: Pair, family: Family, sums: RegressionSums, ridge: float
    ) -> "TargetLikelihood":
        centred = sums.centred
        explained = divide(abs(centred.roughly_complete().cross), centred.norms[:, None]).max(
            axis=0
        )
        levels = explained / np.sqrt(sums.rows)
        if sums.origin is not None and not family.squared:
            levels = sums.origin.targets + sums.means()[2]
        return cls(pair, family, centred, ridge, np.where(levels > 0, levels, levels.max() or 1.0))

    def loss_on(self, pair: Pair, factors: RegressionFactors) -> float:
        """Without the ridge."""
        return float(pair.reduce("validate", _loss, self.family, factors, _FLOOR * self.levels))

    def descent(
        self, start: RegressionFactors, *, plain: bool
    ) -> Iterator[tuple[RegressionFactors, float]]:
        start = lifted(start, self.sums.norms)
        if self.family.inflated:
            zeros = np.full(len(self.levels), _FIRST_ZEROS)
            start = replace(start, w=start.w / (1 - _FIRST_ZEROS), zeros=zeros)
        if start.offset is None:
            return self._steps(start, plain)
        if not self.family.squared:
            offset = np.maximum(start.offset, _FIRST_OFFSET * self.levels)
            return self._steps(replace(start, offset=offset), plain)
        lift = self.levels - start.offset
        steps = replace(self, lift=lift)._steps(replace(start, offset=self.levels), plain)
        return ((replace(factors, offset=factors.offset - lift), loss) for factors, loss in steps)

    def _steps(
        self, start: RegressionFactors, plain: bool
    ) -> Iterator[tuple[RegressionFactors, float]]:
        if plain:
            return self._in_turn(start)
        # Two factors that move at once may each go half the way.
        power = self.family.beta.exponent() / 2
        step = partial(self._step, w_power=power, d_power=power)
        return extrapolated(step, start, partial(_ahead, start=start))

    def _in_turn(self, factors: RegressionFactors) -> Iterator[tuple[RegressionFactors, float]]:
        power = self.family.beta.exponent(penalised=self.ridge > 0)
        for w_power, d_power in cycle([(0.0, power), (power, 0.0)]):
            scored, loss, factors = self._step(factors, w_power, d_power)
            if d_power:
                yield scored, loss

    def _step(
        self, factors: RegressionFactors, w_power: float, d_power: float
    ) -> tuple[RegressionFactors, float, RegressionFactors]:
        loss, (w_up, w_down), for_d, by_target = self.pair.reduce(
            "slopes", _slopes, self.family, factors, _FLOOR * self.levels, self.lift
        )
        w, d, (d_up, d_down) = factors.w, factors.d, for_d.joined()
        pulled_w = self.ridge * np.diag(self.sums.gram)[:, None] * w
        pulled_d = d * self.family.beta.curvature(self.levels)
        on_w, on_d = pulled_w @ (pulled_d @ d.T), (w.T @ pulled_w) @ pulled_d
        w_ratio = divide(np.maximum(w_up, 0), w_down + on_w)
        d_ratio = divide(np.maximum(d_up, 0), d_down + on_d)
        following = RegressionFactors(w * w_ratio**w_power, d * d_ratio**d_power)
        ups, downs = by_target.joined()
        if factors.offset is not None:
            offset = factors.offset * divide(np.maximum(ups, 0), downs) ** d_power
            following = replace(following, offset=np.maximum(offset, _FLOOR * self.levels))
        if factors.zeros is not None:
            zeros = divide(self.sums.counts - downs, self.sums.counts)
            following = replace(following, zeros=zeros.clip(_LEAST, _MOST_ZEROS))
        return factors, float(loss + np.vdot(on_w, w)), following


def _terms(
    tile: Patch, family: Family, factors: RegressionFactors, floor: Array
) -> tuple[Array, ...]:
    """X W, then each cell's loss, up and down: zeros at the gaps."""
    targets = tile.targets
    scores = tile.x @ factors.w
    zeros = None if factors.zeros is None else factors.zeros[targets]
    mu = scores @ factors.d[:, targets]
    mu += floor[targets] if factors.offset is None else (floor + factors.offset)[targets]
    terms = family.terms(tile.y, mu, zeros)
    if (gaps := np.isnan(tile.y)).any():
        for term in terms:
            term[gaps] = 0
    return scores, *terms


def _loss(tile: Patch, family: Family, factors: RegressionFactors, floor: Array) -> float:
    return 2 * float(_terms(tile, family, factors, floor)[1].sum())


def _slopes(
    tile: Patch, family: Family, factors: RegressionFactors, floor: Array, lift: Array | None
) -> tuple[float, Array, PerTarget, PerTarget]:
    tile = tile if lift is None else replace(tile, y=tile.y + lift[tile.targets])
    scores, loss, up, down = _terms(tile, family, factors, floor)
    d = factors.d[:, tile.targets]
    for_w = np.stack([tile.x.T @ (term @ d.T) for term in (up, down)])
    for_d = np.stack([scores.T @ term for term in (up, down)])
    by_target = np.stack([up.sum(axis=0), down.sum(axis=0)])
    return 2 * float(loss.sum()), for_w, tile.per_target(for_d), tile.per_target(by_target)


def _ahead(
    new: RegressionFactors, old: RegressionFactors, momentum: float, start: RegressionFactors
) -> RegressionFactors:
    """Momentum on the logarithms."""

    def beyond(a: Any, b: Any, first: Any) -> Array:
        ratio = np.clip(divide(a, b), 0.25, 4.0)
        return np.asarray(np.maximum(a * ratio**momentum, _LEAST * first))

    zeros = None
    if new.zeros is not None:
        zeros = np.minimum(beyond(new.zeros, old.zeros, 1.0), _MOST_ZEROS)
    offset = None if new.offset is None else beyond(new.offset, old.offset, start.offset)
    return RegressionFactors(
        beyond(new.w, old.w, start.w), beyond(new.d, old.d, start.d), zeros, offset
    )
