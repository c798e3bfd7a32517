"""A table of records, as parts that are read, worked on and let go one at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from dask.delayed import Delayed
from dask.task_spec import DataNode, List, Task, TaskRef
from dask.typing import Key

from dfactor.engine.backends import Backend, Graph, Job, local_backend
from dfactor.engine.cluster import active_backend
from dfactor.engine.graphs import add_tasks, task_name
from dfactor.ops.arrays import Array

T = TypeVar("T")

RECORDS = "records"
"""What the dashboard calls the work on tables."""

_FAN_IN = 8


@dataclass(frozen=True, eq=False)
class Table:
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

    def map(self, function: Callable[..., Any], *model: Any) -> "Table":
        """Each part replaced by ``function(part, *model)``, once it is computed."""
        key = task_name(RECORDS, "model")
        parts = tuple(Task(None, _call, part, TaskRef(key)) for part in self.parts)
        return replace(
            self, parts=parts, graph=self.graph | {key: DataNode(key, (function, model))}
        )

    def __add__(self, other: "Table") -> "Table":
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
        while len(keys) > _FAN_IN:
            groups = (keys[i : i + _FAN_IN] for i in range(0, len(keys), _FAN_IN))
            arguments = [[List(*map(TaskRef, group))] for group in groups]
            keys = add_tasks(graph, task_name(RECORDS, "merge"), merge, arguments)
        return merge(self.backend.compute(Job(graph, keys))[0])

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
        record = ", ".join(f"{name}={own.iloc[at]}" for name, own in frame.items())
        raise ValueError(f"{cause}; see the record {record}")


def _call(part: Any, work: tuple[Callable[..., Any], tuple[Any, ...]]) -> Any:
    function, model = work
    return function(part, *model)


def _same(part: Any) -> Any:
    return part
