import anndata
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import sparse
import xarray as xr
import zarr

from dfactor.io.internals import is_in_memory, operands_of, unwrapped, viewed

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
X = xr.DataArray(np.arange(12.0).reshape(4, 3), dims=("a", "b"), name="x")


def test_xarray_tells_what_is_in_memory(tmp_path):
    X.to_zarr(tmp_path / "x.zarr")
    opened = xr.open_zarr(tmp_path / "x.zarr", chunks=None).x
    assert not is_in_memory(opened.variable)
    assert is_in_memory(opened.load().variable)
    assert is_in_memory(xr.Variable(X.dims, sparse.as_coo(X.values)))


@pytest.mark.parametrize(("encoding", "unchanged"), [({}, True), ({"scale_factor": 0.5}, False)])
def test_the_zarr_array_is_found_under_xarrays_wrappers(tmp_path, encoding, unchanged):
    X.to_zarr(tmp_path / "x.zarr", encoding={"x": encoding})
    lazy = xr.open_zarr(tmp_path / "x.zarr").x.data
    array, passes_on = unwrapped(dict(lazy.dask)[f"original-{lazy.name}"])
    assert isinstance(array, zarr.Array)
    assert passes_on == unchanged


def test_a_view_of_anndata_tells_what_it_views():
    adata = anndata.AnnData(X.values)
    whole, rows, columns = viewed(adata[[3, 1], 1:])
    assert whole is adata
    np.testing.assert_array_equal(X.values[rows][:, columns], X.values[[3, 1], 1:])


def test_a_dask_frame_tells_its_path(tmp_path):
    pd.DataFrame({"a": [1]}).to_parquet(path := tmp_path / "a.parquet")
    assert operands_of(dd.read_parquet(path).expr)["path"] == str(path)
