import gzip
import pickle
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
import sparse
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import dfactor
from dfactor.inputs.containers import as_matrix
from tests.annotated import COUNTS, cells, dense, write

OMICS = Path(__file__).parents[3] / "shared/data/omics"
SMALL_CHUNKS = {"dfactor.memory-limit": "200kB", "num_workers": 2}
FRAME = pd.DataFrame(COUNTS).add_prefix("gene").add_prefix("cell", axis=0)
VARIANCES = np.linalg.eigvalsh(np.cov(COUNTS.T))[:-3:-1]


def ten_x_folder(path, kinds=None, prefix=""):
    """With `kinds`, as Cell Ranger 3 writes it. The entries are in no order."""
    path.mkdir()
    x = sp.coo_array(COUNTS.T.astype(int))
    order = np.random.default_rng(0).permutation(x.nnz)
    with (path / f"{prefix}matrix.mtx").open("wb") as file:
        scipy.io.mmwrite(file, sp.coo_array((x.data[order], (x.row[order], x.col[order])), x.shape))
    table = {"id": FRAME.columns.str.upper(), "name": FRAME.columns}
    table = pd.DataFrame(table | ({"kind": kinds} if kinds else {}))
    name = "features" if kinds else "genes"
    table.to_csv(path / f"{prefix}{name}.tsv", sep="\t", header=False, index=False)
    (path / f"{prefix}barcodes.tsv").write_text("\n".join(FRAME.index))
    for file in list(path.iterdir()) if kinds else ():
        Path(f"{file}.gz").write_bytes(gzip.compress(file.read_bytes()))
        file.unlink()
    return path


@pytest.mark.parametrize(
    "retyped",
    [
        lambda text: text.replace("\t", ";"),
        lambda text: text.replace("\t", ",") + ",,\n",
        lambda text: text.replace("Gene Expression", "gene expression\xa0", 2),
        lambda text: text.replace("\t", " \t ").replace("\n", "\r\n"),
    ],
)
def test_a_retyped_list_of_features_loses_no_gene(retyped, tmp_path):
    folder = ten_x_folder(tmp_path / "cells", ["Gene Expression"] * FRAME.shape[1])
    wanted, file = dfactor.open(folder).var, folder / "features.tsv.gz"
    text = gzip.decompress(file.read_bytes()).decode()
    file.write_bytes(gzip.compress(retyped(text).encode()))
    pd.testing.assert_frame_equal(dfactor.open(folder).var, wanted)
    assert wanted.index.tolist() == FRAME.columns.tolist()

    swapped = ("\t".join(line.split("\t")[::-1]) for line in text.splitlines())
    file.write_bytes(gzip.compress("\n".join(swapped).encode()))
    with pytest.raises(ValueError, match="the id, the name and the type"):
        dfactor.open(folder)


def ten_x_h5(path, group="matrix", names="features/name", ids="features/id"):
    x = sp.csc_array(COUNTS.T.astype("i4"))
    members = {"data": x.data, "indices": x.indices.astype("i8"), "indptr": x.indptr}
    members |= {"shape": x.shape, "barcodes": np.array(FRAME.index, "S")}
    members |= dict.fromkeys((names, ids), np.array(FRAME.columns, "S"))
    with pytest.importorskip("h5py").File(path, "a") as file:
        for name, values in members.items():
            file[f"{group}/{name}"] = values


def netcdf(path, engine):
    pytest.importorskip(engine)
    xr.DataArray(FRAME, dims=("cell", "gene"), name="counts").to_netcdf(path, engine=engine)


WRITERS = {
    "x.npy": lambda path: np.save(path, COUNTS),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(COUNTS.astype(">i2"))),
    "x.parquet": lambda path: FRAME.to_parquet(path, row_group_size=100),
    "parts": lambda path: dd.from_pandas(FRAME, npartitions=12, sort=False).to_parquet(path),
    "x.tsv": lambda path: FRAME.to_csv(path, sep="\t"),
    "x4.nc": lambda path: netcdf(path, "h5netcdf"),
    "x3.nc": lambda path: netcdf(path, "scipy"),
    "v2": ten_x_folder,
    "v3": lambda path: ten_x_folder(path, ["Gene Expression"] * 40, "GSM1_"),
    "v3.h5": ten_x_h5,
    "v2.h5": lambda path: ten_x_h5(path, "hg19", "gene_names", "genes"),
    "csc.h5ad": lambda path: write(cells("csc"), path.parent, "h5ad").rename(path),
    "dense.zarr": lambda path: write(cells("dense"), path.parent, "zarr2").rename(path),
}


@pytest.fixture(params=WRITERS)
def path(request, tmp_path):
    WRITERS[request.param](tmp_path / request.param)
    return tmp_path / request.param


def assert_is_the_frame(data, path):
    matrix = as_matrix(data)
    assert isinstance(matrix.values, da.Array)
    assert_array_equal(dense(pickle.loads(pickle.dumps(matrix.values))), COUNTS)
    if path.suffix != ".npy":
        assert list(matrix.samples.index) == list(FRAME.index)
        assert list(matrix.features.index) == list(FRAME.columns)


