import dask.array as da
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn import decomposition
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning

from dfactor import NMF
from tests.containers import Counted, values
from tests.planted import likeness, parts

solvers = pytest.mark.parametrize("solver", ["hals", "mu"])


def error(model, x):
    x64 = x.astype(np.float64)
    rebuilt = model.transform(x).astype(np.float64) @ model.components_
    return np.linalg.norm(x64 - rebuilt) / np.linalg.norm(x64)


def penalised_loss(x, w, h, model):
    (n, p), size = x.shape, np.linalg.norm(x)
    w_length, h_length = np.linalg.norm(w, axis=0), np.linalg.norm(h, axis=1)
    l1 = model.alpha_W * size / n**0.5 * w.sum(axis=0) @ h_length
    l1 += model.alpha_H * size / p**0.5 * h.sum(axis=1) @ w_length
    l2 = (model.alpha_W + model.alpha_H) * w_length**2 @ h_length**2 / 2
    return np.linalg.norm(x - w @ h) ** 2 / 2 + model.l1_ratio * l1 + (1 - model.l1_ratio) * l2


@pytest.mark.parametrize("shape", [(500, 60), (9000, 40), (50, 1500), (40, 9000)])
def test_recovers_planted_parts(shape):
    x, h = parts(*shape, 5)
    nmf = NMF(5).fit(x)
    assert likeness(nmf.components_, h) > 0.99
    assert_allclose(np.linalg.norm(nmf.components_, axis=1), 1)
    assert (np.diff(nmf.weights_) <= 0).all()
    assert_allclose(nmf.weights_, np.linalg.norm(nmf.transform(x), axis=0), rtol=1e-2)
    assert_allclose(nmf.reconstruction_err_, error(nmf, x) * np.linalg.norm(x), rtol=1e-3)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_no_worse_than_scikit_learn_on_digits():
    x, theirs = load_digits().data, decomposition.NMF(16, random_state=0)
    assert NMF(16).fit(x).reconstruction_err_ <= theirs.fit(x).reconstruction_err_ * 1.0005


@solvers
def test_every_container(form, solver, scheduler):
    x = parts(150, 40, 4)[0]
    options = {"solver": solver, "tol": 0, "max_iter": 20}
    expected, data = NMF(4, **options).fit(x), form(x)
    nmf = NMF(4, **options).fit(data)
    assert_allclose(values(nmf.components_), expected.components_, atol=1e-8)
    assert_allclose(values(nmf.transform(data)), expected.transform(x), atol=1e-6)


@given(rows=st.integers(300, 9000), columns=st.integers(7, 30))
def test_any_chunking_of_sampled_data(rows, columns):
    x = parts(9000, 30, 4, noise=0.5)[0].astype("f4")
    lazy = NMF(4).fit(da.from_array(x, (rows, columns)))
    assert_allclose(lazy.components_, NMF(4).fit(x).components_, atol=1e-4)


def test_sampled_data_on_a_cluster(client, tmp_path):
    counted = Counted(parts(20000, 30, 4, noise=0.5)[0], tmp_path)
    nmf = NMF(4, n_init=3).fit(counted.lazy((1000, -1)))
    assert counted.reads == 1 < nmf.n_passes_ <= 8
    assert_allclose(nmf.components_, NMF(4, n_init=3).fit(counted.x).components_, atol=1e-4)


@pytest.mark.parametrize(("size", "noise"), [(30, 0.3), (0.15, 0.001)], ids=["heavy", "faint"])
def test_finds_a_rare_group_at_the_end(size, noise):
    x = np.hstack([parts(100_000, 30, 4, noise)[0], np.zeros((100_000, 5))])
    rare = np.r_[np.zeros(30), np.ones(5)]
    x[-20:] = size * rare * np.linspace(1, 2, 20)[:, None]
    nmf = NMF(5).fit(da.from_array(x.astype("f4"), (10_000, -1)))
    assert likeness(nmf.components_, rare[None]) > 0.99


@solvers
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("unit", [1e-20, 1e4, 1e20])
@pytest.mark.parametrize("alpha", [0, 0.01])
def test_units_do_not_matter(solver, dtype, unit, alpha):
    x = parts(300, 30, 4, noise=0.002)[0]
    nmf = NMF(4, solver=solver, alpha_W=alpha, alpha_H=alpha, l1_ratio=0.5, tol=0, max_iter=80)
    expected = error(nmf.fit(x.astype(dtype)), x.astype(dtype))
    scaled = (x * unit).astype(dtype)
    assert_allclose(error(nmf.fit(scaled), scaled), expected, rtol=0.01)


@pytest.mark.parametrize("rows", [400, 12000])
def test_exact_float32_data_is_fitted_below_its_rounding_of_the_loss(rows):
    x = parts(rows, 40, 4, noise=0)[0].astype("f4")
    assert error(NMF(4).fit(x), x) < 1e-5


def test_multiplicative_updates_step_for_step(scheduler):
    rng = np.random.default_rng(0)
    x, w, h = parts(90, 20, 3)[0] + 0.01, rng.random((90, 3)), rng.random((3, 20))
    nmf = NMF(solver="mu", tol=0, max_iter=40).fit(da.from_array(x, (17, 9)), W=w, H=h)
    losses = []
    for _ in range(40):
        w = w * (x @ h.T) / (w @ h @ h.T)
        h = h * (w.T @ x) / (w.T @ w @ h)
        losses.append(((x - w @ h) ** 2).sum() / 2)
    assert_allclose(nmf.loss_curve_, losses, rtol=1e-9)
    assert likeness(nmf.components_, h) > 1 - 1e-12
    assert nmf.n_iter_ == 40


