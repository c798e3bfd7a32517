import runpy
from pathlib import Path

import anndata
import pandas as pd
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return lambda name: runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]


def test_the_anndata_example_finds_the_nk_program(example, tmp_path):
    example("cells_anndata")(tmp_path)
    cells = anndata.read_zarr(tmp_path / "cells.zarr")
    program = cells[:, "GNLY"].varm["programs_components"].argmax()
    usage = pd.Series(cells.obsm["X_programs"][:, program], cells.obs.bulk_labels.astype(str))
    assert usage.groupby(level=0).mean().idxmax() == "CD56+ NK"


def test_the_xarray_example_finds_the_b_cell_program(example, tmp_path, capsys):
    example("cells_xarray")(tmp_path)
    (line,) = (own for own in capsys.readouterr().out.splitlines() if own.startswith("CD19+ B"))
    assert {"MS4A1", "CD79A"} <= set(line.split())
    assert len(pd.read_csv(tmp_path / "usage.csv")) == 700
