"""Reads the three tables of a release, and sums their records into tallies and histograms."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from operator import getitem
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
from dask.base import annotate

from dfactor.data.distributions import COUNT, ROW, VALUE, counts_of, pooled, value_records
from dfactor.data.ids import codes, count_ids, united
from dfactor.data.matching import some
from dfactor.data.records import Entries, flat_codes, sum_records
from dfactor.data.table import RECORDS, numbers, refuse
from dfactor.data.tables import as_table
from dfactor.engine.graphs import task_name
from dfactor.engine.plan import ROW_BYTES, is_lazy
from dfactor.ops import tallies
from dfactor.ops.arrays import Array
from dfactor.store import Location

TABLES = ("index", "comparisons", "values")
COLUMN, WINNER, LOSER, TIE = "column", "winner", "loser", "tie"

_TRUTH = {"true": "1", "false": "0", "yes": "1", "no": "0", "": "0"}
_CELL_BYTES = 20


@dataclass(frozen=True, eq=False)
class Sums:
    labels: list[pd.Index]
    """Of the rows, and then of each other mode."""
    tallies: Any
    histograms: Any
    pooled: tuple[Array, Array] | None
    """Values and their counts, if some row has none of its own."""
    cells: int
    """About how many there are."""
    sources: tuple[str, ...]

    def derive(self, function: Callable[[Any, Any], Sequence[Any]], widths: Sequence[int]) -> Any:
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


def sum_release(index: Any, comparisons: Any, values: Any, *, tensor: bool, ties: bool) -> Sums:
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
    return Sums(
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
        tables = [place / name if own is None else own for name, own in given]
    if lacking := [name for name, own in zip(TABLES, tables, strict=True) if own is None]:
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
    columns = flat_codes(labels[1:], [frame[own.name] for own in labels[1:]])
    columns = tallies.tally_columns(columns, tallies.INDEXED)
    return codes(labels[0], frame[ROW]), columns, counts_of(frame)


def _compared(frame: pd.DataFrame, labels: list[pd.Index], ties: bool) -> Entries:
    """A tie is half a win and half a loss, for both cells."""
    rows, tie = codes(labels[0], frame[ROW]), _tied(frame)
    refuse(frame, tie & (not ties), "Ties are said to be dropped, but the comparisons have one")
    count = counts_of(frame) / (1 + tie)
    winners, losers = (
        flat_codes(labels[1:], [frame[side_column(side, own.name)] for own in labels[1:]])
        for side in (WINNER, LOSER)
    )
    won, lost = np.append(winners, losers[tie]), np.append(losers, winners[tie])
    columns = tallies.tally_columns(won, tallies.WON), tallies.tally_columns(lost, tallies.LOST)
    rows, count = (np.tile(np.append(own, own[tie]), 2) for own in (rows, count))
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