@solvers
@pytest.mark.parametrize("penalty", [{}, {"alpha_W": 0.05}, {"alpha_H": 0.05}])
def test_the_loss_falls_at_every_step_to_near_its_optimum(solver, penalty):
    x, options = parts(200, 30, 6)[0], {"l1_ratio": 0.7, "tol": 0, **penalty}
    nmf = NMF(4, solver=solver, init="random", max_iter=60, **options).fit(x)
    curve = nmf.loss_curve_
    assert len(curve) == 60
    assert (np.diff(curve) <= 1e-10 * curve[0]).all()
    # The curve is the loss of the model: no scores do much better, nor, with these, much worse.
    w, h = nmf.transform(x), nmf.components_
    assert_allclose(penalised_loss(x, w, h, nmf), curve[-1], rtol=0.02)
    peer = decomposition.NMF(4, tol=1e-8, max_iter=2000, random_state=0)
    assert curve[-1] < 1.05 * penalised_loss(x, peer.fit_transform(x), peer.components_, nmf)


def test_a_small_tol_reaches_the_optimum_of_all_rows_and_not_of_the_sample():
    x = parts(12_000, 30, 9, noise=0.9)[0]
    nmf = NMF(4, tol=1e-10).fit(x)
    w, h = nmf.transform(x), nmf.components_
    best = np.array([scipy.optimize.nnls(w, column)[0] for column in x.T]).T
    assert_allclose(h, best, atol=1e-5)


@pytest.mark.parametrize("shape", [(300, 40), (40, 1200)])
def test_l1_makes_zeros_in_its_own_factor_and_cannot_be_escaped(shape):
    x = parts(*shape, 4)[0] + 0.05
    free, on_w, on_h = (
        NMF(4, l1_ratio=1, **penalty).fit(x)
        for penalty in ({}, {"alpha_W": 0.05}, {"alpha_H": 0.05})
    )
    assert (on_w.transform(x) == 0).mean() > (free.transform(x) == 0).mean() + 0.05
    assert (on_h.components_ == 0).mean() > (free.components_ == 0).mean() + 0.05
    for model in (on_w, on_h):
        longer = NMF(**model.get_params() | {"tol": 0, "max_iter": 400}).fit(x)
        assert_allclose(error(longer, x), error(model, x), rtol=0.02)
        assert_allclose(model.reconstruction_err_ / np.linalg.norm(x), error(model, x), rtol=0.02)


def test_l2_shrinks_by_its_closed_form():
    x = np.outer(np.arange(1.0, 30), np.arange(1.0, 9))
    nmf = NMF(1, alpha_H=0.25).fit(x)
    assert_allclose(nmf.inverse_transform(nmf.transform(x)), x / 1.25)


def test_transform_is_exact_and_row_by_row():
    x = parts(300, 30, 6)[0] + 3
    nmf = NMF(6).fit(x)
    w = nmf.transform(x)
    expected = [scipy.optimize.nnls(nmf.components_.T, row)[0] for row in x]
    assert_allclose(w, expected, atol=1e-6)
    assert_allclose(nmf.transform(x[7:8]), w[7:8], atol=1e-9)
    assert_allclose(NMF(6).fit_transform(x), w)


def test_restarts_keep_the_best():
    x = load_digits().data[:500]
    one, several = (NMF(12, init="random", n_init=n, random_state=1).fit(x) for n in (1, 6))
    assert several.reconstruction_err_ < one.reconstruction_err_


def test_own_start_is_followed():
    x, h = parts(9000, 30, 4)
    nmf = NMF(tol=0, max_iter=2).fit(x, H=h)
    assert likeness(nmf.components_, h) > 0.9999
    with pytest.raises(ValueError, match="non-negative"):
        NMF().fit(x, H=-h)


def test_probabilities():
    x = parts(200, 30, 4)[0]
    nmf, plain = NMF(4, normalize="l1").fit(x), NMF(4).fit(x)
    w = nmf.transform(x)
    assert_allclose(nmf.components_.sum(axis=1), 1)
    assert_allclose((w / nmf.weights_).sum(axis=0), 1, rtol=1e-3)
    assert_allclose(
        nmf.inverse_transform(w), plain.inverse_transform(plain.transform(x)), atol=1e-7
    )


@pytest.mark.parametrize("shape", [(200, 30), (30, 1200)])
def test_feature_weights_and_empty_rows_and_columns(shape):
    x, weights = parts(*shape, 5)[0], np.linspace(0.1, 4, shape[1])
    x[4], x[:, 2] = np.nan, np.nan
    clean = np.delete(np.delete(x * np.sqrt(weights), 4, 0), 2, 1)
    nmf = NMF(3).fit(x, weights=weights)
    rebuilt = nmf.inverse_transform(nmf.transform(x))
    assert (np.isnan(rebuilt) == np.isnan(x)).all()
    weighted = np.sqrt(np.nansum(weights * (x - rebuilt) ** 2))
    assert_allclose(weighted, NMF(3).fit(clean).reconstruction_err_, rtol=1e-3)


def test_more_components_than_the_rank():
    x = parts(100, 20, 2, noise=0)[0]
    assert error(NMF(6).fit(x), x) < 1e-5


@solvers
def test_warns_when_it_has_not_converged(solver):
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        NMF(8, solver=solver, max_iter=2).fit(load_digits().data)
