import datetime
import enum

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.sparse as sp
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from sklearn import discriminant_analysis as peer
from sklearn.datasets import load_breast_cancer, load_digits, load_wine

import dfactor
from dfactor import LinearDiscriminantAnalysis as LDA
from dfactor import QuadraticDiscriminantAnalysis as QDA
from tests.containers import Counted, values

both = pytest.mark.parametrize("model", [LDA, QDA])
X, Y = load_wine(return_X_y=True)


def scatters(x, y):
    means = np.array([x[y == c].mean(axis=0) for c in np.unique(y)])[y]
    return (means - x.mean(axis=0)).T @ (means - x.mean(axis=0)), (x - means).T @ (x - means)


@pytest.mark.parametrize("load", [load_wine, load_digits, load_breast_cancer])
@pytest.mark.parametrize("uneven", [False, True])
def test_lda_agrees_with_scikit_learn(load, uneven):
    x, y = load(return_X_y=True)
    priors = np.arange(1.0, y.max() + 2) / np.arange(1, y.max() + 2).sum() if uneven else None
    found = LDA(priors=priors).fit(x, y)
    wanted = peer.LinearDiscriminantAnalysis(priors=priors).fit(x, y)
    for name in ("means_", "priors_", "xbar_", "explained_variance_ratio_", "coef_", "intercept_"):
        np.testing.assert_allclose(getattr(found, name), getattr(wanted, name), 1e-6, 1e-8)
    for name in ("predict", "predict_proba", "decision_function"):
        np.testing.assert_allclose(getattr(found, name)(x), getattr(wanted, name)(x), atol=1e-7)
    np.testing.assert_allclose(abs(found.transform(x)), abs(wanted.transform(x)), atol=1e-7)


@pytest.mark.parametrize("shrinkage", [None, 0.2])
def test_shrinkage_and_qda_agree_with_scikit_learn(shrinkage):
    for ours, theirs in [(LDA, "Linear"), (QDA, "Quadratic")]:
        theirs = getattr(peer, f"{theirs}DiscriminantAnalysis")(solver="eigen", shrinkage=shrinkage)
        found = ours(shrinkage=shrinkage).fit(X, Y).predict_proba(X)
        np.testing.assert_allclose(found, theirs.fit(X, Y).predict_proba(X), atol=1e-8)


def test_qda_transforms_to_mahalanobis_distances():
    rest = X - X[Y == 1].mean(axis=0)
    squares = (rest * np.linalg.solve(np.cov(X[Y == 1].T, ddof=0), rest.T).T).sum(axis=1)
    np.testing.assert_allclose(QDA().fit_transform(X, Y)[:, 1] ** 2, squares)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_the_trace_ratio_is_the_global_optimum(count):
    w = LDA(count, criterion="trace_ratio").fit(X, Y).components_
    between, within = scatters(X, Y)
    ratio = np.trace(w @ between @ w.T) / np.trace(w @ within @ w.T)
    np.testing.assert_allclose(w @ w.T, np.eye(count), atol=1e-10)
    # At the optimum, and only there, the top eigenvalues of Sb - ratio Sw add up to zero.
    assert abs(np.linalg.eigvalsh(between - ratio * within)[-count:].sum()) < 1e-6


@both
def test_automatic_shrinkage_helps_with_few_samples_and_ignores_units(model):
    x, y = load_digits(return_X_y=True)
    plain, shrunk = (model(shrinkage=s).fit(x[:70], y[:70]) for s in (None, "auto"))
    assert shrunk.score(x[900:], y[900:]) > plain.score(x[900:], y[900:]) + 0.1
    units = np.logspace(-9, 9, 64)
    scaled = model(shrinkage="auto").fit(x[:70] * units, y[:70])
    np.testing.assert_allclose(scaled.predict_proba(x * units), shrunk.predict_proba(x), atol=1e-7)


@pytest.mark.parametrize("model", [LDA(), LDA(criterion="trace_ratio"), QDA()], ids=repr)
@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array, np.float32])
def test_odd_columns_and_more_features_than_samples(model, kind):
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((len(Y), 4))
    leaked = kind(np.column_stack([noise, Y * 0.1]))
    assert model.fit(leaked, Y).score(leaked, Y) == 1

    wanted = model.fit(kind(X), Y).predict_proba(kind(X))
    padded = np.column_stack([X, np.full(len(X), 0.1), X[:, 0]])
    model.fit(kind(padded), Y)
    padded[:, -2] = 7
    np.testing.assert_allclose(model.predict_proba(kind(padded)), wanted, atol=1e-5)

    wide = rng.standard_normal((len(Y), 150)) + rng.standard_normal((3, 150))[Y]
    assert model.fit(kind(wide[::4]), Y[::4]).score(kind(wide), Y) == 1


