"""Each method's fit of a dense matrix, and what it then does with data, through each interface."""

from functools import lru_cache, partial
from tempfile import TemporaryDirectory

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from benchmarks import inputs
from benchmarks.case import Case, Section
from benchmarks.methods import METHODS
from benchmarks.places import CLUSTER, SHELL, fit_in_shell, on_cluster, shell
from benchmarks.targets import beside_memory

ROWS, COLUMNS, RANK = inputs.about(150_000), inputs.about(400), 12
READING = "floor: reading"
INTERFACES = {
    "NumPy": lambda data: data.x,
    "pandas": lambda data: data.frame,
    "Dask": lambda data: da.from_zarr(f"{data.path}/v"),
    "xarray": lambda data: xr.open_zarr(data.path).v,
    "AnnData": lambda data: data.cells,
    "a path": lambda data: data.path,
    CLUSTER: lambda data: data.path,
}


def stored(name, values, dims, coords=None):
    def write(path):
        array = xr.DataArray(values, coords, dims, name="v")
        array.chunk(t=min(10_000, len(values) // 8)).to_zarr(path, mode="w")

    return str(inputs.made_once(f"interfaces-{name}-{len(values)}.zarr", write))


def with_model(data, model):
    """The command line needs it saved."""
    data.model, data.folder = model, TemporaryDirectory()
    data.saved = f"{data.folder.name}/model"
    model.save(data.saved)
    return data


@lru_cache(1)
def load(method):
    """The two cases of a method share its data."""
    import anndata

    data = method.load(ROWS // method.cost, COLUMNS, RANK)
    y = getattr(data, "y", None)
    data.options, classes = {}, None
    if np.ndim(y) == 1:
        data.options, classes = {"y": "kind"}, {"kind": ("t", y)}
    elif y is not None:
        data.options = {"y": stored(f"{method.name}-y", y, ("t", "y"))}
    data.path = stored(method.name, data.x, ("t", "x"), classes)
    data.frame, data.cells = pd.DataFrame(data.x, copy=False), anndata.AnnData(data.x)
    return with_model(data, method.fit(method.ours, data))


def through_interfaces(name, title, load, interfaces, read, work, in_shell):
    """The first of `interfaces` is to data in memory."""
    contestants = {
        interface: lambda data, enter=enter: work(data, enter(data))
        for interface, enter in interfaces.items()
    }
    contestants |= {SHELL: in_shell, READING: read}
    memory, *others = (interface for interface in interfaces if interface != CLUSTER)
    targets = beside_memory(memory, READING, *others)
    return Case(name, title, load, contestants, targets=targets, settings={CLUSTER: on_cluster})


def fit_by_command(data):
    return fit_in_shell(data.model, data.path, **data.options)


def transform_by_command(data):
    shell("transform", data.saved, data.path, "OUTPUT")


def read(data):
    xr.open_zarr(data.path).v.data.sum().compute()


def cases(method):
    title = f"{method.title}, {ROWS // method.cost:,} rows"
    yield through_interfaces(
        *(f"interface-{method.name}-fit", f"{title}: fit", partial(load, method), INTERFACES, read),
        lambda data, x: method.fit(method.ours, data, x),
        fit_by_command,
    )
    yield through_interfaces(
        f"interface-{method.name}-apply",
        *(f"{title}: {method.applies}", partial(load, method), INTERFACES, read),
        lambda data, x: np.asarray(getattr(data.model, method.applies)(x)),
        transform_by_command,
    )


SECTIONS = [
    Section(
        "Interfaces",
        [case for name, method in METHODS.items() if name != "is" for case in cases(method)],
        f"{COLUMNS} features, k={RANK}. pandas and AnnData are in memory. The others read a Zarr "
        "store, and lazy results\nare computed; the command line also writes them. The target is "
        "at most 1.3 times NumPy plus reading with\nxarray. It is meant for large inputs, such as "
        "the 5 GB store. On these, fixed costs show.",
        brief=True,
    )
]
