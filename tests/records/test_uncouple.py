import dask
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr
from scipy import stats

from dfactor import uncouple
from dfactor.records.release import TABLES
from tests.tables import TABLE_FORMS


@pytest.fixture(scope="module")
def ratings():
    rng = np.random.default_rng(0)
    rows, columns = np.nonzero(rng.random((50, 30)) < 0.5)
    frame = pd.DataFrame({"row": rows, "column": columns, "value": rng.integers(0, 5, len(rows))})
    return frame.assign(column=frame.column.map("{:02}".format))


def gaps(ratings, pairs):
    """The winner's value less the loser's."""
    value = ratings.set_index(["row", "column"]).value
    sides = (pd.MultiIndex.from_frame(pairs[["row", side]]) for side in ("winner", "loser"))
    return np.subtract(*(value.loc[own].to_numpy() for own in sides))


def test_the_tables_describe_the_ratings(ratings):
    index, pairs, values = uncouple(ratings, 20)
    pd.testing.assert_frame_equal(index, ratings[["row", "column"]])
    assert values.set_index(["row", "value"])["count"].to_dict() == dict(
        ratings.groupby(["row", "value"]).size()
    )
    assert pairs.groupby("row").size().equals(20 * ratings.groupby("row").size())
    assert (gaps(ratings, pairs) >= 0).all()
    assert np.array_equal(gaps(ratings, pairs) == 0, pairs.tie)
    drawn = pairs.melt("row", ["winner", "loser"])[["row", "value"]].value_counts()
    assert stats.chisquare(drawn).pvalue > 0.001


def test_ties_can_be_shuffled_or_dropped_and_comparisons_flipped(ratings):
    marked, shuffled, dropped = (
        uncouple(ratings, ties=own).comparisons for own in ("mark", "shuffle", "drop")
    )
    assert list(shuffled) == list(dropped) == ["row", "winner", "loser"]
    assert (gaps(ratings, shuffled) == 0).sum() == marked.tie.sum() == len(marked) - len(dropped)
    assert (gaps(ratings, dropped) > 0).all()
    flipped = uncouple(ratings, 20, ties="drop", flip_rate=0.1, random_state=0).comparisons
    assert (gaps(ratings, flipped) < 0).mean() == pytest.approx(0.1, abs=0.01)


def test_flips_cannot_be_repeated_without_a_seed(ratings):
    def twice(**options):
        return pd.DataFrame.equals(*(uncouple(ratings, **options).comparisons for _ in range(2)))

    assert twice() and twice(flip_rate=0.1, random_state=1)
    assert not twice(flip_rate=0.1) and not twice(ties="shuffle")


@pytest.mark.parametrize("kind", ["pandas", "dask", "zarr", "csv"])
def test_neither_the_order_nor_the_form_of_the_ratings_shows(kind, ratings, scheduler, tmp_path):
    table = TABLE_FORMS[kind](ratings.sort_values("value", ignore_index=True), tmp_path / "in")
    with dask.config.set({"dfactor.memory-limit": "10kB"}):
        uncouple(table, flip_rate=0.1, random_state=3).save(tmp_path / "out.zarr")
    for name, expected in zip(
        TABLES, uncouple(ratings, flip_rate=0.1, random_state=3), strict=True
    ):
        stored = xr.open_zarr(tmp_path / "out.zarr", group=name)
        assert {own: stored[own].values.tolist() for own in stored} == expected.to_dict("list")


def test_matrices_are_their_cells():
    dense = np.array([[0, np.nan, 2], [np.nan, 5, np.nan]])
    sparse = sp.csr_array(([0, 2, 5], ([0, 0, 1], [0, 2, 1])))
    labelled = xr.DataArray(dense)
    for matrix in (dense, sparse, np.ma.masked_invalid(dense), labelled, labelled.chunk(1)):
        index, pairs, values = dask.compute(*uncouple(matrix))
        assert index.to_numpy().tolist() == [[0, 0], [0, 2], [1, 1]]
        assert values.value.tolist() == [0, 2, 5]
        assert set(pairs.row) == {0}  # A lone rating has nothing to be compared with.


def test_saving_never_replaces_the_ratings(ratings, tmp_path):
    path = TABLE_FORMS["zarr"](ratings, tmp_path / "in")
    with pytest.raises(FileExistsError, match="overlaps the input"):
        uncouple(path).save(path, overwrite=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"comparisons": 0}, "above 0"),
        ({"flip_rate": 0.5}, "below 0.5"),
        ({"ties": "keep"}, "ties must be"),
        ({"value": "stars"}, "lacks the column 'stars'"),
        ({"column": "value"}, "different columns"),
    ],
)
def test_bad_options_are_named(ratings, options, message):
    with pytest.raises(ValueError, match=message):
        uncouple(ratings, **options)
