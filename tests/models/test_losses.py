"""NMF under every loss, against plain NumPy."""

import dask.array as da
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.special import kl_div, rel_entr
from sklearn import decomposition
from sklearn.datasets import load_digits

import dfactor
from dfactor import NMF
from dfactor.ops.ratios import ratio_products
from tests.containers import Counted, sparse_chunks, values
from tests.planted import likeness, parts

KL = "kullback-leibler"
BETAS = {"frobenius": 2, KL: 1, "itakura-saito": 0, 0.5: 0.5, 1.5: 1.5, 3: 3}
losses = pytest.mark.parametrize("loss", [*BETAS, "logistic"])


def shares(n=40, p=12, k=3, noise=0.1):
    x = parts(n, p, k, noise)[0] + 0.05
    return x / x.max() / 1.1


def holed(x):
    return np.where(np.random.default_rng(1).random(x.shape) < 0.3, np.nan, x)


def counts(n, p, k=4):
    x, h = parts(n, p, k)
    return np.random.default_rng(0).poisson(x).astype("f4"), h


def cell_losses(loss, x, y):
    if loss == "logistic":
        return rel_entr(x, y) + rel_entr(1 - x, 1 - y)
    if (b := BETAS[loss]) in (0, 1):
        return kl_div(x, y) if b else x / y - np.log(x / y) - 1
    return (x**b + (b - 1) * y**b - b * x * y ** (b - 1)) / (b * (b - 1))


def reference_step(loss, x, a, w, h):
    y, beta = w @ h, BETAS.get(loss, 2)
    curvature = a / (y * (1 - y)) if loss == "logistic" else a * y ** (beta - 2)
    ratio = ((curvature * x) @ h.T) / ((curvature * y) @ h.T)
    if loss != "logistic":
        return w * ratio ** (1 / (2 - beta) if beta < 1 else 1 / (beta - 1) if beta > 2 else 1)
    new = w.copy()
    for i, seen in enumerate(a > 0):
        slope = (curvature[i] * (y[i] - x[i])) @ h.T
        for power in 3.0 ** -np.arange(25):
            tried = w[i] * ratio[i] ** power
            old, now = (cell_losses(loss, x[i], r @ h)[seen] @ a[i, seen] for r in (w[i], tried))
            if now <= old + 1e-4 * slope @ (tried - w[i]):
                new[i] = tried
                break
    return new


@losses
@pytest.mark.parametrize("weighted", [False, True])
def test_multiplicative_updates_step_for_step(loss, weighted):
    rng, x = np.random.default_rng(0), shares()
    w, h = rng.uniform(0.1, 0.5, (40, 3)), rng.uniform(0.1, 0.5, (3, 12))
    data, weights = (holed(x), rng.uniform(0.5, 2, x.shape)) if weighted else (x, None)
    nmf = NMF(loss=loss, solver="mu", ridge=0, tol=0, max_iter=12)
    nmf.fit(da.from_array(data, (17, 5)), W=w, H=h, weights=weights)
    a, expected = np.where(np.isnan(data), 0, weights if weighted else 1), []
    for _ in range(12):
        w = reference_step(loss, x, a, w, h)
        h = reference_step(loss, x.T, a.T, h.T, w.T).T
        expected.append((a * cell_losses(loss, x, w @ h))[a > 0].sum())
    assert_allclose(nmf.loss_curve_, expected, rtol=1e-8)
    assert likeness(nmf.components_, h) > 1 - 1e-10


@losses
@pytest.mark.parametrize("solver", ["auto", "mu"])
@pytest.mark.parametrize(
    "penalty", [{"ridge": 0.1}, {"alpha_H": 0.02, "l1_ratio": 0.5, "orthogonality": 0.02}], ids=str
)
def test_the_loss_never_rises(loss, solver, penalty):
    nmf = NMF(3, loss=loss, solver=solver, tol=0, max_iter=25, **{"ridge": 0} | penalty)
    curve = nmf.fit(holed(shares())).loss_curve_
    assert len(curve) == 25
    assert (np.diff(curve) <= 1e-10 * curve[0]).all()


@losses
def test_the_default_solver_beats_plain_updates(loss):
    auto, mu = (NMF(3, loss=loss, solver=s, tol=0, max_iter=40) for s in ("auto", "mu"))
    assert auto.fit(shares()).loss_curve_[-1] < mu.fit(shares()).loss_curve_[-1]


@losses
def test_transform_minimises_each_rows_loss_and_survives_saving(loss, tmp_path):
    x = holed(shares())
    NMF(3, loss=loss, ridge=0, tol=0, max_iter=40).fit(x).save(tmp_path / "m.zarr")
    nmf = dfactor.load(tmp_path / "m.zarr")
    w, h = nmf.transform(x), nmf.components_
    assert_allclose(nmf.transform(x[7:8]), w[7:8], atol=1e-6)
    for row, scores in zip(x[:4], w, strict=False):

        def total(v, row=row):
            return np.nansum(cell_losses(loss, row, np.clip(v @ h, 1e-30, 1 - 1e-12)))

        best = scipy.optimize.minimize(total, scores + 0.01, bounds=[(0, None)] * 3, tol=1e-14)
        assert total(scores) <= best.fun * (1 + 1e-6) + 1e-12


@pytest.mark.parametrize("loss", list(BETAS))
@pytest.mark.parametrize("gaps", [False, True])
def test_units_do_not_matter(loss, gaps):
    x, errors = holed(shares()) if gaps else shares(), []
    for unit in (1, 1e-20, 1e20):
        scaled = (x * unit).astype("f4")
        nmf = NMF(3, loss=loss, ridge=0, tol=0, max_iter=30).fit(scaled)
        errors.append(np.nanstd(nmf.transform(scaled).astype("f8") @ nmf.components_ / unit - x))
    assert_allclose(errors, errors[0], rtol=0.01)


