"""Works out from a file's first rows how its table is laid out, or says why it cannot."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias

Record: TypeAlias = tuple[int, list[str]]
"""The line that a row ends on, and its fields."""

MISSING = frozenset(
    ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "NULL", "null", "None", "<NA>")
)
SPACES = " \u00a0\u202f'\u2019"
"""What may stand between thousands, besides the mark that is not the decimal one."""

_SEPARATORS = "\t;|,"
_NUMBER = re.compile(
    rf"[-+\u2212]?((\d{{1,3}}([.,{SPACES}]\d{{3}})+|\d+)([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?"
    r"|[-+]?(?i:inf(inity)?)"
)
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_INTEGER = re.compile(r"-?(0|[1-9]\d{0,17})")
_CODE = re.compile(r"0\d+|\d{19,}")


GUARD = r"^'(\s*'*[-=+@\t\r])"
"""The quote that `export` puts before text that a spreadsheet would run."""


@dataclass(frozen=True)
class Column:
    """A column's name, and what its first cells hold."""

    name: str
    numbers: int
    words: int
    integers: bool
    codes: bool
    """Whether a number would lose digits, as 007 does."""
    distinct: bool

    @classmethod
    def of(cls, name: str, cells: Sequence[str]) -> "Column":
        counts = Counter(cell for cell in cells if cell not in MISSING)
        numbers = [cell for cell in counts if _NUMBER.fullmatch(cell)]
        n_numbers = sum(counts[cell] for cell in numbers)
        integers, codes = all(map(_INTEGER.fullmatch, numbers)), any(map(_CODE.fullmatch, numbers))
        return cls(
            name, n_numbers, counts.total() - n_numbers, integers, codes, len(counts) == len(cells)
        )


@dataclass(frozen=True)
class TextLayout:
    separator: str
    decimal: str
    thousands: str
    """The marks that may stand between thousands."""
    columns: tuple[Column, ...]
    has_header: bool
    first_line: int
    """The first line of data."""


