"""What every matrix estimator owes its users."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from dfactor import NMF, PCA
from tests.containers import untidy_csr
from tests.planted import ocean, parts

models = pytest.mark.parametrize("model", [PCA, NMF])


@parametrize_with_checks([PCA(), PCA(2, solver="randomized"), NMF(), NMF(2, solver="mu")])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@models
def test_grid_search(model):
    x, y = load_digits(return_X_y=True)
    grid = {f"{model.__name__.lower()}__n_components": [2, 12]}
    search = GridSearchCV(make_pipeline(model(), RidgeClassifier()), grid, cv=2).fit(x, y)
    assert list(search.best_params_.values()) == [12]


@models
@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array, lambda x: da.from_array(x, 7)])
@pytest.mark.parametrize("shape", [(40, 12), (30, 1100)])
def test_infinity_is_named_with_its_position(model, kind, shape):
    x = parts(*shape, 3)[0]
    x[23, 5] = np.inf
    with pytest.raises(ValueError, match="infinity; see row 23, column 5"):
        model(2).fit(kind(x))


def test_a_negative_is_named_by_its_labels(scheduler):
    sst = ocean()
    sst[9, 5, 2] = -4
    with pytest.raises(ValueError, match=r"Negative.*-4.*time=2020-01-10.*lat=75.0, lon=90.0"):
        NMF(2).fit(sst.chunk(time=7))


@models
@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (np.ones((0, 4)), "0 sample"),
        (np.ones((5, 4), complex), "Complex"),
        (np.ones((5, 2)), "n_components=3 is more"),
        (np.ones(5), "2-D"),
        (np.full((5, 4), "a"), "numeric"),
        (np.full((5, 4), np.nan), "Every value"),
    ],
)
def test_bad_data(model, x, cause):
    with pytest.raises(ValueError, match=cause):
        model(3).fit(x)


@pytest.mark.parametrize(
    "model", [PCA(0), PCA(1.5), PCA("all"), PCA(solver="qr"), NMF(tol=-1), NMF(2.5)], ids=repr
)
def test_bad_parameters(model):
    with pytest.raises(ValueError, match="cannot be .* It should be"):
        model.fit(np.ones((5, 4)))


@models
def test_the_callers_data_is_untouched(model):
    x = untidy_csr(parts(50, 10, 3)[0])
    before = x.data.copy(), x.indices.copy()
    model(2).fit_transform(x)
    assert np.array_equal(x.data, before[0])
    assert np.array_equal(x.indices, before[1])


@models
def test_a_failed_fit_leaves_the_last_one(model):
    x, fitted = parts(50, 10, 3)[0], model(2)
    with pytest.raises(NotFittedError):
        fitted.transform(x)
    scores = fitted.fit_transform(x)
    with pytest.raises(ValueError, match="infinity"):
        fitted.fit(np.full((9, 4), np.inf))
    assert np.array_equal(fitted.transform(x), scores)