@both
@pytest.mark.parametrize(
    ("dtype", "offset", "unit"), [("f4", 1e4, 1), ("f8", 1e8, 1), ("f4", 0, 1e20), ("f4", 0, 1e-22)]
)
def test_offsets_and_units(model, dtype, offset, unit):
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=20_000)
    x = ((rng.standard_normal((len(y), 120)) + np.eye(120)[y] + offset) * unit).astype(dtype)
    plain = x.astype(float) / unit - offset
    found, wanted = model().fit(x, y), model().fit(plain, y)
    np.testing.assert_allclose(
        found.predict_proba(x[:99]), wanted.predict_proba(plain[:99]), atol=1e-4
    )
    assert found.n_passes_ <= (1 if unit == 1 else 2)


def test_float32_is_summed_again_when_it_loses_the_telling_direction():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=20_000)
    x = rng.standard_normal((len(y), 120)).astype("f4")
    x[:, 1] = x[:, 0] + 1e-4 * (x[:, 1] + 3 * y)
    model = LDA().fit(x, y)
    wanted = scipy.linalg.eigh(*scatters(x.astype(float), y))[1][:, -1] * np.sqrt(len(y))
    np.testing.assert_allclose(abs(model.components_[0]), abs(wanted), 1e-4, 1e-5)


@both
def test_one_read_with_lazy_labels_and_classes_absent_from_most_blocks(model, scheduler, tmp_path):
    counted, names = Counted(X, tmp_path), np.array(["c", "a", "b"])[Y]
    x, y = counted.lazy((20, 13)), da.from_array(names, 33)
    fitted = model().fit(x, y)
    results = fitted.predict(x), fitted.predict_proba(x), fitted.transform(x)
    assert (counted.reads, fitted.n_passes_) == (1, 1)
    assert all(isinstance(own, da.Array) for own in results)
    wanted = model().fit(X, names)
    assert np.array_equal(results[0].compute(), wanted.predict(X))
    np.testing.assert_allclose(results[1].compute(), wanted.predict_proba(X), atol=1e-9)
    assert fitted.score(x, y) == (wanted.predict(X) == names).mean()


@both
@given(cuts=st.sets(st.integers(1, len(X) - 1), max_size=5))
def test_batches_add_up_to_one_fit(model, cuts):
    fitted, y = model(shrinkage="auto"), np.array(["late", "early", "mid"])[Y]
    for rows in np.split(np.arange(len(X)), sorted(cuts)):
        fitted.partial_fit(X[rows], list(y[rows]))
    wanted = model(shrinkage="auto").fit(X, y)
    np.testing.assert_allclose(fitted.predict_proba(X), wanted.predict_proba(X), atol=1e-9)


@both
def test_batches_go_on_after_loading_and_may_list_classes_to_come(model, tmp_path):
    fitted = model(priors=[0.2, 0.3, 0.5]).partial_fit(X[:30], Y[:30], classes=[0, 1, 2])
    with pytest.raises(ValueError, match="only one class"):
        fitted.predict(X)
    assert not fitted.partial_fit(X[30:99], Y[30:99]).predict_proba(X)[:, 2].any()
    fitted.save(tmp_path / "model.zarr")
    fitted = dfactor.load(tmp_path / "model.zarr").partial_fit(X[99:], Y[99:])
    wanted = model(priors=[0.2, 0.3, 0.5]).fit(X, Y)
    np.testing.assert_allclose(fitted.predict_proba(X), wanted.predict_proba(X), atol=1e-9)


LABELS = {
    "int8": np.array([5, -3, 7], np.int8),
    "huge": np.array([2**63 + 1, 2**63 + 2, 1], np.uint64),
    "bool": np.array([True, False, False]),
    "float": np.array([0.5, 1.5, 2.5], np.float32),
    "text": np.array(["NA", "007", "é t"]),
    "object": np.array(["nan", "", "b"], object),
    "bytes": np.array([b"x", b"yy", b"z"]),
    "day": np.array(["2020-01-02", "2020-01-01", "1999-01-01"], "M8[D]"),
    "duration": np.array([3, 1, 2], "m8[ns]"),
    "bins": np.asarray(pd.cut([5, 0.5, 2], [0, 1, 3, np.inf])),
    "month": np.asarray(pd.period_range("2020-01", periods=3, freq="M")),
    "zoned": np.asarray(pd.date_range("2020-01-01", periods=3, tz="Asia/Tokyo"), object),
    "mixed": np.array([1, "1", 2.5], object),
    "tuple": np.fromiter([("a", 1), ("a", 2), ("b", 1)], object),
    "date": np.array([datetime.date(2020, 1, day) for day in (3, 1, 2)]),
}