def test_each_format_opens_and_is_read_by_workers(path, client):
    with dask.config.set(SMALL_CHUNKS):
        data = dfactor.open(path)
    assert_is_the_frame(data, path)
    assert_allclose(dfactor.PCA(2).fit(data).explained_variance_, VARIANCES, 1e-4)


def test_each_format_opens_at_a_url(path):
    remote = f"memory://{path.parent.name}/{path.name}"
    fsspec.filesystem("memory").put(str(path), remote, recursive=True)
    assert_array_equal(dense(as_matrix(remote).values), COUNTS)


def test_each_format_converts(path, tmp_path):
    with dask.config.set(SMALL_CHUNKS):
        dfactor.convert(path, tmp_path / "out.zarr")
        assert as_matrix(tmp_path / "out.zarr").values.numblocks[1] == 1
    assert_is_the_frame(tmp_path / "out.zarr", path)


def test_feature_types_and_genomes(tmp_path):
    path = ten_x_folder(tmp_path / "x", ["Gene Expression"] * 35 + ["Antibody Capture"] * 5)
    assert_array_equal(dense(dfactor.open(path).X), COUNTS[:, :35])
    assert_array_equal(dense(dfactor.open(path, "Antibody Capture").X), COUNTS[:, 35:])
    assert dfactor.open(path, "all").shape == COUNTS.shape
    with pytest.raises(ValueError, match="it has .*'Antibody Capture'"):
        dfactor.open(path, "Peaks")
    for genome in ("hg19", "mm10"):
        ten_x_h5(tmp_path / "x.h5", genome, "gene_names", "genes")
    with pytest.raises(ValueError, match=r"genomes \['hg19', 'mm10'\]"):
        dfactor.open(tmp_path / "x.h5")
    assert dfactor.open(tmp_path / "x.h5", "mm10").shape == COUNTS.shape


@pytest.mark.parametrize("name", ["x.npy", "x.parquet", "x4.nc", "v3.h5", "v2", "v3"])
def test_a_file_that_was_cut_short_is_refused(tmp_path, name):
    WRITERS[name](tmp_path / name)
    file = next((tmp_path / name).glob("*matrix*"), tmp_path / name)
    file.write_bytes(file.read_bytes()[:-200])
    with pytest.raises(ValueError, match="is damaged"):
        dfactor.open(tmp_path / name)


def test_pickled_arrays_and_idle_options_are_refused(tmp_path):
    np.save(tmp_path / "x.npy", np.array([[{}]]))
    with pytest.raises(ValueError, match="must hold an array of numbers"):
        dfactor.open(tmp_path / "x.npy")
    with pytest.raises(ValueError, match="decimal= has no meaning"):
        dfactor.open(tmp_path / "x.npy", decimal=",")


@pytest.mark.parametrize("lazy", [True, False])
@pytest.mark.parametrize("method", ["pca", "nmf"])
def test_sparse_xarray_results_merge_back(lazy, method):
    values = sparse.COO.from_numpy(COUNTS)
    values = da.from_array(values, (50, 25), asarray=False) if lazy else values
    coords = {"cell": list(FRAME.index), "gene": list(FRAME.columns)}
    coords["kind"] = "cell", pd.Categorical(np.resize(["B", "T"], len(FRAME)))
    data = xr.Dataset({"counts": (("cell", "gene"), values)}, coords)
    merged = data.merge(getattr(data.counts.dfactor, method)(2), compat="equals", join="exact")
    expected = getattr(dfactor, method.upper())(2).fit(sp.csr_array(COUNTS))
    assert_allclose(merged.components, expected.components_, atol=0.02)
    assert merged.scores.dims == ("cell", "component") and (merged.scores.chunks is None) != lazy
    assert merged.scores.groupby("kind").mean().shape == (2, 2)
    assert isinstance(merged.counts.compute().data, sparse.COO)
    assert data.merge(getattr(data.dfactor, method)(2), compat="equals").scores.shape == (240, 2)


@pytest.mark.skipif(not OMICS.exists(), reason="needs the published files")
def test_published_files_open_as_their_own_readers_open_them():
    scanpy = pytest.importorskip("scanpy")
    readers = {
        "*/10x_v?": lambda path: scanpy.read_10x_mtx(path).to_df(),
        "*/*.h5": lambda path: scanpy.read_10x_h5(path).to_df(),
        "*/*.h5ad": lambda path: scanpy.read_h5ad(path).to_df(),
        "*/*[wt].txt": lambda path: pd.read_table(path, index_col=0),
        "*/*.csv": lambda path: pd.read_csv(path, index_col=0).set_axis(
            path.read_text().split("\n")[0].split(",")[1:], axis=1
        ),
    }
    found = [(path, read(path)) for glob, read in readers.items() for path in OMICS.glob(glob)]
    assert len(found) == 12
    for path, expected in found:
        matrix = as_matrix(path)
        assert_array_equal(dense(matrix.values), expected)
        assert list(matrix.samples.index) == list(expected.index)
        assert list(matrix.features.index) == list(expected.columns)
    assert dfactor.open(OMICS / "biojupies/example_metadata.txt")["cell type"].shape == (12,)
