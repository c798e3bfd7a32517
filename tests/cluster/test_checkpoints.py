import signal
import subprocess

import dask
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal

import dfactor
from dfactor import NMF, PCA
from dfactor.store.values import from_bytes, to_bytes
from tests.cluster.fits import FITS, X, lazy, numbers
from tests.cluster.processes import real_cluster, running, wait_for
from tests.containers import stored

UNRECORDED = ("fingerprint", "profile", "balance")


class CrashError(Exception):
    pass


def crash():
    raise CrashError


@pytest.mark.parametrize("name", FITS)
def test_resumes_where_it_stopped(name, before_pass, tmp_path):
    begun = before_pass({})
    expected = numbers(FITS[name](checkpoint=tmp_path / "whole"))
    whole = [own for own in begun if own not in UNRECORDED]
    before_pass({len(begun): crash})
    with pytest.raises(CrashError):
        FITS[name](checkpoint=tmp_path / "c")
    begun = before_pass({})
    assert_array_equal(numbers(FITS[name](checkpoint=tmp_path / "c")), expected)
    redone = [own for own in begun if own not in UNRECORDED]
    assert len(redone) <= (len(whole) + 1) // 2
    assert_array_equal(numbers(FITS[name]()), expected)


def test_resumes_with_other_chunks_and_workers(before_pass, tmp_path, client):
    model = NMF(3, solver="mu", tol=0, max_iter=25)
    before_pass({22: crash})
    with pytest.raises(CrashError):
        model.fit(X, checkpoint=tmp_path / "c")
    found = numbers(model.fit(lazy(), checkpoint=tmp_path / "c"))
    assert_allclose(found, numbers(model.fit(X)), rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
def test_other_data_or_settings_are_refused(tmp_path, kind):
    NMF(3).fit(kind(X), checkpoint=tmp_path / "c")
    changed = X.copy()
    changed[3456, 7] *= 1 + 1e-15
    for x in (changed, X[::-1], X[:, ::-1], X[:-1]):
        with pytest.raises(ValueError, match="made from other data"):
            NMF(3).fit(kind(x), checkpoint=tmp_path / "c")
    with pytest.raises(ValueError, match="n_components=3, not 4"):
        NMF(4).fit(kind(X), checkpoint=tmp_path / "c")
    with pytest.raises(ValueError, match="other weights"):
        NMF(3).fit(kind(X), weights=np.arange(40), checkpoint=tmp_path / "c")
    with pytest.raises(ValueError, match="method='?NMF"):
        PCA(3).fit(kind(X), checkpoint=tmp_path / "c")


def test_a_checkpoint_takes_no_one_elses_place(tmp_path):
    path = stored(X, tmp_path)
    with pytest.raises(FileExistsError, match="overlaps the input"):
        PCA(2).fit(path, checkpoint=path / "c")
    with pytest.raises(FileExistsError, match="not a checkpoint"):
        PCA(2).fit(X, checkpoint=tmp_path)


def test_a_damaged_record_is_named(tmp_path):
    NMF(3).fit(X, checkpoint=tmp_path)
    (tmp_path / "000003-pass.npz").write_bytes(b"PK\x03\x04")
    with pytest.raises(ValueError, match="damaged: 000003-pass.npz"):
        NMF(3).fit(X, checkpoint=tmp_path)
    (tmp_path / "000003-pass.npz").unlink()
    assert_array_equal(numbers(NMF(3).fit(X, checkpoint=tmp_path)), numbers(NMF(3).fit(X)))


def test_only_our_own_records_are_read():
    with pytest.raises(ValueError, match="not one of dfactor's records"):
        from_bytes(to_bytes(pytest.mark.skip.mark))


@pytest.fixture
def long_fit(tmp_path):
    """The arguments of a command that takes a while, and a wait until it is well under way."""
    options = ["-k", "3", "--solver", "mu", "--tol", "0", "--max-iter", "150", "--checkpoint"]
    command = ["-m", "dfactor", "fit", "nmf", stored(X, tmp_path, (500, 40)), tmp_path / "m"]
    yield [*command, *options, tmp_path / "c"], (tmp_path / "c" / "000030-pass.npz").exists
    with dask.config.set(scheduler="threads"):
        expected = NMF(3, solver="mu", tol=0, max_iter=150).fit(X)
    assert_allclose(dfactor.load(tmp_path / "m").components_, expected.components_, atol=1e-9)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=["killed", "ctrl-c"])
def test_the_client_is_stopped(long_fit, how, cluster, tmp_path):
    command, under_way = long_fit
    command += ["--scheduler", cluster.scheduler_address]
    with running(*command) as fit:
        wait_for(under_way)
        fit.send_signal(how)
        assert fit.wait(60)
    assert not (tmp_path / "m").exists()
    with Client(cluster) as client:
        wait_for(
            lambda: not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
        )
    with running(*command, "--verbose", stderr=subprocess.PIPE, text=True) as fit:
        log = fit.communicate()[1]
    assert fit.returncode == 0
    assert log.count("(multiplicative): done") < 140


def test_the_scheduler_is_killed(long_fit, tmp_path):
    command, under_way = long_fit
    with (
        real_cluster(tmp_path) as (address, scheduler),
        running(*command, "--scheduler", address, stderr=subprocess.PIPE, text=True) as fit,
    ):
        wait_for(under_way)
        scheduler.kill()
        error = fit.communicate(timeout=120)[1]
    assert "scheduler has gone" in error.splitlines()[-1]
    with running(*command) as fit:
        assert fit.wait(120) == 0
