"""Turns ordinary ratings into the three tables from which no cell's value can be read."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import shake_128
from typing import Any, Literal

import numpy as np
import pandas as pd
import scipy.sparse as sp
import xarray as xr
from dask.base import persist
from dask.delayed import delayed

from dfactor.engine.backends import active_backend
from dfactor.engine.plan import is_lazy
from dfactor.engine.spill import fetch, hold
from dfactor.io.export import write_tables
from dfactor.ops.arrays import Array, Rows
from dfactor.records.cells import as_cells
from dfactor.records.release import (
    COLUMN,
    COUNT,
    LOSER,
    ROW,
    TABLES,
    TIE,
    VALUE,
    WINNER,
    side_column,
)
from dfactor.store import PathLike

_HELD_SHARE = 0.2


@dataclass(frozen=True, eq=False)
class Release:
    """Three DataFrames, which are Dask's if the ratings were lazy. It unpacks into ``fit``."""

    index: Any
    comparisons: Any
    values: Any
    sources: tuple[str, ...] = field(default=(), repr=False)
    """Where the ratings are, which `save` never touches."""

    def __iter__(self) -> Iterator[Any]:
        return iter((self.index, self.comparisons, self.values))

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write one Zarr store with a group for each table. It is complete or absent."""
        tables = dict(zip(TABLES, self, strict=True))
        write_tables(tables, path, overwrite=overwrite, inputs=self.sources)


def uncouple(
    ratings: Any,
    comparisons: float = 5,
    *,
    row: str = ROW,
    column: str | Sequence[str] = COLUMN,
    value: str = VALUE,
    ties: Literal["mark", "shuffle", "drop"] = "mark",
    flip_rate: float = 0.0,
    random_state: int | None = None,
) -> Release:
    """Split ratings into which cells exist, comparisons of random pairs, and histograms.

    The result is not anonymous: `UncoupledNMF` estimates every value from it.

    Parameters
    ----------
    ratings : table, sparse matrix or array
        A table has a record for each rating, and is a pandas or Dask DataFrame, a Dataset, or a
        path to Zarr, Parquet or CSV. Ratings of the same cell are averaged. In a sparse matrix
        the stored cells are the ratings, and in an array or DataArray those that are not NaN.
    comparisons : float
        How many pairs to draw from a row, with replacement, for each of its ratings.
    row, column, value : str
        The columns of the table. For a tensor, `column` is a list.
    ties : {"mark", "shuffle", "drop"}
        Say which pairs are equal in a column ``tie``, order them by chance, or leave them out.
    flip_rate : float
        The share of comparisons to reverse, from 0 to below 0.5, so that each can be denied.
    random_state : int, optional
        Whoever knows the seed can undo the shuffles and flips. So by default only the choice of
        pairs is repeatable, and those come from the operating system's randomness.

    Returns
    -------
    Release
        ``(index, comparisons, values)``. No table keeps the order of the ratings.

    Examples
    --------
    >>> ratings = pd.DataFrame({"row": "ann", "column": ["x", "y", "z"], "value": [4, 1, 4]})
    >>> uncouple(ratings).values
       row  value  count
    0  ann    1.0      1
    1  ann    4.0      2
    """
    if not 0 < comparisons < np.inf:
        raise ValueError(f"comparisons must be a number above 0, not {comparisons!r}")
    if not 0 <= flip_rate < 0.5:
        raise ValueError(f"flip_rate must be from 0 to below 0.5, not {flip_rate!r}")
    if ties not in ("mark", "shuffle", "drop"):
        raise ValueError(f"ties must be 'mark', 'shuffle' or 'drop', not {ties!r}")
    ids = [row, column] if isinstance(column, str) else [row, *column]
    ratings, ids, value = _as_records(ratings, ids, value)
    modes = [COLUMN] if len(ids) == 2 else ids[1:]
    if len({*ids, value}) <= len(ids) or {ROW, COUNT} & set(modes):
        raise ValueError(
            f"row, column and value must name different columns, and a tensor's may not be "
            f"{ROW!r} or {COUNT!r}; they are {[*ids, value]}"
        )
    matrix, _ = as_cells(ratings, ids, value, growth=1 + comparisons)
    others = {mode: matrix.features.labels(dim) for mode, dim in zip(modes, ids[1:], strict=True)}
    secret = secrets.randbits(128) if random_state is None else random_state
    draw = _Draw(
        matrix.samples.labels(ids[0]),
        others,
        comparisons,
        ties,
        flip_rate,
        random_state or 0,
        secret,
    )
    tables = [_Draw.index, _Draw.pairs, _Draw.histograms]
    if is_lazy(matrix.values):
        index, pairs, values = _lazily(tables, draw, matrix.values)
    else:
        index, pairs, values = (table(draw, matrix.values, 0) for table in tables)
    return Release(index, pairs, values, matrix.sources)


@dataclass(frozen=True, eq=False)
class _Draw:
    """Each table's records for the rows `x`, of which the first is row `start`."""

    rows: pd.Index
    modes: dict[str, pd.Index]
    comparisons: float
    ties: str
    flip_rate: float
    seed: int
    secret: int

    def index(self, x: Rows, start: int) -> pd.DataFrame:
        rows = self.rows[start + _owners(np.diff(x.indptr))]
        return pd.DataFrame({ROW: rows, **self._ids(x.indices)})

    def pairs(self, x: Rows, start: int) -> pd.DataFrame:
        n = np.diff(x.indptr)
        m = np.ceil(self.comparisons * n).astype(np.int64) * (n > 1)
        owners = _owners(m)
        first, second = (
            x.indptr[owners] + (_chances(f"{name} {self.seed}", start, m) * n[owners]).astype(int)
            for name in ("first", "second")
        )
        tie, chance = x.data[first] == x.data[second], _chances(f"coin {self.secret}", start, m)
        swap = (x.data[first] < x.data[second]) != (chance < self.flip_rate)
        swap = np.where(tie, (chance < 0.5) & (self.ties == "shuffle"), swap)
        winners, losers = (
            self._ids(x.indices[np.where(swap, *pair)])
            for pair in ((second, first), (first, second))
        )
        columns = {ROW: self.rows[start + owners]}
        for side, ids in ((WINNER, winners), (LOSER, losers)):
            columns |= {side_column(side, mode): labels for mode, labels in ids.items()}
        frame = pd.DataFrame(columns | ({TIE: tie} if self.ties == "mark" else {}))
        return frame[~tie].reset_index(drop=True) if self.ties == "drop" else frame

    def histograms(self, x: Rows, start: int) -> pd.DataFrame:
        cells = pd.DataFrame({ROW: start + _owners(np.diff(x.indptr)), VALUE: x.data})
        counts = cells.groupby([ROW, VALUE]).size().rename(COUNT).reset_index()
        return counts.assign(**{ROW: self.rows[counts[ROW]]})

    def _ids(self, flat: Array) -> dict[str, pd.Index]:
        codes = np.unravel_index(flat, [len(index) for index in self.modes.values()])
        return {
            mode: index[at] for (mode, index), at in zip(self.modes.items(), codes, strict=True)
        }


