import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import dfactor
from dfactor import NMF, PCA, load
from tests.planted import ocean, parts

X = parts(40, 6, 3)[0]
INPUTS = {
    "numpy": lambda: X,
    "frame": lambda: pd.DataFrame(X, columns=["a", "é", "=1+1", "", "mean", "NaN"]),
    "frame with levels": lambda: pd.DataFrame(
        X, columns=pd.MultiIndex.from_product([[1, 2], list("abc")])
    ),
    "categories": lambda: pd.DataFrame(X, columns=pd.CategoricalIndex(list("abcdef"))),
    "map": ocean,
    "stacked": lambda: ocean().stack(cell=["lat", "lon"]),
    "dates as features": lambda: ocean().fillna(1).transpose("lon", ...),
    "clashing coordinate": lambda: ocean().assign_coords(mean=("lat", np.arange(6))),
    "dataset": lambda: xr.Dataset(
        {"a": ocean(), "b": ocean(1).mean("lon"), "c": ocean(2)[:, 4, 4].reset_coords(drop=True)}
    ),
}


@pytest.mark.parametrize(
    "model", [PCA(2, whiten=True), NMF(2, alpha_H=0.01, l1_ratio=0.5)], ids=repr
)
@pytest.mark.parametrize("kind", INPUTS)
def test_round_trip(model, kind, tmp_path):
    data = INPUTS[kind]()
    model.fit(data).save(tmp_path / "m.zarr")
    loaded = load(tmp_path / "m.zarr")
    assert loaded.get_params() == model.get_params()
    assert loaded.n_passes_ == model.n_passes_
    assert type(loaded.components_) is type(model.components_)
    assert_array_equal(loaded.transform(data), model.transform(data))
    if kind != "categories":
        xr.testing.assert_equal(loaded.to_dataset(), model.to_dataset())


def test_times_keep_their_resolution(tmp_path):
    days = pd.date_range("2020-01-01", periods=6, unit="s")
    PCA(2).fit(pd.DataFrame(X, columns=days)).save(tmp_path / "m")
    assert load(tmp_path / "m").components_.columns.dtype == days.dtype


def test_xarray_opens_a_model(tmp_path):
    pca = PCA(2).fit(ocean())
    pca.save(tmp_path / "m.zarr")
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "m.zarr").components.load(), pca.components_)


@pytest.fixture
def saved(tmp_path):
    PCA(2).fit(ocean()).save(tmp_path / "m.zarr")
    return tmp_path / "m.zarr"


def test_overwrites_only_when_asked(saved):
    with pytest.raises(FileExistsError, match="overwrite=True"):
        PCA(3).fit(X).save(saved)
    assert load(saved).n_components_ == 2
    PCA(3).fit(X).save(saved, overwrite=True)
    assert load(saved).n_components_ == 3
    assert [path.name for path in saved.parent.iterdir()] == ["m.zarr"]


@pytest.mark.parametrize("opener", [lambda path: path, lambda path: xr.open_zarr(path).sst * 2])
def test_never_overwrites_the_input(tmp_path, opener):
    path = tmp_path / "data" / "in.zarr"
    dfactor.store.write_dataset(ocean().to_dataset(), path)
    (tmp_path / "link").symlink_to(path)
    pca = PCA(2).fit(opener(path))
    for target in (path, path / "sst", path / "sst" / "inner", path.parent, tmp_path / "link"):
        with pytest.raises(FileExistsError, match="overlaps the input"):
            pca.save(target, overwrite=True)


def test_never_replaces_what_it_did_not_write(tmp_path):
    (tmp_path / "thesis.txt").write_text("years of work")
    with pytest.raises(FileExistsError, match="not written by dfactor"):
        PCA(2).fit(X).save(tmp_path, overwrite=True)


def test_a_failed_write_leaves_the_old_model(saved, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("dfactor.store.archive.checksums", fail)
    with pytest.raises(OSError, match="No space"):
        PCA(3).fit(X).save(saved, overwrite=True)
    monkeypatch.undo()
    assert load(saved).n_components_ == 2
    assert [path.name for path in saved.parent.iterdir()] == ["m.zarr"]


def test_damage_to_any_file_is_noticed(saved):
    files = [path for path in saved.rglob("*") if path.is_file()]
    assert len(files) > 10
    for path in files:
        good = path.read_bytes()
        path.write_bytes(good[:-3])
        with pytest.raises(ValueError, match="damaged"):
            load(saved)
        path.unlink()
        with pytest.raises(ValueError, match="damaged|never finished"):
            load(saved)
        path.write_bytes(good)


@pytest.mark.parametrize(
    ("change", "cause"), [({"format": 99}, "newer dfactor"), ({"description": {}}, "damaged")]
)
def test_a_changed_record(saved, change, cause):
    root = json.loads((saved / "zarr.json").read_text())
    root["attributes"]["dfactor"] |= change
    (saved / "zarr.json").write_text(json.dumps(root))
    with pytest.raises(ValueError, match=cause):
        load(saved)


def test_a_store_without_rename():
    for k in (2, 3):
        PCA(k).fit(ocean()).save("memory://bucket/m.zarr", overwrite=True)
        assert load("memory://bucket/m.zarr").n_components_ == k
