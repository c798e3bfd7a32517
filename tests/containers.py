"""One matrix in every form that users hold it, and ways to watch how it is read."""

import tempfile
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import scipy.sparse as sp
import sparse
import xarray as xr
import zarr


def stored(x, folder, chunks=None, **options):
    path = Path(tempfile.mkdtemp(dir=folder)) / "x.zarr"
    zarr.create_array(path, data=x, chunks=chunks or (37, x.shape[1]), **options)
    return path


def sparse_chunks(x, chunks, kind=sp.csr_array):
    lazy = da.from_array(x, chunks)
    return lazy.map_blocks(kind, meta=kind(np.empty((0, 0), x.dtype)))


def ragged(x):
    n = len(x)
    return da.from_array(x, ((1, 0, n // 2, 1, n - n // 2 - 4, 0, 2), x.shape[1]))


def filtered(x):
    padded = da.from_array(np.vstack([x, x[:5]]), (31, -1))
    return padded[da.arange(len(x) + 5, chunks=31) < len(x)]


def untidy_csr(x):
    """Each cell is stored as two halves, and the columns of a row run backwards."""
    tidy = sp.csr_array(x[:, ::-1])
    parts = (
        np.repeat(tidy.data / 2, 2),
        np.repeat(x.shape[1] - 1 - tidy.indices, 2),
        tidy.indptr * 2,
    )
    return sp.csr_matrix(parts, x.shape)


FORMS = {
    "numpy": lambda x, _: x,
    "fortran": lambda x, _: np.asfortranarray(x),
    "csr_array": lambda x, _: sp.csr_array(x),
    "csc_matrix": lambda x, _: sp.csc_matrix(x),
    "coo": lambda x, _: sp.coo_array(x),
    "untidy_csr": lambda x, _: untidy_csr(x),
    "pandas": lambda x, _: pd.DataFrame(x).add_prefix("f"),
    "dask_frame": lambda x, _: dd.from_pandas(pd.DataFrame(x).add_prefix("f"), npartitions=3),
    "dask_grid": lambda x, _: da.from_array(x, (41, max(x.shape[1] // 3, 1))),
    "dask_columns": lambda x, _: da.from_array(x, (-1, max(x.shape[1] // 5, 1))),
    "dask_ragged": lambda x, _: ragged(x),
    "dask_filtered": lambda x, _: filtered(x),
    "dask_csr": lambda x, _: sparse_chunks(x, (41, max(x.shape[1] // 2, 1))),
    "dask_coo": lambda x, _: sparse_chunks(x, (41, -1), sparse.COO.from_numpy),
    "dataarray": lambda x, _: xr.DataArray(x, dims=("time", "site")).chunk(time=50),
    "zarr": lambda x, folder: zarr.open_array(stored(x, folder)),
    "path": lambda x, folder: stored(x, folder, (29, max(x.shape[1] // 2, 1))),
}


def values(result):
    """Any result as a NumPy array."""
    return np.asarray(result.compute() if hasattr(result, "compute") else result)


class Counted:
    """An array that counts the rows read from it, in any process."""

    def __init__(self, x, folder):
        self.x, self.log = x, Path(tempfile.mkdtemp(dir=folder)) / "reads"
        self.shape, self.dtype, self.ndim = x.shape, x.dtype, x.ndim
        self.log.touch()

    def __getitem__(self, key):
        part = self.x[key].copy()
        with self.log.open("a") as log:
            print(part.size, file=log)
        return part

    def lazy(self, chunks):
        return da.from_array(self, chunks, meta=np.empty((0,) * self.ndim, self.dtype))

    @property
    def reads(self):
        """How many times over the whole array was read."""
        return sum(map(int, self.log.read_text().split())) / self.x.size
