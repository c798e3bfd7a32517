"""Each method's fit, and what it then does with data, through each interface."""

from functools import cache, partial

import dask
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client

from benchmarks import inputs
from benchmarks.case import Case, Section
from benchmarks.cases.out_of_core import LOCAL
from benchmarks.methods import METHODS
from benchmarks.targets import Beside

ROWS, COLUMNS, RANK = inputs.about(150_000), inputs.about(400), 12
READING, CLUSTER = "floor: reading", "two workers"
DOORS = {
    "NumPy": lambda data: data.x,
    "pandas": lambda data: data.frame,
    "Dask": lambda data: da.from_zarr(f"{data.path}/v"),
    "xarray": lambda data: xr.open_zarr(data.path).v,
    "AnnData": lambda data: data.cells,
    "a path": lambda data: data.path,
    CLUSTER: lambda data: data.path,
}


@cache
def client():
    return Client(n_workers=2, set_as_default=False, **LOCAL)


def on_cluster():
    return dask.config.set(scheduler=client())


def contained(data, name):
    import anndata

    def write(path):
        array = xr.DataArray(data.x, dims=("t", "x"), name="v")
        array.chunk(t=min(10_000, len(data.x) // 8)).to_zarr(path, mode="w")

    data.path = str(inputs.made_once(f"doors-{name}-{len(data.x)}.zarr", write))
    data.frame, data.cells = pd.DataFrame(data.x, copy=False), anndata.AnnData(data.x)
    return data


_last = {}


def load(method):
    """The two cases of a method share its data."""
    if method.name not in _last:
        _last.clear()
        data = contained(method.load(ROWS // method.cost, COLUMNS, RANK), method.name)
        data.model = method.fit(method.ours, data)
        _last[method.name] = data
    return _last[method.name]


def through_doors(name, title, load, work, metric="", score=None):
    contestants = {
        door: lambda data, enter=enter: work(data, enter(data)) for door, enter in DOORS.items()
    }
    contestants[READING] = lambda data: xr.open_zarr(data.path).v.data.sum().compute()
    target = Beside(tuple(DOORS)[1:], ("NumPy", READING))
    return Case(name, title, load, contestants, metric, score, (target,), {CLUSTER: on_cluster})


def cases(method):
    title = f"{method.title}, {ROWS // method.cost:,} rows"
    yield through_doors(
        *(f"door-{method.name}-fit", f"{title}: fit", partial(load, method)),
        lambda data, x: method.fit(method.ours, data, x),
    )
    yield through_doors(
        *(f"door-{method.name}-apply", f"{title}: {method.applies}", partial(load, method)),
        lambda data, x: np.asarray(getattr(data.model, method.applies)(x)),
    )


SECTIONS = [
    Section(
        "Interfaces",
        [case for name, method in METHODS.items() if name != "is" for case in cases(method)],
        f"{COLUMNS} features, k={RANK}. pandas and AnnData are in memory. The others read a Zarr "
        "store, and lazy results\nare computed. The target is at most 1.3 times NumPy plus reading "
        "with xarray.",
        brief=True,
    )
]
