import numpy as np
import pandas as pd
import pytest

from dfactor import NMF, PCA, Preprocess
from tests.cells import counts, labelled
from tests.planted import ocean


def test_the_largest_loadings_in_size_with_their_signs():
    model = PCA(3).fit(labelled(counts(100, 40)[0]))
    top = model.top_features(5)
    for number, loadings in model.components_.to_pandas().iterrows():
        expected = loadings[loadings.abs().nlargest(5).index]
        pd.testing.assert_series_equal(
            top.loc[number].set_index("gene").loading, expected, check_names=False
        )
    with pytest.raises(ValueError, match="n must be"):
        model.top_features(0)


def test_distinctive_features_skip_those_high_everywhere():
    h = pd.DataFrame([[9.0, 3, 0], [9, 0, 2]], columns=["actin", "cd3", "cd19"])
    model = NMF(2).fit(pd.concat([h, 2 * h], ignore_index=True))
    assert set(model.top_features(1).feature) == {"actin"}
    assert set(model.top_features(1, distinctive=True).feature) == {"cd3", "cd19"}


def test_unlabelled_features_go_by_their_place_in_the_input():
    x = counts(100, 40)[0]
    plain, named = (
        NMF(2, preprocess=Preprocess(n_top_features=9)).fit(own) for own in (x, labelled(x))
    )
    assert [f"g{j}" for j in plain.top_features().feature] == list(named.top_features().gene)


def test_a_grid_has_a_column_for_each_dim_and_no_land():
    model = PCA(2).fit(ocean())
    top = model.top_features(100)
    assert len(top) == (abs(model.components_) > 0).sum() <= 2 * 42
    first = top.iloc[0]
    assert np.isclose(model.components_[0].sel(lat=first.lat, lon=first.lon), first.loading)