@pytest.mark.parametrize("loss", ["frobenius", KL, "itakura-saito", "logistic"])
@pytest.mark.parametrize("gaps", [False, True])
def test_wide_data(loss, gaps):
    x = shares(14, 1100, 2, noise=0.01)
    lazy = da.from_array(holed(x) if gaps else x, (-1, 600))
    nmf = NMF(2, loss=loss, ridge=0, tol=0, max_iter=25).fit(lazy)
    rebuilt = values(nmf.inverse_transform(nmf.transform(lazy)))
    misfit = np.nansum(cell_losses(loss, values(lazy), rebuilt))
    assert 0.5 < misfit / nmf.loss_curve_[-1] < 1.001
    assert misfit < 0.2 * np.nansum(cell_losses(loss, values(lazy), x.mean()))


@pytest.mark.parametrize("k", [3, 40])
def test_ratio_products(k):
    rng, x = np.random.default_rng(0), counts(50, 20)[0]
    w, ht = rng.random((50, k), "f4") + 0.1, rng.random((20, k), "f4") + 0.1
    ratio = x / (w @ ht.T)
    expected = ratio @ ht, ratio.T @ w, rel_entr(x, w @ ht.T).sum()
    for form in (x, sp.csr_array(x)):
        for found, wanted in zip(ratio_products(form, w, ht), expected, strict=True):
            assert_allclose(found, wanted, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_counts_are_fitted_better_than_by_scikit_learn():
    x = sp.csr_array(load_digits().data[:500])
    theirs = decomposition.NMF(8, beta_loss=KL, solver="mu", random_state=0).fit(x)
    ours = NMF(8, loss=KL, n_init=3).fit(x)
    assert ours.reconstruction_err_ <= theirs.reconstruction_err_
    assert ours.n_passes_ < theirs.n_iter_
    exact = kl_div(x.toarray(), ours.transform(x) @ ours.components_).sum()
    assert_allclose(exact, ours.loss_curve_[-1], rtol=2e-3)


@pytest.mark.parametrize("solver", ["auto", "mu"])
def test_counts_in_any_form(solver, scheduler, tmp_path):
    x = counts(120, 25)[0].astype("f8")
    nmf = NMF(4, loss=KL, solver=solver, tol=0, max_iter=8)
    expected, counted = nmf.fit(x).components_, Counted(x, tmp_path)
    for data in (sp.csc_array(x), sparse_chunks(x, (41, 13)), counted.lazy((50, -1))):
        assert_allclose(nmf.fit(data).components_, expected, atol=1e-7)
    assert counted.reads == 1


def test_many_counts_converge_on_a_sample():
    x, h = counts(20_000, 30)
    nmf = NMF(4, loss=KL).fit(x)
    assert nmf.loss_curve_[-1] < 1.001 * NMF(loss=KL).fit(x, H=h).loss_curve_[-1]
    assert nmf.n_passes_ < 40


@pytest.mark.parametrize("solver", ["auto", "mu"])
def test_sparse_counts_are_never_made_dense(solver, monkeypatch):
    x = sp.csr_array(counts(60, 20)[0])
    monkeypatch.setattr("dfactor.solvers.nmf.weighted.layout.dense", None)
    nmf = NMF(3, loss=KL, solver=solver, tol=0, max_iter=5)
    assert np.isfinite(nmf.fit_transform(x)).all()


@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(
    ("loss", "value", "cause"),
    [
        ("itakura-saito", 0, "Itakura-Saito loss needs values above 0, not 0"),
        ("logistic", 1.5, "logistic loss needs values from 0 to 1, not 1.5"),
        (KL, -2, "Negative values in data, such as -2"),
        (0.5, -2, "Negative values in data, such as -2"),
        (3, np.inf, "infinity"),
    ],
)
def test_values_outside_the_domain(kind, loss, value, cause):
    x = shares()
    fitted = NMF(2, loss=loss, tol=0, max_iter=2).fit(x)
    x[23, 5] = value
    for use in (NMF(2, loss=loss).fit, fitted.transform):
        with pytest.raises(ValueError, match=f"{cause}; see row 23, column 5"):
            use(kind(x))


def test_yes_or_no_is_fitted_better_than_by_its_true_probabilities():
    rng = np.random.default_rng(0)
    chances = rng.dirichlet([0.3] * 3, 80) @ rng.beta(0.3, 0.3, (3, 20))
    x = rng.random(chances.shape) < chances
    nmf = NMF(3, loss="logistic", tol=0, max_iter=50)
    y = nmf.inverse_transform(nmf.fit_transform(x))
    assert y.max() < 1
    assert (
        cell_losses("logistic", 1.0 * x, y).sum() < cell_losses("logistic", 1.0 * x, chances).sum()
    )


def test_hals_is_for_the_squared_loss():
    with pytest.raises(ValueError, match="cannot minimise"):
        NMF(2, loss=KL, solver="hals").fit(shares())


@pytest.mark.parametrize("loss", ["frobenius", KL])
def test_orthogonality_separates_the_components(loss):
    x, overlaps = load_digits().data[:150], []
    for penalty in (0, 0.03, 0.5):
        h = NMF(5, loss=loss, orthogonality=penalty, tol=1e-3).fit(x).components_
        assert_allclose(np.linalg.norm(h, axis=1), 1)
        overlaps.append(np.abs(h @ h.T - np.eye(5)).mean())
    assert overlaps[0] > overlaps[1] > 0.005 > overlaps[2]
