"""The update rules, step by step, against their formulas in plain NumPy."""

from contextlib import contextmanager
from itertools import islice

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dfactor.engine import Blocks, Run
from dfactor.ops.divergence import KULLBACK_LEIBLER, SQUARED, divergence_of
from dfactor.solvers.regression import joint
from dfactor.solvers.regression.descent import lifted
from dfactor.solvers.regression.likelihood import Family, TargetLikelihood
from dfactor.solvers.regression.pair import Pair, View
from dfactor.solvers.regression.reading import read
from dfactor.solvers.regression.sums import RegressionFactors
from tests.regression import noisy, planted, published_iteration, published_loss

layouts = pytest.mark.parametrize("by_time", [True, False], ids=["by time", "by target"])


@contextmanager
def reading_of(x, y, by_time, chunks=7, folds=1):
    with Run("test") as run:
        if by_time:
            blocks = Blocks(run, da.from_array(y, (chunks, -1)), {"inputs": x})
        else:
            blocks = Blocks(run, da.from_array(y.T, (chunks, -1)), transposed=True)
        view = View(0, len(x), None if by_time else x)
        yield read(Pair(blocks, view, x.shape[1], y.shape[1], y.dtype), SQUARED, folds)


def random_factors(x, y, k=3):
    rng = np.random.default_rng(5)
    return RegressionFactors(rng.random((x.shape[1], k)), rng.random((k, y.shape[1])))


@layouts
def test_one_published_iteration(by_time):
    x, y = np.array([[1.0, 0], [0, 1], [1, 1]]), np.array([[1.0, 2], [3, 1], [4, 4]])
    objective = joint.Joint(alpha=0.5, beta=2, gamma=0.25, multiplicative=True)
    start = RegressionFactors(np.ones((2, 1)), np.ones((1, 2)))
    with reading_of(x, y, by_time, chunks=1) as reading:
        found, loss = next(joint.descent(reading.pair, x.T @ x, objective, start))
    np.testing.assert_allclose(found.d, [[1.52098, 1.37102]], atol=5e-6)
    np.testing.assert_allclose(found.w, [[1.25926], [1.33333]], atol=5e-6)
    c = np.array([[10 / 9], [4 / 3], [8 / 3]])
    assert loss == pytest.approx(published_loss(x, y, c, found.w, found.d, 0.5, 2, 0.25))


@layouts
def test_many_published_iterations(by_time, scheduler):
    x, y = noisy(40, 6, 20)
    start, penalties = random_factors(x, y), (0.5, 2.0, 0.25)
    c, w, d = x @ start.w, start.w, start.d
    with reading_of(x, y, by_time) as reading:
        steps = joint.descent(reading.pair, x.T @ x, joint.Joint(*penalties, True), start)
        for found, loss in islice(steps, 20):
            c, w, d = published_iteration(x, y, c, w, d, *penalties)
            np.testing.assert_allclose(found.w, w, rtol=1e-9)
            np.testing.assert_allclose(found.d, d, rtol=1e-9)
            assert loss == pytest.approx(published_loss(x, y, c, w, d, *penalties))


@given(st.booleans(), st.integers(1, 30), st.integers(1, 4), st.sampled_from([0, 0.1, 0.8]))
def test_sums_give_the_squared_error(by_time, chunks, folds, gaps):
    x, y = noisy(30, 4, 9, gaps=gaps)
    y[:10, 2], y[:, 4], y[17], x[21] = np.nan, np.nan, np.nan, np.nan
    factors = random_factors(x, y)
    with reading_of(x, y, by_time, chunks, folds) as reading:
        exact = reading.made_exact()
    errors = np.nansum((y - x @ factors.w @ factors.d) ** 2, axis=1)
    assert exact.total.squared_error(factors) == pytest.approx(errors.sum())
    for fold, first, last in zip(exact.folds, exact.edges, exact.edges[1:], strict=False):
        assert fold.squared_error(factors) == pytest.approx(errors[first:last].sum())


@layouts
def test_the_poisson_rule_with_gaps(by_time):
    x, mean, _ = planted(40, 6, 20)
    rng = np.random.default_rng(1)
    y, seen = rng.poisson(mean).astype(float), rng.random(mean.shape) > 0.2
    with reading_of(x, np.where(seen, y, np.nan), by_time) as reading:
        likelihood = TargetLikelihood.of(reading.pair, Family(KULLBACK_LEIBLER), reading.total, 0.0)
        found = list(islice(likelihood.descent(random_factors(x, y), plain=True), 5))
    start = lifted(random_factors(x, y), reading.total.norms)
    w, d = start.w, start.d
    for factors, _ in found:
        np.testing.assert_allclose(factors.w @ factors.d, w @ d, rtol=1e-6)
        a = x @ w
        d = d * (a.T @ (seen * y / (a @ d))) / (a.T @ seen)
        w = w * (x.T @ (seen * y / (a @ d)) @ d.T) / (x.T @ seen @ d.T)


@pytest.mark.parametrize(
    ("loss", "inflated"),
    [("frobenius", 0), (1, 0), (1, 1), ("itakura-saito", 0), (1.5, 0), ("logistic", 0)],
)
def test_down_minus_up_is_the_slope(loss, inflated):
    family, mu = Family(divergence_of(loss), inflated), np.array([[0.01, 0.7, 3.0, 9.0, 50.0]] * 2)
    y = np.array([[0.3 * (loss == "itakura-saito")], [1.0]]) * np.ones(5)
    zeros = np.full(5, 0.3) if inflated else None
    _, up, down = family.terms(y, mu, zeros)
    higher, lower = (family.terms(y, mu + step, zeros)[0] for step in (1e-6, -1e-6))
    np.testing.assert_allclose(down - up, (higher - lower) / 2e-6, rtol=1e-5, atol=1e-6)


def test_losses_are_negative_log_likelihoods():
    y, mu = np.array([0.0, 0, 1, 1, 4]), np.array([0.2, 3, 0.2, 3, 2])
    mixed = 0.3 * (y == 0) + 0.7 * stats.poisson.pmf(y, mu)
    found = Family(KULLBACK_LEIBLER, True).terms(y, mu, np.full(5, 0.3))[0]
    np.testing.assert_allclose(found, stats.poisson.logpmf(y, y) - np.log(mixed))
    found = Family(divergence_of("logistic")).terms(y[:4], mu[:4], None)[0]
    np.testing.assert_allclose(found, -stats.bernoulli.logpmf(y[:4], stats.poisson.sf(0, mu[:4])))
