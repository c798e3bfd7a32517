import gc
import logging
import platform
import resource
import threading

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import get_task_stream
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info

from dfactor import NMF, PCA
from dfactor.engine import Blocks, Run, process_settings, run, spread
from tests.containers import Counted, stored
from tests.memory import peak_growth
from tests.planted import parts

X = np.random.default_rng(0).random((4000, 100))


def kernels():
    """Defined in a function, so that they travel to workers by value."""

    def total(block):
        return block.x.T @ block.index

    def count_up(block, state):
        state = 1 + (state or 0)
        return state, state * len(block.x)

    return total, count_up


total, count_up = kernels()
EXPECTED = X.T @ np.arange(len(X))


def limit(size):
    return dask.config.set({"dfactor.memory-limit": size})


@given(
    rows=st.integers(50, 4000),
    columns=st.integers(20, 100),
    other=st.integers(100, 4000),
    memory=st.sampled_from(["4MB", "1GB"]),
)
def test_verbs_on_any_chunking(rows, columns, other, memory):
    names = np.arange(len(X)).astype(str)
    with limit(memory), Run("test") as run:
        data = Blocks(
            run, da.from_array(X, (rows, columns)), {"names": da.from_array(names, other)}
        )
        assert_allclose(data.reduce("total", total), EXPECTED)
        assert_array_equal(data.take(np.array([3, 700, 3999])), X[[3, 700, 3999]])
        assert_array_equal(data.collect("names", lambda block: block.aux["names"]), names)
        lazy = data.map("first", lambda block: block.x[:, 0], width=None, dtype=float)
        assert_array_equal(lazy.compute(), X[:, 0])
        assert run.passes == 3


@pytest.mark.parametrize(("memory", "least", "most"), [("1GB", 1, 1), ("2MB", 1.5, 2.9)])
def test_keeps_what_fits_and_reads_the_rest_again(scheduler, tmp_path, memory, least, most):
    counted = Counted(X, tmp_path)
    with limit(memory), Run("test") as run:
        data = Blocks(run, np.sqrt(counted.lazy((50, -1))) ** 2)
        for _ in range(3):
            assert_allclose(data.reduce("total", total), EXPECTED)
    assert least <= counted.reads <= most


def test_an_unrepeatable_graph_is_spilled_once_and_cleaned_up(tmp_path):
    noisy = da.from_array(X, (50, -1)).map_blocks(lambda x: np.random.default_rng().random(x.shape))
    with limit("1MB"), dask.config.set(temporary_directory=tmp_path), Run("test") as run:
        data = Blocks(run, noisy)
        assert_array_equal(data.reduce("total", total), data.reduce("total", total))
        assert list(tmp_path.iterdir())
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_column_chunks_too_large_to_join_are_read_once(scheduler, tmp_path):
    counted = Counted(X, tmp_path)
    with limit("2MB"), Run("test") as run:
        data = Blocks(run, counted.lazy((-1, 5)))
        assert data.reduce("sizes", lambda block: [block.nbytes < 400_000]) == [True] * data.reduce(
            "blocks", lambda _: 1
        )
        assert_allclose(data.reduce("total", total), EXPECTED)
    assert counted.reads == 1


def test_a_shared_mean_is_computed_once(scheduler, tmp_path):
    counted = Counted(X, tmp_path)
    lazy = counted.lazy((100, -1))
    with Run("test") as run:
        found = Blocks(run, lazy - lazy.mean(axis=0)).reduce("total", total)
    assert_allclose(found, (X - X.mean(axis=0)).T @ np.arange(len(X)))
    assert counted.reads == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.persist(),
        lambda x: x.persist() + 0,
        lambda x: x.rechunk((-1, 10), method="p2p").rechunk((500, -1), method="p2p"),
        lambda x: x.map_overlap(lambda part: part, depth={0: 3}, boundary="none"),
    ],
    ids=["persisted", "from persisted", "p2p", "overlap"],
)
def test_graphs_that_need_the_scheduler(client, change):
    lazy = change(da.from_array(X, (300, -1)))
    with Run("test") as run:
        data = Blocks(run, lazy)
        for _ in range(2):
            assert_allclose(data.reduce("total", total), EXPECTED)
    assert_allclose(PCA(2).fit_transform(lazy).compute(), PCA(2).fit_transform(X), atol=1e-9)


