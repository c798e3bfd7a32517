import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.decomposition import NMF as Reference
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import silhouette_samples
from sklearn.utils.estimator_checks import parametrize_with_checks

import dfactor
from dfactor import NMF, ConsensusNMF, Preprocess
from dfactor.solvers.nmf.restarts import silhouettes
from tests.cells import counts, labelled, real_counts
from tests.containers import Counted, sparse_chunks
from tests.memory import peak_growth
from tests.planted import likeness, ocean, parts


@parametrize_with_checks([ConsensusNMF(2, n_init=2)])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_planted_programs_are_found_and_a_spare_one_is_unstable():
    x, _, h = counts(600, 150, k=5)
    model = ConsensusNMF(5, n_init=8).fit(x)
    assert likeness(model.components_, h) > 0.99
    assert model.stability_.min() > 0.99
    assert ConsensusNMF(9, n_init=8).fit(x).stability_.min() < 0.8


def test_real_cells_are_fitted_as_well_as_by_scikit_learn():
    x = real_counts().X.log1p()
    model = ConsensusNMF(8, n_init=10).fit(x)
    error = np.linalg.norm(x.toarray() - model.inverse_transform(model.transform(x)))
    assert error == pytest.approx(model.reconstruction_err_, rel=1e-3)
    assert error < 1.0005 * Reference(8, max_iter=1000).fit(x).reconstruction_err_


def test_restarts_share_their_passes_whatever_the_chunking(scheduler, tmp_path):
    x, h = parts(9000, 40, 4)
    source = Counted(x, tmp_path)
    model = ConsensusNMF(4, n_init=10).fit(source.lazy((1000, -1)))
    assert model.n_passes_ <= 10
    assert source.reads == 1
    assert likeness(model.components_, h) > 0.999
    other = ConsensusNMF(4, n_init=10).fit(sparse_chunks(x, (777, 15)))
    np.testing.assert_allclose(other.components_, model.components_, atol=1e-3)


def test_memory_does_not_grow_with_samples_times_restarts():
    warm_up = """
    import numpy as np, dfactor
    rng = np.random.default_rng(0)
    x = rng.poisson(rng.gamma(0.3, size=(200_000, 4)) @ (10 * np.eye(4).repeat(3, 1))).astype("f4")
    dfactor.ConsensusNMF(4, n_init=2).fit(x[:50_000])
    """
    scores_of_all_restarts = 200_000 * 4 * 20 * 4
    assert peak_growth(warm_up, "dfactor.ConsensusNMF(4).fit(x)") < scores_of_all_restarts / 3


def test_silhouettes_are_scikit_learns():
    rng = np.random.default_rng(0)
    members = rng.random((1, 4, 9)) ** 3 + 0.4 * rng.random((6, 4, 9))
    members /= np.linalg.norm(members, axis=2, keepdims=True)
    expected = silhouette_samples(members.reshape(24, 9), np.tile(range(4), 6), metric="cosine")
    np.testing.assert_allclose(silhouettes(members), expected.reshape(6, 4).mean(axis=0))


@pytest.mark.parametrize("factor", [1e-20, 1e20])
def test_units_do_not_matter(factor):
    x = parts(100, 30, 3)[0].astype("f4")
    plain, scaled = (ConsensusNMF(3, n_init=3).fit(x * np.float32(f)) for f in (1, factor))
    np.testing.assert_allclose(scaled.components_, plain.components_, atol=2e-3)
    np.testing.assert_allclose(scaled.weights_ / factor, plain.weights_, rtol=1e-2)


@pytest.mark.parametrize(("normalize", "order"), [("l1", 1), ("l2", 2)])
def test_weights_are_the_norms_of_the_scores(normalize, order):
    x = sp.csr_array(counts(200, 50)[0])
    model = ConsensusNMF(4, n_init=3, normalize=normalize).fit(x)
    np.testing.assert_allclose(np.linalg.norm(model.components_, order, axis=1), 1)
    np.testing.assert_allclose(np.linalg.norm(model.transform(x), order, 0), model.weights_, 1e-2)


def test_land_comes_back_as_nan():
    result = ocean().chunk(time=25).dfactor.consensus_nmf(3, n_init=3)
    assert result.components.isnull().sum() == 3 * 6
    assert isinstance(result.scores.data, da.Array)
    assert np.isfinite(result.scores).all()


def test_save_and_load_with_preprocessing(tmp_path):
    cells = labelled(counts(150, 60)[0])
    model = ConsensusNMF(4, n_init=3, preprocess=Preprocess(n_top_features=30)).fit(cells)
    model.save(tmp_path / "model.zarr")
    loaded = dfactor.load(tmp_path / "model.zarr")
    assert loaded.stability_.equals(model.stability_)
    assert loaded.transform(cells).equals(model.transform(cells))


def test_limits_are_named():
    x = parts(50, 20, 3)[0]
    with pytest.raises(ValueError, match="n_init cannot be 1"):
        ConsensusNMF(2, n_init=1).fit(x)
    with pytest.raises(ValueError, match="n_components=21 is more"):
        ConsensusNMF(21).fit(x)
    with pytest.warns(ConvergenceWarning):
        ConsensusNMF(3, n_init=2, max_iter=2).fit(x)


def test_each_restart_converges_on_all_rows():
    x = parts(12_000, 30, 9, noise=0.9)[0]
    errors = ConsensusNMF(3, n_init=2, tol=1e-10).fit(x).restart_errors_
    np.testing.assert_allclose(errors, NMF(3, tol=1e-10).fit(x).reconstruction_err_, rtol=1e-7)
