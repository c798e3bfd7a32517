"""A store ten times the memory limit. No peer can fit it, so the floor is a plain read."""

import atexit
import os
import shutil
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path

import dask
import dask.array as da
import zarr

import dfactor
from benchmarks import floors, inputs
from benchmarks.case import Case, Section
from benchmarks.places import CLUSTER, SHELL, fit_in_shell, workers
from benchmarks.scores import round_trip_error
from benchmarks.targets import Faster, Under, beside_memory


def limited(model, path):
    with dask.config.set({"dfactor.memory-limit": "500MB"}):
        return model.fit(path)


def read(path):
    da.from_zarr(path).sum().compute()


def five_gigabytes():
    return inputs.dense_store(2_500_000, 500)


def thirty_gigabytes():
    """The 5 GB store six times over. It is deleted when the process ends."""
    source = Path(five_gigabytes())
    path = source.with_name("30gb.zarr")
    atexit.register(shutil.rmtree, path)
    zarr.create_array(
        path, shape=(15_000_000, 500), chunks=(20_000, 500), dtype="f4", overwrite=True
    )
    for chunk in range(750):
        shutil.copytree(source / "c" / str(chunk % 125), path / "c" / str(chunk))
    os.sync()
    return str(path)


def relative_error(path, model):
    """On the last 20,000 rows."""
    return round_trip_error(da.from_zarr(path)[-20_000:].compute(), model)


def interfaces(method, k):
    """The same fit of the 5 GB store from memory, from the shell and on a cluster."""
    model = getattr(dfactor, method.upper())(k)
    loaded = cache(lambda path: zarr.open_array(path)[:])
    return Case(
        f"store-{method}",
        f"{method.upper()}, k={k}, of the 5 GB store. A worker has one thread and 2 GB",
        five_gigabytes,
        {
            CLUSTER: model.fit,
            "one worker": model.fit,
            SHELL: partial(fit_in_shell, model),
            "NumPy": lambda path: model.fit(loaded(path)),
            "floor: reading with Dask": read,
        },
        "relative error",
        relative_error,
        (
            Faster(1.7, ("one worker",)),
            *beside_memory("NumPy", "floor: reading with Dask"),
        ),
        {
            CLUSTER: partial(workers, 2, "2GB"),
            "one worker": partial(workers, 1, "2GB"),
            "NumPy": lambda: nullcontext(loaded(five_gigabytes())),
        },
    )


CASES = [
    Case(
        "store-5gb",
        "A 5 GB Zarr store, 2,500,000 x 500, under a limit of 500 MB",
        five_gigabytes,
        {
            "dfactor PCA, k=50": partial(limited, dfactor.PCA(50)),
            "dfactor NMF, k=20": partial(limited, dfactor.NMF(20)),
            "floor: decoding once": floors.over_chunks,
        },
        "relative error",
        relative_error,
        (Under(megabytes=500),),
    ),
    interfaces("pca", 50),
    interfaces("nmf", 20),
    Case(
        "store-30gb",
        "A 30 GB Zarr store, 15,000,000 x 500, on two workers of 2 GB",
        thirty_gigabytes,
        {"dfactor PCA, k=50": dfactor.PCA(50).fit, "dfactor NMF, k=20": dfactor.NMF(20).fit},
        "relative error",
        relative_error,
        settings=dict.fromkeys(
            ["dfactor PCA, k=50", "dfactor NMF, k=20"], partial(workers, 2, "2GB")
        ),
        on_request=True,
    ),
]
SECTIONS = [
    Section(
        "Out of core, and on workers",
        CASES,
        "The 5 GB store is within the page cache. The 30 GB one is "
        "that store six times over, and is\n"
        "not; `make bench ARGS=store-30gb` runs it.",
    )
]
