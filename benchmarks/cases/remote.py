"""Real data in a store that answers each request after 80 ms."""

from functools import partial
from pathlib import Path

import dask
import dask.array as da
import pandas as pd
import zarr

import dfactor
from benchmarks import inputs
from benchmarks.case import FLOOR, Case, Section
from benchmarks.slow_store import SlowFileSystem, url
from benchmarks.targets import Accurate, Beside, Faster

IN_FLIGHT = f"{FLOOR}: Zarr, 64 requests in flight"
READS = "bytes fetched / bytes stored"


def chunked():
    def write(path):
        zarr.create_array(path, data=inputs.photo_patches(), chunks=(750, 300))

    return zarr.open_array(url(inputs.made_once("200-chunks.zarr", write)), mode="r")


def in_flight(array):
    with zarr.config.set({"async.concurrency": 64}):
        return array[:]


def parquet():
    def write(path):
        pd.DataFrame(inputs.photo_patches()).add_prefix("c").to_parquet(path, row_group_size=10_000)

    return inputs.made_once("photos.parquet", write)


def h5ad():
    import anndata

    def write(path):
        anndata.AnnData(inputs.blood_cells(1000)).write_h5ad(path)

    return inputs.made_once("blood.h5ad", write)


def counted(model, path):
    """Under a memory limit that cannot hold the largest of these inputs."""
    SlowFileSystem.fetched.clear()
    with dask.config.set({"dfactor.memory-limit": "400MB"}):
        model.fit(url(path))
    model.fetched = sum(SlowFileSystem.fetched)
    return model


def reads(path, model):
    files = [Path(path), *Path(path).rglob("*")]
    return model.fetched / sum(file.stat().st_size for file in files if file.is_file())


def case(name, title, load, model, most):
    contestants = {"dfactor": partial(counted, model)}
    return Case(f"remote-{name}", title, load, contestants, READS, reads, (Accurate(most),))


PHOTOS = "real photo patches, Zarr 300,000 x 588, 80 ms away"
ONE_PASS = dfactor.PCA(20, solver="covariance")
CASES = [
    Case(
        "remote-pca",
        "PCA, real photo patches in 200 chunks, 80 ms away, k=20",
        chunked,
        {
            "dfactor": dfactor.PCA(20).fit,
            "Dask's sum": lambda array: da.from_zarr(array).sum().compute(),
            IN_FLIGHT: in_flight,
        },
        targets=(Faster(7), Beside(("dfactor",), (IN_FLIGHT,), 2)),
    ),
    case("parquet", "PCA, real photo patches, Parquet, 80 ms away", parquet, ONE_PASS, 1.2),
    case("h5ad", "PCA, real blood cells, h5ad, 80 ms away", h5ad, ONE_PASS, 1.2),
    *(
        case(f"nmf-{k}", f"NMF, {PHOTOS}, k={k}", inputs.photo_store, dfactor.NMF(k), 3.01)
        for k in (12, 40)
    ),
    case("kl", f"KL NMF, {PHOTOS}, k=12", inputs.photo_store, dfactor.NMF(12, loss=1), 3.01),
]


def fetched(results):
    shares = (
        f"`{own.name}` {results[own.name]['dfactor']['score']:.2f}"
        for own in CASES[1:]
        if "score" in results.get(own.name, {}).get("dfactor", {})
    )
    return f"Local files behind a delay, counted at the store. Times fetched: {', '.join(shares)}."


SECTIONS = [Section("A remote store", CASES, fetched)]
