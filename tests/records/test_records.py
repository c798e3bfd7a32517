import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from dfactor.engine import Run
from dfactor.records.cells import as_cells
from dfactor.records.reading import as_table
from dfactor.records.table import codes, count_ids
from tests.tables import TABLE_FORMS

IDS = ["user", "film", "day"]


def records(n=3000, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "user": rng.choice(["007", "7", "NA", "é", "a,b", *map("u{}".format, range(40))], n),
            "film": rng.integers(0, 30, n) * 10,
            "day": rng.integers(0, 4, n),
            "stars": rng.integers(0, 3, n) / 10,
        }
    )


def stored(matrix):
    with Run("Test") as run:
        cells = matrix.blocks(run).collect("read", lambda block: block.x).tocoo()
    labels = [matrix.features.labels(dim) for dim in matrix.features.dims]
    others = np.unravel_index(cells.col, [len(own) for own in labels])
    ids = [matrix.samples.index[cells.row], *(a[b] for a, b in zip(labels, others, strict=True))]
    return pd.Series(cells.data, pd.MultiIndex.from_arrays(ids), name="stars")


@pytest.mark.parametrize("kind", TABLE_FORMS)
def test_every_form_of_table_averages_as_pandas_does(kind, scheduler, tmp_path):
    frame = records()
    with dask.config.set({"dfactor.memory-limit": "100kB"}):  # Several parts, all spilled.
        matrix, _ = as_cells(TABLE_FORMS[kind](frame, tmp_path / "table"), IDS, "stars")
        found = stored(matrix)
    assert (found == 0).any()
    pd.testing.assert_series_equal(found, frame.groupby(IDS).stars.mean())


@given(st.integers(1, 200), st.integers(1, 12), st.integers(0, 100))
def test_means_do_not_depend_on_the_partitions(n, partitions, seed):
    frame = records(n, seed)
    lazy, day = dd.from_pandas(frame, partitions), int(frame.day[0])
    matrix, _ = as_cells(lazy[lazy.day == day], IDS[:2], "stars")
    expected = frame[frame.day == day].groupby(IDS[:2]).stars.mean()
    pd.testing.assert_series_equal(stored(matrix), expected)


def test_records_are_read_once_for_ids_and_once_for_all_passes():
    reads = []

    def read(number):
        reads.append(number)
        return records(500, number).assign(user=np.arange(500) + 500 * number, stars=1.0)

    lazy = dd.from_map(read, range(10), meta=records(1).assign(user=0))
    with dask.config.set({"dfactor.memory-limit": "20kB"}), Run("Test") as run:
        blocks = as_cells(lazy, IDS, "stars")[0].blocks(run)
        totals = [blocks.reduce("sum", lambda block: block.x.sum()) for _ in range(3)]
    assert totals == [5000] * 3
    assert sorted(reads) == sorted([*range(10)] * 2)


@pytest.mark.parametrize(
    "ids",
    [
        pd.Series(pd.to_datetime(["2020-01-02", "2020-01-01", "2020-01-02"], utc=True)),
        pd.Series(["b", "a", "b"], dtype=pd.CategoricalDtype(["b", "unused", "a"])),
        pd.Series([2**63 + 2, 2**63 + 1, 2**63 + 2], dtype="uint64"),
        pd.Series([2, 1, 2], dtype="Int8"),
        pd.Series([1, "a", 1]),
        pd.Series([(1, 2), (0, 5), (1, 2)]),
    ],
)
def test_ids_may_be_of_any_type(ids):
    (counts,) = count_ids(as_table({"id": ids}, ["id"]), ["id"])
    assert counts.tolist() == [1, 2]
    assert counts.index[codes(counts.index, ids)].tolist() == ids.tolist()


def test_text_finds_a_number_only_if_it_is_spelled_the_same():
    labels = pd.Index([7, 12], name="film")
    assert codes(labels, pd.Series(["12", "7"])).tolist() == [1, 0]
    with pytest.raises(ValueError, match="Unknown ids in the column 'film': '007'"):
        codes(labels, pd.Series(["007"]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.drop(columns="film"), "lacks the column 'film'; it has .'user', 'day'"),
        (lambda f: f.assign(film=[1, None]), "lacks an id in the column 'film'.*film=nan"),
        (lambda f: f.assign(stars=[1, -2]), "'stars' has a negative value.*stars=-2"),
        (lambda f: f.assign(stars=[1, "good"]), "'stars' must hold finite numbers.*stars=good"),
        (lambda f: f.iloc[:0], "no records"),
        (lambda f: f.to_numpy(), "must be a DataFrame"),
        (lambda f: xr.Dataset(f).assign(day=("other", [1])), "equally long"),
    ],
)
def test_bad_tables_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        as_cells(change(records(2)), IDS, "stars")
