"""The pieces of a pass's task graph."""

from collections.abc import Callable, Sequence
from typing import Any
from uuid import uuid4

from dask.task_spec import DataNode, Task, TaskRef
from dask.typing import Key

from dfactor.engine.backends import Graph
from dfactor.engine.partition import Pass, merge

_FAN_IN = 8
_COPIES = 16


def task_name(method: str, name: str) -> str:
    """The dashboard shows it without the random end."""
    return f"{method.lower()}-{name.replace(' ', '-')}-{uuid4().hex}"


def send(graph: Graph, label: str, work: Pass, tasks: int) -> Pass | TaskRef:
    """The model travels in the graph: scattered data would die with its worker.

    A few tasks each carry it. Many share one copy, which workers pass among themselves.
    """
    if tasks <= _COPIES:
        return work
    key = f"model-{label}"
    graph[key] = DataNode(key, work)
    return TaskRef(key)


def add_tasks(
    graph: Graph, label: str, function: Callable[..., Any], arguments: Sequence[Sequence[Any]]
) -> list[Key]:
    keys: list[Key] = [(label, number) for number in range(len(arguments))]
    graph.update({key: Task(key, function, *own) for key, own in zip(keys, arguments, strict=True)})
    return keys


def add_merges(graph: Graph, label: str, keys: list[Key]) -> list[Key]:
    """Merge in a fixed tree, until few enough totals are left for the driver."""
    while len(keys) > _FAN_IN:
        label, refs = f"merge-{label}", [TaskRef(key) for key in keys]
        groups = [refs[i : i + _FAN_IN] for i in range(0, len(refs), _FAN_IN)]
        keys = add_tasks(graph, label, merge, groups)
    return keys
