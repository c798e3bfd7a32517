import gc
import gzip
import pickle

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import dfactor
from dfactor.io.text import open_table
from tests.memory import peak_growth

CLEAN = "gene,a,b,c\nNA,1.5,2000,3\nCd,4.25,5,6\nEf,7,8,1234.5\nGh,0,,2\n"
HEADER, BODY = CLEAN.split("\n", 1)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
EXPECTED = xr.DataArray(
    [[1.5, 2000, 3], [4.25, 5, 6], [7, 8, 1234.5], [0, np.nan, 2]],
    {"row": ["NA", "Cd", "Ef", "Gh"], "column": ["a", "b", "c"]},
)
AS_SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("2000", "2.000").replace("1234", "1.234"),
    "thousands commas": CLEAN.replace("2000", '"2,000"').replace("1234.5", '"1,234.5"'),
    "byte-order mark": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "title": "Counts, by gene\n\n" + CLEAN,
    "padded title": "Counts;;;\nExported;2024;;\n;;;\n" + GERMAN,
    "comments": "# made by a, b, c, d\n" + CLEAN,
    "empty rows": CLEAN.replace("Ef", "\n,,,\n  \nEf") + ",,,\n\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "R": "a,b,c\n" + BODY,
    "R with a title": "Counts\na,b,c\n" + BODY,
    "R's write.table": '"a" "b" "c"\n' + BODY.replace(",,", ",NA,").replace(",", " "),
    "totals": CLEAN + "Total,12.75,2013,1245.5\n",
    "spaces": CLEAN.replace(",", " , "),
}


def whole(path, **kinds):
    return pd.concat(open_table(path).pieces(**kinds), ignore_index=True)


@pytest.fixture
def saved(tmp_path):
    def save(text, name="table.csv"):
        content = text.encode() if isinstance(text, str) else text
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
        return tmp_path / name

    return save


@pytest.mark.parametrize("name", ["table.csv", "table.txt.gz"])
@pytest.mark.parametrize("form", AS_SAVED)
def test_tables_as_people_save_them(saved, form, name):
    xr.testing.assert_equal(dfactor.open(saved(AS_SAVED[form], name)), EXPECTED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g;a;b\nx;1,234;5\ny;2;3\n", "1,234 on line 2 may have decimals or thousands"),
        ("g;a;b\nx;1;5\ny;2.000;3\n", "2.000 on line 3 may have decimals or thousands"),
        ("Ab,3,1,2\nCd,4,5,6\nEf,1,1,1\n", "line 1 .* may be names or data"),
        (f"{HEADER}\n,kg,kg,m\n{BODY}", "two rows of names, on lines 1 and 2"),
        (CLEAN.replace("4.25", "#DIV/0!"), "'#DIV/0!' on line 3, in the column 'a'"),
        ("a,b\n1.5,2\noops,3\n4.5,5\n6.5,1\n", "'oops' on line 3, in the column 'a'"),
        (GERMAN.replace("7", "7.5"), "'7.5' on line 4.*decimal mark is taken to be ','"),
        (CLEAN + "Ij,1", "2 field.* on line 6"),
        (CLEAN.replace("4.25", "4,25"), "5 field.* on line 3"),
        (CLEAN.replace("1.5", "1,5,5"), "6 field.* on line 2"),
        (CLEAN + "Total,1,2,3\n", "line 6 is labelled as a total"),
        (CLEAN.replace("Cd", "Çd").encode("latin-1"), "not UTF-8"),
        ("", "is empty"),
        (HEADER, "no rows below its header"),
    ],
)
def test_a_file_that_cannot_be_trusted_says_why(saved, text, message):
    with pytest.raises(ValueError, match=message):
        dfactor.open(saved(text))


def test_options_settle_what_is_ambiguous(saved):
    path = saved("g;a;b\nx;1,234;5\ny;2;3\n")
    assert dfactor.open(path, decimal=",")[0, 0] == 1.234
    assert dfactor.open(path, decimal=".")[0, 0] == 1234
    path = saved("Ab,3,1,2\nCd,4,5,6\nEf,1,1,1\n")
    assert dfactor.open(path, header=False).shape == (3, 3)
    assert list(dfactor.open(path, header=True).column) == ["3", "1", "2"]


@pytest.mark.parametrize(
    ("text", "shape", "rows"),
    [
        ("1,2,3\n4,5,6\n", (2, 3), None),
        ("1,,\n4,5,6\n7,8,9\n", (3, 3), None),
        ("0,1,2\n4,5,6\n", (1, 3), None),
        ("a,b\n1,2\n3,4\n", (2, 2), None),
        ("a,b,\n1,2,x\n3,4,y\n", (2, 2), ["x", "y"]),
        (",0,1\n5,1,2\n6,3,4\n", (2, 2), [5, 6]),
        ("gene_id,a,b\n7157,1,2\n672,3,4\n", (2, 2), [7157, 672]),
        ("zip,a,b\n01234,1,2\n90210,3,4\n", (2, 2), ["01234", "90210"]),
        ("site,2019,2020,2021\nx,3,1,2\ny,1,1,1\n", (2, 3), ["x", "y"]),
        ("2024-01-01,3,1\n2024-01-02,1,2\n", (2, 2), ["2024-01-01", "2024-01-02"]),
        ("Title\nname,a\nx,1\ny,2\n", (2, 1), ["x", "y"]),
    ],
)
def test_labels_are_told_from_data(saved, text, shape, rows):
    table = dfactor.open(saved(text))
    assert table.shape == shape
    assert not text.startswith("a,b") or list(table.column.values) == ["a", "b"]
    assert (list(table.row.values) if "row" in table.coords else None) == rows


