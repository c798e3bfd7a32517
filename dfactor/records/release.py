"""Reads the three tables of a release, and sums their records into tallies and histograms."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from operator import getitem
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
from dask.base import annotate

from dfactor.engine.passes import task_name
from dfactor.engine.plan import ROW_BYTES, is_lazy
from dfactor.labels.matching import some
from dfactor.ops import tallies
from dfactor.ops.arrays import Array
from dfactor.ops.tallies import value_columns
from dfactor.records.cells import Entries, flat_codes, sum_records
from dfactor.records.reading import as_table
from dfactor.records.table import RECORDS, RecordTable, codes, count_ids, numbers, refuse, united
from dfactor.store import Location

TABLES = ("index", "comparisons", "values")
COLUMN, WINNER, LOSER, TIE = "column", "winner", "loser", "tie"

_TRUTH = {"true": "1", "false": "0", "yes": "1", "no": "0", "": "0"}
_CELL_BYTES = 20

ROW, VALUE, COUNT = "row", "value", "count"

_QUANTILES = 1000
_ROWS_AT_ONCE = 500
# 4,096 bins for each doubling of the value, wherever the values lie.
_POOLED_WIDTH = 2**23
_NAME = "table of values"


@dataclass(frozen=True, eq=False)
class ReleaseSums:
    labels: list[pd.Index]
    """Of the rows, and then of each other mode."""
    tallies: Any
    histograms: Any
    pooled: tuple[Array, Array] | None
    """Values and their counts, if some row has none of its own."""
    cells: int
    """About how many there are."""
    sources: tuple[str, ...]

    def mapped(self, function: Callable[[Any, Any], Sequence[Any]], widths: Sequence[int]) -> Any:
        """The arrays ``function(tallies, histograms)``: chunk by chunk, and lazy, if those are.

        In the graph, unlike as a step of a pass, this shrinks the chunks before the engine joins
        them into blocks.
        """
        if not is_lazy(self.tallies):
            return function(self.tallies, self.histograms)
        meta, heights = self.tallies._meta, self.tallies.chunks[0]
        inputs, name = (self.tallies, "ij", self.histograms, "ij"), task_name(RECORDS, "targets")
        together = da.blockwise(function, "ij", *inputs, name=name, meta=meta, align_arrays=False)
        # The engine adds up the sizes that the arrays declare.
        with annotate(**{ROW_BYTES: _CELL_BYTES * self.cells / sum(heights) / len(widths)}):
            return [
                together.map_blocks(getitem, i, chunks=(heights, (width,)), meta=meta)
                for i, width in enumerate(widths)
            ]


def sum_release(
    index: Any, comparisons: Any, values: Any, *, tensor: bool, ties: bool
) -> ReleaseSums:
    """One read of the ids. The sums are lazy if any table is. Without `ties`, one is an error."""
    index, comparisons, values = _located(index, comparisons, values)
    modes = _modes(comparisons, tensor)
    sides = [side_column(side, mode) for mode in modes for side in (WINNER, LOSER)]
    cells = as_table(index, [ROW, *modes], [COUNT], name="index", ids=[ROW, *modes])
    pairs = as_table(
        comparisons, [ROW, *sides], [TIE, COUNT], name="table of comparisons", ids=[ROW, *sides]
    )
    amounts, known = value_records(values)
    lazy = cells.lazy or pairs.lazy or amounts.lazy

    indexed, *listed = count_ids(cells, [ROW, *modes])
    compared, *paired = count_ids(pairs, [ROW, *sides])
    (valued,) = count_ids(amounts, [ROW])
    if compared.empty:
        raise ValueError("There are no comparisons")
    _require_overlap(compared, indexed, "index")
    _require_overlap(compared, valued, "values")
    load = united([indexed, 2 * compared, valued], ROW)
    labels = [load.index]
    for i, mode in enumerate(modes):
        both = united(paired[2 * i : 2 * i + 2], mode)
        _require_overlap(both, listed[i], "index")
        labels.append(united([listed[i], both], mode).index)
    if known is None and len(valued) < len(load):
        known = pooled(amounts)

    width, bits = tallies.KINDS * prod(map(len, labels[1:])), tallies.histogram_width(len(load))
    entries = cells.map(_indexed, labels) + pairs.map(_compared, labels, ties)
    return ReleaseSums(
        labels,
        sum_records(replace(entries, lazy=lazy), load.to_numpy(), width),
        sum_records(
            replace(amounts.map(_valued, load.index, bits), lazy=lazy), load.to_numpy(), bits
        ),
        known,
        int(indexed.sum()),
        entries.sources + amounts.sources,
    )


def side_column(side: str, mode: str) -> str:
    """The column of the comparisons that has the winner's or the loser's id in a mode."""
    return side if mode == COLUMN else f"{side}_{mode}"


def _located(index: Any, *others: Any) -> list[Any]:
    """A store that holds the tables as groups stands in for any that is not given."""
    tables, place = [index, *others], isinstance(index, str | os.PathLike) and Location.of(index)
    if place and not place.exists():
        raise FileNotFoundError(f"There is nothing at {place}")
    if place and (place / TABLES[0]).is_zarr() and (place / TABLES[0] / ROW).is_zarr():
        given = zip(TABLES, [None, *others], strict=True)
        tables = [place / name if table is None else table for name, table in given]
    if lacking := [name for name, table in zip(TABLES, tables, strict=True) if table is None]:
        raise ValueError(
            f"Give the {' and the '.join(lacking)} too, or one store that holds all three tables, "
            "as uncouple writes it"
        )
    return tables


def _modes(comparisons: Any, tensor: bool) -> list[str]:
    columns = map(str, as_table(comparisons, [ROW], None, name="table of comparisons").columns)
    sides = (name.partition("_") for name in columns)
    modes = [mode or COLUMN for side, _, mode in sides if side in (WINNER, LOSER)]
    modes = list(dict.fromkeys(modes))
    if not tensor and len(modes) > 1:
        raise ValueError(f"The comparisons have the modes {modes}. For a tensor, use UncoupledNTF")
    if tensor and len(modes) < 2:
        raise ValueError(
            "The comparisons of a tensor need winner_NAME and loser_NAME for each column NAME of "
            "the index besides 'row', and for two at least. Those of 'column' are 'winner' and "
            "'loser'. For a matrix, use UncoupledNMF"
        )
    return modes or [COLUMN]


def _require_overlap(compared: pd.Series, other: pd.Series, name: str) -> None:
    """Ids that are spelled in two ways would otherwise all be taken for new ones."""
    if len(other) and (codes(other.index, compared.index, strict=False) < 0).all():
        raise ValueError(
            f"No {compared.index.name} of the comparisons, such as {some(compared.index[:2])}, is "
            f"among those of the {name}, such as {some(other.index[:2])}. Spell them alike"
        )


def _indexed(frame: pd.DataFrame, labels: list[pd.Index]) -> Entries:
    columns = flat_codes(labels[1:], [frame[index.name] for index in labels[1:]])
    columns = tallies.tally_columns(columns, tallies.INDEXED)
    return codes(labels[0], frame[ROW]), columns, counts_of(frame)


def _compared(frame: pd.DataFrame, labels: list[pd.Index], ties: bool) -> Entries:
    """A tie is half a win and half a loss, for both cells."""
    rows, tie = codes(labels[0], frame[ROW]), _tied(frame)
    refuse(frame, tie & (not ties), "Ties are said to be dropped, but the comparisons have one")
    count = counts_of(frame) / (1 + tie)
    winners, losers = (
        flat_codes(labels[1:], [frame[side_column(side, index.name)] for index in labels[1:]])
        for side in (WINNER, LOSER)
    )
    won, lost = np.append(winners, losers[tie]), np.append(losers, winners[tie])
    columns = tallies.tally_columns(won, tallies.WON), tallies.tally_columns(lost, tallies.LOST)
    rows, count = (np.tile(np.append(array, array[tie]), 2) for array in (rows, count))
    return rows, np.concatenate(columns), count


def _tied(frame: pd.DataFrame) -> Array:
    if TIE not in frame:
        return np.zeros(len(frame), bool)
    tie = frame[TIE]
    if not pd.api.types.is_numeric_dtype(tie):
        tie = tie.astype("string").fillna("").str.lower().replace(_TRUTH)
    marks = pd.to_numeric(tie, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    marks = np.where(frame[TIE].isna(), 0, marks)
    refuse(frame, (marks != 0) & (marks != 1), f"The column {TIE!r} must be true or false")
    return np.asarray(marks == 1)


def _valued(frame: pd.DataFrame, rows: pd.Index, width: int) -> Entries:
    columns = tallies.value_columns(numbers(frame, VALUE), width)
    return codes(rows, frame[ROW]), columns, counts_of(frame)


def value_records(values: Any) -> tuple[RecordTable, tuple[Array, Array] | None]:
    """The records of ``row, value, count`` that count for something; and, if one distribution
    is given for every row, its values and their counts instead."""
    if _is_distribution(values):
        nothing = as_table({ROW: [], VALUE: []}, [ROW, VALUE])
        return nothing, np.unique(_quantiles(values, "The distribution"), return_counts=True)
    if isinstance(values, Mapping | pd.Series) and len(values):
        items = list(values.items())
        if any(_is_distribution(value) for _, value in items):
            parts = (items[i : i + _ROWS_AT_ONCE] for i in range(0, len(items), _ROWS_AT_ONCE))
            return RecordTable(_NAME, (ROW, VALUE), tuple(parts)).map(_as_records), None
    return as_table(values, [ROW, VALUE], [COUNT], name=_NAME, ids=[ROW]).map(_counting), None


def pooled(records: RecordTable) -> tuple[Array, Array]:
    """One read: the values of all rows together in narrow bins, and the count in each."""
    sums = records.map(_binned).reduce(_added)
    if sums.empty:
        raise ValueError("There are no values")
    return (sums[VALUE] / sums[COUNT]).to_numpy(), sums[COUNT].to_numpy()


def counts_of(frame: pd.DataFrame) -> Array:
    return numbers(frame, COUNT) if COUNT in frame else np.ones(len(frame))


def _is_distribution(candidate: Any) -> bool:
    return hasattr(type(candidate), "ppf") or hasattr(type(candidate), "icdf")


def _quantiles(distribution: Any, name: str) -> Array:
    if not _is_distribution(distribution):
        raise ValueError(f"{name} must be one of SciPy's, not {distribution!r}")
    inverse = getattr(distribution, "ppf", None) or distribution.icdf
    if np.ndim(inverse(0.5)):
        raise ValueError(f"{name} has arrays as parameters. Give a dict, with one for each row")
    quantiles = np.asarray(inverse((np.arange(_QUANTILES) + 0.5) / _QUANTILES), np.float64)
    if not np.isfinite(quantiles).all():
        raise ValueError(f"{name} has no finite quantiles. Check its parameters")
    if quantiles[0] < 0:
        raise ValueError(f"{name} reaches a negative value, {quantiles[0]:.4g}. Truncate it at 0")
    return quantiles


def _as_records(items: Sequence[tuple[Hashable, Any]]) -> pd.DataFrame:
    values = [_quantiles(value, f"The distribution of the row {row!r}") for row, value in items]
    rows = pd.Series([row for row, _ in items]).repeat(_QUANTILES)
    return pd.DataFrame({ROW: rows, VALUE: np.concatenate(values)})


def _counting(frame: pd.DataFrame) -> pd.DataFrame:
    numbers(frame, VALUE)  # A bad value is refused on the first read, before any other work.
    return frame[counts_of(frame) > 0] if COUNT in frame else frame


def _binned(frame: pd.DataFrame) -> pd.DataFrame:
    values, counts = numbers(frame, VALUE), counts_of(frame)
    sums = pd.DataFrame({VALUE: values * counts, COUNT: counts})
    return sums.groupby(value_columns(values, _POOLED_WIDTH)).sum()


def _added(parts: Sequence[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(parts).groupby(level=0).sum()
