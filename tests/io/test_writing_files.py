import csv

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import dfactor
from dfactor.cli import main
from tests.annotated import COUNTS, cells, dense, read, write
from tests.containers import Counted

LABELS = ["=1+1", "+SUM(A1)", "-2+3", "@cmd", "'=quoted", "-7", "a,b\n=c", "NA"]
SCORES = xr.DataArray(
    np.arange(-8.0, 8).reshape(8, 2) / 3,
    {"cell": LABELS, "=kind": ("cell", LABELS[::-1])},
    ("cell", "component"),
)


@pytest.mark.parametrize("name", ["x.csv", "x.tsv", "x.csv.gz", "x.parquet"])
def test_exported_labels_and_values_come_back(tmp_path, name):
    dfactor.export(SCORES.chunk(cell=3), tmp_path / name)
    table = dfactor.open(tmp_path / name)
    assert list(table.row.values) == LABELS and list(table["=kind"].values) == LABELS[::-1]
    assert list(table.column.values) == ["component_0", "component_1"]
    assert_array_equal(table, SCORES)


def test_no_cell_is_a_formula(tmp_path):
    dfactor.export(SCORES, tmp_path / "x.csv")
    with (tmp_path / "x.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header[:2] == ["cell", "'=kind"]
    expected = ["'=1+1", "'+SUM(A1)", "'-2+3", "'@cmd", "''=quoted", "-7", "a,b\n=c", "NA"]
    assert [row[0] for row in rows] == expected
    assert float(rows[0][2]) == -8 / 3


@pytest.mark.parametrize("name", ["x.csv", "x.parquet"])
def test_lazy_data_is_read_once_in_pieces(tmp_path, name):
    counted = Counted(COUNTS, tmp_path)
    with dask.config.set({"dfactor.memory-limit": "100kB"}):
        dfactor.export(counted.lazy((30, 40)), tmp_path / name)
    assert counted.reads == 1
    assert_array_equal(dfactor.open(tmp_path / name), COUNTS)


def test_grids_datasets_and_frames(tmp_path):
    def exported(data):
        dfactor.export(data, tmp_path / "x.csv", overwrite=True)
        return pd.read_csv(tmp_path / "x.csv")

    maps = xr.DataArray(
        np.arange(12).reshape(2, 2, 3), {"lat": [5, 6]}, ("component", "lat", "lon")
    )
    assert exported(maps).iloc[4].to_dict() == {
        "lat": 6,
        "lon": 1,
        "component_0": 4,
        "component_1": 10,
    }
    pd.testing.assert_frame_equal(exported(maps.stack(at=["lat", "lon"])), exported(maps))
    both = xr.Dataset({"scores": SCORES, "class": ("cell", np.arange(8))})
    assert list(exported(both))[2:] == ["scores_0", "scores_1", "class"]
    frame = pd.DataFrame({"a": pd.Categorical(["=x", "y"]), "b": [1, 2]})
    assert exported(dd.from_pandas(frame, npartitions=2)).values.tolist() == [["'=x", 1], ["y", 2]]
    assert list(exported(frame.set_index("b"))) == ["b", "a"]
    with pytest.raises(ValueError, match="share their rows"):
        exported(xr.Dataset({"scores": SCORES, "maps": maps}))


@pytest.mark.parametrize(("writer", "name"), [("export", "x.csv"), ("convert", "x.zarr")])
def test_a_write_that_fails_leaves_what_was_there(tmp_path, writer, name):
    def second_fails(chunk, block_id=None):
        if block_id[0]:
            raise RuntimeError("lost")
        return chunk

    save, path = getattr(dfactor, writer), tmp_path / name
    broken = xr.DataArray(da.ones((400, 40), chunks=200).map_blocks(second_fails, dtype=float))
    save(SCORES, path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save(broken, path)
    with pytest.raises(FileExistsError, match="overlaps the input"):
        save(dfactor.open(path), path, overwrite=True)
    with dask.config.set({"dfactor.memory-limit": "100kB"}), pytest.raises(RuntimeError):
        save(broken, path, overwrite=True)
    assert list(tmp_path.iterdir()) == [path]
    assert_array_equal(dfactor.open(path), SCORES)


@pytest.mark.parametrize("layout", ["csc", "dense"])
def test_a_converted_anndata_is_whole(tmp_path, layout, scheduler):
    source = write(cells(layout), tmp_path, "h5ad")
    with dask.config.set({"dfactor.memory-limit": "400kB"}):
        dfactor.convert(source, tmp_path / "x.zarr")
    before, after = read(source), read(tmp_path / "x.zarr")
    assert getattr(after.X, "format", "dense") == layout.replace("csc", "csr")
    for part in (lambda a: a.X, lambda a: a.raw.X, lambda a: a.layers["doubled"]):
        assert_array_equal(dense(part(after)), dense(part(before)))
    assert_array_equal(after.obsm["X_umap"], before.obsm["X_umap"])
    pd.testing.assert_frame_equal(after.obs, before.obs)
    assert dict(after.uns) == {"note": "kept"}


def test_columns_are_stored_as_rows(tmp_path):
    pd.DataFrame(COUNTS.T).add_prefix("cell").to_csv(tmp_path / "x.csv", sep=";")
    with dask.config.set({"dfactor.memory-limit": "200kB"}, num_workers=2):
        dfactor.convert(tmp_path / "x.csv", tmp_path / "x.zarr", dim="column")
    stored = zarr.open_array(tmp_path / "x.zarr/values")
    assert stored.chunks[0] < 240 and stored.chunks[1] == 40
    assert_array_equal(xr.open_zarr(tmp_path / "x.zarr")["values"], COUNTS)


def test_from_a_file_to_scores_in_the_shell(tmp_path, monkeypatch):
    def run(line, code=0):
        result = CliRunner().invoke(main, line.split())
        assert result.exit_code == code, result.output
        return result.output

    monkeypatch.chdir(tmp_path)
    write(cells("csc"), tmp_path, "h5ad")
    assert "X: CSC float32" in run("info cells.h5ad")
    run("convert cells.h5ad x.zarr --name doubled")
    run("fit pca x.zarr model.zarr -k 2")
    for output in ("scores.csv", "scores.parquet", "scores.zarr", "--write-back --key mine"):
        run(f"transform model.zarr x.zarr {output}")
    expected = read(tmp_path / "x.zarr").obsm["X_mine"]
    assert_allclose(expected, dfactor.PCA(2).fit_transform(2 * COUNTS), atol=1e-3)
    for table in (pd.read_csv("scores.csv"), pd.read_parquet("scores.parquet")):
        assert_allclose(table.filter(like="component"), expected, 1e-6)
        assert table.cell_type[1] == "T"
    assert_array_equal(xr.open_zarr("scores.zarr").scores, expected)
    assert "overlaps the input" in run("transform model.zarr scores.csv scores.csv --overwrite", 1)
    (tmp_path / "x.txt").write_text("g;a;b\nx;1,234;5\ny;2;3\n")
    assert "--decimal" in run("info x.txt", 1)
    run("convert x.txt y.zarr --decimal ,")
    assert dfactor.open("y.zarr")[0, 0] == 1.234


def test_a_column_may_have_the_name_of_an_output(tmp_path):
    adata = cells()
    adata.obs["prediction"], adata.obs["class"] = "earlier", adata.obs.cell_type
    model = dfactor.LinearDiscriminantAnalysis().fit(adata, "class")
    model.save(tmp_path / "model.zarr")
    paths = tmp_path / "model.zarr", write(adata, tmp_path, "h5ad"), tmp_path / "out.parquet"
    result = CliRunner().invoke(main, ["transform", *map(str, paths)])
    assert result.exit_code == 0, result.output
    table = pd.read_parquet(paths[2])
    assert_array_equal(table.prediction, model.predict(adata))
    assert set(table.input_prediction) == {"earlier"}
    assert list(table.input_class) == list(adata.obs.cell_type)
