"""A whole fit: choose the ridge on held-out cells, then descend from each start.

The search for the ridge and the way to a start take most of the iterations. So on large data they
get a sample of the rows.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from dfactor.engine import Run, one_blas_thread
from dfactor.ops.arrays import Array
from dfactor.ops.divergence import SQUARED
from dfactor.solvers.nmf.first_pass import large_share
from dfactor.solvers.nmf.problem import NMFProblem
from dfactor.solvers.nmf.weighted.fitting import (
    Guess,
    Start,
    WeightedFit,
    fit_from,
    lifted,
    size_of_sums,
)
from dfactor.solvers.nmf.weighted.ridge import flattening_ridge, noise_edge, tuned_ridge
from dfactor.solvers.nmf.weighted.sample import at_hand, sampled, standing_for
from dfactor.solvers.nmf.weighted.tensor import Tensor

Guesser: TypeAlias = Callable[[NMFProblem, Tensor, Tensor, int, int | None], Guess | None]
"""From the data, a sample of it, the number of the restart, and the seed of any held-out cells."""

# On a sample the ridge must also steady the other factors, and too much of it does more harm than
# too little.
_MORE_ROWS = 0.7
_HEADROOMS, _BARRIER_TOL = (1e-1, 1e-2), 1e-4
_SQUARED_START, _START_RIDGE = 15, 0.03
_SAMPLE_TOL, _SAMPLE_ITERATIONS = 1e-3, 100
_ON_LARGE_SAMPLE = 500
_DEPTH = 100
"""The fewest cells that a large sample must leave to a column, for each component."""


def solve(tensor: Tensor, problem: NMFProblem, guesser: Guesser | None = None) -> WeightedFit:
    """Without a given H or a `guesser`, the starts are random."""
    if problem.solver == "als" and not tensor.divergence.is_quadratic:
        raise ValueError("Least squares can minimise only loss='frobenius'. Use solver='auto'")
    given, w_is_given = problem.given_h, "start" in tensor.data.aux_names
    with one_blas_thread(), Run(tensor.data.run.method) as run:
        small, ridge, fits = None, problem.ridge, []
        seeks_start = problem.solver == "auto" and given is None
        if (seeks_start or ridge == "auto") and not w_is_given:
            small = sampled(tensor, problem.components, problem.seed, run)
        # The ridge has to outweigh the noise's largest singular value, and grows in proportion.
        growth = noise_edge(tensor) / noise_edge(small or tensor)
        for restart in range(problem.restarts):
            seeded, guess = replace(problem, seed=problem.seed + restart), None
            if guesser and given is None:
                holdout = problem.seed if ridge == "auto" and tensor.density < 0.9 else None
                guess = guesser(problem, tensor, small or tensor, restart, holdout)
            if ridge == "auto":
                trial = small or (tensor if w_is_given else at_hand(tensor, run))
                ridge, best = tuned_ridge(trial, problem, guess)
                ridge *= growth * _MORE_ROWS if small else 1
                guess = best if seeks_start and not (guess and guess.fitted) else guess
            start: Start = None if given is None else (given.T,)
            if seeks_start:
                start = _start(small or tensor, seeded, guess, ridge / growth, bool(small))
            elif guess:
                start = lifted(guess.others)
            fits.append(_finished(tensor, seeded, start, ridge, run))
    return min(fits, key=lambda fit: fit.losses[-1])


def _finished(
    tensor: Tensor, problem: NMFProblem, start: Start, ridge: float, run: Run
) -> WeightedFit:
    """On many rows, most of the iterations are left to a large sample."""
    plain = tensor.divergence.degree >= 1 and not (tensor.layout.listed or problem.penalty.active)
    share = large_share(tensor.data, problem) if plain and problem.tol else 0.0
    if share * tensor.cells < _DEPTH * problem.components * max(tensor.shape[1:]):
        return fit_from(tensor, problem, start, ridge)
    rough = fit_from(tensor, replace(problem, max_iter=1), start, ridge)
    if (sample := standing_for(tensor, rough.point, share, problem.seed, run)) is None:
        return fit_from(tensor, problem, start, ridge)
    fit = fit_from(sample, replace(problem, max_iter=_ON_LARGE_SAMPLE), rough.point.others, ridge)
    return fit_from(tensor, problem, _others(fit), ridge, share)


def _start(
    tensor: Tensor, problem: NMFProblem, guess: Guess | None, ridge: float, is_sample: bool
) -> Start:
    """Least squares leaves a poor start in far fewer iterations than the other rules."""
    divergence, start = tensor.divergence, guess.others if guess else None
    rough = replace(problem, tol=_SAMPLE_TOL, max_iter=_SAMPLE_ITERATIONS)
    if guess and guess.fitted:  # And the sample may lack a group of rows that it has found.
        start = guess.others if divergence.is_quadratic else lifted(guess.others)
        is_sample = False
    elif not divergence.is_quadratic:
        start = start and lifted(start)
        squared, in_units = replace(tensor, divergence=SQUARED), divergence.curvature(tensor.mean)
        size = size_of_sums(tensor.layout, SQUARED, problem.components, "als")
        if not tensor.layout.sparse_zeros and tensor.data.fits(size):
            # Some ridge keeps a component from dying in the first steps.
            least = _START_RIDGE * flattening_ridge(squared, problem.components)
            short = replace(rough, max_iter=_SQUARED_START, centred=True)
            start = lifted(_others(fit_from(squared, short, start, max(ridge / in_units, least))))
    if divergence.is_bounded:  # Wide barriers first, as in an interior-point method.
        rough = replace(rough, tol=max(problem.tol, _BARRIER_TOL))
        for share in _HEADROOMS:
            layout = replace(tensor.layout, headroom=share * (divergence.ceiling - tensor.mean))
            start = _others(fit_from(replace(tensor, layout=layout), rough, start, ridge))
        return start
    return _others(fit_from(tensor, rough, start, ridge)) if is_sample else start


def _others(fit: WeightedFit) -> tuple[Array, ...]:
    return tuple(fit.others(fill=fit.centre))
