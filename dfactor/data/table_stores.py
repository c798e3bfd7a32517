"""Writes tables to Zarr a piece at a time, as an array for each column along ``record``."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pandas as pd
import xarray as xr
import zarr

from dfactor.data.partitions import is_dask_frame
from dfactor.store import Location, PathLike, storable
from dfactor.store.writing import MARK, consolidating, staged

_RECORD = "record"
_CHUNK = 2**18
# xarray would choose the units that suit the first piece.
_TIME = {"M": {"units": "nanoseconds since 1970-01-01"}, "m": {"units": "nanoseconds"}}


def write_tables(
    tables: Mapping[str, Any], path: PathLike, *, overwrite: bool, inputs: Iterable[str] = ()
) -> None:
    """One store, complete or absent, with each table in the group of its name ("" is the root).

    A table is a pandas or Dask DataFrame, or an iterator of DataFrames.
    """
    with staged(
        path, "table" if "" in tables else "release", overwrite=overwrite, inputs=inputs
    ) as stage:
        for name, table in tables.items():
            _append(_pieces(table), stage, name)
        store = stage.store(read_only=False)
        zarr.open_group(store).attrs[MARK] = {"kind": "table"}
        with consolidating():
            zarr.consolidate_metadata(store)


def _pieces(table: Any) -> Iterator[pd.DataFrame]:
    if is_dask_frame(table):
        return (part.compute() for part in table.to_delayed())
    return iter([table] if isinstance(table, pd.DataFrame) else table)


def _append(pieces: Iterator[pd.DataFrame], place: Location, group: str) -> None:
    store, begun = place.store(read_only=False), False
    for piece in pieces:
        columns = {name: (_RECORD, own.to_numpy()) for name, own in piece.items()}
        dataset = storable(xr.Dataset(columns))
        encoding = {
            name: {"chunks": (_CHUNK,), **_TIME.get(own.dtype.kind, {})}
            for name, own in dataset.items()
        }
        how: Any = {"append_dim": _RECORD} if begun else {"mode": "w", "encoding": encoding}
        if len(piece) or not begun:
            dataset.to_zarr(store, group=group, consolidated=False, zarr_format=3, **how)
        begun = begun or len(piece) > 0
