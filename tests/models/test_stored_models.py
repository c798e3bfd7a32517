"""Models that were stored in each format still open, whole, and give the same answers.

A fixture is never written again. For a new format, run this file as a script to add one.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dfactor
from dfactor.store.archive import FORMAT
from tests.cluster.fits import FITS, numbers

FIXTURES = Path(__file__).parents[1] / "fixtures"


def answers(model):
    """What the model makes of a fixed input."""
    if isinstance(model, dfactor.FlowForecaster):
        return np.ravel(model.predict())
    if isinstance(model, dfactor.NTF | dfactor.UncoupledNTF | dfactor.UncoupledNMF):
        dims = ["dim_0", "dim_1", "dim_2"] if isinstance(model, dfactor.NTF) else []
        cells = pd.DataFrame(dict.fromkeys(dims or ["row", "column", "day"], (0, 1, 2)))
        return np.ravel(model.predict(cells))
    x = 1.0 + np.arange(3 * model.n_features_in_).reshape(3, -1) % 7
    return np.ravel(model.transform(x) if hasattr(model, "transform") else model.predict(x))


@pytest.fixture(scope="module", params=range(1, FORMAT + 1))
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(FIXTURES / f"format-{request.param}.zip", folder)
    return folder


def test_stored_models_open(folder):
    expected = np.load(folder / "expected.npz")
    for path in folder.glob("*.zarr"):
        model = dfactor.load(path)
        assert_allclose(numbers(model), expected[f"{path.stem}-learned"], 0, err_msg=path.stem)
        assert_allclose(answers(model), expected[path.stem], 1e-4, 1e-7, err_msg=path.stem)
    assert len(list(folder.glob("*.zarr"))) == len(expected) // 2 > 0


if __name__ == "__main__":
    target = FIXTURES / f"format-{FORMAT}"
    assert not target.with_suffix(".zip").exists()
    with tempfile.TemporaryDirectory() as scratch:
        found = {}
        for name, fit in FITS.items():
            (model := fit()).save(f"{scratch}/{name}.zarr")
            found |= {name: answers(model), f"{name}-learned": numbers(model)}
        np.savez(f"{scratch}/expected.npz", **found)
        shutil.make_archive(target, "zip", scratch)