def records(lines: Iterable[str], separator: str) -> Iterator[Record]:
    """The rows that are not empty."""
    if separator == " ":
        lines = (line.strip(" \r\n") + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for fields in reader:
        if fields and (fields[0].strip() or "".join(fields).strip()):
            yield reader.line_num, fields


def find_layout(
    lines: Sequence[str], separator: str | None, decimal: str | None, header: bool | None
) -> TextLayout:
    """Each of the last three is worked out if it is None. An error completes "The file ..."."""
    if decimal not in (None, ".", ",") or len(separator or ",") != 1:
        raise ValueError("needs a separator of one character, and '.' or ',' as its decimal mark")
    separator = separator or _separator(lines)
    rows = [(line, [cell.strip() for cell in row]) for line, row in records(lines, separator)]
    if not rows:
        raise ValueError("is empty")
    usual = _usual_width([row for _, row in rows])
    width = max(_filled_width(row) for _, row in rows if len(row) == usual)
    names, start = _header(rows, usual, width, header)
    body = [(line, row[:width]) for line, row in rows[start:] if len(row) >= width]
    if start == len(rows):
        raise ValueError("has no rows below its header")
    cells = list(zip(*(row for _, row in body), strict=True)) or [()] * width
    shown = [re.sub(GUARD, r"\1", name) for name in names or map(str, range(width))]
    columns = tuple(map(Column.of, shown, cells))
    numeric = [i for i, column in enumerate(columns) if column.numbers > column.words]
    decimal = decimal or _decimal(body, numeric, separator)
    thousands = SPACES + ({".": ",", ",": "."}[decimal] if decimal else "")
    decimal = decimal or ("," if separator == ";" else ".")
    return TextLayout(separator, decimal, thousands, columns, names is not None, rows[start][0])


def _separator(lines: Sequence[str]) -> str:
    """Of those that split most rows, the one that leaves the most numbers whole."""
    scores = {}
    for separator in _SEPARATORS:
        try:
            rows = [row for _, row in records(lines, separator)]
        except csv.Error:  # A wide row, split on the wrong character, is one overlong field.
            continue
        rows = rows[len(rows) // 2 :]
        if rows and 2 * sum(len(row) > 1 for row in rows) >= len(rows):
            cells = [cell.strip() for row in rows for cell in row[:50]]
            scores[separator] = sum(map(_is_number, cells)) / len(cells)
    if scores:
        return max(scores, key=scores.__getitem__)
    last = next((line.split() for line in reversed(lines) if line.strip()), [])
    return " " if len(last) > 1 and _is_number(last[-1]) else ","


def _usual_width(rows: Sequence[list[str]]) -> int:
    counts = Counter(len(row) for row in rows if len(row) > 1)
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _filled_width(row: list[str]) -> int:
    return next(i + 1 for i in reversed(range(len(row))) if row[i])


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def _is_word(cell: str) -> bool:
    return cell not in MISSING and not _is_number(cell)


def _header(
    rows: Sequence[Record], usual: int, width: int, header: bool | None
) -> tuple[list[str] | None, int]:
    """The names of the columns, if they have any, and the first row of data."""
    tail = [row for _, row in rows[len(rows) // 2 :] if len(row) >= width]
    numeric = [
        i
        for i in range(width)
        if sum(_is_number(row[i]) for row in tail) > sum(_is_word(row[i]) for row in tail)
    ]

    def as_names(row: list[str]) -> list[str]:
        """Empty for a title or a note. R leaves out the name of the column of labels."""
        filled = _filled_width(row)
        names = [""] * (len(row) < usual and filled == width - 1) + row[:filled]
        if len(names) == width - 1 > 1 and (width > 4 or width - 1 not in numeric):
            names.append("")  # Only the last column has no name.
        return names if len(names) == width and 2 * sum(map(bool, names)) >= width else []

    def is_wordy(names: list[str]) -> bool:
        return bool(names and numeric) and all(_is_word(names[i]) for i in numeric if i)

    at = next((i for i, (_, row) in enumerate(rows) if as_names(row)), 0)
    last = at
    while numeric != [0] and last + 1 < len(rows) and is_wordy(as_names(rows[last + 1][1])):
        last += 1
    if last > at:
        (line, above), (own_line, _) = rows[last - 1 : last + 1]
        is_note = len(above) < usual or above[0].startswith("#") or own_line > line + 1
        if not is_note and len(numeric) > 1:
            raise ValueError(
                f"has two rows of names, on lines {line} and {own_line}. Delete one of them"
            )
        at = last if is_note else at
    line, first = rows[at]
    names = as_names(first) or (first + [""] * width)[:width]
    if header is None:
        below = [row for _, row in rows[at + 1 :] if len(row) >= width]
        header = _is_header(names, below, numeric, line)
    if header:
        return names, at + 1
    while at and len(above := rows[at - 1][1]) == usual and not any(map(_is_word, above[1:])):
        at -= 1  # Rows with gaps, which looked like notes.
    return None, at


def _is_header(names: list[str], below: list[list[str]], numeric: list[int], line: int) -> bool:
    if not numeric or not names[0] or any(_is_word(names[i]) for i in numeric):
        return True
    words = [i for i, name in enumerate(names) if _is_word(name)]
    if not words:
        return len(names) > 2 and names == [str(i) for i in range(len(names))]  # As pandas does.
    values = [names[i] for i in numeric]
    for i in words:  # Such as a date above other dates.
        if _pattern(names[i]) in {_pattern(row[i]) for row in below}:
            return False
    if len(set(values)) < len(values):
        return False
    if _rising(values) and not any(_rising([row[i] for i in numeric]) for row in below):
        return True  # Such as years or wavelengths.
    raise ValueError(
        f"is ambiguous: line {line} ({', '.join(names[:4])}) may be names or data. Say which "
        "with header=True or header=False (dfactor convert --header or --no-header)"
    )


def _pattern(cell: str) -> str:
    return re.sub(r"\d+", "0", cell)


def _rising(cells: list[str]) -> bool:
    try:
        return len(cells) > 2 and all(float(a) < float(b) for a, b in pairwise(cells))
    except ValueError:
        return False


def _decimal(body: Sequence[Record], numeric: list[int], separator: str) -> str | None:
    """The decimal mark that the numbers show, if any. 1,234 and 1.234 show nothing."""
    lines = {row[i]: line for line, row in reversed(body) for i in numeric}
    votes, unclear = Counter[str](), []
    for cell in filter(_is_number, lines):
        marks = re.findall("[.,]", cell)
        if _EITHER_WAY.fullmatch(cell):
            unclear.append(cell)
        elif marks and marks.count(marks[-1]) == 1:
            votes[marks[-1]] += 1
        elif marks:
            votes["." if marks[-1] == "," else ","] += 1
    if votes:
        return votes.most_common(1)[0][0]
    for cell in reversed(unclear):
        if "," in cell or separator == ";":
            raise ValueError(
                f"is ambiguous: {cell} on line {lines[cell]} may have decimals or thousands. Name "
                "the decimal mark with decimal=',' or decimal='.' (dfactor convert --decimal)"
            )
    return None
