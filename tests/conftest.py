import dask
import pytest
from distributed import Client, LocalCluster
from hypothesis import settings

from tests.containers import FORMS

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def cluster():
    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        yield client


@pytest.fixture(params=["threads", "cluster"])
def scheduler(request):
    """Runs a test on Dask's threads, and again on two worker processes."""
    if request.param == "cluster":
        request.getfixturevalue("client")
        yield request.param
    else:
        with dask.config.set(scheduler="threads", num_workers=2):
            yield request.param


@pytest.fixture(params=FORMS)
def form(request, tmp_path):
    """Runs a test with a matrix in each kind of container and layout."""
    return lambda x: FORMS[request.param](x, tmp_path)
