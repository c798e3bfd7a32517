"""One fit: the direct form on the sums, and from there any solver that reads the data again."""

from dataclasses import dataclass, replace

import numpy as np

from dfactor.solvers.loop import Outcome, Stop, iterate
from dfactor.solvers.regression import direct, joint
from dfactor.solvers.regression.descent import lifted
from dfactor.solvers.regression.pair import Pair
from dfactor.solvers.regression.sums import Factors, Sums

RIDGE = 1e-3
_ROUGH = Stop(1e-4, 200, patience=3)


@dataclass(frozen=True)
class Problem:
    components: int
    joint: bool = False
    multiplicative: bool = False
    alpha: float = RIDGE
    beta: float = 1.0
    gamma: float = 0.0
    tol: float = 1e-4
    max_iter: int = 500
    seed: int = 0


def fit(pair: Pair, sums: Sums, problem: Problem, start: Factors | None = None) -> Outcome[Factors]:
    """`sums` are those of the times that `pair` has in use."""
    stop = Stop(problem.tol, problem.max_iter, patience=3)
    if not problem.joint:
        return direct.solve(
            sums,
            start or problem.components,
            problem.alpha,
            stop,
            seed=problem.seed,
            multiplicative=problem.multiplicative,
        )
    rough = direct.solve(
        sums.roughly_complete(), problem.components, RIDGE, _ROUGH, seed=problem.seed
    )
    start = lifted(rough.model, sums.norms) if problem.multiplicative else rough.model
    objective = joint.Joint(problem.alpha, problem.beta, problem.gamma, problem.multiplicative)
    sizes = np.einsum("ik,ik->k", start.w, sums.gram @ start.w)
    costs = problem.alpha * sizes + problem.beta * rough.losses[-1] / pair.targets
    start = start.normalized().rescaled(objective.balance(costs, np.ones(len(costs))))
    steps = joint.descent(pair, sums.gram, objective, start)
    return iterate(steps, replace(stop, noise=1e-12 * sums.energy), pair.blocks.report)
