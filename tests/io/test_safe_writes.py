"""Nothing that a user had is lost: to a kill, a second writer, a name or a careless target."""

import http.server
import os
import shutil
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import fsspec
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr
import zarr
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import dfactor
from dfactor.cli import main
from dfactor.store import Location
from tests.annotated import COUNTS, STORES, cells, dense, read, write

ad = pytest.importorskip("anndata")
anndata_adding = pytest.importorskip("dfactor.io.anndata_writing")
OLD, NEW = dfactor.PCA(4).fit(cells()), dfactor.PCA(2, standardize=True).fit(cells())


@pytest.fixture(params=[True, False], ids=["exchange", "in-steps"])
def exchange(request, monkeypatch):
    """Also as on a file system that cannot swap two folders."""
    if not request.param:
        monkeypatch.setattr("dfactor.io.anndata_writing.can_exchange", lambda _: False)
        monkeypatch.setattr("dfactor.store.writing.exchange", lambda *_: False)
    return request.param


def moments(monkeypatch, folder, action):
    """Copies of `folder` as a kill would leave it, before each change to a name outside a stage."""
    copies, numbers, lock = [], count(), threading.RLock()

    def watched(change, *paths, **options):
        with lock:
            if not options and ".partial/" not in str(paths[-1]):
                copy = folder.with_name(f"moment{next(numbers)}")
                copies.append(
                    shutil.copytree(folder, copy, ignore=lambda *_: [], copy_function=link)
                )
            return change(*paths, **options)

    def link(source, target):
        if os.path.exists(source):  # noqa: PTH110
            shutil.copyfile(source, target)

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, partial(watched, getattr(os, name)))
        patch.setattr(anndata_adding, "exchange", partial(watched, anndata_adding.exchange))
        action()
    return [*copies, folder]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("consolidated", [True, False])
def test_a_kill_leaves_the_old_results_or_the_new(
    store, consolidated, exchange, tmp_path, monkeypatch
):
    (folder := tmp_path / "data").mkdir()
    dfactor.write_back(OLD, path := write(cells(), folder, store))
    if not consolidated and store != "h5ad":
        (path / ".zmetadata").unlink(missing_ok=True)
        zarr.open_group(path, use_consolidated=False).update_attributes({})
    seen = set()
    for moment in moments(
        monkeypatch, folder, lambda: dfactor.write_back(NEW, path, overwrite=True)
    ):
        adata = read(moment / path.name)
        model = OLD if adata.obsm["X_pca"].shape[1] == 4 else NEW
        assert_allclose(adata.obsm["X_pca"], model.transform(COUNTS), atol=1e-4)
        assert_allclose(adata.varm["PCs"].T, model.components_)
        if exchange or "pca" in adata.uns:
            assert_allclose(adata.uns["pca"]["variance"], model.explained_variance_)
        seen.add(model.n_components)
    assert seen == {2, 4} and "pca" in adata.uns and list(folder.iterdir()) == [path]
    assert_array_equal(dense(adata.X), COUNTS)


@pytest.mark.parametrize("store", STORES)
def test_writers_take_turns(store, exchange, tmp_path):
    path = write(cells(), tmp_path, store)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: dfactor.write_back(OLD, path, key=key), "abcd"))
        same = [pool.submit(dfactor.write_back, own, path) for own in (OLD, NEW)]
    assert sorted(type(own.exception()).__name__ for own in same) == ["FileExistsError", "NoneType"]
    assert {f"X_{key}" for key in "abcd"} < set(read(path).obsm)


def test_a_killed_save_leaves_a_model_that_loads(exchange, tmp_path, monkeypatch):
    OLD.save(path := tmp_path / "data" / "model.zarr")
    for moment in moments(monkeypatch, path.parent, lambda: NEW.save(path, overwrite=True)):
        assert dfactor.load(moment / path.name).n_components in (2, 4)
    assert list(path.parent.iterdir()) == [path]


