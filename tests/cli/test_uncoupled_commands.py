import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner

import dfactor
from dfactor.cli import main
from dfactor.io.text import open_table

FIT = "fit uncoupled-nmf {} -k 1 --alpha 0.01"
UNCOUPLE = "uncouple ratings.csv release.zarr --row user --column film --value stars"


def run(command, code=0):
    result = CliRunner().invoke(main, command.split())
    assert result.exit_code == code, result.output
    return result.output


@pytest.fixture
def truth(tmp_path, monkeypatch):
    """Ratings as a German spreadsheet saves them, and their cells under the model's names."""
    monkeypatch.chdir(tmp_path)
    users, films = ["007", "7", "NA", "=1+1"], [10, 20, 30, 40, 50]
    frame = pd.MultiIndex.from_product([users, films], names=["user", "film"]).to_frame(False)
    frame["stars"] = np.outer([0.5, 1, 1.5, 2], [3, 1, 2, 5, 4]).ravel()
    frame.to_csv("ratings.csv", sep=";", decimal=",", index=False, encoding="utf-8-sig")
    frame = frame.set_axis(["row", "column", "stars"], axis=1).iloc[::-1].reset_index(drop=True)
    frame.to_csv("cells.csv", index=False)
    frame.to_parquet("cells.parquet")
    return frame


def test_from_ratings_to_predictions(truth):
    run(f"{UNCOUPLE} --comparisons 300")
    run(FIT.format("release.zarr model.zarr"))
    run("predict model.zarr cells.csv out.csv")
    run("predict model.zarr cells.parquet out.zarr")
    text = pd.concat(open_table("out.csv").pieces(text=["row"]), ignore_index=True)
    for found in (text, xr.open_zarr("out.zarr").to_dataframe()):
        assert found.row.tolist() == truth.row.tolist()
        np.testing.assert_allclose(found.prediction, truth.stars, atol=0.1)
    assert "alpha: 0.01" in run("info model.zarr")
    assert "exists" in run("predict model.zarr cells.csv out.csv", 1)
    assert "overlaps" in run("predict model.zarr cells.csv cells.csv --overwrite", 1)
    run(f"{UNCOUPLE} --overwrite")


def test_three_files_of_different_kinds(truth):
    tables = dfactor.uncouple(truth, value="stars")
    for table, path in zip(tables, ["i.parquet", "c.csv.gz", "v.tsv"], strict=True):
        dfactor.export(table, path)
    run(FIT.format("i.parquet model.zarr --comparisons c.csv.gz --values v.tsv"))
    expected = dfactor.UncoupledNMF(1, alpha=0.01).fit(*tables).predict(truth)
    np.testing.assert_allclose(dfactor.load("model.zarr").predict(truth), expected)
    assert "Give the comparisons and the values" in run(FIT.format("i.parquet other.zarr"), 1)


def test_errors_are_one_line_and_leave_nothing(truth, tmp_path):
    dfactor.UncoupledNMF(1).fit(*dfactor.uncouple(truth[1:], value="stars")).save("model.zarr")
    dfactor.PCA(1).fit(np.eye(3)).save("pca.zarr")
    truth.assign(column=99).to_csv("unknown.csv", index=False)
    before = set(tmp_path.iterdir())
    assert "Unknown ids in the column 'column': '99'" in run("predict model.zarr unknown.csv o", 1)
    assert "lacks the column 'row'" in run("predict model.zarr ratings.csv o.csv", 1)
    assert "dfactor transform" in run("predict pca.zarr cells.csv o.csv", 1)
    assert "lacks the column 'row'" in run("uncouple ratings.csv o.zarr", 1)
    assert set(tmp_path.iterdir()) == before


def test_help_has_the_shared_parameters():
    assert "published method" in " ".join(run("fit uncoupled-ntf --help").split())
