"""What a pass hands to its kernel."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from dfactor.ops.arrays import Array, Rows, nbytes


class CellError(ValueError):
    """A cell that the method cannot use, by its sample (`row`) and feature (`column`)."""

    def __init__(self, cause: str, row: int, column: int, where: str = "") -> None:
        super().__init__(cause, row, column, where)
        self.cause, self.row, self.column = cause, row, column
        self.where = where or f"row {row}, column {column}"

    def __str__(self) -> str:
        return f"{self.cause}; see {self.where}"


@dataclass(frozen=True)
class Block:
    """The same run of rows from the data, and from each auxiliary array."""

    start: int
    x: Rows
    aux: Mapping[str, Rows] = field(default_factory=dict)
    """By name: such as weights, targets or classes."""
    transposed: bool = False
    """Whether these rows are the user's features."""
    kept: Array | None = None
    """The global numbers of the rows, once some have been left out."""

    @property
    def arrays(self) -> tuple[Rows, ...]:
        return self.x, *self.aux.values()

    @property
    def index(self) -> Array:
        """The global number of each row."""
        if self.kept is None:
            return np.arange(self.start, self.start + self.x.shape[0])
        return self.kept

    @property
    def nbytes(self) -> int:
        return sum(nbytes(array) for array in self.arrays)

    def with_x(self, x: Rows) -> "Block":
        return replace(self, x=x)

    def select(self, mask: Array) -> "Block":
        if mask.all():
            return self
        aux = {name: rows[mask] for name, rows in self.aux.items()}
        return replace(self, x=self.x[mask], aux=aux, kept=self.index[mask])

    def error(self, cause: str, i: int, j: int) -> CellError:
        """An error about ``x[i, j]``, in the user's coordinates."""
        row = int(self.index[i])
        return CellError(cause, j, row) if self.transposed else CellError(cause, row, j)
