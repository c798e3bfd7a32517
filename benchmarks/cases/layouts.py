"""Fits from stores of awkward layout."""

from functools import cache
from types import SimpleNamespace

import dask.array as da
import zarr

import dfactor
from benchmarks import inputs
from benchmarks.case import Case, Section
from benchmarks.places import CLUSTER, on_cluster
from benchmarks.scores import round_trip_error
from benchmarks.targets import beside_memory

ROWS, COLUMNS = inputs.about(200_000, 20_000), inputs.about(600)
LAYOUTS = {
    "chunks of 20,000 rows": {"chunks": (20_000, COLUMNS)},
    "thousands of chunks of 50 rows": {"chunks": (50, COLUMNS)},
    "one chunk": {"chunks": (ROWS, COLUMNS)},
    "chunks of 20 columns": {"chunks": (ROWS, 20)},
    "tiles of 1,000 x 100": {"chunks": (1000, 100)},
    "shards": {"chunks": (1000, COLUMNS), "shards": (20_000, COLUMNS)},
    "Fortran order": {"chunks": (20_000, COLUMNS), "zarr_format": 2, "order": "F"},
}
READING = "floor: reading"


@cache
def values():
    return inputs.dense(ROWS, COLUMNS)


def case(number, title, layout, model):
    def load():
        def write(path):
            zarr.create_array(path, data=values(), overwrite=True, **layout)

        return SimpleNamespace(
            x=values(), path=str(inputs.made_once(f"layout-{number}.zarr", write))
        )

    method = type(model).__name__
    return Case(
        f"layout-{number}-{method.lower()}",
        f"{method}, {title}",
        load,
        {
            "NumPy": lambda data: model.fit(data.x),
            "threads": lambda data: model.fit(data.path),
            CLUSTER: lambda data: model.fit(data.path),
            READING: lambda data: da.from_zarr(data.path).sum().compute(),
        },
        "error",
        lambda data, model: round_trip_error(data.x[:5000], model),
        beside_memory("NumPy", READING, "threads"),
        {CLUSTER: on_cluster},
    )


CASES = [
    case(number, title, layout, model)
    for number, (title, layout) in enumerate(LAYOUTS.items())
    for model in (dfactor.PCA(30), dfactor.NMF(12))
]
SECTIONS = [
    Section(
        "Awkward stores",
        CASES,
        f"{ROWS:,} x {COLUMNS}. The target is at most 1.3 times NumPy plus reading with Dask.",
        brief=True,
    )
]
