"""Dask DataFrames and Series, whose values, index and targets come from one run of each partition.

A shuffle or a merge gives its rows in another order each time that it runs. So unless a frame is
only read and worked on row by row, its partitions are computed once and kept, on disk if need be.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from dask.base import compute, persist
from dask.delayed import delayed
from dask.task_spec import Task, TaskRef

from dfactor.engine.backends import active_backend
from dfactor.engine.passes import task_name
from dfactor.engine.spill import fetch, hold
from dfactor.io.sources import sources_of
from dfactor.labels.axes import SAMPLE, Axis, Part
from dfactor.ops.arrays import Array

_KEPT_SHARE = 0.2
# Dask's names for the kinds of step that give the same rows each time, unless given a function.
_REPEATABLE = {"ReadParquet", "FromPandas", "FromArray", "FromGraph", "Elemwise", "Filter"}


def is_dask_frame(data: Any) -> bool:
    module = sys.modules.get("dask.dataframe")  # Slow to import, and loaded if `data` is one.
    return module is not None and isinstance(data, module.DataFrame)


def is_partitioned(data: Any) -> bool:
    module = sys.modules.get("dask.dataframe")
    return module is not None and isinstance(data, module.DataFrame | module.Series)


def are_aligned(one: Any, other: Any) -> bool:
    """Whether both come from one frame, partition by partition."""
    from dask.dataframe.dask_expr._expr import are_co_aligned

    return is_partitioned(one) and is_partitioned(other) and are_co_aligned(one.expr, other.expr)


@dataclass(frozen=True)
class _Run:
    """One partition of each of some aligned frames."""

    members: Any
    length: int
    index: pd.Index | None

    @classmethod
    def of(cls, members: tuple[Any, ...], room: float, indexed: bool) -> "_Run":
        return cls(hold(members, room), len(members[0]), members[0].index if indexed else None)

    def summary(self) -> tuple[int, pd.Index | None]:
        return self.length, self.index


@dataclass(frozen=True, eq=False)
class Partitions:
    runs: Sequence[Any]
    """A Delayed `_Run` for each partition, of which this is the member at `position`."""
    position: int
    lengths: tuple[int, ...]
    meta: Any
    sources: tuple[str, ...]
    axis: Axis

    @classmethod
    def of(cls, frame: Any) -> "Partitions":
        return _opened([frame], others=())[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(self.lengths), *self.meta.shape[1:]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def samples(self) -> Axis:
        return replace(self.axis, partitions=self)

    def values(self, dtype: Any = None, columns: Any = None) -> da.Array:
        """Of these `columns`, or all. By default in the type that pandas would give them."""
        meta = self.meta if columns is None else self.meta[columns]
        value_type = np.dtype(dtype or _plain_type(meta))
        name, graph = task_name("frame", "values"), {}
        for layer in {id(run.dask): run.dask for run in self.runs}.values():
            graph.update(layer)
        for number, (run, length) in enumerate(zip(self.runs, self.lengths, strict=True)):
            key: Any = name, number, *[0] * (meta.ndim - 1)
            graph[key] = Task(
                key, _values, TaskRef(run.key), self.position, length, columns, value_type
            )
        chunks = self.lengths, *((size,) for size in meta.shape[1:])
        return da.Array(graph, name, chunks, meta=np.empty((0,) * meta.ndim, value_type))

    def frames(self) -> Iterator[Any]:
        return (fetch(run.compute().members)[self.position] for run in self.runs)

    def labelled(self, values: da.Array, columns: pd.Index | None) -> Any:
        """A Dask DataFrame or Series of these `values`, under this index."""
        import dask.dataframe as dd

        chunks = values.rechunk((self.lengths, -1)[: values.ndim]).to_delayed().flat
        parts = [delayed(_labelled)(*pair, columns) for pair in zip(chunks, self.runs, strict=True)]
        meta = _frame(np.empty((0, *values.shape[1:]), values.dtype), self.meta.index, columns)
        return dd.from_delayed(parts, meta, verify_meta=False)


def together(*data: Any, spare_rows: bool = True) -> tuple[Any, ...]:
    """Arguments that each have a row for each sample, with any that are Dask's as `Partitions`.

    With `spare_rows`, the later ones may have rows that the first lacks.
    """
    results = list(data)
    for first, frame in enumerate(data):
        if is_partitioned(results[first]):
            group = [
                i for i, other in enumerate(results) if i == first or are_aligned(frame, other)
            ]
            others = [other for i, other in enumerate(data) if i not in group and other is not None]
            opened = _opened([data[i] for i in group], others, spare_rows)
            for i, result in zip(group, opened, strict=True):
                results[i] = result
    return tuple(results)


def with_text_names(result: Any) -> Any:
    """Parquet takes no other names for columns."""
    if result.ndim == 1:
        return result.rename("prediction" if result.name is None else str(result.name))
    plain = result.columns.inferred_type == "string"
    return result if plain else result.set_axis(result.columns.map(str), axis=1)


def _opened(
    frames: Sequence[Any], others: Sequence[Any], spare_rows: bool = True
) -> list[Partitions]:
    """`frames` are aligned. Their index is read only if there are `others` to be matched to it."""
    import dask.dataframe as dd

    settings = {"enforce_metadata": False, "transform_divisions": False}
    bundle = partial(
        _bundle, [getattr(frame._meta, "columns", None) for frame in frames], spare_rows
    )
    bundles = dd.map_partitions(bundle, *frames, meta=frames[0]._meta, **settings)
    # Fusing several frames loses the tasks of a statistic that one of them uses.
    bundles = bundles.optimize(fuse=len(frames) == 1)
    parts, backend = bundles.to_delayed(optimize_graph=False), active_backend()
    repeatable = all(map(_is_repeatable, frames))
    room = backend.memory * backend.processes * _KEPT_SHARE / len(parts)
    runs = [delayed(_Run.of)(part, np.inf if repeatable else room, bool(others)) for part in parts]
    runs = runs if repeatable else list(persist(*runs))
    lengths, indexes = zip(*compute(*map(delayed(_Run.summary), runs)), strict=True)
    axis = Axis("frame", (Part((SAMPLE,), (sum(lengths),)),))
    if others:
        shuffled = any("Shuffle" in name for step in bundles.expr.walk() for name in _kinds(step))
        shuffled |= any(map(_renumbers, frames[0].expr.walk()))
        axis = _matchable(indexes, shuffled, others) or axis
    return [
        Partitions(runs, i, lengths, frame._meta, sources_of(frame), axis)
        for i, frame in enumerate(frames)
    ]


def _matchable(indexes: Sequence[pd.Index], shuffled: bool, others: Sequence[Any]) -> Axis | None:
    """The labels to match the `others` by, if there are any. Else they are matched by position."""
    index = indexes[0].append(list(indexes[1:]))
    counted = _is_row_numbers(index)
    labelled = pd.Series | pd.DataFrame | xr.DataArray | xr.Dataset | str | os.PathLike
    by_label = all(isinstance(factor, labelled) or is_partitioned(factor) for factor in others)
    settled = index.is_unique and (by_label or index.is_monotonic_increasing)
    if shuffled and (counted or not settled):
        raise ValueError(
            "A shuffle or a merge leaves the rows of a Dask DataFrame in no fixed order, so they "
            "cannot be paired with those of another table. Take X, y and the weights from one "
            "frame, or give them all an index of unique labels"
        )
    if not counted or index.is_unique:
        return Axis.of_index(index, SAMPLE)
    if any(
        isinstance(factor, pd.Series | pd.DataFrame) and _is_reordered(factor.index)
        for factor in others
    ):
        raise ValueError(
            "The index of the Dask DataFrame only counts the rows of each file, and the table to "
            "pair with it has been reordered. Give both an index of unique labels or, if their "
            "rows are in the same order, pass that table as an array"
        )
    return None


def _renumbers(step: Any) -> bool:
    return "Merge" in _kinds(step) and not (step.left_index or step.right_index)


def _is_reordered(index: pd.Index) -> bool:
    numbered = index.names == [None] and index.dtype.kind in "iu"
    return numbered and not (index.is_monotonic_increasing or _is_row_numbers(index))


def _is_row_numbers(index: pd.Index) -> bool:
    """Whether it only counts the rows of each file or partition, and so labels nothing."""
    if index.names != [None] or index.dtype.kind not in "iu":
        return False
    numbers = index.to_numpy()
    return bool(((np.diff(numbers, prepend=-2) == 1) | (numbers == 0)).all())


def _kinds(step: Any) -> set[str]:
    return {kind.__name__ for kind in type(step).__mro__}


def _is_repeatable(frame: Any) -> bool:
    def calls(step: Any) -> bool:
        return any(callable(operand) and not isinstance(operand, type) for operand in step.operands)

    return all(_kinds(step) & _REPEATABLE and not calls(step) for step in frame.expr.walk())


def _plain_type(meta: Any) -> np.dtype[Any]:
    """pandas' own types have gaps, which among numbers need floats."""
    if meta.ndim == 1 and not isinstance(meta.dtype, np.dtype):
        return np.dtype(object)
    return np.asarray(meta).dtype


