"""No argument, sample or value is quietly ignored or altered."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import dfactor
from dfactor import NMF, NTF, PCA, Preprocess
from tests.containers import values
from tests.planted import parts

X = parts(90, 16, 3, noise=0.3)[0] + 0.1
HOLED = np.where(np.random.default_rng(0).random(X.shape) < 0.3, np.nan, X)
COUNTS = np.random.default_rng(0).poisson(6 * parts(200, 80, 4)[0] + 0.3).astype("f4")


@pytest.mark.parametrize("x", [X, HOLED], ids=["complete", "gaps"])
@pytest.mark.parametrize("solver", ["auto", "mu"])
@pytest.mark.parametrize("loss", ["frobenius", 1, 0, 1.5, "logistic"])
def test_every_route_starts_as_init_says(x, solver, loss):
    def start(init, seed):
        model = NMF(3, loss=loss, solver=solver, init=init, ridge=0, tol=0, max_iter=1)
        return model.set_params(random_state=seed).fit(x / 1.1 / X.max()).components_

    assert np.abs(start("nndsvd", 0) - start("random", 0)).max() > 1e-4
    assert_allclose(start("nndsvd", 0), start("nndsvd", 1), atol=0.02)


@pytest.mark.parametrize("model", [PCA(2), NMF(2), NMF(2, loss=1)], ids=repr)
@pytest.mark.parametrize("lazy", [False, True])
def test_a_masked_weight_is_no_weight(model, lazy):
    masked = np.ma.array(np.r_[1e30, np.ones(15)], mask=np.arange(16) == 0)
    found = model.fit_transform(X, weights=da.from_array(masked, 5) if lazy else masked)
    assert_allclose(found, model.fit_transform(X[:, 1:]), atol=0.02)


def test_masked_weights_of_cells_and_masked_targets_are_gaps():
    mask, nmf = np.isnan(HOLED), NMF(3, ridge=0.1, tol=0, max_iter=5)
    weights = da.from_array(np.ma.array(np.where(mask, 1e9, 1), mask=mask), (20, 5))
    assert_allclose(nmf.fit(X, weights=weights).components_, nmf.fit(HOLED).components_, atol=1e-6)
    y, model = np.ma.array(np.where(mask, 1e9, X), mask=mask)[:, 0], dfactor.NMFRegressor()
    wanted = model.fit(X[:, 1:], HOLED[:, 0]).predict(X[:, 1:])
    for given in (y, da.from_array(y, 25)):
        assert_allclose(model.fit(X[:, 1:], given).predict(X[:, 1:]), wanted)


def test_ntf_takes_weights_that_lack_its_long_dim():
    rng = np.random.default_rng(0)
    clean = np.einsum("i,j,k->ijk", *(rng.uniform(1, 2, n) for n in (40, 5, 4)))
    x, weights = clean.copy(), np.ones((5, 4))
    x[:, 1, 2], weights[1, 2] = 1000, 0
    assert_allclose(NTF(1, ridge=0).fit(x, weights=weights).reconstruct(), clean, rtol=1e-2)


@pytest.mark.parametrize("order", [1, -1])
def test_samples_that_a_joint_table_lacks_are_named(order):
    tables = {"all": pd.DataFrame(X[:, :9]), "some": pd.DataFrame(X[:70, 9:])}
    with pytest.raises(ValueError, match="'some' lacks 20 of the samples"):
        dfactor.JointNMF(2).fit(dict(list(tables.items())[::order]))
    tables["some"] = tables["some"].reindex(range(90))
    assert dfactor.JointNMF(2).fit(dict(list(tables.items())[::order])).n_samples_ == 90


BATCHED = [
    (PCA, None),
    (dfactor.LinearDiscriminantAnalysis, np.arange(200) % 2),
    (dfactor.NMFRegressor, COUNTS[:, :3]),
]


@pytest.mark.parametrize(("kind", "y"), BATCHED)
def test_batches_take_only_steps_that_learn_nothing(kind, y):
    halves = [(COUNTS[at], None if y is None else y[at]) for at in np.split(np.arange(200), 2)]
    with pytest.raises(ValueError, match="n_top_features=None and a target_sum"):
        kind(1, preprocess=Preprocess(n_top_features=20)).partial_fit(*halves[0])
    steps = Preprocess(n_top_features=None, target_sum=100)
    running = kind(1, preprocess=steps).partial_fit(*halves[0]).partial_fit(*halves[1])
    wanted = kind(1, preprocess=steps).fit_transform(COUNTS, y)
    assert_allclose(running.transform(COUNTS), wanted, atol=0.02 * wanted.std())


@pytest.mark.parametrize(("kind", "y"), BATCHED)
def test_a_feature_that_only_a_later_batch_has_is_named(kind, y):
    frame = pd.DataFrame(COUNTS[:, :6], columns=list("abcdef"))
    model = kind(1).partial_fit(frame.drop(columns="e"), y)
    with pytest.raises(ValueError, match="1 features that the first one lacked: 'e'"):
        model.partial_fit(frame, y)


@pytest.mark.parametrize(("low", "high"), [(0.985, 0.9999), (0.3, 0.999), (0.995, 1.0)])
def test_shares_near_one_are_fitted_as_they_are(low, high):
    planted = parts(120, 25, 2, noise=0)[0]
    x = low + (high - low) * planted / planted.max()
    nmf = NMF(3, loss="logistic").fit(x)
    assert np.abs(nmf.inverse_transform(nmf.transform(x)) - x).max() < 0.02 * (high - low)


@pytest.mark.parametrize("options", [{}, {"solver": "mu"}, {"ridge": 1.0}, {"loss": 1.5}], ids=str)
@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("wide", [False, True])
def test_counts_where_the_fit_saw_only_zeros_move_no_score(options, kind, wide):
    x = np.tile(COUNTS[:20], 15) if wide else COUNTS.copy()
    x[:, :4] = 0
    nmf = NMF(4, **{"loss": 1, "tol": 1e-2} | options).fit(kind(x))
    later = x[:10].copy()
    later[:, :4] = 50
    assert_allclose(nmf.transform(kind(later)), nmf.transform(x[:10]), rtol=1e-3, atol=1e-2)


class TestLoggedData:
    @pytest.fixture
    def scanpy(self):
        return pytest.importorskip("scanpy")

    def logged(self, scanpy, kind=np.asarray, **options):
        adata = scanpy.AnnData(kind(COUNTS.copy()))
        adata.layers["counts"] = adata.X.copy()
        scanpy.pp.normalize_total(adata)
        scanpy.pp.log1p(adata, **options)
        adata.raw = adata
        return adata

    @pytest.mark.parametrize("kind", [np.asarray, sp.csr_matrix])
    @pytest.mark.parametrize("base", [None, 2])
    def test_it_is_not_logged_again(self, scanpy, kind, base, tmp_path):
        model = PCA(3, preprocess=Preprocess(n_top_features=30))
        wanted, adata = model.fit_transform(COUNTS), self.logged(scanpy, kind, base=base)
        assert_allclose(model.transform(adata), wanted, atol=1e-3)
        adata.write_h5ad(path := tmp_path / "cells.h5ad")
        for name in (None, "raw", "counts"):
            assert_allclose(
                values(model.fit_transform(dfactor.open(path, name))), wanted, atol=1e-3
            )

    def test_counts_that_were_put_back_are_counts(self, scanpy):
        adata, model = self.logged(scanpy), PCA(3, preprocess=Preprocess(n_top_features=30))
        adata.X = adata.layers["counts"]
        assert_allclose(model.fit_transform(adata), model.fit_transform(COUNTS), atol=1e-5)

    def test_normalized_counts_under_the_mark_are_counts(self, scanpy):
        adata, model = self.logged(scanpy), PCA(3, preprocess=Preprocess(n_top_features=30))
        adata.X = np.expm1(adata.X)
        assert_allclose(model.fit_transform(adata), model.fit_transform(COUNTS), atol=1e-3)

    def test_scaled_data_is_refused_until_the_counts_are_back(self, scanpy):
        adata, model = self.logged(scanpy), PCA(3, preprocess=Preprocess(n_top_features=30))
        scanpy.pp.scale(adata, zero_center=False, max_value=10)
        with pytest.raises(ValueError, match="logged and scaled"):
            model.fit(adata)
        adata.X = adata.layers["counts"]
        assert_allclose(model.fit_transform(adata), model.fit_transform(COUNTS), atol=1e-5)

    def test_each_table_has_its_own_mark(self, scanpy):
        model = dfactor.JointNMF(3, preprocess=Preprocess(n_top_features=None))
        wanted = model.fit_transform({"rna": scanpy.AnnData(COUNTS), "other": COUNTS[:, :9]})
        found = model.fit_transform({"rna": self.logged(scanpy), "other": COUNTS[:, :9]})
        assert_allclose(found, wanted, atol=1e-2)

    def test_without_the_mark_it_is_refused(self, scanpy):
        with pytest.raises(ValueError, match="looks logged already"):
            PCA(3, preprocess=Preprocess()).fit(self.logged(scanpy).to_df())
