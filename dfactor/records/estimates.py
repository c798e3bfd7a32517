"""A model's value for each record of a table of cells, in the table's order and kind."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dfactor.io.dask_frames import is_dask_frame
from dfactor.io.zarr_stores import with_zeros_restored
from dfactor.ops.arrays import Array
from dfactor.records.reading import as_table
from dfactor.records.table import codes

PREDICTION = "prediction"


def estimate(
    cells: Any, labels: Sequence[pd.Index], function: Callable[..., Array], *model: Any
) -> Any:
    """``function(positions, *model)`` as float64, where `positions` has an array for each of
    `labels`: where the ids in the column of that name stand among them.

    A DataFrame gives a Series and a Dataset a DataArray, lazy if it is. The rest give an array.
    """
    names = [label.name for label in labels]
    table = as_table(cells, names, name="table of cells", ids=names)
    work = _Estimator(labels, function, model)
    if is_dask_frame(cells):
        return cells.map_partitions(work.of_partition, meta=(PREDICTION, np.float64))
    if isinstance(cells, xr.Dataset):
        ids = [with_zeros_restored(cells[name]).variable.to_base_variable() for name in names]
        estimates = xr.apply_ufunc(
            work.of_ids,
            *ids,
            dask="parallelized",
            output_dtypes=[np.float64],
            dask_gufunc_kwargs={"allow_rechunk": True},
        )
        return cells.assign({PREDICTION: estimates})[PREDICTION]
    values = table.map(work.of_frame).reduce(np.concatenate)
    in_frame = isinstance(cells, pd.DataFrame)
    return pd.Series(values, cells.index, name=PREDICTION) if in_frame else values


class _Estimator:
    def __init__(self, labels: Sequence[pd.Index], function: Callable[..., Array], model: Any):
        self.labels, self.function, self.model = labels, function, model

    def of_ids(self, *ids: Any) -> Array:
        positions = [
            codes(known, mode_ids) for known, mode_ids in zip(self.labels, ids, strict=True)
        ]
        return np.asarray(self.function(positions, *self.model), np.float64)

    def of_frame(self, frame: pd.DataFrame) -> Array:
        names = [label.name for label in self.labels]
        return self.of_ids(*(frame.get(name, frame.index) for name in names))

    def of_partition(self, frame: pd.DataFrame) -> pd.Series:
        return pd.Series(self.of_frame(frame), frame.index, name=PREDICTION)