def _bundle(columns: Sequence[Any], spare_rows: bool, *members: Any) -> tuple[Any, ...]:
    """With the rows of the first, and the `columns` that Dask lists: their order may differ."""
    return tuple(
        _in_rows(members[0].index, _in_columns(names, member), spare_rows)
        for names, member in zip(columns, members, strict=True)
    )


def _in_columns(columns: pd.Index | None, member: Any) -> Any:
    return member if columns is None or member.columns.equals(columns) else member[columns]


def _in_rows(index: pd.Index, member: Any, spare_rows: bool) -> Any:
    if member.index.equals(index):
        return member
    problem = "Tables from one Dask DataFrame have different rows"
    if not member.index.is_unique:
        raise ValueError(f"{problem}, and an index that repeats. Filter or sort the frame first")
    rows = member.index.get_indexer(index)
    spare = 0 if spare_rows else int((~member.index.isin(index)).sum())
    if lacking := int((rows < 0).sum()) + spare:
        raise ValueError(f"{problem}: in one partition, one lacks {lacking} samples of another")
    return member.iloc[rows]


def _values(run: _Run, position: int, length: int, columns: Any, dtype: np.dtype[Any]) -> Array:
    if run.length != length:
        raise ValueError(
            f"A partition of the Dask DataFrame had {length} rows, and has {run.length} now. Its "
            "source has changed"
        )
    frame = fetch(run.members)[position]
    return to_numpy(frame if columns is None else frame[columns], dtype)


def to_numpy(frame: Any, dtype: np.dtype[Any]) -> Array:
    if all(isinstance(kind, np.dtype) for kind in set(np.ravel(frame.dtypes))):
        return np.asarray(frame.to_numpy(dtype))
    return np.asarray(frame.to_numpy(dtype, na_value=np.nan))


def _labelled(values: Array, run: _Run, columns: pd.Index | None) -> Any:
    return _frame(values, fetch(run.members)[0].index, columns)


def _frame(values: Array, index: pd.Index, columns: pd.Index | None) -> Any:
    if columns is None:
        return with_text_names(pd.Series(values, index))
    return with_text_names(pd.DataFrame(values, index, columns))
