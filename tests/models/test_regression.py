"""NMFRegressor finds the minimum of each objective, and recovers what was planted."""

import runpy
from functools import partial
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse as sp
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import r2_score

import dfactor
from dfactor import NMFRegressor
from dfactor.solvers.regression import fitting
from tests.containers import Counted
from tests.planted import likeness
from tests.regression import coefficients, direct_loss, distance, noisy, planted, published_loss

TALL, WIDE = (300, 8, 15), (60, 6, 1100)
shapes = pytest.mark.parametrize("shape", [TALL, WIDE], ids=["tall", "wide"])
POISSON = {"loss": "kullback-leibler"}
Published = partial(NMFRegressor, fit_intercept=False)
kinds = pytest.mark.parametrize(
    "kind",
    [{}, {"objective": "joint"}, {"objective": "joint", "solver": "mu"}, POISSON],
    ids=["direct", "joint", "joint-mu", "poisson"],
)


def falls(model):
    return (np.diff(model.loss_curve_) <= 1e-9 * model.loss_curve_[0]).all()


@pytest.mark.parametrize("gaps", [0, 0.4])
@pytest.mark.parametrize("alpha", [0, 0.05])
def test_at_full_rank_it_is_non_negative_least_squares(gaps, alpha):
    x, y = noisy(200, 4, 6, 2, gaps=gaps)
    model = Published(alpha=alpha, tol=1e-12, max_iter=5000).fit(x, y)
    ridge, wanted = np.diag(np.sqrt(alpha) * np.linalg.norm(x, axis=0)), []
    for column, seen in zip(y.T, ~np.isnan(y.T), strict=True):
        stacked = np.vstack([x[seen], ridge]), np.r_[column[seen], np.zeros(4)]
        wanted.append(scipy.optimize.nnls(*stacked)[0])
    assert distance(coefficients(model), np.transpose(wanted)) < 1e-4
    assert model.loss_curve_[-1] == pytest.approx(direct_loss(x, y, coefficients(model), alpha))


@shapes
@kinds
@pytest.mark.parametrize("gaps", [0, 0.3])
def test_planted_factors_are_found(shape, kind, gaps):
    (x, y), (_, mean, d) = noisy(*shape, gaps=gaps), planted(*shape)
    model = NMFRegressor(3, **kind).fit(x, y)
    assert distance(model.predict(x), mean) < distance(noisy(*shape)[1], mean) / 2
    assert likeness(model.components_, d) > 0.98
    assert falls(model)
    assert (np.diff(np.linalg.norm(model.transform(x), axis=0)) < 0).all()
    np.testing.assert_allclose(np.linalg.norm(model.components_, axis=1), 1)


@shapes
@pytest.mark.parametrize("solver", ["auto", "mu"])
@pytest.mark.parametrize("objective", ["direct", "joint"])
def test_noise_may_dip_below_zero(shape, objective, solver):
    x, mean, _ = planted(*shape)
    y = mean + np.random.default_rng(0).normal(size=mean.shape)
    y[:, 1] = -0.5
    with pytest.warns(UserWarning, match=f"y has {(y < 0).sum()} negative value"):
        model = Published(3, objective=objective, solver=solver).fit(x, y)
    assert distance(model.predict(x)[:, 2:], mean[:, 2:]) < distance(y[:, 2:], mean[:, 2:]) / 2
    assert model.weights_.min() >= 0
    assert not model.components_[:, 1].any()


def test_random_starts_follow_their_seed():
    x, y = noisy()
    fits = [NMFRegressor(3, init="random", random_state=seed).fit(x, y) for seed in (1, 1, 2)]
    assert fits[0].loss_curve_[0] == fits[1].loss_curve_[0] != fits[2].loss_curve_[0]
    assert distance(fits[2].predict(x), NMFRegressor(3).fit(x, y).predict(x)) < 0.01


def test_multiplicative_updates_reach_the_direct_minimum():
    x, y = noisy(gaps=0.1)
    slow = NMFRegressor(3, solver="mu", tol=1e-7, max_iter=5000).fit(x, y)
    assert falls(slow)
    assert slow.loss_curve_[-1] == pytest.approx(NMFRegressor(3).fit(x, y).loss_curve_[-1], 2e-3)


