"""A scheduler and two workers, each with a network stack of its own, joined by a bridge."""

import os
import shutil
import subprocess
from contextlib import ExitStack

import pytest
from numpy.testing import assert_allclose

import dfactor
from tests.cluster.fits import X
from tests.cluster.processes import HTTP, running
from tests.containers import stored


def ip(line):
    subprocess.run(["ip", *line.split()], check=True, capture_output=True)


@pytest.fixture
def hosts():
    """The command prefix for each of three hosts, 10.77.0.1 to 3, which reach nothing else."""
    names = [f"dfactor-{os.getpid()}-{i}" for i in range(3)]
    if not shutil.which("ip") or subprocess.run(["unshare", "-n", "true"]).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    with ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
            ip(f"-n {name} link set lo up")
        hub = names[0]
        ip(f"-n {hub} link add eth0 type bridge")
        for i, name in enumerate(names):
            if name != hub:
                ip(f"-n {hub} link add port{i} type veth peer name eth0 netns {name}")
                ip(f"-n {hub} link set port{i} master eth0 up")
            ip(f"-n {name} address add 10.77.0.{i + 1}/24 dev eth0")
            ip(f"-n {name} link set eth0 up")
        yield [["ip", "netns", "exec", name] for name in names]


def test_a_fit_across_hosts(hosts, tmp_path):
    address, path = "tcp://10.77.0.1:8786", stored(X, tmp_path, (500, 40))
    fit = f"""
import dfactor, distributed
with distributed.Client({address!r}, timeout=90) as client, distributed.get_task_stream() as stream:
    client.wait_for_workers(2, timeout=90)
    dfactor.NMF(3).fit({str(path)!r}).save({str(tmp_path / "m")!r})
assert len({{task["worker"] for task in stream.data}}) == 2
"""
    with ExitStack() as stack:
        scheduler = ["scheduler", "--host", "10.77.0.1", *HTTP]
        stack.enter_context(running("-m", "dask", *scheduler, prefix=hosts[0]))
        for i in (1, 2):
            worker = ["worker", address, "--host", f"10.77.0.{i + 1}", "--no-nanny", *HTTP]
            stack.enter_context(running("-m", "dask", *worker, "--nthreads", 1, prefix=hosts[i]))
        assert stack.enter_context(running("-c", fit, prefix=hosts[0], stderr=None)).wait(200) == 0
    expected = dfactor.NMF(3).fit(X).components_
    assert_allclose(dfactor.load(tmp_path / "m").components_, expected, atol=1e-8)
