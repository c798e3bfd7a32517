"""How the records of a release are laid out, so that summing them gives plain CSR rows.

Tallies have three columns for each cell. A histogram has a column for each float: the leading
bits of floats that are not negative sort as the floats do, so no list of values is needed.
"""

from dataclasses import dataclass

import numpy as np

from dfactor.ops.arrays import Array, Rows, csr

INDEXED, WON, LOST = range(3)
KINDS = 3


@dataclass(frozen=True)
class Tallies:
    """For each cell that a record names: its index records, wins and losses."""

    indptr: Array
    columns: Array
    width: int
    indexed: Array
    won: Array
    lost: Array

    @classmethod
    def of(cls, x: Rows) -> "Tallies":
        columns, kinds = np.divmod(x.indices, KINDS)
        new = np.diff(columns, prepend=-1) != 0
        new[x.indptr[:-1][np.diff(x.indptr) > 0]] = True
        before = np.concatenate([[0], np.cumsum(new)])
        counts = np.zeros((KINDS, before[-1]))
        counts[kinds, before[1:] - 1] = x.data
        indptr = before[x.indptr].astype(columns.dtype)
        return cls(indptr, columns[new], x.shape[1] // KINDS, *counts)

    @property
    def rows(self) -> Array:
        return np.repeat(np.arange(len(self.indptr) - 1), np.diff(self.indptr))

    def row_sums(self, terms: Array) -> Array:
        return np.bincount(self.rows, terms, len(self.indptr) - 1)

    def only(self, chosen: Array, *terms: Array) -> list[Rows]:
        """Each of `terms` at the chosen cells, as CSR arrays of one pattern."""
        indptr = np.concatenate([[0], np.cumsum(chosen)])[self.indptr].astype(self.indptr.dtype)
        columns = self.columns[chosen]
        return [csr(term[chosen], columns, indptr, self.width) for term in terms]


def tally_columns(columns: Array, kind: int) -> Array:
    return np.asarray(columns * KINDS + kind)


def histogram_width(rows: int) -> int:
    """As wide as lets every cell have a 64-bit number: 9 digits of a value for a million rows."""
    return 1 << (62 - rows.bit_length())


def value_columns(values: Array, width: int) -> Array:
    shift = 64 - width.bit_length()
    return np.asarray((np.abs(values).view(np.int64) + (1 << shift >> 1)) >> shift)


def column_values(columns: Array, width: int) -> Array:
    return (columns.astype(np.int64) << (64 - width.bit_length())).view(np.float64)