@pytest.mark.parametrize("gaps", [0, 0.2])
def test_hals_reaches_the_published_minimum(gaps):
    x, y = noisy(20, 4, 5, 2, gaps=gaps)
    penalties = {"alpha": 0.5, "beta": 2.0, "gamma": 3.0}

    def loss(flat):
        c, w, d = np.split(flat, [40, 48])
        return published_loss(
            x, y, *(a.reshape(-1, 2) for a in (c, w)), d.reshape(2, 5), **penalties
        )

    start = np.random.default_rng(0).random(58)
    best = scipy.optimize.minimize(loss, start, bounds=[(0, None)] * 58, options={"maxfun": 10**5})
    model = Published(2, objective="joint", tol=1e-8, **penalties).fit(x, y)
    assert model.loss_curve_[-1] == pytest.approx(best.fun, 1e-5)


@shapes
def test_gaps_too_many_for_gram_matrices_are_read_again(shape, monkeypatch):
    x, y = noisy(*shape, gaps=0.5)
    exact = Published(3).fit(x, y)
    monkeypatch.setattr(fitting, "_SMALL_CELLS", 0)
    x, y = np.hstack([x, np.zeros((len(x), 12))]), y
    reread = Published(3).fit(x, y)
    assert (exact.n_passes_, reread.n_passes_) == (2, reread.n_iter_ + 1)
    assert reread.loss_curve_[-1] == pytest.approx(exact.loss_curve_[-1], 3e-3)
    assert reread.loss_curve_[-1] == pytest.approx(direct_loss(x, y, coefficients(reread), 1e-3))


@pytest.mark.parametrize("solver", ["auto", "mu"])
@pytest.mark.parametrize("target", ["counts", "inflated", "binary", "waits"])
def test_the_right_loss_beats_least_squares(target, solver):
    x, mu, _ = planted(800)
    rng, zeros = np.random.default_rng(2), np.linspace(0.1, 0.7, 15)
    counts, inflated = rng.poisson(mu), POISSON | {"zero_inflated": True}
    options, y, mean = {
        "counts": (POISSON, counts, mu),
        "inflated": (inflated, counts * (rng.random(mu.shape) > zeros), mu * (1 - zeros)),
        "binary": ({"loss": "logistic"}, counts > 0, 1 - np.exp(-mu)),
        "waits": ({"loss": "itakura-saito"}, rng.exponential(mu), mu),
    }[target]
    model = NMFRegressor(3, solver=solver, max_iter=1000, **options).fit(x, y)
    assert distance(model.predict(x), mean) < distance(NMFRegressor(3).fit(x, y).predict(x), mean)
    assert falls(model)
    if target == "inflated":
        assert np.abs(model.zero_probability_ - zeros).mean() < 0.03
    if target == "binary":
        assert 0.999 < model.predict(1000 * x).min() <= model.predict(1000 * x).max() <= 1


def test_one_poisson_input_gives_the_ratio_of_totals():
    x = planted()[0][:, :1]
    y = np.random.default_rng(0).poisson(x * [1, 5, 0.1] + 0.3)
    model = Published(alpha=0, tol=1e-12, **POISSON).fit(x, y)
    np.testing.assert_allclose(coefficients(model)[0], y.sum(axis=0) / x.sum(), rtol=1e-5)


@kinds
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("unit", [1e-20, 1e20])
def test_units_do_not_matter(kind, dtype, unit):
    x, y = noisy(100)
    wanted = NMFRegressor(3, **kind).fit(x, y).predict(x)
    x, y = (x * np.geomspace(unit, unit**0.5, 8)).astype(dtype), (y * unit).astype(dtype)
    found = NMFRegressor(3, **kind).fit(x, y).predict(x)
    assert found.dtype == dtype
    assert distance(found.astype(float) / unit, wanted) < (1e-4 if dtype == "f4" else 1e-9)


def test_values_near_the_top_of_float32():
    x, y = noisy()
    found = NMFRegressor(3).fit(x, (y * 1e36).astype("f4"))
    assert distance(coefficients(found) / 1e36, coefficients(NMFRegressor(3).fit(x, y))) < 1e-4


