"""On many rows, the samples do nearly all the work, and the answer does not pay for it."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.datasets import load_sample_image
from sklearn.feature_extraction.image import extract_patches_2d

import dfactor
from dfactor import NMF
from dfactor.solvers.nmf import first_pass
from tests.planted import likeness, parts


@pytest.fixture(scope="module")
def patches():
    photo = load_sample_image("flower.jpg")
    cut = extract_patches_2d(photo, (4, 4), max_patches=120_000, random_state=0)
    return cut.reshape(len(cut), -1).astype("f4") + 1


def counts(rows=100_000):
    x, h = parts(rows, 40, 4, noise=0)
    return sp.csr_array(np.random.default_rng(0).poisson(x * 20 / x.sum(1).mean()).astype("f4")), h


@pytest.mark.parametrize("loss", ["frobenius", "kullback-leibler"])
def test_three_passes_do_what_many_do_without_a_large_sample(patches, loss, monkeypatch):
    quick = NMF(6, loss=loss).fit(patches)
    monkeypatch.setattr(first_pass, "_LARGEST_SHARE", 0)
    slow = NMF(6, loss=loss).fit(patches)
    assert quick.n_passes_ <= 3 < slow.n_passes_
    assert quick.reconstruction_err_ <= 1.002 * slow.reconstruction_err_


def test_a_small_tol_still_converges():
    x = parts(60_000, 30, 4, noise=0.5)[0]
    h = NMF(4, tol=1e-10).fit(x).components_
    w = NMF(4, tol=0, max_iter=1).fit(x, H=h).transform(x)
    gradient = w.T @ (w @ h - x)
    assert np.abs(np.where(h > 0, gradient, np.minimum(gradient, 0))).max() < 1e-5 * (w.T @ x).max()


@pytest.mark.parametrize("loss", ["frobenius", "kullback-leibler"])
def test_planted_counts_whatever_the_chunking(loss, scheduler):
    x, h = counts()
    nmf = NMF(4, loss=loss).fit(x)
    assert likeness(nmf.components_, h) > 0.99
    assert nmf.n_passes_ <= 3
    lazy = NMF(4, loss=loss).fit(da.from_array(x, (23_000, -1)))
    assert_allclose(lazy.components_, nmf.components_, atol=1e-3)


def test_many_gaps_take_few_passes_and_keep_a_rare_group():
    x, h = parts(50_000, 24, 3, noise=0.3)
    x, rare = np.hstack([x, np.zeros((len(x), 6))]), np.r_[np.zeros(24), np.ones(6)]
    x[-8:] = 50 * rare * np.linspace(1, 2, 8)[:, None]
    nmf = NMF(4).fit(np.where(np.random.default_rng(0).random(x.shape) < 0.2, np.nan, x))
    assert nmf.n_passes_ <= 20
    assert likeness(nmf.components_, np.vstack([np.pad(h, [(0, 0), (0, 6)]), rare])) > 0.98


def test_rank_and_consensus_from_raw_counts_take_four_passes():
    x, steps = counts()[0], dfactor.Preprocess(n_top_features=30)
    assert dfactor.ConsensusNMF(4, n_init=4, preprocess=steps).fit(x).n_passes_ <= 4
    assert dfactor.select_rank(x, [2, 4, 12], n_init=2, preprocess=steps).n_passes_ <= 4


def test_a_high_rank_on_components_that_are_nearly_alike(patches):
    x = patches[:3000]
    nmf = NMF(36, max_iter=2000).fit(x)
    error = np.linalg.norm(x - nmf.transform(x).astype("f8") @ nmf.components_)
    assert_allclose(nmf.reconstruction_err_, error, rtol=0.01)
    assert error < 1.5 * np.linalg.norm(np.linalg.svd(x.astype("f8"), compute_uv=False)[36:])


def test_the_error_is_true_at_a_rank_above_that_of_the_data(patches):
    x = np.tile(patches[:40_000, ::13], 5)
    nmf = NMF(7).fit(x)
    error = np.linalg.norm(x - nmf.transform(x).astype("f8") @ nmf.components_)
    assert abs(nmf.reconstruction_err_ - error) < 1e-5 * np.linalg.norm(x)
