"""What a pass costs the scheduler and the driver, apart from any work on the data.

Run ``python -m benchmarks.overhead``.
"""

import time

import dask.array as da
import numpy as np
from distributed import Client, SubprocessCluster

from dfactor.engine import Blocks, Run

PASSES = 20


def measure(client, chunks):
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


if __name__ == "__main__":
    print("| workers | chunks | first, ms | scheduler | driver | later, ms | scheduler | driver |")
    print("|--:" * 8 + "|")
    for count in (2, 4, 16):
        with (
            SubprocessCluster(
                "127.0.0.1",
                n_workers=count,
                threads_per_worker=1,
                dashboard_address="127.0.0.1:0",
                worker_kwargs={"memory_limit": "1GB", "host": "127.0.0.1"},
                silence_logs=50,
            ) as cluster,
            Client(cluster) as client,
        ):
            client.wait_for_workers(count)
            measure(client, 1000)  # Imports.
            for chunks in (1000, 10_000):
                cells = " | ".join(f"{1000 * seconds:.0f}" for seconds in measure(client, chunks))
                print(f"| {count} | {chunks:,} | {cells} |", flush=True)
