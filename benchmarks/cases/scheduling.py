"""What a pass costs the scheduler and the driver, apart from any work on the data."""

import time
from types import SimpleNamespace

import dask.array as da
import numpy as np
from distributed import Client, SubprocessCluster

from benchmarks.case import Case, Section
from dfactor.engine import Blocks, Run

PASSES = 10
CLOCKS = ("", ": scheduler's CPU", ": driver's CPU")
_open = {}


def cluster(workers):
    """Kept for the next case, which may want the same."""
    if workers not in _open:
        for client in _open.values():
            client.shutdown()
        _open.clear()
        local = SubprocessCluster(
            "127.0.0.1",
            n_workers=workers,
            threads_per_worker=1,
            dashboard_address="127.0.0.1:0",
            worker_kwargs={"memory_limit": "1GB", "host": "127.0.0.1"},
            silence_logs=50,
        )
        _open[workers] = Client(local)
        _open[workers].wait_for_workers(workers)
        _open[workers].run(lambda: bool(Blocks))  # Imports.
        measure(_open[workers], 200)
    return _open[workers]


def measure(client, chunks):
    """Each clock for the first pass, and then for a later one."""
    model = np.zeros((20, 500))

    def clocks():
        scheduler = client.run_on_scheduler(time.process_time)
        return np.array([time.perf_counter(), scheduler, time.process_time()])

    with Run("overhead") as run:
        began = clocks()
        data = Blocks(run, da.zeros((chunks * 100, 10), chunks=(100, -1)))
        data.reduce("first", lambda _, model: model, model)
        first = clocks()
        for _ in range(PASSES):
            data.reduce("later", lambda _, model: model, model)
        return [*(first - began), *(clocks() - first) / PASSES]


def case(workers, chunks):
    names = [f"{which}{clock}" for which in ("first pass", "later pass") for clock in CLOCKS]
    return Case(
        f"scheduling-{workers}-{chunks}",
        f"{workers} workers, {chunks:,} chunks",
        lambda: measure(cluster(workers), chunks),
        {
            name: lambda found, i=i: SimpleNamespace(seconds=found[i])
            for i, name in enumerate(names)
        },
    )


def estimate(results):
    text = "Passes that do no work, measured once, with all the workers on this machine's cores."
    if not {"scheduling-16-10000", "store-pca", "store-nmf"} <= set(results):
        return text
    measured, workers, chunks, size = results["scheduling-16-10000"], 100, 25_000, 1e12
    chunk, partition = measured["first pass"]["warm"] / 10_000, measured["later pass"]["warm"] / 32
    words = []
    for method in ("pca", "nmf"):
        one = results[f"store-{method}"]["one worker"]
        rate = 5e9 * one["passes"] / one["warm"]
        total = chunk * chunks + one["passes"] * (1000 * partition + size / workers / rate)
        words.append(
            f"{total:.0f} s for {method.upper()} ({one['passes']} x {rate / 1e9:.2f} GB/s a core)"
        )
    return (
        f"{text}\n\n**An estimate, not a measurement:** a fit takes "
        f"{1000 * chunk:.2f} ms for each chunk, once, "
        f"and in each pass {1000 * partition:.1f} ms for "
        "each\npartition, plus the bytes over the rate of all "
        "cores. So 1 TB of 500 features, in 25,000 chunks and 1,000 "
        "partitions,\non 100 workers of one core "
        f"would take about {' and '.join(words)},\nif the storage "
        "keeps up. At 10 GB/s, each pass that the "
        "cache does not hold takes 100 s."
    )


CASES = [case(workers, chunks) for workers in (2, 16) for chunks in (1000, 10_000)]
SECTIONS = [Section("The cost of scheduling", CASES, estimate, brief=True)]