@pytest.mark.parametrize("kind", LABELS)
def test_labels_of_any_type_survive_saving(kind, tmp_path):
    y = LABELS[kind][Y]
    LDA().fit(da.from_array(X, (50, 13)), y).save(tmp_path / "model.zarr")
    model = dfactor.load(tmp_path / "model.zarr")
    found = model.predict(X)
    assert found.dtype == y.dtype
    assert (found == y).mean() > 0.99
    assert model.score(X, y) == (found == y).mean()
    stored = model.outputs(xr.DataArray(X).chunk())
    dfactor.store.write_dataset(xr.Dataset(stored), tmp_path / "out.zarr")


def test_labels_of_a_class_of_their_own_work_but_are_not_saved(tmp_path):
    y = np.array(list(enum.Enum("Grape", "a b c")))[Y]
    model = LDA().fit(X, y)
    assert (model.predict(X) == y).all()
    with pytest.raises(ValueError, match="Grape.a.*cannot be saved"):
        model.save(tmp_path / "model.zarr")


def test_labels_by_name_and_by_label():
    names = np.array(["a", "b", "c"])[Y]
    wine = xr.DataArray(X, {"id": np.arange(len(X)), "cultivar": ("id", names)}, ("id", "measure"))
    model = LDA().fit(wine.chunk(id=40), "cultivar")
    assert (model.predict(wine) == wine.cultivar).all()
    assert model.predict_proba(wine).sel({"class": "b"})[Y == 1].min() > 0.5
    assert model.coef_.dims == ("class", "measure")

    frame, y = pd.DataFrame(X).add_prefix("f"), pd.Series(names, dtype="category")
    model = LDA().fit(frame, y.sample(frac=1, random_state=0))
    assert list(model.predict_proba(frame)) == ["a", "b", "c"]
    lazy = dd.from_pandas(frame.assign(y=names), npartitions=3)
    model = QDA().fit(lazy.drop(columns="y"), lazy.y)
    assert (model.predict(lazy.drop(columns="y")).compute() == names).mean() > 0.99


@both
def test_an_empty_sample_needs_no_label_and_gets_none(model):
    x, y = np.vstack([X, np.full(13, np.nan)]), np.append(Y, np.nan)
    wanted = np.append(model().fit(X, Y).predict(X), np.nan)
    lazy = da.from_array(x, (50, 13))
    np.testing.assert_array_equal(model().fit(x, y).predict(x), wanted)
    np.testing.assert_array_equal(model().fit(X, Y).predict(x), wanted)
    np.testing.assert_array_equal(values(model().fit(x, np.append(Y, 9)).predict(lazy)), wanted)
    with pytest.raises(ValueError, match="wholly NaN.*use predict_proba"):
        model().fit(X, Y).predict(lazy).compute()


@both
@pytest.mark.parametrize(
    ("y", "cause"),
    [
        (None, "requires y"),
        (np.zeros(178), "only one class"),
        (da.zeros(178), "only one class"),
        (Y[:-1], "177 samples, but 178"),
        (np.where(np.arange(178) == 70, np.nan, Y), "no label.*row 70"),
        (["a"] * 70 + [np.nan] + ["b"] * 107, "no label.*row 70"),
        (pd.array([0] * 70 + [None] + [1] * 107, "string"), "no label.*row 70"),
        (np.ma.masked_array(Y, np.arange(178) == 70), "no label.*row 70"),
        (np.linspace(0, 1, 178), "continuous"),
        (np.arange(178), "class of its own"),
        (np.eye(3)[Y], "one label for each sample"),
    ],
)
def test_bad_labels(model, y, cause):
    with pytest.raises(ValueError, match=cause):
        model().fit(X, y)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (LDA(3), "3 classes"),
        (QDA(priors=[0.5, 0.5]), "2 value"),
        (LDA(priors=np.zeros(3)), "not all zero"),
    ],
)
def test_bad_parameters(model, cause):
    with pytest.raises(ValueError, match=cause):
        model.fit(X, Y)


def test_a_covariance_too_large_is_refused(tmp_path):
    counted = Counted(np.ones((40, 3000)), tmp_path)
    with dask.config.set({"dfactor.memory-limit": "50MB"}):
        with pytest.raises(MemoryError, match="3000 x 3000 covariance.*PCA first"):
            LDA().fit(counted.lazy(10), np.arange(40) % 2)
        with pytest.raises(MemoryError, match="300 x 300 covariance for each of.*PCA first"):
            QDA().fit(da.ones((4000, 300), chunks=(100, -1)), da.arange(4000) // 50)
    assert not counted.reads
