"""A store ten times the memory limit. No peer can fit it, so the floor is a plain read."""

import atexit
import os
import shutil
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
import zarr
from distributed import Client

import dfactor
from benchmarks import inputs
from benchmarks.case import Case


def limited(model, path):
    with dask.config.set({"dfactor.memory-limit": "500MB"}):
        return model.fit(path)


def read(path):
    da.from_zarr(path).sum().compute()
    return SimpleNamespace(n_passes_=1)


@contextmanager
def workers(count, memory="auto"):
    """One thread each, with dfactor imported."""
    with Client(
        n_workers=count,
        threads_per_worker=1,
        memory_limit=memory,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    ) as client:
        client.run(lambda: bool(dfactor.PCA and dfactor.NMF))
        yield


def thirty_gigabytes():
    """The 5 GB store six times over. It is deleted when the process ends."""
    source = Path(inputs.dense_store(2_500_000, 500))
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
    if not hasattr(model, "transform"):
        return np.nan
    x = da.from_zarr(path)[-20_000:].compute()
    return np.linalg.norm(x - model.inverse_transform(model.transform(x))) / np.linalg.norm(x)


CASES = [
    Case(
        "store-5gb",
        "A 5 GB Zarr store, 2,500,000 x 500, under a limit of 500 MB",
        partial(inputs.dense_store, 2_500_000, 500),
        {
            "dfactor PCA, k=50": partial(limited, dfactor.PCA(50)),
            "dfactor NMF, k=20": partial(limited, dfactor.NMF(20)),
            "one read with Dask": read,
        },
        "relative error",
        relative_error,
        "a peak under 500 MB",
    ),
    *(
        Case(
            f"workers-{type(model).__name__.lower()}",
            f"{type(model).__name__}, k={model.n_components}, of the 5 GB store on workers of one "
            "thread and 2 GB",
            partial(inputs.dense_store, 2_500_000, 500),
            {"two workers": model.fit, "one worker": model.fit},
            "relative error",
            relative_error,
            "two 1.7x one",
            {"two workers": partial(workers, 2, "2GB"), "one worker": partial(workers, 1, "2GB")},
        )
        for model in (dfactor.PCA(50), dfactor.NMF(20))
    ),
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
