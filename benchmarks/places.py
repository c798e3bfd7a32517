"""Where a contestant runs, if not in this process: on a cluster, or in a new process."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cache

import dask
from distributed import Client

import dfactor
from dfactor.models import METHODS

CLUSTER, SHELL = "two workers", "the command line"
# Starting a cluster adds the settings for its workers to that of this process.
_ENVIRONMENT = dict(os.environ)
_LOCAL = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


@contextmanager
def workers(count, memory="auto"):
    """A new cluster, with one thread a worker, and dfactor imported."""
    with Client(n_workers=count, memory_limit=memory, **_LOCAL) as client:
        client.run(lambda: bool(dfactor.PCA and dfactor.NMF))
        yield


@cache
def _client():
    return Client(n_workers=2, set_as_default=False, **_LOCAL)


def on_cluster():
    """Two workers that stay for the next case."""
    return dask.config.set(scheduler=_client())


def python(*arguments, cold=False, then=lambda _: None):
    """OUTPUT stands for a scratch path, which `then` gets. With `cold`, nothing is compiled yet."""
    with tempfile.TemporaryDirectory() as folder:
        output = f"{folder}/out.zarr"
        line = [output if own == "OUTPUT" else str(own) for own in arguments]
        environment = _ENVIRONMENT | ({"NUMBA_CACHE_DIR": folder} if cold else {})
        subprocess.run([sys.executable, *line], check=True, capture_output=True, env=environment)
        return then(output)


def shell(*arguments, **options):
    return python("-m", "dfactor", *arguments, **options)


def fit_in_shell(model, path, **options):
    """What ``model.fit(path, **options)`` returns."""
    method = next(name for name, own in METHODS.items() if own.class_name == type(model).__name__)
    given = {name: own for name, own in model.get_params().items() if own is not None} | options
    flags = [
        f"--{name.replace('_', '-').lower()}={own}"
        for name, own in given.items()
        if own != getattr(type(model), name, None)
    ]
    return shell("fit", method, path, "OUTPUT", *flags, then=dfactor.load)
