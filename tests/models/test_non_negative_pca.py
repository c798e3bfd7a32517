from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_wine

from dfactor import NonNegativePCA
from tests.planted import likeness


def best_by_search(s):
    """The optimum is the leading eigenvector of some set of features."""
    best = 0
    for size in range(1, len(s) + 1):
        for support in combinations(range(len(s)), size):
            values, vectors = np.linalg.eigh(s[np.ix_(support, support)])
            if abs(np.sign(vectors[:, -1]).sum()) == size:
                best = max(best, values[-1])
    return best


@given(seed=st.integers(0, 10_000))
def test_each_axis_is_the_global_optimum_of_what_is_left(seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((40, 7)) @ rng.standard_normal((7, 7))
    model, s = NonNegativePCA(3).fit(x), np.cov(x.T)
    assert model.components_.min() >= 0
    for v, variance in zip(model.components_, model.explained_variance_, strict=True):
        assert v @ v == pytest.approx(1)
        assert variance == pytest.approx(v @ s @ v) == best_by_search(s)
        rest = np.eye(7) - np.outer(v, v)
        s = rest @ s @ rest


def test_planted_groups_of_features_are_recovered_in_one_pass():
    rng = np.random.default_rng(0)
    groups = (np.arange(60) % 4 == np.arange(4)[:, None]) * rng.uniform(0.5, 1, 60)
    x = rng.standard_normal((5000, 4)) * [8, 5, 3, 2] @ groups + rng.standard_normal((5000, 60))
    model = NonNegativePCA(4).fit((x + 1e4).astype("f4"))
    assert likeness(model.components_, groups) > 0.995
    assert model.n_passes_ == 1


def test_scores_are_weighted_sums_that_can_be_inverted():
    x = load_wine().data
    model = NonNegativePCA(4, standardize=True).fit(x)
    scores = model.transform(x)
    standard = (x - x.mean(axis=0)) / x.std(axis=0, ddof=1)
    np.testing.assert_allclose(scores, standard @ model.components_.T, atol=1e-12)
    np.testing.assert_allclose(model.transform(model.inverse_transform(scores)), scores, atol=1e-12)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_axes_beyond_the_variance_are_zero(dtype):
    x = (np.random.default_rng(0).standard_normal((50, 1)) * [1, 2, 0, 3] + 0.1).astype(dtype)
    model = NonNegativePCA(3).fit(x)
    assert not model.components_[1:].any()
    np.testing.assert_allclose(model.explained_variance_ratio_, [1, 0, 0], atol=1e-6)
