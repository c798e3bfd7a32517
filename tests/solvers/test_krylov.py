import numpy as np
import pytest
from numpy.testing import assert_allclose

from dfactor.solvers.pca.krylov import block_krylov, block_width, leading_eigen

RANKS = np.arange(1.0, 2001)
SPECTRA = {
    "slow": RANKS**-0.2,
    "linear": 1 - RANKS / 2000,
    "hidden spikes": np.r_[1.01, 1.004, 1 - RANKS[2:] / 4000],
    "signal, then noise": np.r_[50 / RANKS[:27], 1 - (RANKS[27:] / 2000) ** (2 / 3)],
}


@pytest.mark.parametrize("name", SPECTRA)
@pytest.mark.parametrize("count", [1, 5, 30, 50])
@pytest.mark.parametrize("seed", range(2))
def test_the_measured_error_is_not_too_hopeful(name, count, seed):
    """A diagonal map stands for any: the random start has no preferred direction."""
    exact = SPECTRA[name]
    start = np.random.default_rng(seed).standard_normal((block_width(count), len(exact))) * exact
    values, _, state = block_krylov(
        lambda rows: rows * exact, start, count, 1e-3, 0, 10**6, lambda *_: None, impatient=False
    )
    assert state == "converged"
    assert_allclose(values[:count], exact[:count], rtol=1e-3)


@pytest.mark.parametrize(
    "values",
    [RANKS[:700] ** -1, np.r_[[3.0] * 6, RANKS[:694] ** -1], np.r_[2, 1, [0] * 698], np.ones(700)],
)
def test_leading_eigen_finds_repeated_and_null_values(values):
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((700, 700)))[0]
    matrix = rotation * values @ rotation.T
    found, vectors = leading_eigen(matrix, 8)
    assert_allclose(found, values[:8], atol=1e-11)
    assert_allclose(vectors @ matrix, found[:, None] * vectors, atol=1e-6)
    assert_allclose(vectors @ vectors.T, np.eye(8), atol=1e-10)
