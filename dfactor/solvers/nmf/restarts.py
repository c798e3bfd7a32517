"""Many fits of squared-loss NMF to the same data, which share one sample and every pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from dfactor.engine import Blocks, spread
from dfactor.ops.arrays import Array, divide
from dfactor.solvers.loop import Stop
from dfactor.solvers.nmf.first_pass import FirstPass
from dfactor.solvers.nmf.hals import Descent, Query
from dfactor.solvers.nmf.objective import Factor, GramSums, SquaredObjective
from dfactor.solvers.nmf.problem import NMFProblem
from dfactor.solvers.nmf.sample import SampleProblem
from dfactor.solvers.nmf.squared import SAMPLE_ITERATIONS, block_sums, on_sample, onward, refined

_MATCHING_ROUNDS = 10
_NEIGHBOURS = 0.3
_ALIKE = 0.05
"""The cosine distance within which two components are taken for the same."""


class _OneThread(SampleProblem):
    """The threads each take whole restarts, which shares out the updates of H as well."""

    def _slabs(self, k: int) -> list[slice]:
        return [slice(0, len(self.scale))]


@dataclass(frozen=True)
class Restarts:
    first: FirstPass
    sample: SampleProblem
    large: SampleProblem | None
    stop: Stop
    seed: int

    @classmethod
    def open(cls, data: Blocks, k: int, stop: Stop, seed: int) -> "Restarts":
        """One pass, which checks the data and draws a sample that can bear `k` components."""
        data.announce("hals, with shared restarts", "1, then mostly 2 to 6 if the data is sampled")
        first = FirstPass.of(data, NMFProblem(k, seed=seed))
        if not first.survey.few_gaps(k):
            first.survey.require_complete(data.run.method)
        objective, large = SquaredObjective(first.energy), first.large
        return cls(
            first,
            _OneThread(first.sample.x, first.sample.weights, objective),
            _OneThread(large.x, large.weights, objective) if large else None,
            replace(stop, noise=1e-14 * objective.energy),
            seed,
        )

    @property
    def whole(self) -> bool:
        """Whether the sample is all the data."""
        return not self.first.sample.threshold

    def on_sample(self, k: int, count: int) -> tuple[list[Descent], int]:
        """`count` random starts, each at its optimum on the sample; and the most iterations."""
        limit = self.stop.max_iter if self.whole else SAMPLE_ITERATIONS
        stop = replace(self.stop, max_iter=limit, patience=3)
        sketch = self.sample.sketch(k, self.seed)

        def fit(number: int) -> tuple[Descent, int]:
            start = self.sample.random_start(k, np.random.default_rng([self.seed, k, number]))
            outcome = self.sample.search(start, stop, sketch=sketch)
            return outcome.model, len(outcome.losses)

        descents, iterations = zip(*spread(fit, range(count)), strict=True)
        return list(descents), max(iterations)

    def on_large_sample(self, rough: Sequence[Descent]) -> list[Descent]:
        if (large := self.large) is None:
            return list(rough)
        return spread(lambda fit: refined(large, fit.best, on_sample(self.stop)), rough)

    def on_all_rows(self, rough: Sequence[Descent]) -> tuple[list[Descent], int]:
        """Go on with passes over all rows, and count them. A start leaves once it has converged."""
        if self.whole:
            return list(rough), 0
        descents = [self.descent_from(fit) for fit in self.on_large_sample(rough)]
        moving: dict[Descent, list[float]] = {descent: [] for descent in descents}
        passes, stop = 0, self.first.on_passes(self.stop)
        while moving and passes < stop.max_iter:
            passes += 1
            evaluated = self.evaluate([descent.ask() for descent in moving])
            for (descent, losses), sums in zip(moving.items(), evaluated, strict=True):
                if self.large and passes == 1:
                    losses.append(descent.loss_at_trial(sums))
                if descent.tell(sums):
                    losses.append(descent.loss)
            self.first.data.report(min(descent.loss for descent in descents) * self.first.unit**2)
            moving = {d: losses for d, losses in moving.items() if not stop.reached(losses)}
        return descents, passes

    def descent_from(self, fit: Descent) -> Descent:
        return onward(fit, self.sample, self.first, self.first.on_passes(self.stop))

    def evaluate(self, queries: list[Query]) -> Sequence[GramSums]:
        if self.whole:
            return self.sample.evaluate(queries)
        return self.first.data.reduce("restarts", block_sums, queries)


def consensus(descents: Sequence[Descent]) -> tuple[Array, Array]:
    """The median of each group of like components, and how well the restarts agree on it.

    The median and its filter follow Kotliar et al. (2019). Here each restart gives each group
    exactly one component, by the assignment that is closest to the medians so far.
    """
    members = np.stack([descent.best.h for descent in descents])
    centres = best = members[np.argmin([descent.error for descent in descents])].copy()
    for number in range(_MATCHING_ROUNDS):
        orders = [linear_sum_assignment(centres @ h.T, maximize=True)[1] for h in members]
        if number and (np.diff(orders) == 1).all():
            break
        for h, order in zip(members, orders, strict=True):
            h[:] = h[order]
        medians = Factor.of(np.stack([_median(group) for group in members.swapaxes(0, 1)])).h
        centres = np.where(medians.any(axis=1, keepdims=True), medians, best)
    return centres, silhouettes(members)


def _median(group: Array) -> Array:
    """Without the outliers: those far from the member that has the nearest neighbours."""
    distances = 1 - group @ group.T
    nearest = np.sort(distances, axis=1)[:, 1 : 2 + int(_NEIGHBOURS * len(group))]
    nearness = distances[nearest.mean(axis=1).argmin()]
    return np.asarray(
        np.median(group[nearness <= max(np.quantile(nearness, _NEIGHBOURS), _ALIKE)], axis=0)
    )


def silhouettes(members: Array) -> Array:
    """The mean silhouette of each group, by cosine distance (Rousseeuw, 1987).

    `members` is (restarts, groups, features), with rows of unit length.
    """
    count, k, _ = members.shape
    likeness = members @ members.sum(axis=0).T
    to_own = np.einsum("rii->ri", likeness) - np.einsum("rij,rij->ri", members, members)
    within = np.maximum(1 - to_own / (count - 1), 0)
    between = np.maximum(1 - (likeness * (1 - np.eye(k))).max(axis=2) / count, 0)
    return np.asarray(divide(between - within, np.maximum(between, within)).mean(axis=0))
