"""Rank and penalties by rolling origins: each fold is predicted from all the folds before it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from dfactor.ops.arrays import Array, divide
from dfactor.solvers.regression.fitting import Problem, fit
from dfactor.solvers.regression.likelihood import Family, Likelihood
from dfactor.solvers.regression.pair import Patch, PerTarget
from dfactor.solvers.regression.reading import Reading
from dfactor.solvers.regression.sums import Factors

_GRIDS = {"alpha": (1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0), "beta": (0.1, 1.0, 10.0, 100.0)}
_RANKS_PAST_THE_BEST = 3


class Search:
    def __init__(self, reading: Reading) -> None:
        self._reading, self._tried = reading, dict[Problem, Array]()
        history = reading.history()
        self._origins = [
            (number, past)
            for number, past in enumerate(history[:-1], 1)
            if past.rows and reading.folds[number].rows
        ]
        if len(self._origins) < 2:
            raise ValueError(
                f"Validation needs values in three or more folds, but the data has "
                f"{history[-1].rows} sample(s) in {len(self._origins) + 1}. Give n_components "
                "and the penalties as numbers"
            )

    def choose(self, problem: Problem, free: Sequence[str]) -> Problem:
        """`problem` with its `free` fields chosen. Its own rank is the most that is tried."""
        most, by_rank = problem.components, "components" in free
        first = problem = self._rank(problem, most) if by_rank else problem
        for name in (name for name in _GRIDS if name in free):
            candidates = [replace(problem, **{name: value}) for value in _GRIDS[name]]  # type: ignore[arg-type]
            problem = min(candidates, key=lambda candidate: self._losses(candidate).mean())
        return self._rank(problem, most) if by_rank and problem != first else problem

    def table(self) -> Array:
        """A row for each candidate: rank, alpha, beta, and its mean loss on a held-out value."""
        rows = [(p.components, p.alpha, p.beta, own.mean()) for p, own in self._tried.items()]
        return np.array(sorted(rows))

    def _rank(self, problem: Problem, most: int) -> Problem:
        """The smallest rank within one standard error of the best."""
        tried: list[Problem] = []
        for rank in _ranks(most):
            tried.append(replace(problem, components=rank))
            losses = np.array([self._losses(candidate) for candidate in tried])
            best = losses[losses.mean(axis=1).argmin()]
            # Paired, because folds differ from each other far more than ranks do.
            excess = losses - best
            error = excess.std(axis=1, ddof=1) / np.sqrt(len(best))
            chosen = int((excess.mean(axis=1) <= error + problem.tol * best.mean()).argmax())
            if len(tried) - 1 - chosen >= _RANKS_PAST_THE_BEST:
                break
        return tried[chosen]

    def _losses(self, problem: Problem) -> Array:
        if problem not in self._tried:
            self._tried[problem] = np.array(list(self._held_out(problem)))
        return self._tried[problem]

    def _held_out(self, problem: Problem) -> Iterator[float]:
        pair, edges = self._reading.pair, self._reading.edges
        for number, past in self._origins:
            fold = self._reading.folds[number]
            model = fit(pair.during(0, edges[number]), past, problem).model
            if problem.family.squared and fold.exact:
                loss = fold.squared_error(model)
            else:
                ahead = pair.during(edges[number], edges[number + 1])
                loss = Likelihood.of(pair, problem.family, past, 0.0).loss_on(ahead, model)
            yield loss / fold.counts.sum()


def explained(reading: Reading, family: Family, factors: Factors, least: Array) -> float:
    """R^2, as the mean over the targets that have both values and a model.

    `reading` is one for an intercept, and no prediction is under `least`.
    """
    sums, known = reading.total, ~np.isnan(factors.d[0])
    offset = np.zeros(len(known)) if factors.offset is None else np.nan_to_num(factors.offset)
    factors = Factors(np.nan_to_num(factors.w), np.nan_to_num(factors.d), None, offset)
    # Near each target's mean, so that its variance loses no digits.
    found = reading.pair.reduce("score", _squares, family, factors, least, sums.means()[2])
    total, squares, errors = found.joined()
    spread = squares - divide(total**2, sums.counts)
    varies = spread > 1e-12 * squares
    shares = np.where(varies, 1 - divide(errors, spread), errors == 0)[known & (sums.counts > 0)]
    if not len(shares):
        raise ValueError("y has no value for any target that the model was fitted on")
    return float(shares.mean())


def _squares(
    tile: Patch, family: Family, factors: Factors, least: Array, centre: Array
) -> PerTarget:
    shifted = tile.y - centre[tile.targets]
    assert factors.offset is not None
    mu = tile.x @ factors.w @ factors.d[:, tile.targets] + factors.offset[tile.targets]
    errors = tile.y - family.mean(np.maximum(mu, least[tile.targets]))
    return tile.per_target(np.nansum([shifted, shifted**2, errors**2], axis=1))


def _ranks(most: int) -> Iterator[int]:
    """Every rank up to 16, and then steps of an eighth."""
    rank = 1
    while rank < most:
        yield rank
        rank += max(rank // 8, 1)
    yield most