@kinds
def test_data_without_signal(kind):
    x, y = noisy(50)
    assert not Published(3, **kind).fit(x, 0 * y).predict(x).any()
    assert not Published(3, **kind).fit(0 * x, y).predict(x).any()
    x[:, 2], y[:, 5], x[7] = 0, 0, 0
    model = Published(3, **kind).fit(x, y)
    assert not model.weights_[2].any()
    assert not model.components_[:, 5].any()
    assert model.score(x, y) > 0.6


@shapes
@pytest.mark.parametrize("kind", [{}, {"objective": "joint"}, POISSON])
def test_what_is_wholly_nan_is_left_out(shape, kind):
    x, y = noisy(*shape)
    wanted = NMFRegressor(3, tol=1e-6, **kind).fit(x[2:, :-1], y[2:, :-1])
    x[0], y[1], x[:, -1], y[:, -1] = np.nan, np.nan, np.nan, np.nan
    model = NMFRegressor(3, tol=1e-6, **kind).fit(x, da.from_array(y, (25, 400)))
    found = model.predict(x)
    assert np.isnan(np.r_[found[0], found[:, -1], model.weights_[-1]]).all()
    assert distance(found[1:, :-1], wanted.predict(x[1:, :-1])) < 3e-3
    assert model.n_samples_ == len(x) - 2


@shapes
@kinds
def test_chunks_and_workers_do_not_matter(shape, kind, scheduler):
    x, y = noisy(*shape, gaps=0.05)
    model = NMFRegressor(3, tol=0, max_iter=6, **kind)
    wanted = coefficients(model.fit(x, y))
    found = coefficients(model.fit(da.from_array(x, (23, 4)), da.from_array(y, (37, 300))))
    assert distance(found, wanted) < 1e-8


@shapes
@pytest.mark.parametrize("kind", [{}, {"objective": "joint"}, POISSON])
def test_sparse_data_with_gaps(shape, kind):
    x, y = noisy(*shape, gaps=0.05)
    x, y = np.where(x < 0.2, 0, x), np.where(y < 1, 0, y)
    model = NMFRegressor(3, tol=0, max_iter=6, **kind)
    wanted = coefficients(model.fit(x, y))
    assert distance(coefficients(model.fit(sp.csc_array(x), sp.csr_matrix(y))), wanted) < 1e-8


@shapes
@pytest.mark.parametrize("components", [3, "auto"])
def test_the_direct_form_reads_y_once(shape, components, tmp_path):
    x, y = noisy(*shape)
    counted = Counted(y, tmp_path)
    model = NMFRegressor(components).fit(x, counted.lazy((20, 200)))
    assert (counted.reads, model.n_passes_, model.n_components_) == (1, 1, 3)


def test_running_out_of_iterations_warns():
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        NMFRegressor(3, max_iter=2).fit(*noisy())


class TestValidation:
    @pytest.mark.parametrize("rank", [1, 2, 5])
    @pytest.mark.parametrize("gaps", [0, 0.2])
    def test_the_planted_rank_is_chosen(self, rank, gaps):
        model = NMFRegressor("auto").fit(*noisy(400, 10, 20, rank, gaps=gaps))
        assert model.n_components_ == len(model.components_) == rank

    @pytest.mark.parametrize("kind", [{"objective": "joint", "beta": "auto"}, POISSON])
    def test_with_solvers_that_read_again(self, kind):
        x, mean, _ = planted(200, 4, 10, 2)
        y = np.random.default_rng(0).poisson(5 * mean)
        assert NMFRegressor("auto", cv=3, tol=1e-3, **kind).fit(x, y).n_components_ == 2

    def test_each_fold_is_predicted_from_those_before(self):
        x, y = noisy(90, gaps=0.1)
        table = NMFRegressor(3, alpha="auto", cv=2).fit(x, y).validation_.set_index("alpha")
        errors = []
        for n in (30, 60):
            past = NMFRegressor(3, alpha=0.1).fit(x[:n], y[:n])
            errors.append(np.nanmean((past.predict(x) - y)[n : n + 30] ** 2))
        assert table.loss[0.1] == pytest.approx(np.mean(errors))

    def test_noise_calls_for_a_larger_ridge(self):
        x, mean, _ = planted(60)
        rough = mean * np.random.default_rng(0).exponential(size=mean.shape)
        clean, rough = (NMFRegressor(3, alpha="auto").fit(x, y).alpha_ for y in (mean, rough))
        assert (clean, rough >= 0.1) == (1e-5, True)

    def test_too_few_samples(self):
        with pytest.raises(ValueError, match="three or more folds"):
            NMFRegressor("auto").fit(*noisy(2))


