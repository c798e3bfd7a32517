"""A table of records, as parts that are worked on one at a time, and the ids in its columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from dask.delayed import Delayed
from dask.task_spec import DataNode, Task, TaskRef
from dask.typing import Key

from dfactor.engine.backends import Backend, Graph, GraphJob, active_backend, local_backend
from dfactor.engine.passes import add_merges, add_tasks, task_name
from dfactor.labels.matching import some
from dfactor.ops.arrays import Array

T = TypeVar("T")

RECORDS = "records"
"""What the dashboard calls the work on tables."""

# Whole numbers that come back as the same text, which "007" and "+7" would not.
_INTEGER = r"0|-?[1-9][0-9]{0,17}"


@dataclass(frozen=True, eq=False)
class RecordTable:
    name: str
    """What errors call it."""
    columns: tuple[str, ...]
    """Those that were asked for and found."""
    parts: tuple[Any, ...]
    """Each is a DataFrame, or a task that makes one."""
    graph: Graph = field(default_factory=dict)
    """What the parts depend on."""
    lazy: bool = False
    text: bool = False
    """Whether its ids were read as text, so that "7" may stand for 7."""
    sources: tuple[str, ...] = ()

    @property
    def backend(self) -> Backend:
        return active_backend() if self.lazy else local_backend()

    def map(self, function: Callable[..., Any], *model: Any) -> "RecordTable":
        """Each part replaced by ``function(part, *model)``, once it is computed."""
        key = task_name(RECORDS, "model")
        parts = tuple(Task(None, _call, part, TaskRef(key)) for part in self.parts)
        return replace(
            self, parts=parts, graph=self.graph | {key: DataNode(key, (function, model))}
        )

    def __add__(self, other: "RecordTable") -> "RecordTable":
        """The parts of both."""
        return replace(
            self,
            parts=self.parts + other.parts,
            graph=self.graph | other.graph,
            lazy=self.lazy or other.lazy,
            sources=self.sources + other.sources,
        )

    def reduce(self, merge: Callable[[Sequence[Any]], T]) -> T:
        """One read: the parts, merged in a fixed tree by a function of a list of them."""
        graph, keys = self.tasks("read")
        keys = add_merges(graph, task_name(RECORDS, "read"), keys, partial(_listed, merge))
        return merge(self.backend.compute(GraphJob(graph, keys))[0])

    def tasks(self, title: str) -> tuple[Graph, list[Key]]:
        """A graph with a key for each part."""
        graph, arguments = dict(self.graph), [[part] for part in self.parts]
        return graph, add_tasks(graph, task_name(RECORDS, title), _same, arguments)

    def to_delayed(self) -> list[Delayed]:
        graph, keys = self.tasks("part")
        return [Delayed(key, graph) for key in keys]


def plain_column(column: Any) -> Any:
    """pandas has no type for NumPy's text of variable width, which Zarr reads."""
    return column.astype(object) if column.dtype.kind == "T" else column


def numbers(frame: pd.DataFrame, column: str) -> Array:
    """A column as finite floats of 0 or more."""
    values = pd.to_numeric(frame[column], errors="coerce").to_numpy(np.float64, na_value=np.nan)
    refuse(frame, ~np.isfinite(values), f"The column {column!r} must hold finite numbers")
    refuse(frame, values < 0, f"The column {column!r} has a negative value")
    return np.asarray(values)


def refuse(frame: pd.DataFrame, wrong: Array, cause: str) -> None:
    """Raise if any record is `wrong`, and quote the first."""
    if wrong.any():
        at = int(wrong.argmax())
        record = ", ".join(f"{name}={column.iloc[at]}" for name, column in frame.items())
        raise ValueError(f"{cause}; see the record {record}")


def _call(part: Any, work: tuple[Callable[..., Any], tuple[Any, ...]]) -> Any:
    function, model = work
    return function(part, *model)


def _same(part: Any) -> Any:
    return part


def count_ids(table: RecordTable, columns: Sequence[str]) -> list[pd.Series]:
    """One read: for each column, the number of records of each id, by sorted id."""
    counts = table.map(_counted, columns, table.name).reduce(_added)
    if table.text:
        counts = [count.set_axis(_parsed(count.index)) for count in counts]
    return [united([count], column) for count, column in zip(counts, columns, strict=True)]


def united(counts: Sequence[pd.Series], name: str) -> pd.Series:
    """Counts of the same kind of id, added up and sorted. If some are text, then all are."""
    counts = [count for count in counts if len(count)] or counts
    if any(count.index.inferred_type == "string" for count in counts):
        counts = [count.set_axis(count.index.astype(str)) for count in counts]
    total = _sum(counts).rename_axis(name)
    mixed = total.index.inferred_type.startswith("mixed")
    return total.sort_index(key=(lambda ids: ids.map(repr)) if mixed else None)


def codes(labels: pd.Index, ids: Any, *, strict: bool = True) -> Array:
    """The position of each id among `labels`. An unknown id is an error if `strict`, else -1."""
    inverse, distinct = _distinct(ids, keep_missing=True)
    # A new Index, because threads cannot share the hash table that pandas builds on first use.
    places = pd.Index(labels.array, dtype=labels.dtype).get_indexer(distinct)
    if (places < 0).any() and "string" in (labels.inferred_type, distinct.inferred_type):
        places = labels.astype(str).get_indexer(distinct.astype(str))
    if strict and (places < 0).any():
        raise ValueError(f"Unknown ids in the column {labels.name!r}: {some(distinct[places < 0])}")
    return np.asarray(places[inverse])


def _distinct(ids: Any, *, keep_missing: bool) -> tuple[Array, pd.Index]:
    inverse, distinct = pd.factorize(plain_column(ids), use_na_sentinel=not keep_missing)
    return inverse, pd.Index(np.asarray(distinct), tupleize_cols=False)


def _counted(frame: pd.DataFrame, columns: Sequence[str], name: str) -> list[pd.Series]:
    counts = []
    for column in columns:
        inverse, distinct = _distinct(frame[column], keep_missing=False)
        refuse(frame, inverse < 0, f"The {name} lacks an id in the column {column!r}")
        counts.append(pd.Series(np.bincount(inverse), distinct))
    return counts


def _added(parts: Sequence[list[pd.Series]]) -> list[pd.Series]:
    return [_sum(counts) for counts in zip(*parts, strict=True)]


def _sum(counts: Sequence[pd.Series]) -> pd.Series:
    joined = pd.concat([count for count in counts if len(count)] or counts[:1])
    inverse, distinct = _distinct(joined.index, keep_missing=False)
    return pd.Series(np.bincount(inverse, joined.to_numpy()).astype(np.int64), distinct)


def _parsed(ids: pd.Index) -> pd.Index:
    whole = ids.inferred_type == "string" and ids.str.fullmatch(_INTEGER).all()
    return ids.astype(np.int64) if whole else ids


def _listed(merge: Callable[[Sequence[Any]], T], *parts: Any) -> T:
    return merge(list(parts))
