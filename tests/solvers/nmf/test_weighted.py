"""The weighted solver's own form: a tensor of listed cells, whose b may be negative."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from dfactor.engine import Blocks, Run
from dfactor.ops.divergence import SQUARED, divergence_of
from dfactor.solvers.nmf.problem import NMFProblem
from dfactor.solvers.nmf.weighted import CellLayout, Tensor, solve

RNG = np.random.default_rng(0)
A = RNG.integers(0, 3, (9, 5, 4)) * (np.arange(9) != 2)[:, None, None]
B = A * RNG.normal(0.4, 0.3, A.shape)


def fitted(divergence=SQUARED, **options):
    cells = np.nonzero(A.reshape(9, -1))
    b, a = (sp.csr_array((own.reshape(9, -1)[cells], cells), (9, 20)) for own in (B, A))
    with Run("test") as run:
        tensor = Tensor.of(
            Blocks(run, b, {"weights": a}), CellLayout((5, 4), listed=True), divergence, clip=True
        )
        found = solve(tensor, NMFProblem(2, ridge=0.5, tol=0, **options))
        return found, found.factors(fill=found.centre)


@pytest.mark.parametrize("solver", ["auto", "als", "mu", "pg"])
def test_every_solver_ends_where_the_gradient_vanishes(solver):
    found, factors = fitted(solver=solver, change_tol=1e-6, max_iter=3000)
    assert B.min() < 0
    assert found.converged
    centre = (B.sum() / A.sum() / 2) ** (1 / 3)
    assert_allclose(factors[0][2], centre)
    slopes = A * np.einsum("ir,jr,kr->ijk", *factors) - B
    for mode, factor in enumerate(factors):
        others = [own for number, own in enumerate(factors) if number != mode]
        gradient = np.einsum("ijk,jr,kr->ir", np.moveaxis(slopes, mode, 0), *others)
        assert_allclose(np.minimum(factor, gradient + 0.5 * (factor - centre)), 0, atol=2e-3)


@pytest.mark.parametrize("loss", ["kullback-leibler", "itakura-saito", "logistic"])
@pytest.mark.parametrize("solver", ["auto", "mu", "pg"])
def test_clipped_targets_descend(loss, solver):
    losses = fitted(divergence_of(loss), solver=solver, max_iter=15)[0].losses
    assert np.isfinite(losses).all()
    assert (np.diff(losses) <= 0).all()
    assert losses[-1] < losses[0]
