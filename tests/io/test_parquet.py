"""One reader of Parquet, under matrices, long tables and flows."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import dfactor
from dfactor.forecast.flows import FlowLayout, read_flows
from dfactor.records.reading import stream

X = np.random.default_rng(0).random((120, 4))
FRAME = pd.DataFrame(X).add_prefix("c")


def write(folder, files):
    for name, frame in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        frame.to_parquet(folder / name, index=False, row_group_size=25)
    return folder


@pytest.mark.parametrize(
    "files",
    [
        {"p.parquet": FRAME, "_temporary/0/q.parquet": FRAME[:30], ".q.parquet": FRAME[:9]},
        {"000000_0": FRAME[:70], "000001_0.parquet": FRAME[70:]},
        {"2.parquet": FRAME[:70], "9.parquet": FRAME[:0], "10.parquet": FRAME[70:].iloc[:, ::-1]},
    ],
)
def test_a_folder_is_the_table_of_its_visible_files(tmp_path, files):
    (write(tmp_path, files) / "notes.txt").write_text("Exported on Monday")
    np.testing.assert_array_equal(dfactor.open(tmp_path), X)
    np.testing.assert_array_equal(pd.concat(stream(tmp_path)), X)


@pytest.mark.parametrize("early", [FRAME[:50].iloc[:, :3], FRAME[:50].assign(c3=None)])
def test_a_column_that_starts_later_has_gaps_before(tmp_path, early):
    expected = X.copy()
    expected[:50, 3] = np.nan
    write(tmp_path, {"1.parquet": early, "2.parquet": FRAME[50:]})
    np.testing.assert_array_equal(dfactor.open(tmp_path), expected)


def test_files_that_disagree_on_a_type_are_refused(tmp_path):
    write(tmp_path, {"1.parquet": FRAME, "2.parquet": FRAME.assign(c2="none")})
    with pytest.raises(ValueError, match=r"cannot be one table.*c2"):
        dfactor.open(tmp_path)


def test_partition_keys_and_a_named_range_are_labels(tmp_path):
    table = FRAME.assign(year=np.repeat([2020, 2021], 60))
    table.to_parquet(tmp_path / "keys", partition_cols=["year"], index=False)
    opened = dfactor.open(tmp_path / "keys")
    np.testing.assert_array_equal(opened, X)
    np.testing.assert_array_equal(opened["year"], table["year"])
    np.testing.assert_array_equal(pd.concat(stream(tmp_path / "keys")), table)

    counted = FRAME.set_axis(pd.RangeIndex(7, 247, 2, name="user"))
    counted.to_parquet(tmp_path / "range.parquet", row_group_size=25)
    np.testing.assert_array_equal(dfactor.open(tmp_path / "range.parquet")["row"], counted.index)
    np.testing.assert_array_equal(
        pd.concat(stream(tmp_path / "range.parquet")), counted.reset_index()
    )


@pytest.mark.parametrize(
    "parts", [[FRAME[100:]], [FRAME[:50], FRAME[50:]], [FRAME[:50], FRAME.iloc[[60, 70, 99]]]]
)
def test_an_index_without_a_name_labels_the_rows(tmp_path, parts):
    for number, part in enumerate(parts):
        part.to_parquet(tmp_path / f"{number}.parquet")
    opened, whole = dfactor.open(tmp_path), pd.concat(parts)
    np.testing.assert_array_equal(opened, whole)
    np.testing.assert_array_equal(opened["row"], whole.index)


def test_neither_a_row_counter_nor_a_key_is_a_location(tmp_path):
    times = pd.date_range("2024-01-30", periods=120, freq="h")
    table = pd.concat([pd.Series(times, name="time"), FRAME.assign(month=times.month)], axis=1)
    dd.from_pandas(table, npartitions=3).to_parquet(tmp_path, partition_on=["month"])
    flows = read_flows(tmp_path, FlowLayout())
    np.testing.assert_array_equal(flows.matrix.values, X)
