"""Chooses the ridge by the error on cells that are held out."""

from dataclasses import replace

import numpy as np

from dfactor.engine import Block
from dfactor.ops.arrays import Array
from dfactor.solvers.loop import Stop, iterate
from dfactor.solvers.nmf.problem import NMFProblem
from dfactor.solvers.nmf.weighted.descent import FirstFactors, Setting, descend
from dfactor.solvers.nmf.weighted.fitting import (
    Guess,
    lifted,
    penalty_for,
    setting_for,
)
from dfactor.solvers.nmf.weighted.tensor import Tensor

_TRIALS, _PATIENCE = 24, 5
_LEAST_SQUARES_TRIAL = 12
_MULTIPLICATIVE_TRIAL = 30
_JITTER = 0.1


def tuned_ridge(tensor: Tensor, problem: NMFProblem, guess: Guess | None) -> tuple[float, Guess]:
    """Lower the ridge from where it flattens noise, until it is past the best. Also the best fit.

    No trial starts cold, or its luck would count for more than its ridge: each starts from a
    guess that is a fit, or else from the trial before it.
    """
    # Cells are held out, and zeros are cells too.
    tensor = replace(tensor, layout=replace(tensor.layout, sparse_zeros=False))
    ridge = flattening_ridge(tensor, problem.components)
    squared = tensor.divergence.is_quadratic
    stop = Stop(0, _LEAST_SQUARES_TRIAL if squared else _MULTIPLICATIVE_TRIAL)
    start = guess.others if guess else None
    start = start if squared or start is None else lifted(start)
    rng, centre = np.random.default_rng(problem.seed), tensor.centre(problem.components)
    trials: list[tuple[float, float, tuple[Array, ...]]] = []
    problem = replace(problem, solver="auto")
    for number in range(_TRIALS):
        penalty = penalty_for(tensor, problem, ridge)
        setting = replace(setting_for(tensor, problem, start, penalty), holdout=problem.seed)
        steps = descend(tensor, setting, penalty, accelerate=True, start=start)
        point = iterate(steps, stop).model
        score = tensor.data.reduce_with_state(
            "score", _held_out_error, point.state, setting, point.others
        )
        tensor.data.report(score, "held-out error")
        others = tuple(
            np.where(at[:, None], f, centre)
            for at, f in zip(tensor.present, point.others, strict=True)
        )
        trials.append((score, ridge, others))
        scores = [trial[0] for trial in trials]
        if _is_past_the_best(scores):
            break
        if not (guess and guess.fitted):  # Components that a ridge has made alike must part again.
            start = tuple(f + _JITTER * centre * rng.random(f.shape) for f in others)
        # Far above the best ridge, the error falls as fast as it does.
        steep = number > 0 and score < 0.7 * scores[-2]
        ridge /= 2 if steep or not squared else np.sqrt(2)
    _, ridge, others = min(trials, key=lambda trial: trial[:2])
    return float(ridge), Guess(others, False)


def _is_past_the_best(scores: list[float]) -> bool:
    """While the ridge flattens components the scores barely differ, and may rise by chance."""
    since = len(scores) - 1 - int(np.argmax(np.array(scores) <= 1.0005 * min(scores)))
    clearly_worse = since >= 2 and min(scores[-2:]) > 1.05 * min(scores)
    return clearly_worse or (since >= _PATIENCE and max(scores) > 1.001 * min(scores))


def noise_edge(tensor: Tensor) -> float:
    return float(np.sqrt(tensor.weight_squares) * sum(size**-0.5 for size in tensor.shape))


def flattening_ridge(tensor: Tensor, rank: int) -> float:
    """Twice the largest singular value that the targets would have if they were all noise."""
    spread = np.sqrt(max(tensor.energy / tensor.weight - (tensor.total / tensor.weight) ** 2, 0))
    # These are 1 for a matrix under the squared loss, and free the others of the data's units.
    unit = tensor.divergence.curvature(tensor.mean) * tensor.centre(rank) ** (len(tensor.shape) - 2)
    return float(2 * spread * noise_edge(tensor) * unit)


def _held_out_error(
    block: Block, held: FirstFactors, setting: Setting, others: tuple[Array, ...]
) -> float:
    total, index = 0.0, block.index
    for rows, cells in setting.layout.tiles(block):
        y = cells.predictions((held.scored[rows], *others))
        chosen = cells.held_out(index[rows], setting.holdout or 0)
        total += float(np.vdot(cells.a * chosen, (cells.t - y) ** 2))
    return total