def test_a_save_that_stops_in_object_storage_leaves_a_model_that_loads(monkeypatch):
    OLD.save(url := "memory://stopped/model.zarr")
    with monkeypatch.context() as patch:
        patch.setattr(Location, "copy_files", lambda *_: signal_a_kill())
        with pytest.raises(SystemExit):
            NEW.save(url, overwrite=True)
    assert dfactor.load(url).n_components == 2
    OLD.save(url, overwrite=True)
    assert dfactor.load(url).n_components == 4
    assert all("/model.zarr/" in name for name in fsspec.filesystem("memory").find("/stopped"))


def signal_a_kill():
    raise SystemExit


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("change", [lambda a: a, lambda a: a[:9].copy(), lambda a: ad.concat([a])])
def test_an_opened_anndata_is_not_saved_over_its_own_file(store, change, tmp_path):
    path = write(cells(), tmp_path, store)
    adata, save = change(dfactor.open(path)), "write_h5ad" if store == "h5ad" else "write_zarr"
    with pytest.raises(FileExistsError, match="would destroy"):
        getattr(adata, save)(path)
    assert_array_equal(dense(read(path).X), COUNTS)
    getattr(adata.to_memory(), save)(path)
    assert_array_equal(dense(read(path).X), COUNTS[: adata.n_obs])


def test_a_writer_that_was_imported_first_refuses_too(tmp_path):
    path = write(cells(), tmp_path, "h5ad")
    program = "from anndata.io import write_h5ad as save; import dfactor, sys; p = sys.argv[1]"
    command = [sys.executable, "-c", f"{program}; save(p, dfactor.open(p))", str(path)]
    assert "would destroy" in subprocess.run(command, capture_output=True, text=True).stderr
    assert_array_equal(dense(read(path).X), COUNTS)


@pytest.mark.parametrize("kind", [sp.csr_matrix, sp.csc_matrix])
@pytest.mark.parametrize("store", STORES)
def test_an_opened_sparse_anndata_is_saved_under_another_name(kind, store, tmp_path):
    adata = dfactor.open(write(ad.AnnData(kind(COUNTS)), tmp_path, store))
    adata.write_h5ad(tmp_path / "other.h5ad")
    assert_array_equal(dense(ad.read_h5ad(tmp_path / "other.h5ad").X), COUNTS)


def labelled(x):
    return xr.DataArray(x, dims=("s", "f"), name="v")


