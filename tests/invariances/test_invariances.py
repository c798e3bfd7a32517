"""What must not change a result, tried on every estimator and solver."""

from functools import cache

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.special import softmax
from scipy.stats import multivariate_normal
from sklearn.base import is_classifier, is_regressor
from sklearn.utils import get_tags

from dfactor.solvers.screening import GapError
from tests.containers import FORMS
from tests.invariances.subjects import (
    CLASSES,
    RANK,
    SOURCES,
    SUBJECTS,
    TRUTH,
    N,
    P,
    X,
    answer,
)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
BY_NAME = {str(subject): subject for subject in SUBJECTS}


def each(applies=lambda _: True):
    return pytest.mark.parametrize("subject", filter(applies, SUBJECTS), ids=str)


def of_matrices(subject):
    return subject.takes == "X"


def is_polynomial(subject):
    """The one kernel that depends on where the origin is."""
    return subject.options.get("kernel", "").startswith("poly")


def bounded(subject):
    return subject.options.get("loss") == "logistic" and not subject.supervised


@cache
def expected(name, **more):
    return BY_NAME[name].result(X, **more)


def assert_same(found, subject, tolerance=None, *, rescaled=False, **more):
    """Every entry, to within a share of its column's spread."""
    wanted = expected(str(subject), **more)
    found = found * (wanted.std() / found.std() if rescaled else 1)
    errors = np.sqrt(((found - wanted) ** 2).mean(axis=0)) / wanted.std(axis=0).clip(1e-3)
    assert errors.max() < (tolerance or subject.tolerance)


def gaussian_posteriors(pooled):
    groups = [X[own == CLASSES] for own in range(RANK)]
    shared = sum(np.cov(own.T, bias=True) * len(own) for own in groups) / N
    logs = [
        multivariate_normal(
            own.mean(axis=0), shared if pooled else np.cov(own.T, bias=True)
        ).logpdf(X)
        + np.log(len(own))
        for own in groups
    ]
    return softmax(np.transpose(logs), axis=1)


def explained(found, truth):
    """The least share of a column of `truth` that is a linear function of `found`."""
    design = np.column_stack([found, np.ones(len(found))])
    errors = truth - design @ np.linalg.lstsq(design, truth)[0]
    return (1 - errors.var(axis=0) / truth.var(axis=0)).min()


@each()
def test_the_result_is_that_of_a_reference(subject):
    """Exact where NumPy has the answer. For any other method, it is what was planted."""
    found, model = expected(str(subject)), subject.model()
    if is_classifier(model):
        np.testing.assert_allclose(found, gaussian_posteriors(model._pooled), atol=1e-6)
    elif is_regressor(model):
        wanted = subject.targets()
        assert np.linalg.norm(found - wanted) < 0.25 * np.linalg.norm(wanted - wanted.mean(axis=0))
    elif subject.takes == "index":
        assert np.linalg.norm(found - TRUTH) < 0.55 * np.linalg.norm(TRUTH - TRUTH.mean(1)[:, None])
    elif subject.takes == "Y":
        assert 0.5 < found.mean() / X.mean() < 2
    elif "kernel" in subject.parameters or hasattr(model, "whiten"):
        fitted, kernel = model.fit(X), getattr(model, "kernel", "linear")
        gamma, gram = getattr(fitted, "gamma_", None), X @ X.T
        if kernel == "rbf":
            gram = np.exp(-gamma * ((X[:, None] - X) ** 2).sum(axis=2))
        gram = (1 + gamma * gram) ** 3 if is_polynomial(subject) else gram
        centring = np.eye(N) - 1 / N
        sizes, vectors = np.linalg.eigh(centring @ gram @ centring)
        wanted = (vectors * np.sqrt(sizes.clip(0)))[:, : -RANK - 1 : -1]
        np.testing.assert_allclose(abs(fitted.transform(X)), abs(wanted), atol=1e-5 * wanted.max())
    else:
        assert explained(found, SOURCES) > 0.99


