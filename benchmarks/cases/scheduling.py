"""How much of the workers' time goes to kernels, with many workers and many chunks.

Dask's scheduler, workers and client are real. A task waits for as long as its blocks would take.
"""

import asyncio
import multiprocessing
import time
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import dask
import numpy as np
import zarr
from distributed import Client, SubprocessCluster, Worker

from benchmarks import inputs
from benchmarks.case import FLOOR, Case, Section
from benchmarks.targets import Beside
from dfactor.engine import Run, partition, passes
from dfactor.inputs.containers import as_matrix

CHUNKS, ROWS, COLUMNS = 100_000, 5000, 500
TERABYTE = 4 * CHUNKS * ROWS * COLUMNS
RATE = 2e8
"""Bytes a second for each core: about what `pca-tall` shows for reading a chunk and its X'X."""
KERNELS = f"{FLOOR}: the kernels alone"


def waiting(work, blocks, states=None):
    time.sleep(len(blocks.pieces) * TERABYTE / CHUNKS / RATE)
    return work.model[0], blocks, []


def serve(address, count):
    partition.stream = passes.stream = waiting

    # What each worker does to watch itself would, all together, fill this process.
    admin = {"system-monitor.interval": "5s", "tick.interval": "1s", "tick.limit": "1h"}
    dask.config.set({f"distributed.admin.{name}": value for name, value in admin.items()})
    dask.config.set({"distributed.worker.profile.enabled": False})

    async def main():
        options = {"nthreads": 1, "memory_limit": 0, "host": "127.0.0.1", "silence_logs": 50}
        options |= {"dashboard_address": "127.0.0.1:0", "heartbeat_interval": "5s"}
        workers = [await Worker(address, **options) for _ in range(count)]
        await asyncio.gather(*(worker.finished() for worker in workers))

    asyncio.run(main())


@contextmanager
def workers(count):
    """They share one process, since they only wait."""
    options = {"n_workers": 0, "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with SubprocessCluster("127.0.0.1", **options) as cluster, Client(cluster) as client:
        spawn = multiprocessing.get_context("spawn")
        (process := spawn.Process(target=serve, args=(cluster.scheduler_address, count))).start()
        client.wait_for_workers(count)
        try:
            yield client
        finally:
            process.kill()


def empty_store():
    shape, chunks = (CHUNKS * ROWS, COLUMNS), (ROWS, COLUMNS)
    write = partial(zarr.create_array, shape=shape, chunks=chunks, dtype="f4")
    return str(inputs.made_once("terabyte.zarr", write))


def one_pass(path):
    """From the path on, as a PCA is."""
    with Run("overhead") as run:
        data = as_matrix(path, None).blocks(run)
        data.reduce("pass", np.add, np.zeros((COLUMNS, 20)), last=True)
    return SimpleNamespace(n_passes_=run.passes)


def case(count):
    seconds = TERABYTE / RATE / count
    return Case(
        f"scheduling-{count}",
        f"A pass over 1 TB in {CHUNKS:,} chunks, on {count} simulated workers",
        empty_store,
        {"dfactor": one_pass, KERNELS: lambda _: SimpleNamespace(seconds=seconds)},
        targets=(Beside(("dfactor",), (KERNELS,), 1 / 0.85),),
        settings={"dfactor": partial(workers, count)},
    )


def projection(results):
    text = f"Dask is real, and each task waits as if a core took {RATE / 1e6:.0f} MB a second."
    for count in (32, 128):
        if "warm" in (ours := results.get(f"scheduling-{count}", {}).get("dfactor", {})):
            share = TERABYTE / RATE / count / ours["warm"]
            text += f" {count} workers are busy for {share:.0%} of {ours['warm']:.0f} s."
    return f"{text} That projects a PCA of 1 TB, if the storage keeps up; NMF makes three passes."


SECTIONS = [Section("Many workers", [case(32), case(128)], projection)]