WRITERS = {
    "x.npy": np.save,
    "x.parquet": lambda path, x: pd.DataFrame(x).add_prefix("f").to_parquet(path),
    "x.nc": lambda path, x: labelled(x).to_netcdf(path, engine="scipy"),
    "x.zarr": lambda path, x: labelled(x).to_zarr(path, mode="w", zarr_format=2),
    "x.h5ad": lambda path, x: ad.AnnData(x).write_h5ad(path),
    "cells.zarr": lambda path, x: ad.AnnData(x).write_zarr(path),
    "memory://changed/x.zarr": lambda path, x: labelled(x).to_zarr(path, mode="w", zarr_format=2),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_changed_after_it_was_opened_is_noticed(name, tmp_path):
    WRITERS[name](path := name if "://" in name else tmp_path / name, COUNTS)
    opened = dfactor.open(path)
    WRITERS[name](path, COUNTS[::-1].copy())
    with pytest.raises(OSError, match="has changed since it was opened"):
        dfactor.PCA(2).fit(opened)


@pytest.mark.parametrize("store", STORES)
def test_write_back_leaves_an_opened_anndata_usable(store, exchange, tmp_path):
    dfactor.write_back(OLD, path := write(cells(), tmp_path, store))
    adata = dfactor.open(path)
    dfactor.write_back(NEW, path, overwrite=True)
    dfactor.write_back(NEW, path, key="other")
    assert_allclose(OLD.transform(adata), OLD.transform(COUNTS), atol=1e-4)
    with pytest.raises(OSError, match="has changed"):
        adata.obsm["X_pca"].compute()


@pytest.mark.parametrize("root", ["memory://names", None])
@pytest.mark.parametrize("name", ["run[1]", "run*", "ru?1", "a::b"])
def test_a_name_is_never_a_pattern(root, name, tmp_path):
    if root and name == "a::b":
        pytest.skip("In a URL, that is fsspec's chain")
    root = f"{root}{tmp_path}" if root else tmp_path
    OLD.save(f"{root}/run1.zarr")
    for model in (OLD, NEW):
        model.save(f"{root}/{name}.zarr", overwrite=True)
    assert [dfactor.load(f"{root}/{own}.zarr").n_components for own in ("run1", name)] == [4, 2]


def test_a_table_in_a_folder_with_brackets_is_that_table(tmp_path):
    for name, value in (("t1", 1.0), ("t[1]", 5.0)):
        (tmp_path / name).mkdir()
        table = pd.DataFrame({"i": [0, 0, 1, 1], "j": [0, 1, 0, 1], "x": value})
        table.to_parquet(tmp_path / name / "part.parquet")
    nmf = dfactor.NMF(1).fit(tmp_path / "t[1]", ids="i,j", value="x")
    assert nmf.weights_.item() == pytest.approx(10)


MAKERS = {
    "model": lambda path: OLD.save(path, overwrite=True),
    "data": lambda path: dfactor.convert(labelled(COUNTS), path, overwrite=True),
    "release": lambda path: dfactor.uncouple(COUNTS[:5]).save(path, overwrite=True),
}


@pytest.mark.parametrize("first", MAKERS)
def test_only_the_same_kind_is_replaced(first, tmp_path):
    MAKERS[first](path := tmp_path / "out.zarr")
    for other in MAKERS.keys() - {first}:
        with pytest.raises(FileExistsError, match="does not replace"):
            MAKERS[other](path)
    MAKERS[first](path.rename(tmp_path / "moved.zarr"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["model", "data"])
def test_a_store_that_only_inherited_the_mark_is_not_replaced(kind, tmp_path):
    MAKERS[kind](tmp_path / "ours.zarr")
    xr.open_zarr(tmp_path / "ours.zarr").assign(note=1).to_zarr(tmp_path / "theirs.zarr")
    with pytest.raises(FileExistsError, match="not written by dfactor"):
        MAKERS[kind](tmp_path / "theirs.zarr")


@pytest.mark.parametrize("name", ["in.parquet", "in.csv"])
def test_no_result_replaces_its_input(name, tmp_path):
    dfactor.export(pd.DataFrame(COUNTS).add_prefix("f"), path := tmp_path / name)
    pca = dfactor.PCA(2).fit(path)
    scores = pca.transform(dfactor.open(path) * 2)
    for result in (scores, scores[:5] + 1, scores.compute(), pca.components_):
        with pytest.raises(FileExistsError, match="overlaps the input"):
            dfactor.export(result, path, overwrite=True)


@pytest.mark.parametrize(
    "command", ["fit pca in.npy file/m.zarr", "transform m.zarr in.npy file/scores.csv"]
)
def test_an_output_that_cannot_be_written_is_found_first(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    done = CliRunner().invoke(main, command.split())  # The inputs do not even exist.
    assert "Cannot write" in done.output


@pytest.mark.parametrize("status", [403, 500, 200])
@pytest.mark.parametrize("form", ["http://{}/x.parquet?sig=SECRET", "http://SECRET@{}/x.zarr"])
def test_no_token_is_printed(status, form):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status if "/x.parquet?" in self.path else 404)
            self.send_header("Content-Length", "4")
            self.end_headers()
            self.wfile.write(b"PAR1")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = form.format(f"127.0.0.1:{server.server_port}")
        printed = repr(Location.of(url)) + CliRunner().invoke(main, ["info", url]).output
        of_cells = partial(dfactor.NMF(1).fit, ids="i,j", value="x")
        for use in (dfactor.open, dfactor.load, OLD.transform, OLD.save, of_cells):
            with pytest.raises((OSError, ValueError)) as caught:
                use(url)
            printed += "".join(traceback.format_exception(caught.value))
        server.shutdown()
    assert "SECRET" not in printed
