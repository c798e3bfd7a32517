"""A scheduler and workers started as an operator would, on the loopback address."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

HTTP = ["--dashboard-address", "127.0.0.1:0"]


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.02)
    return found


@contextmanager
def running(*arguments, env=None, prefix=(), **options):
    command = [*prefix, sys.executable, *map(str, arguments)]
    options = {"stderr": subprocess.DEVNULL} | options
    with subprocess.Popen(command, env=os.environ | (env or {}), **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def real_cluster(folder, *scheduler_options, env=None, worker_prefix=()):
    """Yields the address and the scheduler's process."""
    file = folder / f"scheduler-{time.monotonic_ns()}.json"
    where = ["--host", "127.0.0.1", "--port", "0", "--scheduler-file", file]
    with ExitStack() as stack:
        scheduler = stack.enter_context(
            running("-m", "dask", "scheduler", *where, *HTTP, *scheduler_options, env=env)
        )
        wait_for(lambda: file.exists() and file.read_text().endswith("}"))
        address = json.loads(file.read_text())["address"]
        worker = ["worker", address, "--host", "127.0.0.1", "--no-nanny", "--nthreads", 1, *HTTP]
        stack.enter_context(running("-m", "dask", *worker, env=env, prefix=worker_prefix))
        yield address, scheduler
