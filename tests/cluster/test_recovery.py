import os
import signal
from contextlib import ExitStack
from uuid import uuid4

import dask
import pytest
from distributed import Client, Future, LocalCluster
from numpy.testing import assert_allclose

from dfactor import NMF, PCA
from dfactor.engine import Blocks, Run
from tests.cluster.fits import FITS, RESTARTED, X, lazy, numbers
from tests.cluster.processes import HTTP, running, wait_for

LOOPBACK = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


class Supervisor:
    """Starts and kills workers itself. Dask's nannies race when restarts follow closely."""

    def __init__(self, cluster, stack):
        self.cluster, self.stack, self.processes = cluster, stack, {}

    def names(self):
        return {worker.name for worker in list(self.cluster.scheduler.workers.values())}

    def replenish(self):
        self.processes = {name: own for name, own in self.processes.items() if own.poll() is None}
        while len(self.processes) < 2:
            name = f"worker-{uuid4().hex}"
            options = ["--host", "127.0.0.1", "--no-nanny", "--nthreads", 1, "--name", name, *HTTP]
            worker = running("-m", "dask", "worker", self.cluster.scheduler_address, *options)
            self.processes[name] = self.stack.enter_context(worker)
        wait_for(lambda: self.names() == set(self.processes))

    def replace_all(self):
        for process in self.processes.values():
            process.kill()
            process.wait()
        self.replenish()


@pytest.fixture(scope="module")
def supervisor():
    with LocalCluster(n_workers=0, silence_logs=50, **LOOPBACK) as cluster, ExitStack() as stack:
        yield Supervisor(cluster, stack)


@pytest.fixture
def client(supervisor):
    supervisor.replenish()
    with Client(supervisor.cluster) as client:
        yield client


def undisturbed(name, before_pass):
    """The result on threads, and the number of a pass late in the fit."""
    begun = before_pass({})
    with dask.config.set(scheduler="threads"):
        return numbers(FITS[name]()), max(len(begun) - 1, min(len(begun), 2))


def tasks(client):
    return client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))


@pytest.mark.parametrize("name", FITS)
def test_a_worker_is_killed(name, client, supervisor, before_pass):
    expected, late = undisturbed(name, before_pass)

    def kill():
        held = client.has_what()
        busiest = supervisor.cluster.scheduler.workers[max(held, key=lambda w: len(held[w]))]
        (process := supervisor.processes[busiest.name]).kill()
        process.wait()

    actions = {late: kill}
    before_pass(actions)
    assert_allclose(numbers(FITS[name]()), expected, rtol=1e-5, atol=1e-7)
    assert not actions


def test_a_worker_dies_in_the_middle_of_a_task(client, tmp_path):
    def die_once(x, block_id=None):
        if block_id == (9, 0) and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return x

    found = PCA(3).fit(lazy().map_blocks(die_once, dtype=float))
    assert (tmp_path / "died").exists()
    assert_allclose(numbers(found), numbers(PCA(3).fit(X)))


@pytest.mark.parametrize(
    ("name", "whole"), [("nmf", False), ("nmf-mu", False), *((name, True) for name in RESTARTED)]
)
def test_everything_restarts(name, whole, client, supervisor, before_pass):
    expected, late = undisturbed(name, before_pass)

    def restart():
        if whole:
            client.restart(wait_for_workers=False)
        supervisor.replace_all()

    actions = {late: restart}
    before_pass(actions)
    assert_allclose(numbers(FITS[name]()), expected, rtol=1e-5, atol=1e-7)
    assert not actions


def test_workers_join_and_leave(before_pass):
    expected, _ = undisturbed("nmf-mu", before_pass)
    with LocalCluster(n_workers=0, **LOOPBACK) as cluster, Client(cluster) as client:
        adaptive = cluster.adapt(minimum=0, maximum=1, interval="100ms")

        def resize(count):
            adaptive.minimum = adaptive.maximum = count
            wait_for(lambda: len(client.nthreads()) == count)

        before_pass({4: lambda: resize(2), 12: lambda: resize(1)})
        assert_allclose(numbers(FITS["nmf-mu"]()), expected, rtol=1e-5, atol=1e-7)


def test_tasks_stay_bounded_over_500_iterations(client, before_pass):
    counts = []
    before_pass({n: lambda: counts.append(tasks(client)) for n in range(1, 501, 5)})
    NMF(2, solver="mu", tol=0, max_iter=500).fit(lazy(X[:2000]))
    assert len(counts) == 100
    assert max(counts) < 300
    wait_for(lambda: not tasks(client))


def count_passes(block, state, log):
    if block.start == 0:
        with log.open("a") as file:
            file.write(".")
    return (state or 0) + 1, ((state or 0) + 1) * len(block.x)


@pytest.mark.parametrize(("at", "everything"), [(32, False), (40, False), (40, True)])
def test_a_state_outlives_workers_without_the_client(client, supervisor, tmp_path, at, everything):
    with Run("Test") as run:
        data, state = Blocks(run, lazy()), None
        for number in range(1, 51):
            state, total = data.update("count", count_passes, state, tmp_path / "log")
            assert total == number * len(X)
            assert all(isinstance(handle, Future) for handle in state.handles)
            if number == at and everything:
                supervisor.replace_all()
            elif number == at:
                (holder,) = client.who_has(state.handles[:1])[state.handles[0].key]
                supervisor.processes[supervisor.cluster.scheduler.workers[holder].name].kill()
    assert 50 <= len((tmp_path / "log").read_text()) <= 51 + (at if everything else at - 32)
    wait_for(lambda: not tasks(client))


def test_an_interrupt_frees_the_cluster(client, before_pass):
    before_pass({6: lambda: signal.raise_signal(signal.SIGINT)})
    with pytest.raises(KeyboardInterrupt) as kept_as_in_a_notebook:
        FITS["nmf-mu"]()
    wait_for(lambda: not tasks(client))
    assert kept_as_in_a_notebook.traceback


def test_another_version_on_a_worker_is_named(client):
    def set_version(version):
        import dfactor.version

        old, dfactor.version.VERSION = dfactor.version.VERSION, version
        return old

    worker = min(client.nthreads())
    old = client.run(set_version, "0.0.1", workers=[worker])[worker]
    try:
        with pytest.raises(ImportError, match=f"worker at {worker} has dfactor 0.0.1"):
            PCA(2).fit(lazy())
    finally:
        client.run(set_version, old, workers=[worker])
