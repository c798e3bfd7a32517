"""The one reader of delimited text, as people save it."""

import csv
import gzip
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TextIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from fsspec.utils import infer_compression

from dfactor.io.text_layout import GUARD, MISSING, Record, TextLayout, find_layout, records
from dfactor.labels.matching import some
from dfactor.ops.arrays import Array
from dfactor.store import Location, PathLike

_SAMPLE_LINES, _FEWEST_LINES, _SAMPLE_CHARACTERS = 1000, 20, 2**18

_PIECE_CELLS = 2**16


@dataclass(frozen=True)
class Piece:
    """Some rows, still as text."""

    table: "TextTable"
    lines: Sequence[int]
    cells: Any
    """An Arrow array of every field, row after row."""

    def text(self, column: int) -> Array:
        cells = pc.replace_substring_regex(
            pc.utf8_trim_whitespace(self._take([column])), GUARD, r"\1"
        )
        return np.asarray(cells.to_numpy(zero_copy_only=False))

    def numbers(self, columns: Sequence[int], *, integers: bool = False) -> Array:
        """(rows, columns) of float64, or with `integers` of int64 if every cell is one."""
        layout, given = self.table.layout, self._take(columns)
        values = _cast(given, integers) if layout.decimal == "." else None
        if values is None:
            given = pc.utf8_trim_whitespace(given)
            cells = pc.if_else(pc.is_in(given, pa.array(list(MISSING))), None, given)
            if layout.decimal == ".":
                values = _cast(cells, integers)
            elif not pc.any(pc.match_substring(cells, ".")).as_py():
                values = _cast(pc.replace_substring(cells, ",", "."), integers)
        if values is None:
            return self._untidy_numbers(given.to_pylist(), columns)
        return values.reshape(-1, len(columns))

    def _take(self, columns: Sequence[int]) -> Any:
        starts = np.arange(len(self.lines)) * len(self.table.layout.columns)
        return self.cells.take(np.add.outer(starts, columns).ravel())

    def _untidy_numbers(self, cells: list[str], columns: Sequence[int]) -> Array:
        layout, values = self.table.layout, np.full(len(cells), np.nan)
        grouped = re.compile(
            rf"[-+]?\d{{1,3}}([{layout.thousands}]\d{{3}})+([{layout.decimal}]\d*)?"
        )
        ungroup = str.maketrans("", "", layout.thousands)
        # The other mark becomes something that no number has.
        marks = str.maketrans({".": "?", "_": "?", "\u2212": "-"} | {layout.decimal: "."})
        for i, cell in enumerate(cells):
            if cell in MISSING:
                continue
            digits = cell.translate(ungroup) if grouped.fullmatch(cell) else cell
            try:
                values[i] = float(digits.translate(marks))
            except ValueError:
                row, column = divmod(i, len(columns))
                other = _other_mark(cell, layout.decimal)
                raise ValueError(
                    f"{self.table.place} has {cell!r} on line {self.lines[row]}, in the column "
                    f"{self.table.names[columns[column]]!r}, where a number is expected{other}"
                ) from None
        return values.reshape(-1, len(columns))


@dataclass(frozen=True)
class TextTable:
    """A text file whose layout is known. It holds no open file, so it can go to a worker."""

    place: Location
    layout: TextLayout

    @property
    def names(self) -> list[str]:
        """Of the columns. Without a header they are "0", "1" and so on."""
        return [column.name for column in self.layout.columns]

    def pieces(
        self,
        columns: Sequence[str] | None = None,
        *,
        text: Collection[str] = (),
        numbers: Collection[str] = (),
    ) -> Iterator[pd.DataFrame]:
        """The `columns`, a few MB at a time, indexed by their line in the file.

        A column is numeric if its first cells are, or if it is in `numbers`; then a cell that is
        no number is an error that names it. The rest, and those in `text`, are strings, with None
        for an empty cell. Dates stay strings.
        """
        names = self.names
        wanted = range(len(names)) if columns is None else [self.position(name) for name in columns]
        for piece in self.raw_pieces():
            by_column = {}
            for i in wanted:
                column = self.layout.columns[i]
                numeric = not (column.words or column.codes or column.name in text)
                if numeric or column.name in numbers:
                    by_column[i] = piece.numbers([i], integers=column.integers)[:, 0]
                else:
                    cells = piece.text(i)
                    by_column[i] = np.where(cells == "", np.array(None), cells)
            frame = pd.DataFrame(by_column, pd.Index(piece.lines, name="line"))
            yield frame.set_axis([names[i] for i in by_column], axis=1)

    def raw_pieces(self, start: int = 0, stop: int | None = None) -> Iterator[Piece]:
        """The rows of data from `start` to `stop`."""
        seen = 0
        with reading(self.place) as file:
            for lines, cells in split_rows(file, self.layout, self._fitted):
                first, width = max(start - seen, 0), len(self.layout.columns)
                if wanted := lines[first : None if stop is None else stop - seen]:
                    yield Piece(self, wanted, cells.slice(first * width, len(wanted) * width))
                seen += len(lines)
                if stop is not None and seen >= stop:
                    return

    def position(self, name: str) -> int:
        if (count := self.names.count(name)) != 1:
            raise ValueError(
                f"{self.place} has {count or 'no'} columns named {name!r}; it has "
                f"{some(pd.Index(self.names))}"
            )
        return self.names.index(name)

    def _fitted(self, row: Record) -> list[str]:
        (line, fields), width = row, len(self.layout.columns)
        if len(fields) < width or "".join(fields[width:]).strip():
            raise ValueError(
                f"{self.place} has {len(fields)} field(s) on line {line}, which starts with "
                f"{fields[0][:40]!r}, but its table has {width} columns"
            )
        return fields[:width]


