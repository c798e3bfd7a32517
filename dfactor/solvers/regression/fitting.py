"""One fit: the direct form on the sums, and from there any solver that reads the data again."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from dfactor.solvers.loop import Outcome, Stop, iterate
from dfactor.solvers.regression import direct, joint
from dfactor.solvers.regression.descent import lifted
from dfactor.solvers.regression.likelihood import Family, Likelihood
from dfactor.solvers.regression.pair import Pair
from dfactor.solvers.regression.reading import Reading, read, read_for_intercept
from dfactor.solvers.regression.sums import Factors, Sums

RIDGE = 1e-3
_ROUGH = Stop(1e-4, 200, patience=3)
# Gram matrices for the gaps are worth having while they are no larger than Y, or than this.
_SMALL_CELLS = 2**23


@dataclass(frozen=True)
class Problem:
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


def prepare(pair: Pair, problem: Problem, folds: int = 1) -> Reading:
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


def fit(pair: Pair, sums: Sums, problem: Problem, start: Factors | None = None) -> Outcome[Factors]:
    """`sums` are those of the times that `pair` has in use."""
    plain = problem.solver == "mu"
    stop = Stop(problem.tol, problem.max_iter, patience=3)
    if problem.on_sums and sums.exact:
        first = start or problem.components
        found = direct.solve(
            sums.centred, first, problem.alpha, stop, seed=problem.seed, plain=plain
        )
        return replace(found, model=sums.with_offset(found.model))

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
        likelihood = Likelihood.of(pair, problem.family, sums, problem.alpha)
        steps, stop = likelihood.descent(rough.model, plain=plain), replace(stop, patience=10)
    return iterate(steps, stop, pair.blocks.report)