def _lazily(tables: Sequence[Any], draw: _Draw, cells: Any) -> list[Any]:
    """The ratings are put in order once, and wait on disk if they are large."""
    import dask.dataframe as dd  # Slow to import.

    backend = active_backend()
    room = backend.memory * backend.processes * _HELD_SHARE / cells.npartitions
    chunks = persist(*(delayed(hold)(chunk, room) for chunk in cells.to_delayed().flat))
    starts, sent = np.cumsum([0, *cells.chunks[0]]), delayed(draw, traverse=False)
    nothing = sp.csr_array((0, cells.shape[1]))
    return [
        dd.from_delayed(
            [delayed(_part)(table, sent, *pair) for pair in zip(chunks, starts, strict=False)],
            table(draw, nothing, 0),
            verify_meta=False,
        )
        for table in tables
    ]


def _part(table: Any, draw: _Draw, held: Any, start: int) -> pd.DataFrame:
    return table(draw, fetch(held), start)


def _as_records(ratings: Any, ids: list[str], value: str) -> tuple[Any, list[str], str]:
    if sp.issparse(ratings):
        cells = sp.coo_array(ratings, dtype=np.float64, copy=True)
        cells.sum_duplicates()
        places, values = cells.coords, cells.data
    elif isinstance(ratings, np.ndarray):
        dense = np.ma.filled(np.ma.asarray(ratings, np.float64), np.nan)
        places = np.nonzero(~np.isnan(dense))
        values = dense[places]
    elif isinstance(ratings, xr.DataArray):
        frame = ratings.to_dataset(name=VALUE).reset_coords(drop=True).to_dask_dataframe()
        frame = frame if ratings.chunks else frame.compute()
        return frame.dropna(subset=[VALUE]), list(map(str, ratings.dims)), VALUE
    else:
        return ratings, ids, value
    ids = [ROW, COLUMN, *(f"mode{number}" for number in range(2, len(places)))]
    if len(places) < 2:
        raise ValueError("An array of ratings needs rows and columns")
    return dict(zip(ids, places, strict=True)) | {VALUE: values}, ids, VALUE


def _chances(key: str, start: int, lengths: Array) -> Array:
    """So many numbers in [0, 1) for each row. They depend on the key and the row alone, not on
    the chunks, and the hash is a cryptographic one, so that they do not give the key away."""
    rows = enumerate(lengths.tolist(), start)
    stream = b"".join(shake_128(f"{key} {row}".encode()).digest(4 * m) for row, m in rows)
    return np.asarray(np.frombuffer(stream, "<u4") / 2**32)


def _owners(lengths: Array) -> Array:
    return np.repeat(np.arange(len(lengths)), lengths)