def test_other_columns_become_coordinates(saved):
    path = saved("cell,kind,a,price,b\nx,B,1,0.5,2\ny,T,3,,4\n")
    table = dfactor.open(path, labels="price")
    assert_array_equal(table, [[1, 2], [3, 4]])
    assert list(table.kind.values) == ["B", "T"]
    assert_array_equal(table.price, [0.5, np.nan])
    assert list(dfactor.open(saved("sample,stage\nx,I\ny,II\n")).stage.values) == ["I", "II"]


def test_a_plain_table_streams_with_its_types(saved):
    n = 40_000
    frame = pd.DataFrame({"user": [f"{i:06}" for i in range(n)], "id": np.arange(n) + 2**55})
    frame = frame.assign(day="2024-01-02", value=np.arange(n) / 4)
    path = saved(frame.to_csv(index=False, sep=";", decimal=","))
    pieces = list(pickle.loads(pickle.dumps(open_table(path))).pieces(["value", "id"]))
    assert len(pieces) > 1 and pieces[0].index[0] == 2
    pd.testing.assert_frame_equal(whole(path), frame)
    assert whole(path, text=["id"]).id[0] == str(2**55)
    with pytest.raises(ValueError, match="'2024-01-02' on line 2"):
        whole(path, numbers=["day"])


@given(
    st.lists(st.lists(st.floats(allow_nan=False), min_size=3, max_size=3), min_size=1, max_size=9),
    st.sampled_from([(",", "."), ("\t", "."), (";", ","), ("\t", ",")]),
)
def test_numbers_come_back_exactly(tmp_path_factory, rows, marks):
    path = tmp_path_factory.mktemp("text") / "x.csv"
    frame = pd.DataFrame([[0.5] * 3, *rows], columns=list("abc")).add_prefix("r", axis=0)
    frame.to_csv(path, sep=marks[0], decimal=marks[1])
    assert_array_equal(dfactor.open(path), frame)


def test_genes_as_rows(saved, scheduler):
    x = np.random.default_rng(0).poisson(5, (300, 12))
    path = saved(pd.DataFrame(x).add_prefix("s").add_prefix("g", axis=0).to_csv())
    with dask.config.set({"dfactor.memory-limit": "100kB"}):
        table = dfactor.open(path)
    pca = dfactor.PCA(2).fit(table, dim="column")
    assert_allclose(pca.explained_variance_, np.linalg.eigvalsh(np.cov(x))[:-3:-1], 1e-6)
    assert list(pca.transform(path).column.values[:2]) == ["s0", "s1"]


def test_a_reader_without_the_parsed_copy_parses_again(saved, tmp_path):
    with dask.config.set(
        {"temporary-directory": tmp_path / "scratch", "dfactor.memory-limit": 900}
    ):
        copy = pickle.loads(pickle.dumps(dfactor.open(saved(CLEAN, "x.csv.gz"))))
    gc.collect()
    assert not list((tmp_path / "scratch").iterdir()) and copy.data.npartitions > 1
    xr.testing.assert_equal(copy, EXPECTED)


def test_a_large_file_stays_within_the_memory_limit(saved):
    row = ",".join("1234" * 250) + "\n"
    large = saved("".join(f"g{j}," for j in range(1000)) + "\n" + row * 12_000)  # 96 MB of floats
    growth = peak_growth(
        f"""
        import dask, dfactor
        dfactor.open({str(saved(CLEAN, "small.csv"))!r}).sum().compute()
        dask.config.set({{"dfactor.memory-limit": "30MB"}}, num_workers=2)
        """,
        f"assert dfactor.open({str(large)!r}).sum() == 12_000 * 2500",
    )
    assert growth < 40e6


@pytest.mark.parametrize("cells", [3, 7, 12, 1000])
def test_quoted_cells_are_whole_wherever_a_piece_ends(tmp_path, monkeypatch, cells):
    monkeypatch.setattr("dfactor.io.text._PIECE_CELLS", cells)
    notes = ["plain", "two\nlines", "a, b", 'a "word"', "plain", "three\n\nlines", "plain"] * 3
    frame = pd.DataFrame({"note": notes, "a": np.arange(21) / 4, "b": np.arange(21) / 8})
    frame.to_csv(tmp_path / "notes.csv", index=False)
    found = whole(tmp_path / "notes.csv", text=["note"])
    assert found.to_dict("list") == frame.to_dict("list")
