"""A few gaps change little: not the answer, the passes or the memory."""

import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits

import dfactor
from dfactor import NMF, NTF, PCA
from tests.planted import likeness, parts, with_spectrum


def with_a_gap(x):
    x = x.copy()
    x[(11, 4, 2)[: x.ndim]] = np.nan
    return x


def holed(x, share):
    return np.where(np.random.default_rng(3).random(x.shape) < share, np.nan, x)


def graded(n=900, p=70):
    """The weakest part is a hundredth of the strongest, and still far above the noise."""
    rng = np.random.default_rng(5)
    clean = rng.gamma(0.4, size=(n, 5)) * np.geomspace(1, 0.01, 5) @ rng.gamma(0.4, size=(5, p))
    return np.abs(clean + rng.normal(0, 0.002, clean.shape))


def error(model, x):
    return np.nansum((model.inverse_transform(model.transform(x)) - x) ** 2)


@pytest.mark.parametrize(
    "model",
    [
        NMF(5),
        NMF(5, loss=1),
        NMF(5, loss=0),
        NMF(5, alpha_H=1e-3),
        dfactor.ConsensusNMF(5, n_init=3),
    ],
    ids=repr,
)
@pytest.mark.parametrize("shape", [(900, 70), (9000, 30), (40, 1200)])
def test_nmf_with_one_gap_is_nmf(model, shape):
    x = graded(*shape)
    wanted, passes = error(model.fit(x), x), model.n_passes_
    assert error(model.fit(with_a_gap(x)), x) < 1.05 * wanted
    assert model.n_passes_ <= 1.5 * passes + 1


def test_a_sample_that_is_nearly_empty_costs_no_component():
    x = graded()
    emptied = x.copy()
    emptied[3, 4:] = np.nan
    assert error(NMF(5).fit(emptied), x) < 1.1 * error(NMF(5).fit(x), x)


@pytest.mark.parametrize("missing", [(11, 4, 2), (slice(None), 4, 2)], ids=["cell", "fibre"])
def test_ntf_with_few_gaps_is_ntf(missing):
    rng = np.random.default_rng(0)
    truth = np.einsum("ir,jr,kr->ijk", *(rng.gamma(1, size=(n, 3)) for n in (60, 9, 8)))
    x = truth.copy()
    x[missing] = np.nan
    ntf = NTF(3).fit(x)
    assert ntf.n_passes_ == NTF(3).fit(truth).n_passes_
    assert_allclose(ntf.impute(x), truth, atol=1e-3 * truth.max())


@pytest.mark.parametrize("loss", ["frobenius", "kullback-leibler"])
def test_sparse_data_with_a_gap_stays_sparse(loss):
    x = sp.random_array((6000, 4000), density=0.008, format="csr", rng=0)
    x.data[7] = np.nan
    model = NMF(4, loss=loss, tol=1e-2)
    model.fit(x[:50])
    tracemalloc.start()
    assert np.isfinite(model.fit_transform(x)).all()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6000 * 4000 * 8 / 5


@pytest.mark.parametrize("share", [0, 0.01])
def test_wide_pca_with_gaps_holds_nothing_for_each_feature(share):
    x = with_spectrum(300 * 0.8 ** np.arange(25), 40, 60_000).astype("f4") + 280
    gappy, peaks, scores = with_a_gap(holed(x, share)), [], []
    PCA(20).fit_transform(gappy[:, :2000])
    for data in (x, gappy):
        tracemalloc.start()
        scores.append(PCA(20).fit_transform(data))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 60_000 * 21**2 * 8 / 2  # Half of a Gram matrix for each feature.
    assert np.abs(abs(scores[1]) - abs(scores[0])).max() < 1e-3 * np.abs(scores[0]).max()


@pytest.mark.parametrize("components", [None, 0.9, "mle"])
def test_pca_with_a_gap_takes_every_kind_of_n_components(components):
    x = with_spectrum(np.r_[100, 60, 40, np.linspace(2, 1, 77)], 400, 80)
    exact, pca = PCA(components).fit(x), PCA(components).fit(with_a_gap(x))
    assert pca.n_components_ == exact.n_components_
    assert_allclose(pca.explained_variance_[:3], exact.explained_variance_[:3], rtol=1e-3)


@pytest.mark.parametrize("options", [{}, {"standardize": True}, {"center": False}], ids=str)
@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array, lambda x: da.from_array(x, (9, 40))])
def test_em_over_features_is_em_over_samples(options, kind):
    x = holed(parts(30, 90, 4, noise=0.3)[0] + 0.1, 0.15)
    x[5], x[:, 7] = np.nan, np.nan
    tall = PCA(3, solver="covariance", tol=1e-7, **options).fit(x)
    wide = PCA(3, solver="gram", tol=1e-7, **options).fit(kind(x))
    assert_allclose(wide.explained_variance_, tall.explained_variance_, rtol=1e-4)
    assert_allclose(wide.impute(x), tall.impute(x), atol=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_the_chosen_ridge_does_no_harm_where_none_is_needed(seed):
    truth = parts(70, 40, 3, noise=0, seed=seed)[0] + 0.2
    x = holed(truth * np.random.default_rng(seed).normal(1, 0.01, truth.shape), 0.45)
    errors = [np.std(NMF(4, ridge=r).fit(x).impute(x) - truth) for r in ("auto", 0)]
    assert errors[0] < 1.5 * errors[1]


@pytest.mark.parametrize(("share", "form"), [(0.05, "matrix"), (0.3, "matrix"), (0.05, "table")])
def test_a_rare_group_is_found_among_gaps(share, form):
    rng = np.random.default_rng(6)
    h, w = rng.gamma(0.5, size=(4, 36)), rng.gamma(0.5, size=(12_000, 4)) * [1, 1, 1, 0]
    w[5000:5030] = [0, 0, 0, 1]
    x = holed(np.abs(w @ h + rng.normal(0, 0.04, (len(w), 36))), share)
    if form == "table":
        table = pd.DataFrame(x).stack().dropna().rename_axis(["i", "j"]).reset_index(name="x")
        nmf = NMF(4).fit(table, ids="i,j", value="x")
    else:
        nmf = NMF(4).fit(x)
    assert likeness(np.asarray(nmf.components_), h) > 0.95


def test_few_gaps_are_filled_as_well_as_under_a_chosen_ridge():
    x = load_digits().data
    gappy = holed(x, 0.05)
    fast, ridged = (NMF(10, ridge=ridge).fit(gappy) for ridge in ("auto", 40))
    assert (fast.ridge_, fast.n_passes_) == (0, 1)
    assert np.std(fast.impute(gappy) - x) < 1.02 * np.std(ridged.impute(gappy) - x)


def test_the_rank_is_chosen_as_without_them():
    x = parts(400, 60, 4)[0]
    whole, gappy = (dfactor.select_rank(own, range(2, 7), n_init=2) for own in (x, holed(x, 0.03)))
    assert gappy.rank == whole.rank == 4
    assert_allclose(gappy.table.held_out_error[:3], whole.table.held_out_error[:3], rtol=0.05)
