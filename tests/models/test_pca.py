import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import decomposition
from sklearn.datasets import load_digits, load_wine

from dfactor import PCA, load
from tests.containers import Counted, values
from tests.planted import parts, with_spectrum

SOLVERS = ["covariance", "gram", "randomized"]
solvers = pytest.mark.parametrize("solver", SOLVERS)


def exact(x, k, center=True):
    x = np.asarray(x, np.float64)
    x = x - x[0] if center else x
    singular = np.linalg.svd(x - x.mean(axis=0) * center, compute_uv=False)
    return singular[:k] ** 2 / (len(x) - 1)


@solvers
def test_wine(solver):
    pca = PCA(10, standardize=True, solver=solver).fit(load_wine().data)
    assert_allclose(pca.explained_variance_[:3], [4.7059, 2.4970, 1.4461], atol=5e-5)
    assert_allclose(pca.explained_variance_ratio_.cumsum()[8:], [0.942, 0.962], atol=5e-4)


@solvers
@pytest.mark.parametrize("whiten", [False, True])
def test_agrees_with_scikit_learn(solver, whiten):
    x = load_digits().data[:400]
    ours = PCA(8, solver=solver, whiten=whiten, tol=1e-9).fit(x)
    theirs = decomposition.PCA(8, svd_solver="full", whiten=whiten).fit(x)
    for name in ["components_", "explained_variance_", "explained_variance_ratio_", "mean_"]:
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-5, err_msg=name)
    assert_allclose(ours.singular_values_, theirs.singular_values_)
    assert_allclose(ours.noise_variance_, theirs.noise_variance_)
    scores = theirs.transform(x)
    assert_allclose(ours.transform(x), scores, atol=1e-3)
    assert_allclose(ours.inverse_transform(scores), theirs.inverse_transform(scores), atol=1e-3)


@solvers
def test_every_container(form, solver, scheduler):
    x = parts(150, 40, 5)[0]
    expected = PCA(4, standardize=True).fit(x)
    data = form(x)
    pca = PCA(4, standardize=True, solver=solver, tol=1e-13).fit(data)
    assert_allclose(values(pca.components_), expected.components_, atol=1e-6)
    assert_allclose(values(pca.transform(data)), expected.transform(x), atol=1e-5)


@pytest.mark.parametrize("solver", ["auto", *SOLVERS])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("shape", [(900, 400), (300, 1100)])
@pytest.mark.parametrize(
    "spectrum",
    [lambda i: i**-0.5, lambda i: 1.0 + 0 * i, lambda i: 2.0**-i, lambda i: 1 - i / 3000],
    ids=["slow", "flat", "steep", "nearly flat"],
)
def test_every_spectrum_is_within_tol(spectrum, shape, dtype, solver):
    x = with_spectrum(spectrum(np.arange(1.0, min(shape))), *shape).astype(dtype)
    assert_allclose(PCA(18, solver=solver).fit(x).explained_variance_, exact(x, 18), rtol=1e-3)


@solvers
def test_variances_far_below_the_square_root_of_float64(solver):
    x = with_spectrum(2.0 ** -np.arange(99), 300, 100)
    assert_allclose(PCA(36, solver=solver).fit(x).explained_variance_, exact(x, 36), rtol=1e-3)


@pytest.mark.parametrize("tol", [1e-2, 1e-3, 1e-6])
def test_krylov_meets_tol_on_noise(tol):
    x = np.random.default_rng(0).standard_normal((3000, 1200))
    pca = PCA(20, solver="randomized", tol=tol).fit(x)
    assert_allclose(pca.explained_variance_, exact(x, 20), rtol=tol)


@solvers
@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(("dtype", "offset"), [("f4", 1e4), ("f8", 1e8)])
def test_large_mean(solver, kind, dtype, offset):
    x = np.random.default_rng(0).standard_normal((300, 70)) * np.linspace(0.5, 2, 70)
    x = (x + offset).astype(dtype)
    pca = PCA(5, solver=solver).fit(kind(x))
    assert_allclose(pca.explained_variance_, exact(x, 5), rtol=1e-3)
    assert_allclose(pca.transform(kind(x)).var(axis=0, ddof=1), exact(x, 5), rtol=1e-3)


def test_large_mean_in_many_rows():
    x = np.random.default_rng(0).standard_normal((300_000, 8), "f4") + np.float32(1e4)
    assert_allclose(PCA().fit(x).explained_variance_, exact(x, 8), rtol=1e-4)


def test_one_large_column_in_sparse_data():
    x = sp.random_array((500, 300), density=0.01, rng=0).toarray()
    x[:, 7] = 1e9 + np.random.default_rng(0).random(500)
    assert_allclose(PCA(5).fit(sp.csr_array(x)).explained_variance_, exact(x, 5), rtol=1e-3)


@pytest.mark.parametrize("dtype", ["u1", "i2", "u2", "i8", "?", "f2"])
@pytest.mark.parametrize("kind", [np.asarray, da.from_array])
def test_integers(dtype, kind):
    top = {"u1": 255, "?": 1, "f2": 2000}.get(dtype, 30000)
    x = np.random.default_rng(0).integers(0, top + 1, (500, 12)).astype(dtype)
    assert_allclose(PCA(5).fit(kind(x)).explained_variance_, exact(x, 5), rtol=1e-5)


@solvers
@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_standardizing_ignores_units_and_constants(solver, kind, dtype):
    x = load_wine().data
    odd = np.column_stack([x * np.logspace(-9, 9, 13), np.full(len(x), 0.1)]).astype(dtype)
    pca = PCA(3, standardize=True, solver=solver).fit(kind(odd))
    assert_allclose(pca.explained_variance_, [4.7059, 2.4970, 1.4461], rtol=1e-3)
    assert_array_equal(pca.components_[:, -1], 0)


