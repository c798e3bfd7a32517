import dask
import dask.array as da
import pytest
from click.testing import CliRunner

import dfactor
from dfactor.cli import main
from dfactor.engine.run import observer
from dfactor.models import METHODS
from dfactor.models.planning import _Planned, _stop
from tests.cluster.fits import FITS, X
from tests.containers import Counted, stored


def test_a_plan_reads_and_writes_nothing_and_comes_true(tmp_path, scheduler):
    counted, model = Counted(X, tmp_path), dfactor.PCA(3)
    found = dfactor.plan(model, counted.lazy((500, -1)), checkpoint=tmp_path / "c")
    assert (counted.reads, (tmp_path / "c").exists()) == (0, False)
    assert (found.shape, found.partitions) == (X.shape, 4)
    assert found.processes == (2 if scheduler == "cluster" else 1)
    assert 0 < found.memory_bytes < found.limit_bytes
    model.fit(counted.lazy((500, -1)))
    assert (found.solver, found.passes) == (model.solver_, str(model.n_passes_))


@pytest.mark.parametrize("name", METHODS)
def test_every_method_names_its_solver(name):
    token = observer.set(_stop)
    try:
        with pytest.raises(_Planned) as stop:
            FITS[name]()
    finally:
        observer.reset(token)
    assert "chosen after" not in stop.value.args[0].solver


def test_the_cache_makes_way_for_large_sums():
    x = da.ones((2_000_000, 50), "f4", chunks=(2000, -1))
    with dask.config.set({"dfactor.memory-limit": "200MB", "num_workers": 2}):
        few, many = (dfactor.plan(dfactor.KernelPCA(2, n_landmarks=m), x) for m in (100, 800))
    assert many.cache_bytes < few.cache_bytes
    assert many.memory_bytes <= 1.01 * few.memory_bytes < 200e6


def test_what_cannot_fit_is_refused():
    x = da.ones((10**6, 10**5), chunks=(1000, 10**4))
    limit = dask.config.set({"dfactor.memory-limit": "8GB"})
    with limit, pytest.raises(MemoryError, match="74.51 GiB.*solver='randomized'"):
        dfactor.plan(dfactor.PCA(5, solver="covariance"), x[:200_000])


def test_in_the_shell(tmp_path):
    result = CliRunner().invoke(main, ["plan", "nmf", str(stored(X, tmp_path)), "-k", "3"])
    assert "7,000 x 40" in result.output
    assert "hals" in result.output