class TestPartialFit:
    @shapes
    @pytest.mark.parametrize("gaps", [0, 0.2])
    def test_batches_equal_one_fit(self, shape, gaps, tmp_path):
        x, y = noisy(*shape, gaps=gaps)
        y[:30, 1], y[30:, 2] = np.nan, np.nan
        model = NMFRegressor(3, tol=1e-10, max_iter=3000)
        wanted = model.fit(x, y).predict(x)
        model = NMFRegressor(**model.get_params())
        for rows in np.split(np.arange(len(x)), [1, 30, 45]):
            model.partial_fit(x[rows], y[rows]).save(tmp_path / "model.zarr", overwrite=True)
            model = dfactor.load(tmp_path / "model.zarr")
        assert distance(model.predict(x), wanted) < 1e-4
        assert model.n_samples_ == len(x)

    def test_forgetting_weighs_old_batches_down(self):
        x, y = noisy(gaps=0.1)
        y[200:] *= 2
        model = Published(3, forgetting=0.25, tol=1e-10).fit(x[:100], y[:100])
        model.partial_fit(x[100:200], y[100:200]).partial_fit(x[200:], y[200:])
        roots = np.repeat([0.25, 0.5, 1], 100)[:, None]
        wanted = Published(3, tol=1e-10).fit(x * roots, y * roots)
        assert distance(coefficients(model), coefficients(wanted)) < 1e-4

    def test_a_bad_batch_changes_nothing(self):
        x, y = noisy()
        model, twin = (NMFRegressor(3).partial_fit(x[:100], y[:100]) for _ in range(2))
        with pytest.raises(ValueError, match="Negative"):
            model.partial_fit(x, np.where(y > 3, -999, y))
        with pytest.raises(ValueError, match="all NaN in some batches"):
            model.partial_fit(x * ([np.nan] + [1] * 7), y)
        assert np.array_equal(model.partial_fit(x, y).weights_, twin.partial_fit(x, y).weights_)

    def test_it_needs_sums(self, tmp_path):
        x, y = noisy()
        assert not hasattr(NMFRegressor(**POISSON), "partial_fit")
        NMFRegressor(3).fit(x, y).save(tmp_path / "model.zarr")
        with pytest.raises(ValueError, match="did not keep its sums"):
            dfactor.load(tmp_path / "model.zarr").partial_fit(x, y)

    def test_gaps_that_cannot_be_held_are_refused(self):
        x, y = noisy(50, 40, 200, gaps=0.2)
        with dask.config.set({"dfactor.memory-limit": "5MB"}):
            with pytest.raises(MemoryError, match="200 targets that have gaps"):
                NMFRegressor(3).partial_fit(x, y)
            reread = NMFRegressor(3).fit(x, y)
        assert reread.score(x, y) == pytest.approx(NMFRegressor(3).fit(x, y).score(x, y), abs=0.01)


@shapes
def test_score_is_r2_over_the_observed_values(shape):
    x, y = noisy(*shape, gaps=0.2)
    model = NMFRegressor(2).fit(x, y)
    columns = zip(y.T, model.predict(x).T, ~np.isnan(y.T), strict=True)
    wanted = np.mean([r2_score(true[seen], found[seen]) for true, found, seen in columns])
    assert model.score(x, da.from_array(y, (40, 300))) == pytest.approx(wanted)


@pytest.mark.filterwarnings("ignore:y has .* negative")
def test_a_long_simulation_matches_least_squares():
    script = runpy.run_path(Path(__file__).parents[2] / "examples" / "regression_simulation.py")
    x, y = script["simulate"](4000, 5, np.random.default_rng(0))
    errors = {
        name: np.mean((model.fit(x[:2000], y[:2000]).predict(x[2000:]) - y[2000:]) ** 2)
        for name, model in script["methods"]("hals").items()
    }
    assert [errors["joint"], errors["direct"]] == pytest.approx([errors["MR"]] * 2, rel=0.01)
