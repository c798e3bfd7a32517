"""Reading each format, converting it to Zarr, and exporting results, beside its usual library."""

import gzip
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.io
import xarray as xr

import dfactor
from benchmarks import inputs
from benchmarks.case import Case, Section
from benchmarks.targets import Faster

ROWS, COLUMNS = inputs.about(40_000), inputs.about(200)
CELLS, GENES = inputs.about(20_000, 1000), inputs.about(3000)


@cache
def table():
    x = inputs.dense_rows(0, ROWS, COLUMNS)
    return pd.DataFrame(x, [f"s{i}" for i in range(ROWS)], [f"f{j}" for j in range(COLUMNS)])


def array():
    return xr.DataArray(table().to_numpy(), dims=("t", "x"), name="v")


def cells():
    import anndata

    return anndata.AnnData(inputs.counts(CELLS, GENES, 400, log=False))


def write_10x(path):
    path.mkdir(exist_ok=True)
    with gzip.open(path / "matrix.mtx.gz", "wb", 1) as file:
        scipy.io.mmwrite(file, cells().X.T.astype(int))
    options = {"sep": "\t", "header": False, "index": False}
    pd.Series([f"c{i}" for i in range(CELLS)]).to_csv(path / "barcodes.tsv.gz", **options)
    genes = [(f"id{j}", f"g{j}", "Gene Expression") for j in range(GENES)]
    pd.DataFrame(genes).to_csv(path / "features.tsv.gz", **options)


def library(module, function):
    return lambda path: getattr(__import__(module), function)(path)


FORMATS = {
    "array.zarr": (
        "Zarr; xarray",
        lambda p: array().to_zarr(p, mode="w"),
        partial(xr.load_dataset, engine="zarr"),
    ),
    "array.nc": (
        "NetCDF; xarray",
        lambda p: array().to_netcdf(p, engine="h5netcdf"),
        xr.load_dataset,
    ),
    "array.npy": (".npy; NumPy", lambda p: np.save(p, array().to_numpy()), np.load),
    "table.parquet": ("Parquet; pandas", lambda p: table().to_parquet(p), pd.read_parquet),
    "table.csv": ("CSV; pandas", lambda p: table().to_csv(p), partial(pd.read_csv, index_col=0)),
    "cells.h5ad": (
        "h5ad; anndata",
        lambda p: cells().write_h5ad(p),
        library("anndata", "read_h5ad"),
    ),
    "cells.zarr": (
        "AnnData Zarr; anndata",
        lambda p: cells().write_zarr(p),
        library("anndata", "read_zarr"),
    ),
    "cells-10x": ("10x folder; scanpy", write_10x, library("scanpy", "read_10x_mtx")),
}


def read(path):
    data = dfactor.open(path)
    return getattr(data, "X", data).persist()


def as_zarr(data, target):
    if hasattr(data, "write_zarr"):
        data.write_zarr(target)
    else:
        (data if isinstance(data, xr.Dataset) else xr.DataArray(data, name="v")).to_zarr(target)


def into_scratch(write, name="out.zarr"):
    def run(data):
        with tempfile.TemporaryDirectory() as folder:
            write(data, Path(folder) / name)

    return run


def cases(name, title, write, peer):
    def load():
        return str(inputs.made_once(f"files-{name}", write))

    def convert(path, target):
        as_zarr(peer(path), target)

    yield Case(
        f"file-{name}-read",
        f"{title}: read",
        load,
        {"dfactor": read, "peer": peer},
        targets=(Faster(),),
    )
    contestants = {"dfactor": into_scratch(dfactor.convert), "peer": into_scratch(convert)}
    yield Case(f"file-{name}-convert", f"{title}: convert", load, contestants, targets=(Faster(),))


def export(suffix, peer):
    contestants = {"dfactor": dfactor.export, "peer": peer}
    return Case(
        f"file-export-{suffix}",
        f"{suffix}; pandas: export 30 columns",
        lambda: table().iloc[:, :30].copy(),
        {name: into_scratch(write, f"out.{suffix}") for name, write in contestants.items()},
        targets=(Faster(),),
    )


CASES = [case for name, own in FORMATS.items() for case in cases(name, *own)]
CASES += [export("csv", pd.DataFrame.to_csv), export("parquet", pd.DataFrame.to_parquet)]
SECTIONS = [
    Section(
        "Files",
        CASES,
        f"{ROWS:,} x {COLUMNS}, or {CELLS:,} cells x {GENES:,} genes. "
        "To read is to open and persist. "
        "The peer, named after the\nformat, loads the whole file; dfactor streams it.",
        brief=True,
    )
]
