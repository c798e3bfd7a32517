"""A table of numbers in delimited text, as a lazy DataArray with the labels of both sides."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from dfactor.io.lazy_arrays import Scratch, from_reader, row_chunks
from dfactor.io.text import TextTable
from dfactor.io.text_layout import MISSING
from dfactor.labels.axes import labelled_table, names_rows
from dfactor.ops.arrays import Array

_VALUES = "values"
_TOTALS = ("total", "totals", "sum", "grand total")


@dataclass(frozen=True)
class _Numbers:
    """Text has no index of its rows, so they are parsed once and kept on disk."""

    table: TextTable
    columns: list[int]
    scratch: Scratch

    def read(self, where: tuple[slice, ...]) -> Array:
        (rows, columns), width = where, len(self.columns)
        count = (rows.stop - rows.start) * width
        try:
            values = np.fromfile(
                self.scratch.folder / _VALUES, "f8", count, offset=8 * rows.start * width
            )
        except FileNotFoundError:
            pieces = self.table.raw_pieces(rows.start, rows.stop)
            values = np.concatenate([piece.numbers(self.columns) for piece in pieces])
        return np.ascontiguousarray(values.reshape(-1, width)[:, columns])


def text_matrix(table: TextTable, labels: Sequence[str] | None) -> xr.DataArray | xr.Dataset:
    """Reads the file once, in pieces: so its shape is known, and a bad cell is named at once."""
    names, described = table.names, _label_columns(table, labels)
    data = sorted(set(range(len(names))) - set(described))
    if not data:
        return _descriptions(table)
    numbers, texts = _Numbers(table, data, Scratch()), {i: list[Array]() for i in described}
    count, sums = 0, np.zeros(len(data))
    for piece in table.raw_pieces():
        values = piece.numbers(data)
        numbers.scratch.append(_VALUES, values)
        with np.errstate(all="ignore"):
            count, sums = count + len(values), sums + np.nansum(values, 0)
        for i, pieces in texts.items():
            pieces.append(piece.text(i))
    columns = [np.concatenate(runs) for runs in texts.values()]
    if any(column[-1].lower().rstrip(":") in _TOTALS for column in columns):
        if not np.allclose(np.nan_to_num(values[-1]), sums / 2, 1e-3):
            raise ValueError(
                f"{table.place} is ambiguous: line {piece.lines[-1]} is labelled as a total, but "
                "is not the sum of the rows above it. Delete it or rename it"
            )
        count, columns = count - 1, [column[:-1] for column in columns]
    lazy = from_reader(
        numbers.read, row_chunks((count, len(data)), 8), np.empty((0, 0)), table.place
    )
    about = [
        pd.Series(_typed(table, i, cells), name=names[i])
        for i, cells in zip(described, columns, strict=True)
    ]
    return labelled_table(
        lazy, about, [names[i] for i in data] if table.layout.has_header else None
    )


def _descriptions(table: TextTable) -> xr.Dataset:
    """A table of nothing but text, such as a sample sheet, has a variable for each column."""
    if len(table.names) < 2:
        raise ValueError(f"{table.place} is not a table: it has one column, and no numbers")
    about = [column for _, column in pd.concat(table.pieces()).items()]
    return (
        labelled_table(np.empty((len(about[0]), 0)), about, None).coords.to_dataset().reset_coords()
    )


def _label_columns(table: TextTable, labels: Iterable[str] | None) -> list[int]:
    """Those that describe the rows, led by the one that names them."""
    columns, first = table.layout.columns, table.layout.columns[0]
    textual = [i for i, column in enumerate(columns) if column.words >= max(column.numbers, 1)]
    keys = first.distinct and (first.codes or (first.words and first.integers))
    if not first.name or keys or (labels is None and first.integers and names_rows(first.name)):
        textual.insert(0, 0)
    asked = [table.position(name) for name in labels or ()]
    return list(dict.fromkeys([0] * (0 in textual) + asked + textual))


def _typed(table: TextTable, i: int, cells: Array) -> Array:
    """Labels that are all numbers become numbers, and an empty cell is a missing one."""
    column = table.layout.columns[i]
    if column.numbers and not (column.words or column.codes):
        pointed = pd.Series(cells).str.replace(table.layout.decimal, ".")
        numbers = pd.to_numeric(pointed, errors="coerce")
        if pointed[numbers.isna()].isin(MISSING).all():
            return np.asarray(numbers)
    return cells if not i else np.where(cells == "", np.array(np.nan, object), cells)
