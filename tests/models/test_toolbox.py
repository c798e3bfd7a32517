"""What kernel PCA, the discriminants, ICA and non-negative PCA all owe their users."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
import xarray as xr
import zarr
from click.testing import CliRunner
from sklearn.base import clone
from sklearn.utils.estimator_checks import parametrize_with_checks

import dfactor
from dfactor import ICA, KernelPCA, NonNegativePCA, Preprocess
from dfactor import LinearDiscriminantAnalysis as LDA
from dfactor import QuadraticDiscriminantAnalysis as QDA
from dfactor.cli import main
from tests.containers import values
from tests.memory import peak_growth
from tests.planted import ocean, parts

MODELS = {
    "kernel_pca": KernelPCA(3, n_landmarks=30),
    "lda": LDA(),
    "qda": QDA(),
    "ica": ICA(3),
    "non_negative_pca": NonNegativePCA(3),
}
X = parts(150, 9, 4, noise=0.3)[0]
Y = np.arange(150) // 50


@pytest.fixture(params=MODELS)
def name(request):
    return request.param


def fit(name, x, y=Y, **options):
    return clone(MODELS[name]).fit(x, y, **options)


@parametrize_with_checks(
    [KernelPCA(), KernelPCA(2, n_landmarks=9), LDA(), QDA(), ICA(), NonNegativePCA()]
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_every_container_gives_the_same_scores(name, form):
    x = form(X)
    np.testing.assert_allclose(
        values(fit(name, x).transform(x)), fit(name, X).transform(X), atol=1e-6
    )


def test_the_cluster_gives_the_same_scores(name, client):
    x = da.from_array(X, (40, 4))
    np.testing.assert_allclose(
        values(fit(name, x).transform(x)), fit(name, X).transform(X), atol=1e-6
    )


@pytest.mark.parametrize("dtype", ["u1", "i2", "?"])
def test_small_integers_are_their_values(name, dtype):
    x = (X / X.max() * 255).round() > 20 if dtype == "?" else (X / X.max() * 255).astype(dtype)
    wanted = fit(name, x.astype(float)).transform(x.astype(float))
    np.testing.assert_allclose(fit(name, x).transform(x), wanted, atol=2e-3 * abs(wanted).max())


@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array, lambda x: da.from_array(x, (2, 10))])
def test_empty_samples_and_features_come_back_as_nan(name, kind):
    x = np.pad(X, [(0, 3), (1, 0)], constant_values=np.nan)
    model = fit(name, kind(x), np.append(Y, [0, 0, 0]))
    x[:150, 0] = 99
    scores = values(model.transform(kind(x)))
    np.testing.assert_allclose(scores[:150], fit(name, X).transform(X), atol=1e-6)
    assert np.isnan(scores[150:]).all()
    shown = next(own for own in ("components_", "means_", "landmarks_") if hasattr(model, own))
    assert np.array_equal(np.isnan(getattr(model, shown)).any(axis=0), np.arange(10) == 0)


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "scattered gaps"), (np.inf, "infinity")])
def test_a_bad_cell_is_named(name, value, cause):
    x = X.copy()
    x[123, 5] = value
    with pytest.raises(ValueError, match=f"{cause}.*row 123, column 5"):
        fit(name, da.from_array(x, 40))


def test_labels_saving_and_the_accessor(name, tmp_path):
    sst = ocean().assign_coords(season=("time", np.array(["wet", "dry"])[np.arange(60) % 2]))
    model = fit(name, sst, "season")
    model.save(tmp_path / "model.zarr")
    loaded = dfactor.load(tmp_path / "model.zarr")
    xr.testing.assert_identical(loaded.to_dataset(), model.to_dataset())
    xr.testing.assert_allclose(loaded.transform(sst[:, ::-1]), model.transform(sst), atol=1e-6)

    result = getattr(sst.chunk(time=25).dfactor, name)(y="season", **model.get_params())
    result.to_zarr(tmp_path / "result.zarr", zarr_format=2)
    for key, wanted in model.outputs(sst).items():
        assert result[key].chunks
        xr.testing.assert_allclose(result[key].compute(), wanted, atol=1e-4)


def test_the_command_line(name, tmp_path):
    source, model, out = (str(tmp_path / own) for own in ("x.zarr", "model.zarr", "out.zarr"))
    data = xr.DataArray(X, {"kind": ("row", Y)}, ("row", "column"), "x")
    data.to_zarr(source, zarr_format=2)
    options = ["--y", "kind", "--priors", "1,1,2"] if name in ("lda", "qda") else ["-k", "3"]
    for command in (["fit", name, source, model, *options], ["transform", model, source, out]):
        done = CliRunner().invoke(main, command)
        assert done.exit_code == 0, done.output
    wanted = xr.Dataset(clone(dfactor.load(model)).fit(data, "kind").outputs(data))
    xr.testing.assert_allclose(xr.open_zarr(out, consolidated=False).load(), wanted, atol=1e-6)


def test_preprocessing_and_checkpoints(name, tmp_path):
    counts = da.from_array(np.random.default_rng(0).poisson(X * 20 + 1), (40, 9))
    model = clone(MODELS[name]).set_params(preprocess=Preprocess())
    y = np.array(["a", "b", "c"], object)[Y]
    wanted = values(clone(model).fit(counts, y).transform(counts))
    model.fit(counts, y, checkpoint=tmp_path / "checkpoint").save(tmp_path / "model.zarr")
    np.testing.assert_allclose(
        values(dfactor.load(tmp_path / "model.zarr").transform(counts)), wanted
    )


def test_a_store_ten_times_the_limit_stays_within_it(tmp_path):
    rows = np.random.default_rng(0).laplace(size=(4000, 64)).astype("f4") * np.arange(1, 65)
    store = zarr.create_array(
        tmp_path / "x.zarr", shape=(1_600_000, 64), chunks=rows.shape, dtype="f4", compressors=None
    )
    for start in range(0, store.shape[0], len(rows)):
        store[start : start + len(rows)] = rows
    warm_up = f"""
        import dask, dask.array as da, dfactor
        dask.config.set({{"dfactor.memory-limit": "40MB", "num_workers": 2}})
        x = da.from_zarr({str(tmp_path / "x.zarr")!r})
        def fit(x):
            dfactor.KernelPCA(3, n_landmarks=50).fit(x)
            dfactor.LinearDiscriminantAnalysis().fit(x, x[:, 0] > 0)
            dfactor.ICA(8).fit(x)
        fit(x[:24_000])
    """
    assert peak_growth(warm_up, "fit(x)") < 40e6