def test_state_is_kept_and_its_history_cut(client):
    tasks, state = [], None
    with Run("test") as run:
        data = Blocks(run, da.from_array(X, (500, -1)))
        for number in range(1, 70):
            state, found = data.update("count", count_up, state)
            assert found == number * len(X)
            tasks.append(client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
    assert max(tasks[48:]) <= max(tasks[:32]) + 20


def test_tasks_are_few_and_readable(client):
    with get_task_stream(client) as stream:
        PCA(2).fit(da.random.default_rng(0).random((4000, 100), chunks=(10, -1)))
    names = [dask.utils.key_split(task["key"]) for task in stream.data]
    assert names.count("pca-covariance") == 4
    assert len(names) == 4
    assert len({task["worker"] for task in stream.data}) == 2


def test_fit_inside_a_task_does_not_deadlock(client):
    def fit(seed):
        return PCA(2).fit(da.from_array(X + seed, (500, -1))).explained_variance_

    for found in client.map(fit, range(3)):
        assert_allclose(found.result(timeout=60), PCA(2).fit(X).explained_variance_)


def test_blas_has_one_thread_inside_a_pass_only():
    def threads(_=None):
        return [own["num_threads"] for own in threadpool_info() if own["user_api"] == "blas"]

    before = threads()
    with Run("test") as run:
        assert set(Blocks(run, X).reduce("threads", threads)) == {1}
        lazy = Blocks(run, da.from_array(X, (500, -1)))
        seen = lazy.map(
            "threads", lambda b: np.full(len(b.x), max(threads())), width=None, dtype=int
        )
    assert seen.max().compute(scheduler="threads", num_workers=2) == 1
    assert threads() == before


def test_a_blas_with_a_count_for_each_thread_is_limited_in_each(monkeypatch):
    class Library(threading.local):
        count = 4

        def get_num_threads(self):
            return self.count

        def set_num_threads(self, count):
            self.count = count

    def count(_):
        both.wait(30)
        return library.count

    library, both = Library(), threading.Barrier(2)
    monkeypatch.setattr(process_settings, "_blas", lambda per_thread: [library] * per_thread)
    assert spread(count, range(2), 2) == [1, 1]
    assert library.count == 4


def page_faults(_=None):
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(100):
        np.ones(2**17)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Dask tunes only glibc's malloc")
def test_a_worker_reuses_working_arrays_inside_a_pass(client):
    pages = 2**20 // resource.getpagesize()
    with Run("test") as run:
        assert Blocks(run, da.from_array(X, -1)).reduce("faults", page_faults) < 5 * pages


def test_progress_is_a_bar_or_a_log(scheduler, monkeypatch, capsys, caplog):
    monkeypatch.setattr(run, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(run, "_LOG_SECONDS", 0)
    x, model = da.from_array(X, (500, -1)), NMF(2, solver="mu", tol=0, max_iter=3)
    with caplog.at_level(logging.INFO, "dfactor"):
        model.fit(x)
    assert "NMF pass 4 (multiplicative): loss" in caplog.text
    assert not capsys.readouterr().err
    with dask.config.set({"dfactor.progress": True}):
        model.fit(x)
    bar = capsys.readouterr().err
    assert "NMF pass 4" in bar
    assert "loss" in bar


def test_limits_that_cannot_be_met_are_named():
    with limit("1MB"), pytest.raises(MemoryError, match="One chunk .* 3.05 MiB"):
        PCA(2).fit(da.from_array(X, -1))
    with limit("lots"), pytest.raises(ValueError, match="memory-limit must be a size"):
        PCA(2).fit(X)


@pytest.mark.parametrize("chunks", [(2000, 200), (500_000, 1)], ids=["rows", "columns"])
def test_peak_memory_on_a_store_ten_times_the_limit(tmp_path, chunks):
    x = np.tile(parts(10_000, 200, 4)[0].astype("f4"), (50, 1))
    path, small = (stored(x, tmp_path, chunks, compressors=None), stored(x[:8000], tmp_path))
    fits = "for model in (dfactor.PCA(4), dfactor.NMF(4)): model.fit({!r})"
    growth = peak_growth(
        "import dask, dfactor\ndask.config.set({'dfactor.memory-limit': '40MB'})\n"
        + fits.format(str(small)),
        fits.format(str(path)),
    )
    assert growth < 40e6