@each(lambda subject: not bounded(subject) and not is_polynomial(subject))
@pytest.mark.parametrize("unit", [2.0**-40, 2.0**40])
def test_the_unit_of_the_data(subject, unit):
    assert_same(subject.result(X * unit), subject, rescaled=True)


@each(lambda s: s.supervised or "standardize" in s.parameters)
def test_the_unit_of_each_feature(subject):
    more = {"standardize": True} if "standardize" in subject.parameters else {}
    assert_same(subject.result(X * np.geomspace(1e-9, 1e9, P), **more), subject, **more)


@each(lambda s: "scale_rows" in s.parameters and not bounded(s))
def test_the_unit_of_each_row(subject):
    units = 2.0 ** (np.arange(N) % 31 - 15)[:, None]
    assert_same(subject.result(X * units, clip=False) / units, subject, clip=False)


@each(lambda subject: subject.centres and not is_polynomial(subject))
@pytest.mark.parametrize(("offset", "dtype"), [(1e6, "f8"), (3, "f4")])
def test_offsets(subject, offset, dtype):
    if subject.options.get("algorithm") == "non-negative":
        pytest.skip("Its sources are measured from zero")
    assert_same(subject.result((X + offset * np.linspace(1, 2, P)).astype(dtype)), subject)


@each(of_matrices)
def test_the_order_of_the_rows(subject):
    order = np.random.default_rng(1).permutation(N)
    assert_same(subject.result(X[order], order)[np.argsort(order)], subject)


@each(lambda subject: subject.takes != "index")
def test_the_order_of_the_columns(subject):
    order = np.random.default_rng(1).permutation(P)
    found = subject.result(X[:, order])
    assert_same(found if of_matrices(subject) else found[:, np.argsort(order)], subject)


@each(of_matrices)
def test_chunks(subject):
    assert_same(subject.result(da.from_array(X, (101, 7))), subject, 1e-3)


@each(lambda subject: of_matrices(subject) and not subject.options)
@pytest.mark.parametrize("form", ["fortran", "csc_matrix", "pandas", "dask_frame", "path"])
def test_containers(subject, form, tmp_path):
    if form in ("csc_matrix", "pandas", "dask_frame") and "factor_" in subject.kind.declared():
        pytest.skip("A tensor is dense, and has no columns")
    assert_same(subject.result(FORMS[form](X, tmp_path)), subject, 1e-3)


@each(
    lambda s: of_matrices(s) and not is_polynomial(s) and s.options.get("loss") != "itakura-saito"
)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_column_that_is_constant_but_for_rounding(subject, dtype):
    """For a method that does not centre, the only constant that says nothing is zero."""
    level = np.array(271.35 * subject.centres, dtype)
    column = level + np.spacing(level) * subject.centres * (np.arange(N) % 3 - 1).astype(dtype)
    more = {"standardize": True} if "standardize" in subject.parameters else {}
    found = subject.result(np.column_stack([X.astype(dtype), column]), **more)
    assert_same(found, subject, **more)


@each(lambda subject: subject.takes != "index")
@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
def test_one_gap(subject, kind):
    """It changes little, or is refused by a method that says it takes none."""
    holed = X.copy()
    holed[100, 5] = np.nan
    if kind is sp.csr_array and not get_tags(subject.model()).input_tags.sparse:
        pytest.skip("It takes no sparse data")
    try:
        found = subject.result(kind(holed))
    except GapError:
        assert not get_tags(subject.model()).input_tags.allow_nan
    else:
        assert_same(found, subject, 3 * subject.tolerance)


@each(lambda subject: hasattr(subject.model(), "partial_fit"))
def test_one_more_batch(subject):
    model, order = subject.model(), np.argsort(X[:, 0])  # Batches differ, as real ones do.
    for rows in np.split(order, [100, 101, 250]):
        model.partial_fit(X[rows], subject.targets(rows))
    assert_same(answer(model, X), subject)
