"""Object storage, disks that fill up, and disks that the workers do not share."""

import json
import logging
import os
import resource
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import anndata
import dask
import fsspec
import numpy as np
import pandas as pd
import pytest
import s3fs
import scipy.sparse as sp
import xarray as xr
from click.testing import CliRunner
from distributed import Client
from numpy.testing import assert_allclose

import dfactor
from dfactor.cli import main
from dfactor.store import Location, write_dataset
from dfactor.store.locking import locked
from tests.cluster.fits import X
from tests.cluster.processes import real_cluster, running, wait_for
from tests.containers import stored
from tests.forecast.city import city
from tests.planted import ocean

SECRET = "not-a-real-secret-0123"
ROOT = Path(__file__).parents[2]


def run(*words):
    return CliRunner().invoke(main, list(map(str, words)))


@pytest.fixture(scope="module")
def s3():
    """A server on the loopback address, and the environment that leads to it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }

    def listening():
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", port)) == 0

    with (
        running("-m", "moto.server", "-H", "127.0.0.1", "-p", port, stdout=subprocess.DEVNULL),
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in env.items():
            patch.setenv(name, value)
        wait_for(listening)
        fsspec.filesystem("s3").mkdir("bucket")
        write_dataset(ocean().chunk(time=10).to_dataset(), "s3://bucket/in.zarr")
        yield env


@pytest.fixture(scope="module")
def apart(s3, tmp_path_factory):
    """A cluster whose worker has an empty disk where the client has this folder."""
    folder = tmp_path_factory.mktemp("private")
    hide = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs none {folder} && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*hide, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    with real_cluster(tmp_path_factory.mktemp("cluster"), worker_prefix=hide) as (address, _):
        yield address, folder


def test_from_s3_to_s3_through_workers_with_no_shared_disk(apart, caplog):
    where = ["--scheduler", apart[0], "--verbose"]
    fit = ["fit", "nmf", "s3://bucket/in.zarr", "s3://bucket/m.zarr", "-k", 2, *where]
    with caplog.at_level(logging.DEBUG, "dfactor"):
        results = [
            run(*fit, "--checkpoint", "s3://bucket/c"),
            run(*fit, "--checkpoint", "s3://bucket/c", "--overwrite"),
            run(
                "transform",
                "s3://bucket/m.zarr",
                "s3://bucket/in.zarr",
                "s3://bucket/s.zarr",
                *where,
            ),
        ]
    assert [result.exit_code for result in results] == [0, 0, 0], results[-1].output
    scores = xr.open_zarr("s3://bucket/s.zarr").scores
    assert_allclose(scores, dfactor.NMF(2).fit_transform(ocean()), atol=1e-8)
    fs = fsspec.filesystem("s3", skip_instance_cache=True)
    assert not [name for name in fs.find("bucket") if "partial" in name or "unfinished" in name]
    assert not any(SECRET.encode() in content for content in fs.cat(fs.find("bucket")).values())
    assert SECRET not in caplog.text + "".join(result.output for result in results)


def sparse_h5ad(x, path, **options):
    anndata.AnnData(sp.csr_matrix(x)).write_h5ad(path, **options)


@pytest.mark.parametrize(
    "write",
    [
        lambda x, path: pd.DataFrame(x).add_prefix("c").to_parquet(path, row_group_size=400),
        lambda x, path: anndata.AnnData(x).write_h5ad(path),
        sparse_h5ad,
        lambda x, path: sparse_h5ad(x, path, compression="gzip"),
    ],
    ids=["parquet", "dense", "sparse", "gzip"],
)
def test_a_pass_over_a_file_on_s3_fetches_it_about_once(s3, tmp_path, monkeypatch, write):
    x = np.random.default_rng(0).random((4000, 300))
    write(x, path := tmp_path / "file")
    fsspec.filesystem("s3").put_file(path, remote := f"s3://bucket/{tmp_path.name}")
    call, fetched = s3fs.S3FileSystem._call_s3, []

    async def counted(self, method, *arguments, **options):
        answer = await call(self, method, *arguments, **options)
        fetched.append(answer["ContentLength"] if method == "get_object" else 0)
        return answer

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", counted)
    with dask.config.set({"dfactor.memory-limit": "64MB", "num_workers": 2}):
        model = dfactor.PCA(3, solver="covariance").fit(remote)
    assert_allclose(model.components_, dfactor.PCA(3).fit(x).components_, atol=1e-8)
    assert 0.9 < sum(fetched) / path.stat().st_size < 1.2


def test_a_write_cut_short_on_s3_still_loads_and_does_not_block(s3, monkeypatch):
    model, fs = dfactor.PCA(2).fit("s3://bucket/in.zarr"), Location.of("s3://bucket").fs
    copy = fs.cp_file

    def all_but_the_root(source, target):
        if target == "bucket/cut.zarr/zarr.json":
            raise OSError("The connection broke")
        copy(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(fs, "cp_file", all_but_the_root)
        with pytest.raises(OSError, match="It is at s3://bucket/.cut.zarr") as failure:
            model.save("s3://bucket/cut.zarr")
    assert dfactor.load(str(failure.value).split()[-1]).n_components_ == 2
    assert dfactor.load("s3://bucket/cut.zarr").n_components_ == 2
    model.save("s3://bucket/cut.zarr")
    assert dfactor.load("s3://bucket/cut.zarr").n_components_ == 2
    with pytest.raises(FileExistsError, match="overlaps the input"):
        model.save("s3://bucket/in.zarr", overwrite=True)


def test_a_scheduled_forecast_on_s3(s3, tmp_path):
    counts, job = city(), tmp_path / "job.toml"
    write_dataset(
        xr.DataArray(counts, dims=("time", "place")).to_dataset(name="n"), "s3://bucket/y"
    )
    job.write_text(
        'input.path = "s3://bucket/y"\nmodel = {horizon = 2, n_components = 1}\n'
        'output = {forecasts = "s3://bucket/f.zarr", state = "s3://bucket/state"}'
    )

    def status(hour):
        return json.loads(run("forecast", job, "--now", counts.index[hour]).stdout)["status"]

    assert [status(hour) for hour in (-5, -5, -3)] == ["issued", "unchanged", "issued"]
    with locked(Location.of("s3://bucket/state"), 60):
        assert status(-2) == "busy"
    expected = dfactor.FlowForecaster(2, 1).fit(counts[:-4]).update(counts[-4:-2]).predict()
    assert_allclose(xr.open_zarr("s3://bucket/f.zarr").forecast[-1], expected, rtol=1e-5)


def test_a_password_in_a_url_is_refused_and_not_repeated(s3):
    result = run("info", f"s3://testing:{SECRET}/x@bucket/in.zarr")
    assert "must not hold a password" in result.output
    assert SECRET not in result.output


@pytest.mark.parametrize("options", [{}, {"shards": (1000, 40)}], ids=["plain", "sharded"])
def test_an_input_that_workers_cannot_see_is_named(apart, options):
    address, folder = apart
    path = stored(X, folder, (500, 40), **options)
    with Client(address), pytest.raises(FileNotFoundError, match=f"{path} is not visible"):
        dfactor.PCA(2).fit(path)


def test_an_output_that_workers_cannot_see_is_named(apart):
    address, folder = apart
    dfactor.PCA(2).fit(ocean()).save(folder / "m")
    result = run(
        "transform", folder / "m", "s3://bucket/in.zarr", folder / "s", "--scheduler", address
    )
    assert f"{folder} is not visible" in result.output
    assert not (folder / "s").exists()


@pytest.mark.parametrize("what", ["model", "checkpoint"])
def test_a_full_disk_leaves_the_earlier_model(tmp_path, what):
    path, model = stored(X.T.copy(), tmp_path, (10, 7000)), tmp_path / "m"
    dfactor.PCA(2).fit(path).save(model)
    extra = ["--checkpoint", tmp_path / "c"] if what == "checkpoint" else []
    with running(
        *("-m", "dfactor", "fit", "pca", path, model, "-k", 30, "--overwrite", *extra),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000)),
        stderr=subprocess.PIPE,
        text=True,
    ) as fit:
        error = fit.communicate()[1]
    assert error.startswith(f"Error: Cannot write {tmp_path / what[0]}")
    assert len(error.splitlines()) == 1
    assert dfactor.load(model).n_components_ == 2
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls(tmp_path):
    for name in ("ours", "theirs"):
        script = ROOT / "deploy" / "make-certificates.sh"
        subprocess.run([script, tmp_path / name], check=True, capture_output=True)
    shutil.copy(tmp_path / "ours" / "ca.crt", tmp_path / "theirs")
    ours, theirs = ({"DASK_CONFIG": str(tmp_path / n / "dask.yaml")} for n in ("ours", "theirs"))

    def fit(address, env):
        command = ["-m", "dfactor", "fit", "pca", stored(X, tmp_path, (500, 40)), tmp_path / "m"]
        env = os.environ | env | {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "3s"}
        line = [sys.executable, *command, "--scheduler", address]
        return subprocess.run(line, env=env, capture_output=True, text=True)

    with real_cluster(tmp_path, "--protocol", "tls", env=ours) as (address, _):
        assert "No Dask scheduler" in fit(address, theirs).stderr
        assert "No Dask scheduler" in fit(address.replace("tls:", "tcp:"), {}).stderr
        assert fit(address, ours).returncode == 0
    assert dfactor.load(tmp_path / "m").n_samples_ == len(X)