def open_table(
    path: PathLike,
    *,
    separator: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
) -> TextTable:
    """Read the start of a UTF-8 file, compressed or not, and work out what is not given."""
    place, lines, size = Location.of(path), list[str](), 0
    with reading(place) as file:
        for line in islice(file, _SAMPLE_LINES):
            lines.append(line)
            size += len(line)
            if size > _SAMPLE_CHARACTERS and len(lines) >= _FEWEST_LINES:
                break
    try:
        return TextTable(place, find_layout(lines, separator, decimal, header))
    except (ValueError, csv.Error) as error:
        cause = f"is not a table: {error}" if isinstance(error, csv.Error) else error
        raise ValueError(f"{place} {cause}") from None


@contextmanager
def reading(place: Location) -> Iterator[TextIO]:
    if not place.exists():
        raise FileNotFoundError(f"There is nothing at {place}")
    compression = infer_compression(place.path)
    try:
        with place.fs.open(
            place.path, "rt", compression=compression, encoding="utf-8-sig", newline=""
        ) as file:
            yield file
    except UnicodeDecodeError:
        raise ValueError(f"{place} is not UTF-8 text. Save it as 'CSV UTF-8'") from None
    except (EOFError, zlib.error, csv.Error, gzip.BadGzipFile) as error:
        raise ValueError(f"{place} is damaged: {error}") from None


def _cast(cells: Any, integers: bool) -> Array | None:
    for kind in [pa.int64()] * integers + [pa.float64()]:
        with suppress(pa.ArrowInvalid):
            return np.asarray(cells.cast(kind).to_numpy(zero_copy_only=False))
    return None


def _other_mark(cell: str, decimal: str) -> str:
    if re.fullmatch(r"[-+]?\d*[.,]\d+", cell) is None:
        return ""
    return f". The decimal mark is taken to be {decimal!r}; decimal= (--decimal) names another"


def split_rows(
    file: Iterator[str], layout: TextLayout, fitted: Callable[[Record], list[str]]
) -> Iterator[tuple[Sequence[int], Any]]:
    """The line of each row of data, and an Arrow array of their cells, a piece at a time.

    `fitted` deals with a row that has too many or too few.
    """
    width, read = len(layout.columns), 0
    while batch := list(islice(file, max(_PIECE_CELLS // width, 1))):
        if read + 1 >= layout.first_line and (cells := _regular(batch, layout)) is not None:
            yield range(read + 1, read + len(batch) + 1), cells
            read += len(batch)
            continue
        rows, line = [], len(batch)
        # The last row may go on past the batch, in a quoted cell.
        for line, fields in records(chain(batch, file), layout.separator):
            if read + line >= layout.first_line:
                rows.append((read + line, fields))
            if line >= len(batch):
                break
        read += max(line, len(batch))
        if rows:
            whole = (row[1] if len(row[1]) == width else fitted(row) for row in rows)
            yield [row[0] for row in rows], pa.array(list(chain.from_iterable(whole)), pa.string())


def _regular(lines: list[str], layout: TextLayout) -> Any:
    """None unless each line is one whole row, whose quotes hold no separator or quote."""
    separator, width = layout.separator, len(layout.columns)
    blank = re.compile(rf'[\s"{re.escape(separator)}]*')
    if separator == " " or any(map(blank.fullmatch, lines)):
        return None
    rows = pc.split_pattern(pc.utf8_rtrim(pa.array(lines, pa.string()), "\r\n"), separator)
    if (np.diff(rows.offsets) != width).any():
        return None
    cells = rows.flatten()
    if any('"' in line for line in lines):
        quoted = pc.match_substring(cells, '"')
        inner = pc.extract_regex(cells.filter(quoted), '^"(?P<text>[^"]*)"$')
        if inner.null_count:
            return None
        cells = pc.replace_with_mask(cells, quoted, inner.field("text"))
    return cells
