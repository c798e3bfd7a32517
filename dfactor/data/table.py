"""A table of records, as parts that are read, worked on and let go one at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from uuid import uuid4

import numpy as np
import pandas as pd
from dask.delayed import Delayed
from dask.task_spec import DataNode, Task, TaskRef
from dask.typing import Key

from dfactor.engine.backends import Backend, Graph, Job, local_backend
from dfactor.engine.cluster import active_backend
from dfactor.ops.arrays import Array

T = TypeVar("T")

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
        key = task_name("labels")
        parts = tuple(Task(None, _call, function, part, TaskRef(key)) for part in self.parts)
        return replace(self, parts=parts, graph=self.graph | {key: DataNode(key, model)})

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
            name, refs = task_name("merge"), [TaskRef(key) for key in keys]
            groups = [refs[i : i + _FAN_IN] for i in range(0, len(refs), _FAN_IN)]
            keys = [(name, number) for number in range(len(groups))]
            for key, group in zip(keys, groups, strict=True):
                graph[key] = Task(key, _merged, merge, *group)
        return merge(self.backend.compute(Job(graph, keys))[0])

    def tasks(self, title: str) -> tuple[Graph, list[Key]]:
        """A graph with a key for each part."""
        name = task_name(title)
        keys: list[Key] = [(name, number) for number in range(len(self.parts))]
        own = {key: Task(key, _same, part) for key, part in zip(keys, self.parts, strict=True)}
        return self.graph | own, keys

    def to_delayed(self) -> list[Delayed]:
        graph, keys = self.tasks("part")
        return [Delayed(key, graph) for key in keys]


def task_name(title: str) -> str:
    return f"records-{title}-{uuid4().hex}"


def numbers(frame: pd.DataFrame, column: str, *, negative: bool = False) -> Array:
    """A column as finite floats, which may be below zero only if `negative`."""
    values = pd.to_numeric(frame[column], errors="coerce").to_numpy(np.float64, na_value=np.nan)
    refuse(frame, ~np.isfinite(values), f"The column {column!r} must hold finite numbers")
    if not negative:
        refuse(frame, values < 0, f"The column {column!r} has a negative value")
    return np.asarray(values)


def refuse(frame: pd.DataFrame, wrong: Array, cause: str) -> None:
    """Raise if any record is `wrong`, and quote the first."""
    if wrong.any():
        at = int(wrong.argmax())
        record = ", ".join(f"{name}={own.iloc[at]}" for name, own in frame.items())
        raise ValueError(f"{cause}; see the record {record}")


def _call(function: Callable[..., Any], part: Any, model: tuple[Any, ...]) -> Any:
    return function(part, *model)


def _merged(merge: Callable[[Sequence[Any]], T], *parts: Any) -> T:
    return merge(parts)


def _same(part: Any) -> Any:
    return part