@solvers
@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_float32_at_the_ends_of_its_range(solver, unit):
    x = (parts(200, 70, 5)[0] * unit).astype("f4")
    assert_allclose(PCA(4, solver=solver).fit(x).explained_variance_, exact(x, 4), rtol=1e-3)


@solvers
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_null_components_are_zero(solver, dtype):
    x = (with_spectrum([30, 10], 200, 40) + 3).astype(dtype)
    pca = PCA(5, whiten=True, solver=solver).fit(x)
    assert_allclose(pca.transform(x).std(axis=0, ddof=1), [1, 1, 0, 0, 0], atol=1e-4)
    assert_array_equal(pca.explained_variance_[2:], 0)


@solvers
def test_constant_data(solver):
    pca = PCA(2, solver=solver).fit(np.full((20, 5), 0.1))
    assert_array_equal(pca.explained_variance_ratio_, 0)
    assert_array_equal(pca.transform(np.ones((2, 5))), 0)


@solvers
def test_uncentred_is_truncated_svd(solver):
    x = sp.random_array((200, 90), density=0.1, rng=0, format="csr")
    pca = PCA(5, center=False, solver=solver, tol=1e-8).fit(x)
    assert_allclose(pca.explained_variance_, exact(x.toarray(), 5, center=False))
    assert_allclose(pca.transform(x), x @ pca.components_.T, atol=1e-12)


@solvers
@pytest.mark.parametrize("share", [0.3, 0.9, 0.99])
def test_share_of_variance(solver, share):
    x = with_spectrum(np.arange(1.0, 150) ** -0.7, 300, 150)
    expected = decomposition.PCA(share, svd_solver="full").fit(x).n_components_
    assert PCA(share, solver=solver).fit(x).n_components_ == expected


@pytest.mark.parametrize("seed", range(6))
def test_minka(seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((80, 25)) * np.maximum(3 * 0.85 ** np.arange(25), 1)
    assert PCA("mle").fit(x).n_components_ == decomposition.PCA("mle").fit(x).n_components_


@solvers
def test_feature_weights(solver):
    x, weights = parts(80, 30, 5)[0], np.linspace(0, 3, 30)
    pca = PCA(5, solver=solver, tol=1e-8).fit(x, weights=weights)
    assert_allclose(pca.explained_variance_, exact(x * np.sqrt(weights), 5))
    full = PCA(solver=solver).fit(x, weights=weights + 1)
    assert_allclose(full.inverse_transform(full.transform(x)), x, atol=1e-8)


@solvers
@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array, lambda x: da.from_array(x, 7)])
def test_empty_rows_and_columns_are_left_out(solver, kind):
    x = parts(60, 20, 4)[0]
    holed = np.insert(np.insert(x, [0, 5], np.nan, axis=1), [0] * 8 + [30], np.nan, axis=0)
    rows, columns = ~np.isnan(holed).all(axis=1), ~np.isnan(holed).all(axis=0)
    pca, expected = PCA(3, solver=solver).fit(kind(holed)), PCA(3).fit(x)
    assert pca.n_samples_ == 60
    assert_allclose(pca.components_[:, columns], expected.components_, atol=1e-8)
    assert np.isnan(pca.components_[:, ~columns]).all()
    scores = values(pca.transform(kind(holed)))
    assert_allclose(scores[rows], expected.transform(x), atol=1e-8)
    assert np.isnan(scores[~rows]).all()


def test_wide_data_chunked_by_column(scheduler):
    x = parts(30, 3000, 4)[0]
    x[3], x[:, 10] = np.nan, np.nan
    lazy, clean = da.from_array(x, (-1, 250)), np.delete(np.delete(x, 3, 0), 10, 1)
    pca = PCA(3).fit(lazy)
    assert (pca.solver_, pca.n_passes_) == ("gram", 2)
    scores = pca.transform(lazy).compute()
    assert np.isnan(scores[3]).all()
    assert_allclose(np.nanvar(scores, axis=0, ddof=1), exact(clean, 3))


def test_covariance_reads_once(tmp_path, scheduler):
    counted = Counted(parts(2000, 30, 5)[0].astype("f4"), tmp_path)
    pca = PCA(5).fit(counted.lazy((100, 30)))
    assert (pca.solver_, pca.n_passes_, counted.reads) == ("covariance", 1, 1)
    pca.transform(counted.lazy((100, 30)))
    assert counted.reads == 1


@given(cuts=st.lists(st.integers(1, 119), max_size=5, unique=True))
def test_partial_fit_equals_fit(cuts):
    x, pca = parts(120, 10, 4)[0] + 100, PCA(3, standardize=True)
    for batch in np.split(x, sorted(cuts)):
        pca.partial_fit(batch)
    assert_allclose(pca.components_, PCA(3, standardize=True).fit(x).components_, atol=1e-8)


def test_partial_fit_goes_on_after_fit_and_after_load(tmp_path):
    x = parts(120, 10, 4)[0]
    PCA(3).fit(x[:40]).partial_fit(x[40:80]).save(tmp_path / "m")
    pca = load(tmp_path / "m").partial_fit(x[80:])
    assert_allclose(pca.explained_variance_, exact(x, 3))


def test_a_covariance_that_cannot_fit_is_refused_or_avoided(tmp_path):
    counted = Counted(parts(3000, 1500, 4)[0], tmp_path)
    with dask.config.set({"dfactor.memory-limit": "40MB"}):
        with pytest.raises(MemoryError, match=r"1500 x 1500 covariance takes 17.*randomized"):
            PCA(3, solver="covariance").fit(counted.lazy((100, -1)))
        assert counted.reads == 0
        assert PCA(3).fit(counted.lazy((100, -1))).solver_ == "randomized"
