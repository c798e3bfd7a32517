"""Rounding is not signal, and units do not matter."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer

import dfactor
from dfactor import ICA, NMF, PCA
from tests.planted import parts, with_spectrum

SOLVERS = ["covariance", "gram", "randomized"]


def score_error(found, x):
    """Of the worst column, against the exact SVD."""
    k, x = found.shape[1], np.asarray(x, np.float64)
    u, s, _ = np.linalg.svd(x - x.mean(axis=0), full_matrices=False)
    wanted = u[:, :k] * s[:k]
    return (
        np.linalg.norm(found * np.sign(np.vecdot(found.T, wanted.T)) - wanted, axis=0) / s[:k]
    ).max()


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("shape", [(610, 640), (50, 300), (900, 60)])
@pytest.mark.parametrize(("unit", "dtype"), [(1e4, "f8"), (1e7, "f8"), (1e6, "f4")])
def test_scores_and_axes_beside_a_feature_in_large_units(solver, shape, unit, dtype):
    x = with_spectrum(30 / np.arange(1, 41), *shape)
    x[:, 3] = unit * np.random.default_rng(1).normal(5, 1, len(x))
    x = x.astype(dtype)
    pca = PCA(6, solver=solver).fit(x)
    assert score_error(pca.transform(x), x) < 0.01
    assert_allclose(pca.components_ @ pca.components_.T, np.eye(6), atol=1e-5)


@pytest.mark.parametrize("shape", [(60, 1500), (900, 60)])
def test_the_same_with_a_gap(shape):
    x = with_spectrum(30 / np.arange(1, 41), *shape)
    x[:, 3] = 1e7 * np.random.default_rng(1).normal(5, 1, len(x))
    holed = x.copy()
    holed[4, 9] = np.nan
    assert score_error(PCA(6).fit(holed).transform(x), x) < 0.02


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("gap", [False, True])
def test_a_level_with_a_disturbed_last_digit_gets_no_loading(solver, kind, gap):
    x = with_spectrum([40, 30, 20, 1, 1], 300, 10) + 15
    level = pd.Series(np.full(330, 0.1)).cumsum().diff(30)[30:].to_numpy() / 30
    assert level.std() > 0
    more = np.column_stack([x, level])
    more[0, 0] = np.nan if gap else x[0, 0]
    pca = PCA(3, standardize=True, solver=solver).fit(kind(more))
    assert not pca.components_[:, -1].any()
    assert score_error(pca.transform(np.column_stack([x, level])), x / x.std(0, ddof=1)) < 0.01


def test_batches_keep_the_variances_of_features_in_small_units():
    x = load_breast_cancer().data * np.geomspace(1e4, 1e-4, 30)
    running = PCA(12).partial_fit(x[:200]).partial_fit(x[200:])
    assert score_error(running.transform(x), x) < 1e-3


@pytest.mark.parametrize("offset", [0, 30])
@pytest.mark.parametrize("seed", range(8))
def test_the_rank_of_float32_mixtures(seed, offset):
    rng = np.random.default_rng(seed)
    sources = rng.laplace(size=(3000, 4))
    x = (sources @ rng.normal(size=(4, 9)) + offset).astype("f4")
    assert np.count_nonzero(PCA().fit(x).explained_variance_) == 4
    found = ICA().fit_transform(x)
    assert found.shape[1] == 4
    assert abs(np.corrcoef(sources.T, found.T)[:4, 4:]).max(axis=1).min() > 0.99


def test_ica_of_channels_in_teslas_and_volts():
    rng = np.random.default_rng(0)
    x, units = rng.laplace(size=(3000, 4)) @ rng.normal(size=(4, 4)), [1e-15, 1e-13, 1e-5, 10]
    ica = ICA().fit(x * units)
    found = ica.transform(x * units)
    assert abs(np.corrcoef(found.T, ICA().fit_transform(x).T)[:4, 4:]).max(axis=1).min() > 0.9999
    assert_allclose(ica.inverse_transform(found) / units, x, atol=1e-8)
    assert ica.explained_variance_ratio_.sum() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("faint", [-4.4e-8, 6e-17, 4e-33])
@pytest.mark.parametrize("gaps", [0, 0.02, 0.3])
@pytest.mark.parametrize(
    "model",
    [*(PCA(3, solver=own) for own in SOLVERS), NMF(3), NMF(3, loss="kullback-leibler")],
    ids=[*SOLVERS, "nmf", "counts"],
)
def test_a_feature_of_almost_no_weight_is_rebuilt(model, gaps, faint):
    x = parts(200, 30, 3, noise=0.01)[0]
    x = x[:, x.any(axis=0)]
    holed = np.where(np.random.default_rng(0).random(x.shape) < gaps, np.nan, x)
    weights = np.r_[faint, np.ones(x.shape[1] - 1)]
    rebuilt = model.fit(holed, weights=weights).inverse_transform(model.transform(x))
    assert np.linalg.norm((rebuilt - x)[:, 0]) < 0.06 * np.linalg.norm(x[:, 0])


@pytest.mark.parametrize("model", [PCA(3), NMF(3), NMF(3, loss=1), NMF(3, loss=1.5)], ids=repr)
def test_a_feature_of_no_weight_is_unknown(model):
    x = parts(60, 12, 3)[0] + 0.1
    rebuilt = model.fit(x, weights=np.arange(12) > 0).inverse_transform(model.transform(x))
    assert np.isnan(rebuilt[:, 0]).all()
    assert np.linalg.norm((rebuilt - x)[:, 1:]) < 0.1 * np.linalg.norm(x)


def test_joint_tables_in_different_units_around_gaps():
    x = parts(300, 40, 3, noise=0.02)[0]
    holed = np.where(np.random.default_rng(0).random(x.shape) < 0.3, np.nan, x)
    tables = {"large": holed[:, :20] * 1e6, "small": holed[:, 20:] * 1e-3}
    found = dfactor.JointNMF(3).fit(tables).impute(tables) / np.repeat([1e6, 1e-3], 20)
    assert np.linalg.norm(found - x) < 0.04 * np.linalg.norm(x)
