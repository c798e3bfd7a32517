import dask
import dask.array as da
import numpy as np
import scipy.sparse as sp

from dfactor.io.regroup import in_rows


def test_sparse_columns_take_no_more_disk_than_their_entries(tmp_path):
    x = sp.random_array((20_000, 60), density=0.005, format="csc", rng=0)
    x = x @ sp.diags_array(np.arange(60) // 3 != 4, dtype=float)  # One band has no entry.
    x.eliminate_zeros()
    with dask.config.set({"temporary-directory": str(tmp_path), "dfactor.memory-limit": "1MB"}):
        rows = in_rows(da.from_array(sp.csc_array(x), (-1, 3), asarray=False))
    assert rows.numblocks[0] > 1
    assert (sp.vstack(dask.compute(*rows.to_delayed().flat)) != x).nnz == 0
    assert sum(file.stat().st_size for file in tmp_path.glob("*/*")) == 16 * x.nnz
