"""Any input as a matrix of samples by features, with the labels of both."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse as sp

from dfactor.engine import Block, Blocks, Run
from dfactor.engine.partition import Step
from dfactor.engine.plan import holds_sparse
from dfactor.labels.axes import Axis
from dfactor.labels.matching import positions
from dfactor.ops.arrays import Array, as_rows, float_type
from dfactor.ops.counts import LogMark

_WIDE_FEATURES = 1000


@dataclass(frozen=True, eq=False)
class Matrix:
    values: Any
    """A NumPy array, a CSR array, or a Dask array of known chunks."""
    samples: Axis
    features: Axis
    """Of the matrix as it is after `steps`."""
    steps: tuple[Step, ...] = ()
    """Row by row changes, applied to each block as it is read."""
    sources: tuple[str, ...] = ()
    """The stores that it is read from, which no output may touch."""
    row_bytes: float | None = None
    """The size of a typical row after `steps`, where they change it and it is known."""
    raw_features: Axis | None = None
    """Those of `values`, once a step has changed them."""
    log_marks: tuple[LogMark | None, ...] = ()
    """For each variable: the log(1 + x) that its file says was taken of it."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.samples.size, self.features.size

    @property
    def dtype(self) -> np.dtype[Any]:
        return float_type(self.values.dtype)

    @property
    def wide(self) -> bool:
        """Whether passes are cheaper over the transpose."""
        n, p = self.shape
        return p > max(2 * n, _WIDE_FEATURES) and not self.steps

    @property
    def stored_wide(self) -> bool:
        """Whether even a single pass is."""
        return not isinstance(self.values, np.ndarray) and self.wide

    def blocks(self, run: Run, **aux: Any) -> Blocks:
        """Blocks of samples. Each auxiliary array has a row for each sample."""
        data = Blocks(run, self.values, aux, prepare=self.steps, width=self.shape[1])
        data.row_bytes = self.row_bytes or data.row_bytes
        return data

    def transposed(self, run: Run) -> Blocks:
        """Blocks of features."""
        if self.steps:
            raise ValueError("Data that is changed row by row as it is read cannot be transposed")
        values = self.values
        if not holds_sparse(values):
            return Blocks(run, values.T, transposed=True)
        if isinstance(values, da.Array):
            meta = sp.csr_array((0, 0), dtype=self.dtype)
            values = da.blockwise(_transpose, "ji", values, "ij", meta=meta, token="transpose")
            return Blocks(run, values, transposed=True)
        return Blocks(run, _transpose(values), transposed=True)

    def then(self, step: Step, features: Axis | None = None) -> "Matrix":
        raw, features = self.raw_features or self.features, features or self.features
        return replace(self, steps=(*self.steps, step), features=features, raw_features=raw)

    def matched(self, features: Axis) -> "Matrix":
        """With exactly these features, in their order."""
        columns = positions(features, self.features, "features", "X")
        if columns is None:
            return self
        if self.wide and not holds_sparse(self.values):
            return replace(self, values=self.values[:, columns], features=features)
        return self.then(partial(take_columns, columns=columns), features)


def take_columns(block: Block, columns: Array) -> Block:
    x = block.x
    return block.with_x(x.take(columns, 1) if isinstance(x, np.ndarray) else as_rows(x[:, columns]))


def _transpose(chunk: Any) -> Any:
    return as_rows(as_rows(chunk).T)
