"""Splits lines of delimited text into cells: many at a time where they are regular."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dfactor.data.text_layout import Layout, Record, records

_PIECE_CELLS = 2**16


def split_rows(
    file: Iterator[str], layout: Layout, fitted: Callable[[Record], list[str]]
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


def _regular(lines: list[str], layout: Layout) -> Any:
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
