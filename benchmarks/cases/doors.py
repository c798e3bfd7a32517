"""The same fit through each interface, and from stores of awkward layout."""

import subprocess
import sys
import tempfile
from functools import cache, partial
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
import zarr

import dfactor
from benchmarks import inputs
from benchmarks.case import Case
from benchmarks.cases.out_of_core import workers

ROWS, COLUMNS = 300_000, 600
LAYOUTS = {
    "3,000 small chunks": {"chunks": (100, COLUMNS)},
    "one chunk": {"chunks": (ROWS, COLUMNS)},
    "column chunks": {"chunks": (ROWS, 20)},
    "shards": {"chunks": (1000, COLUMNS), "shards": (20_000, COLUMNS)},
    "Fortran order": {"chunks": (20_000, COLUMNS), "zarr_format": 2, "order": "F"},
}


@cache
def load():
    x = inputs.dense(ROWS, COLUMNS)

    def store(name, **layout):
        return str(
            inputs.made_once(name, lambda p: zarr.create_array(p, data=x, overwrite=True, **layout))
        )

    def labelled(path):
        xr.DataArray(x, dims=("t", "x"), name="v").chunk(t=20_000).to_zarr(path, mode="w")

    return SimpleNamespace(
        x=x,
        path=str(inputs.made_once("doors.zarr", labelled)),
        stores={
            name: store(f"layout-{i}.zarr", **own) for i, (name, own) in enumerate(LAYOUTS.items())
        },
    )


def command(method, k, data):
    with tempfile.TemporaryDirectory() as folder:
        line = ["-m", "dfactor", "fit", method, data.path, f"{folder}/m", "-k", str(k)]
        subprocess.run([sys.executable, *line], check=True, capture_output=True)
        return dfactor.load(f"{folder}/m")


def relative_error(data, model):
    if not hasattr(model, "transform"):
        return np.nan
    x = data.x[:20_000]
    return np.linalg.norm(x - model.inverse_transform(model.transform(x))) / np.linalg.norm(x)


def case(method, k):
    def fit(door):
        return lambda data: getattr(dfactor, method.upper())(k).fit(door(data))

    def read(data):
        return xr.open_zarr(data.path).v.sum().compute()

    doors = {
        "NumPy": lambda data: data.x,
        "pandas": lambda data: pd.DataFrame(data.x, copy=False),
        "a path": lambda data: data.path,
        "Dask": lambda data: da.from_zarr(f"{data.path}/v"),
        "xarray": lambda data: xr.open_zarr(data.path).v,
        "two workers": lambda data: data.path,
        "one worker": lambda data: data.path,
        **{name: lambda data, name=name: data.stores[name] for name in LAYOUTS},
    }
    return Case(
        f"doors-{method}",
        f"{method.upper()}, k={k}, of {ROWS:,} x {COLUMNS} through each door",
        load,
        {
            **{name: fit(door) for name, door in doors.items()},
            "the command line": partial(command, method, k),
            "reading alone, with xarray": read,
        },
        "relative error",
        relative_error,
        "at most 1.3 times NumPy plus reading; two workers 1.7x one",
        settings={"two workers": partial(workers, 2), "one worker": partial(workers, 1)},
    )


CASES = [case("pca", 30), case("nmf", 12)]
