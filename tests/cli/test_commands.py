import subprocess
import sys

import pytest
import scipy.sparse as sp
import xarray as xr
from click.testing import CliRunner

import dfactor
from dfactor.cli import main
from dfactor.models import METHODS
from dfactor.ops import nnls, products
from tests.planted import ocean


def run(line):
    return CliRunner().invoke(main, line.split())


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ocean().chunk(time=11).to_zarr("in.zarr", consolidated=False)


@pytest.mark.parametrize("on_cluster", [False, True])
def test_fit_transform_info(on_cluster, request):
    where = (
        f"--scheduler {request.getfixturevalue('cluster').scheduler_address}" if on_cluster else ""
    )
    assert run(f"fit pca in.zarr m.zarr -k 0.9 --standardize --dim time {where}").exit_code == 0
    assert run(f"transform m.zarr in.zarr s.zarr {where}").exit_code == 0
    expected = dfactor.PCA(0.9, standardize=True).fit_transform(ocean())
    xr.testing.assert_allclose(xr.open_zarr("s.zarr").scores.load(), expected)
    assert "n_samples: 60" in run("info m.zarr").output
    assert "lat: 6" in run("info in.zarr").output


def test_options_become_parameters():
    result = run("fit nmf in.zarr m.zarr --n-components 2 --alpha-w 0.01 --solver mu --max-iter 2")
    assert result.stderr.startswith("Warning: NMF has not converged")
    expected = dfactor.NMF(2, alpha_W=0.01, solver="mu", max_iter=2)
    assert dfactor.load("m.zarr").get_params() == expected.get_params()


@pytest.mark.parametrize("method", METHODS)
def test_each_method_has_help(method):
    result = run(f"fit {method.replace('_', '-')} --help")
    assert result.exit_code == 0
    assert "--scheduler" in result.output


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fit svd in.zarr m.zarr", "no method 'svd'"),
        ("fit pca absent.zarr m.zarr", "nothing at"),
        ("fit pca in.zarr", "Missing argument"),
        ("fit pca in.zarr in.zarr --overwrite", "overlaps the input"),
        ("fit pca in.zarr m.zarr -k many", "n_components cannot be 'many'"),
        ("fit pca in.zarr m.zarr -k 999", "more than the data"),
        ("fit pca in.zarr m.zarr --dim day", "day"),
        ("fit pca in.zarr m.zarr --name rain", "no variable 'rain'"),
        ("fit pca in.zarr m.zarr --memory-limit 1kB", "memory limit"),
        ("transform in.zarr in.zarr s.zarr", "not a dfactor model"),
    ],
)
def test_user_errors_are_one_line(line, cause):
    result = run(line)
    assert result.exit_code != 0
    assert len(result.output.splitlines()) == 1
    assert cause in result.output


def test_help_imports_no_solver():
    code = (
        "import sys; from dfactor.cli import main; main(['--help'], standalone_mode=False);"
        "assert not {'numba', 'sklearn', 'distributed'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_dask_has_the_command():
    line = [sys.executable, "-m", "dask", "dfactor", "info", "in.zarr"]
    assert "lat: 6" in subprocess.run(line, check=True, capture_output=True, text=True).stdout


def test_compile_leaves_the_usual_fits_nothing_to_compile():
    assert CliRunner().invoke(main, ["compile"]).output == "Compiled\n"
    before = len(nnls._solve.signatures), len(products._gather.signatures)
    dfactor.NMF(3).fit_transform(sp.random_array((3000, 900), density=0.05, dtype="f4", rng=0))
    assert (len(nnls._solve.signatures), len(products._gather.signatures)) == before
