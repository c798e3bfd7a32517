"""A fit: the direct form on the sums, and from there any solver that reads the data again.

Rank and penalties are chosen by rolling origins: each fold is predicted from all those before it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from dfactor.ops.arrays import Array, divide
from dfactor.solvers.loop import Outcome, Stop, iterate
from dfactor.solvers.regression import direct, joint
from dfactor.solvers.regression.descent import lifted
from dfactor.solvers.regression.likelihood import Family, TargetLikelihood
from dfactor.solvers.regression.pair import Pair, Patch, PerTarget
from dfactor.solvers.regression.reading import Reading, read, read_for_intercept
from dfactor.solvers.regression.sums import RegressionFactors, RegressionSums

RIDGE = 1e-3
_ROUGH = Stop(1e-4, 200, patience=3)
# Gram matrices for the gaps are worth having while they are no larger than Y, or than this.
_SMALL_CELLS = 2**23

_GRIDS = {"alpha": (1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0), "beta": (0.1, 1.0, 10.0, 100.0)}
_RANKS_PAST_THE_BEST = 3


@dataclass(frozen=True)
class RegressionProblem:
    components: int
    joint: bool = False
    family: Family = field(default_factory=Family)
    solver: Literal["auto", "hals", "mu"] = "auto"
    alpha: float = RIDGE
    beta: float = 1.0
    gamma: float = 0.0
    tol: float = 1e-4
    max_iter: int = 500
    seed: int | None = None
    """Of a random start, in place of the usual one."""
    intercept: bool = False

    @property
    def on_sums(self) -> bool:
        return self.family.squared and not self.joint


def prepare(pair: Pair, problem: RegressionProblem, folds: int = 1) -> Reading:
    """Read the sums, and make them exact in spite of gaps where that is the cheaper way."""
    passes = "1, or 2 with gaps or large offsets" if problem.on_sums else "1, then one an iteration"
    pair.blocks.announce("joint" if problem.joint else "direct", passes)
    if problem.intercept:
        reading = read_for_intercept(pair, problem.family.divergence, folds, not problem.on_sums)
    else:
        reading = read(pair, problem.family.divergence, folds)
    if not problem.on_sums:
        return reading
    cells = len(reading.total.gappy) * pair.inputs**2 * folds
    cheap = cells <= max(pair.view.stop * pair.targets, _SMALL_CELLS)
    if problem.solver == "hals" or (cheap and pair.blocks.fits(8 * cells)):
        return reading.made_exact()
    return reading


def fit(
    pair: Pair,
    sums: RegressionSums,
    problem: RegressionProblem,
    start: RegressionFactors | None = None,
) -> Outcome[RegressionFactors]:
    """`sums` are those of the times that `pair` has in use."""
    plain = problem.solver == "mu"
    stop = Stop(problem.tol, problem.max_iter, patience=3)
    if problem.on_sums and sums.exact:
        first = start or problem.components
        outcome = direct.solve(
            sums.centred, first, problem.alpha, stop, seed=problem.seed, plain=plain
        )
        return replace(outcome, model=sums.with_offset(outcome.model))

    ridge = RIDGE if problem.joint else problem.alpha
    centred = sums.centred
    rough = direct.solve(
        centred.roughly_complete(), problem.components, ridge, _ROUGH, seed=problem.seed
    )
    rough = replace(rough, model=sums.with_offset(rough.model))
    if problem.family.squared:
        stop = replace(stop, noise=1e-12 * centred.energy)
    if problem.joint:
        objective = joint.Joint(problem.alpha, problem.beta, problem.gamma, plain)
        start = lifted(rough.model, centred.norms).normalized() if plain else rough.model
        # What X W will miss of C is about the error along one direction of Y.
        costs = problem.alpha * centred.sizes(start) ** 2
        costs += problem.beta * rough.losses[-1] / pair.targets
        start = start.rescaled(objective.balance(costs, np.ones(len(costs))))
        live = centred.norms > 0
        gram = sums.gram[: pair.inputs, : pair.inputs] * np.outer(live, live)
        steps = joint.descent(pair, gram, objective, start)
    else:
        likelihood = TargetLikelihood.of(pair, problem.family, sums, problem.alpha)
        steps, stop = likelihood.descent(rough.model, plain=plain), replace(stop, patience=10)
    return iterate(steps, stop, pair.blocks.report)


class Search:
    def __init__(self, reading: Reading) -> None:
        self._reading, self._tried = reading, dict[RegressionProblem, Array]()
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

    def choose(self, problem: RegressionProblem, free: Sequence[str]) -> RegressionProblem:
        """`problem` with its `free` fields chosen. Its own rank is the most that is tried."""
        most, by_rank = problem.components, "components" in free
        first = problem = self._rank(problem, most) if by_rank else problem
        for name in (name for name in _GRIDS if name in free):
            candidates = [replace(problem, **{name: value}) for value in _GRIDS[name]]  # type: ignore[arg-type]
            problem = min(candidates, key=lambda candidate: self._losses(candidate).mean())
        return self._rank(problem, most) if by_rank and problem != first else problem

    def table(self) -> Array:
        """A row for each candidate: rank, alpha, beta, and its mean loss on a held-out value."""
        rows = [(p.components, p.alpha, p.beta, errors.mean()) for p, errors in self._tried.items()]
        return np.array(sorted(rows))

    def _rank(self, problem: RegressionProblem, most: int) -> RegressionProblem:
        """The smallest rank within one standard error of the best."""
        tried: list[RegressionProblem] = []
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

    def _losses(self, problem: RegressionProblem) -> Array:
        if problem not in self._tried:
            self._tried[problem] = np.array(list(self._held_out(problem)))
        return self._tried[problem]

    def _held_out(self, problem: RegressionProblem) -> Iterator[float]:
        pair, edges = self._reading.pair, self._reading.edges
        for number, past in self._origins:
            fold = self._reading.folds[number]
            model = fit(pair.during(0, edges[number]), past, problem).model
            if problem.family.squared and fold.exact:
                loss = fold.squared_error(model)
            else:
                ahead = pair.during(edges[number], edges[number + 1])
                loss = TargetLikelihood.of(pair, problem.family, past, 0.0).loss_on(ahead, model)
            yield loss / fold.counts.sum()


def explained(reading: Reading, family: Family, factors: RegressionFactors, least: Array) -> float:
    """R^2, as the mean over the targets that have both values and a model.

    `reading` is one for an intercept, and no prediction is under `least`.
    """
    sums, known = reading.total, ~np.isnan(factors.d[0])
    offset = np.zeros(len(known)) if factors.offset is None else np.nan_to_num(factors.offset)
    factors = RegressionFactors(np.nan_to_num(factors.w), np.nan_to_num(factors.d), None, offset)
    # Near each target's mean, so that its variance loses no digits.
    totals = reading.pair.reduce("score", _squares, family, factors, least, sums.means()[2])
    total, squares, errors = totals.joined()
    spread = squares - divide(total**2, sums.counts)
    varies = spread > 1e-12 * squares
    shares = np.where(varies, 1 - divide(errors, spread), errors == 0)[known & (sums.counts > 0)]
    if not len(shares):
        raise ValueError("y has no value for any target that the model was fitted on")
    return float(shares.mean())


def _squares(
    tile: Patch, family: Family, factors: RegressionFactors, least: Array, centre: Array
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
