"""NMFRegressor's intercept: signed, free of the penalty, and blind to offsets."""

import dask.array as da
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.metrics import r2_score

import dfactor
from dfactor import NMFRegressor
from dfactor.solvers.regression import fitting
from tests.regression import coefficients, distance, noisy

SQUARED = [{}, {"solver": "mu"}, {"objective": "joint"}]
shapes = pytest.mark.parametrize("shape", [(300, 8, 15), (60, 6, 1100)], ids=["tall", "wide"])


@pytest.mark.parametrize("gaps", [0, 0.4])
@pytest.mark.parametrize("alpha", [0, 0.05])
def test_at_full_rank_it_is_non_negative_least_squares_about_the_means(gaps, alpha):
    x, y = noisy(200, 4, 6, 2, gaps=gaps)
    x, y = x + 7, y + np.arange(-3.5, 2)
    model = NMFRegressor(alpha=alpha, tol=1e-12, max_iter=5000).fit(x, y)
    ridge = np.diag(np.sqrt(alpha) * np.linalg.norm(x - x.mean(axis=0), axis=0))
    for j, (column, seen) in enumerate(zip(y.T, ~np.isnan(y.T), strict=True)):
        inputs, target = x[seen], column[seen]
        centred = (
            np.vstack([inputs - inputs.mean(0), ridge]),
            np.r_[target - target.mean(), [0] * 4],
        )
        b = scipy.optimize.nnls(*centred)[0]
        assert_allclose(coefficients(model)[:, j], b, atol=1e-4)
        assert model.intercept_[j] == pytest.approx(target.mean() - inputs.mean(0) @ b, abs=2e-3)
    assert model.intercept_.min() < 0


@shapes
@pytest.mark.parametrize("kind", SQUARED, ids=str)
@pytest.mark.parametrize("gaps", [0, 0.2])
@pytest.mark.parametrize(("offset", "dtype"), [(1e7, "f8"), (300, "f4")])
def test_offsets_change_only_the_intercept(shape, kind, gaps, offset, dtype):
    x, y = noisy(*shape, gaps=gaps)
    y = y + 20  # So that no prediction is cut off at zero.
    wanted = NMFRegressor(3, **kind).fit(x, y).predict(x)
    x, y = (x + offset).astype(dtype), (y + offset).astype(dtype)
    found = (
        NMFRegressor(3, **kind).fit(da.from_array(x, 23), da.from_array(y, (37, 400))).predict(x)
    )
    assert distance(found - (offset + 20), wanted - 20) < 1e-3


@shapes
def test_gaps_that_are_read_again_give_the_same_fit(shape, monkeypatch):
    x, y = noisy(*shape, gaps=0.3)
    x, y = np.hstack([x + 50, np.ones((len(x), 12))]), y - 3.3
    wanted = NMFRegressor(3).fit(x, y)
    monkeypatch.setattr(fitting, "_SMALL_CELLS", 0)
    found = NMFRegressor(3).fit(x, y)
    assert found.n_passes_ > wanted.n_passes_
    assert distance(found.predict(x), wanted.predict(x)) < 0.02


@pytest.mark.parametrize("options", [{}, {"zero_inflated": True}], ids=str)
@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
def test_counts_with_a_base_rate_and_inputs_far_from_zero(options, kind):
    rng = np.random.default_rng(0)
    x = rng.random((3000, 3))
    mean = 5 + x @ rng.gamma(2, 3, (3, 4))
    model = NMFRegressor(loss="kullback-leibler", **options).fit(kind(x + 100), rng.poisson(mean))
    assert distance(model.predict(x + 100) - 5, mean - 5) < 0.03


def test_only_a_target_that_was_negative_is_predicted_so():
    x = np.linspace(5, 10, 50)[:, None]
    y = np.hstack([2 * x - 9.5, 2 * x - 14.5])
    model = NMFRegressor(alpha=0).fit(x, y)
    low = np.array([[0.0], [1], [8]])
    assert_allclose(model.predict(low), [[0, -14.5], [0, -12.5], [6.5, 1.5]], atol=1e-6)
    assert_allclose(model.predict(da.from_array(low, 2)), model.predict(low))
    truth = np.array([[1.0, -14.2], [0, -12], [7, 1]])
    assert model.score(low, truth) == pytest.approx(r2_score(truth, model.predict(low)))


def test_batches_far_from_zero_and_from_each_other(tmp_path):
    x, y = noisy(gaps=0.1)
    order = np.argsort(-x[:, 0])
    x, y = x[order] + 1e6, y[order] + 1e5
    model = NMFRegressor(3, tol=1e-10, max_iter=3000)
    wanted = model.fit(x, y).predict(x)
    model = NMFRegressor(**model.get_params())
    for rows in np.split(np.arange(300), 3):
        model.partial_fit(x[rows], y[rows]).save(tmp_path / "model.zarr", overwrite=True)
        model = dfactor.load(tmp_path / "model.zarr")
    assert distance(model.predict(x) - 1e5, wanted - 1e5) < 1e-4
