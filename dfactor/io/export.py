"""Results and tables as CSV, TSV, Parquet or columns in Zarr, written a piece at a time."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, pairwise
from math import prod
from pathlib import PurePosixPath
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse as sp
import xarray as xr
import zarr
from fsspec.utils import infer_compression

from dfactor.engine.backends import active_backend
from dfactor.io.dask_frames import Partitions, is_dask_frame
from dfactor.io.sources import sources_of
from dfactor.labels.axes import COMPONENT, ROW, default_dims
from dfactor.ops.arrays import as_rows, dense
from dfactor.store import Location, PathLike, storable
from dfactor.store.writing import MARK, consolidating, staged

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_PIECE_CELLS = 2**20
_BATCH_SHARE = 0.125
# What a spreadsheet would run. A signed number is harmless, and stays a number.
_FORMULA = r"(?![-+]\d+(?:\.\d+)?\Z)'*[-=+@\t\r]"

_RECORD = "record"
_CHUNK = 2**18
# xarray would choose the units that suit the first piece.
_TIME = {"M": {"units": "nanoseconds since 1970-01-01"}, "m": {"units": "nanoseconds"}}


def export(
    data: Any, path: PathLike, *, overwrite: bool = False, inputs: Iterable[str] = ()
) -> None:
    """Write a result or a table to one CSV, TSV or Parquet file, which is complete or absent.

    In CSV and TSV, text that a spreadsheet would run, such as ``=1+1``, gets a leading quote.
    `dfactor.open` takes it off again. Parquet has typed columns, and holds text as it is.

    Parameters
    ----------
    data : DataArray, Dataset, DataFrame, Series, array, or an iterator of DataFrames
        Lazy data is computed a piece at a time. A labelled array gets a column for each
        component, or else for each label of its last dim. Its other dims and their coordinates
        lead each row. The variables of a Dataset stand side by side, and must share their rows.
    path : str or path
        Ends in ``.csv``, ``.tsv`` (either may add ``.gz``) or ``.parquet``.
    overwrite : bool
        Whether to replace a file that is there.
    inputs : list of str
        Places that the file may never replace or land in.
    """
    target = check_table_target(path, overwrite=overwrite, inputs=[*inputs, *sources_of(data)])
    frames = map(_with_index_as_columns, _frames(data))
    first = next(frames, None)
    if first is None:
        raise ValueError("There is no table to export")
    with target.replaced(partial(target.refuse_existing, overwrite)) as stage:
        if (suffix := _suffix(target)) in _SEPARATORS:
            compression = infer_compression(target.path)
            _write_text(chain([first], frames), stage, _SEPARATORS[suffix], compression)
        else:
            _write_parquet(first, frames, stage)


def is_table(path: PathLike) -> bool:
    """Whether `export` writes files of that name."""
    return _suffix(Location.of(path)) in (*_SEPARATORS, ".parquet")


def check_table_target(path: PathLike, *, overwrite: bool, inputs: Iterable[str] = ()) -> Location:
    """Refuse a file that may not be written, so that it can be done before any work."""
    target = Location.of(path)
    if not is_table(path):
        raise ValueError(f"{target} must end in .csv, .tsv or .parquet")
    target.refuse_overlap(inputs)
    target.refuse_existing(overwrite)
    target.require_writable()
    return target


def _suffix(place: Location) -> str:
    name = place.path.lower()
    suffix = PurePosixPath(name.removesuffix(".gz")).suffix
    return suffix if suffix in _SEPARATORS else PurePosixPath(name).suffix


def _frames(data: Any) -> Iterator[pd.DataFrame]:
    if isinstance(data, pd.DataFrame | pd.Series):
        yield pd.DataFrame(data)
    elif is_dask_frame(data):
        yield from Partitions.of(data).frames()
    elif isinstance(data, xr.Dataset):
        yield from _labelled_frames(data)
    elif isinstance(data, xr.DataArray):
        name = "value" if data.name is None or data.name in data.coords else data.name
        yield from _labelled_frames(data.to_dataset(name=name))
    elif isinstance(data, Iterator):
        yield from data
    else:
        lazy = isinstance(data, da.Array)
        values = (
            data.map_blocks(_numpy, meta=np.empty(0, data.dtype))
            if lazy
            else np.asarray(_numpy(data))
        )
        dims = default_dims(values.ndim) if values.ndim > 1 else [ROW]
        yield from _frames(xr.DataArray(values, dims=dims).rename(None))


def _labelled_frames(dataset: xr.Dataset) -> Iterator[pd.DataFrame]:
    rows = {name: _row_dims(variable) for name, variable in dataset.data_vars.items()}
    dims = next(iter(rows.values()), ())
    if not dims or any(set(own_dims) != set(dims) for own_dims in rows.values()):
        raise ValueError(
            f"One table needs variables that share their rows, but these have the rows {rows}. "
            "Export one at a time"
        )
    dataset = dataset.transpose(*dims, ...)
    stacked = [d for d in dims if isinstance(dataset.indexes.get(d), pd.MultiIndex)]
    dataset = dataset.reset_index(stacked)
    plain = [d for d in dims if d not in dataset.coords and d not in stacked]
    dataset = dataset.assign_coords({d: np.arange(dataset.sizes[d]) for d in plain})
    extra = [n for n, c in dataset.coords.items() if c.dims and set(c.dims) <= set(dims)]
    leading = [n for n in dict.fromkeys([*dims, *extra]) if n in dataset.coords]
    # Each computation may repeat work that chunks share, so they are few and large.
    batches = _pieces(dataset, dims[0], active_backend().memory * _BATCH_SHARE / 8)
    for piece in (p for batch in batches for p in _pieces(batch.compute(), dims[0], _PIECE_CELLS)):
        sizes = {d: piece.sizes[d] for d in dims}
        labels = {str(name): _flat(piece.variables[name], sizes) for name in leading}
        parts = [_columns(piece[name], sizes, alone=len(rows) == 1) for name in rows]
        yield pd.concat([pd.DataFrame(labels), *parts], axis=1)


def _row_dims(variable: xr.DataArray) -> tuple[Hashable, ...]:
    if variable.ndim < 2:
        return variable.dims
    across = COMPONENT if COMPONENT in variable.dims else variable.dims[-1]
    return tuple(dim for dim in variable.dims if dim != across)


def _pieces(dataset: xr.Dataset, dim: Hashable, cells: float) -> Iterator[xr.Dataset]:
    """Pieces of about that size that end where chunks do, so that no chunk is computed twice."""
    size, variables = dataset.sizes[dim], list(dataset.data_vars.values())
    height = max(int(cells) * size // max(sum(v.size for v in variables), 1), 1)
    chunks = next((v.variable.chunksizes[dim] for v in variables if v.chunks), None)
    edges = [0]
    for stop in np.cumsum(chunks) if chunks else range(height, size, height):
        if stop - edges[-1] >= height and stop < size:
            edges.append(int(stop))
    return (dataset.isel({dim: slice(*span)}) for span in pairwise([*edges, size]))


def _flat(coordinate: xr.Variable, sizes: dict[Hashable, int]) -> Any:
    positions = xr.Variable(coordinate.dims, np.arange(coordinate.size).reshape(coordinate.shape))
    values = coordinate.data if coordinate.ndim == 1 else coordinate.to_numpy().ravel()
    return _numpy(values)[positions.set_dims(sizes).to_numpy().ravel()]


def _columns(variable: xr.DataArray, sizes: dict[Hashable, int], alone: bool) -> pd.DataFrame:
    values, height = _numpy(variable.data), prod(sizes.values())
    if variable.ndim == len(sizes):
        return pd.DataFrame({str(variable.name): values})
    across = variable.dims[-1]
    prefix = f"{COMPONENT}_" * (across == COMPONENT) if alone else f"{variable.name}_"
    names = [f"{prefix}{label}" for label in variable.get_index(across)]
    return pd.DataFrame(values.reshape(height, len(names)), columns=names)


def _numpy(values: Any) -> Any:
    if hasattr(values, "to_scipy_sparse"):
        return values.todense()
    return dense(as_rows(values)) if sp.issparse(values) else values


def _with_index_as_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """An index of unnamed integers labels nothing, and is left out."""
    unlabelled = frame.index.names == [None] and frame.index.dtype.kind in "iu"
    if isinstance(frame.columns, pd.MultiIndex):
        frame = frame.set_axis(["_".join(map(str, name)) for name in frame.columns], axis=1)
    frame = frame.reset_index(drop=unlabelled, allow_duplicates=True)
    return frame.set_axis(frame.columns.map(str), axis=1)


def _write_text(
    frames: Iterable[pd.DataFrame], place: Location, separator: str, compression: str | None
) -> None:
    options = {"compression": compression, "encoding": "utf-8", "newline": ""}
    with place.fs.open(place.path, "wt", **options) as file:
        for number, frame in enumerate(frames):
            for i, dtype in enumerate(frame.dtypes):
                if dtype.kind not in "biufcmM":
                    frame.isetitem(i, _guarded(frame.iloc[:, i]))
                elif dtype in (np.float32, np.float64):
                    frame.isetitem(i, _digits(frame.iloc[:, i]))
            header = not number and _guarded(frame.columns.to_series()).tolist()
            # With this line end, a field that holds either kind of line break is quoted.
            frame.to_csv(file, sep=separator, index=False, header=header, lineterminator="\r\n")


def _digits(numbers: pd.Series) -> pd.Series:
    """Arrow finds the shortest digits several times as fast as pandas."""
    text = pa.array(numbers).cast(pa.string()).to_numpy(zero_copy_only=False)
    return pd.Series(text, numbers.index, object)


def _guarded(cells: pd.Series) -> pd.Series:
    text = cells.astype("string[python]")
    return text.mask(text.str.match(rf"\s*{_FORMULA}", na=False), "'" + text)


def _write_parquet(first: pd.DataFrame, others: Iterable[pd.DataFrame], place: Location) -> None:
    table = pa.Table.from_pandas(first, preserve_index=False)
    # A column that starts with nothing but gaps has no type yet.
    fields = [f.with_type(pa.string()) if pa.types.is_null(f.type) else f for f in table.schema]
    schema = pa.schema(fields, table.schema.metadata)
    with place.fs.open(place.path, "wb") as file, pq.ParquetWriter(file, schema) as writer:
        for frame in chain([first], others):
            writer.write_table(pa.Table.from_pandas(frame, schema, preserve_index=False))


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
            _append(_table_pieces(table), stage, name)
        store = stage.store(read_only=False)
        zarr.open_group(store).attrs[MARK] = {"kind": "table"}
        with consolidating():
            zarr.consolidate_metadata(store)


def _table_pieces(table: Any) -> Iterator[pd.DataFrame]:
    if is_dask_frame(table):
        return (part.compute() for part in table.to_delayed())
    return iter([table] if isinstance(table, pd.DataFrame) else table)


def _append(pieces: Iterator[pd.DataFrame], place: Location, group: str) -> None:
    store, begun = place.store(read_only=False), False
    for piece in pieces:
        columns = {name: (_RECORD, column.to_numpy()) for name, column in piece.items()}
        dataset = storable(xr.Dataset(columns))
        encoding = {
            name: {"chunks": (_CHUNK,), **_TIME.get(variable.dtype.kind, {})}
            for name, variable in dataset.items()
        }
        how: Any = {"append_dim": _RECORD} if begun else {"mode": "w", "encoding": encoding}
        if len(piece) or not begun:
            dataset.to_zarr(store, group=group, consolidated=False, zarr_format=3, **how)
        begun = begun or len(piece) > 0
