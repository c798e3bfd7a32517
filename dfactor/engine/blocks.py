"""The verbs that solvers use: reduce, update, collect, take and map."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import pairwise
from operator import getitem
from typing import Any, TypeVar
from uuid import uuid4

import dask.array as da
import numpy as np
import numpy.typing as npt
from dask.task_spec import DataNode, Task, TaskRef
from dask.typing import Key
from dask.utils import format_bytes

from dfactor.engine.backends import Graph, Job
from dfactor.engine.block import Block
from dfactor.engine.partition import Pass, Step, merge, stream, total_of
from dfactor.engine.plan import holds_sparse, row_bytes
from dfactor.engine.run import Run
from dfactor.engine.source import Source
from dfactor.ops.arrays import Array, Rows, float_type, join

T = TypeVar("T")

_FAN_IN = 8
# A lost worker replays a state's whole history, and the scheduler remembers all of it.
_HISTORY = 16


@dataclass(frozen=True)
class State:
    """What a kernel keeps for each block between passes. It stays with the workers."""

    handles: list[Any]
    age: int


class Blocks:
    """Row-aligned arrays, cut into blocks that passes run over.

    The first array is 2-D, dense or sparse, in memory or a Dask array; kernels get it as floats.
    The others ride along unchanged. A kernel is a pure function of a `Block` and a small model.
    """

    def __init__(
        self,
        run: Run,
        *arrays: Any,
        prepare: Sequence[Step] = (),
        width: int | None = None,
        transposed: bool = False,
    ) -> None:
        """`prepare` is applied to each block as it is read, and leaves it `width` columns."""
        self.run = run
        self.shape: tuple[int, int] = (arrays[0].shape[0], width or arrays[0].shape[1])
        self.dtype = float_type(arrays[0].dtype)
        self.sparse = holds_sparse(arrays[0])
        self.row_bytes = row_bytes(arrays[0])
        self.transposed = transposed
        self._source = Source(arrays, prepare, transposed)
        self._steps: tuple[Step, ...] = ()
        run.cleanup.callback(self._source.release)

    @property
    def memory(self) -> int:
        """The bytes that each process may hold."""
        return self._source.backend.memory

    @property
    def resident(self) -> bool:
        """Whether passes after the first find all the data in memory."""
        return not self._source.lazy or self.shape[0] * self.row_bytes <= self._source.room

    def fits(self, nbytes: float) -> bool:
        """Whether a process has room for tasks that each build a total of this size."""
        return self._footprint(nbytes) <= self.memory

    def require(self, nbytes: float, what: str, remedy: str) -> None:
        if not self.fits(nbytes):
            raise MemoryError(
                f"{self.run.method} cannot start: {what} takes {format_bytes(int(nbytes))}, and "
                f"working copies of it {format_bytes(int(self._footprint(nbytes)))}, but the "
                f"memory limit is {format_bytes(self.memory)}. {remedy}, or raise "
                "'dfactor.memory-limit'"
            )

    def report(self, value: float, quantity: str = "loss") -> None:
        self.run.progress.report(quantity, value)

    def through(self, step: Step) -> "Blocks":
        """These blocks, sharing their cache, with `step` applied on every pass."""
        view = copy(self)
        view._steps = (*self._steps, step)
        return view

    def derive(self, step: Step, width: int) -> "Blocks":
        """Dense blocks of `width` columns, made by `step` once and cached in place of these."""
        source = self._source
        prepare = (*source.prepare, *self._steps, step)
        derived = Blocks(
            self.run, *source.arrays, prepare=prepare, width=width, transposed=self.transposed
        )
        derived.sparse, derived.row_bytes = False, width * self.dtype.itemsize
        source.release()
        return derived

    def reduce(self, name: str, kernel: Callable[..., T], *model: Any, last: bool = False) -> T:
        """One pass: the sum of ``kernel(block, *model)``. With `last`, nothing more is cached."""
        total: T = self._run(name, kernel, model, None, stateful=False, cache=not last)[1]
        return total

    def update(
        self, name: str, kernel: Callable[..., tuple[Any, T]], state: State | None, *model: Any
    ) -> tuple[State, T]:
        """One pass of ``kernel(block, its state, *model) -> (new state, total)``.

        Each block's state is None at first. A state can be used again, to retry a step.
        """
        return self._run(name, kernel, model, state, stateful=True, cache=True)

    def collect(
        self, name: str, kernel: Callable[..., Rows], *model: Any, last: bool = False
    ) -> Rows:
        """One pass: the rows that the kernel returns for each block, in order, on the driver."""
        found = self.reduce(name, _numbered, kernel, model, last=last)
        return join([rows for _, rows in sorted(found, key=lambda pair: pair[0])])

    def take(self, index: Array) -> Rows:
        """One pass: the chosen rows of the first array, in the order of the data."""
        return self.collect("take", _chosen, index)

    def map(
        self,
        name: str,
        kernel: Callable[..., Array],
        *model: Any,
        width: int | None,
        dtype: npt.DTypeLike,
    ) -> Any:
        """A row of `width` values (or one value) for each row: lazy if the data is."""
        source = self._source
        if not source.lazy:
            return self.collect(name, kernel, *model, last=True)
        label, graph = self._label(name), dict(source.shared)
        work = _send(graph, label, self._pass(kernel, model))
        tail = () if width is None else (width,)
        for number, recipe in enumerate(source.recipes):
            key: Any = (label, number, *(0 for _ in tail))
            graph[key] = Task(key, total_of, work, source.bound([recipe]))
        heights = tuple(stop - start for start, stop in pairwise(source.plan.edges))
        return _lazy(graph, label, (heights, *((size,) for size in tail)), dtype)

    def reduce_lazily(
        self,
        name: str,
        kernel: Callable[..., T],
        *model: Any,
        finish: Callable[[T], Array],
        shape: tuple[int, int],
        dtype: npt.DTypeLike,
    ) -> Any:
        """The matrix ``finish(reduce(...))``: lazy if the data is."""
        if not self._source.lazy:
            return finish(self.reduce(name, kernel, *model, last=True))
        label, (partitions, graph) = self._label(name), self._source.partitions()
        work = _send(graph, label, self._pass(kernel, model))
        keys = _add_tasks(graph, f"part-{label}", total_of, [(work, p) for p in partitions])
        top = map(TaskRef, _add_merges(graph, label, keys))
        graph[label, 0, 0] = Task((label, 0, 0), finish, Task(None, merge, *top))
        return _lazy(graph, label, ((shape[0],), (shape[1],)), dtype)

    def _run(
        self,
        name: str,
        kernel: Callable[..., Any],
        model: tuple[Any, ...],
        state: State | None,
        *,
        stateful: bool,
        cache: bool,
    ) -> tuple[State, Any]:
        source, progress = self._source, self.run.progress
        label, (partitions, graph) = self._label(name), source.partitions()
        room, cache = source.room / len(source.recipes), cache and source.cached is None
        work = self._pass(kernel, model, room if cache else None, room / 2 if stateful else None)
        sent = _send(graph, label, work)
        if cache or stateful:
            handles = state.handles if state else [None] * len(partitions)
            arguments = [(sent, *own) for own in zip(partitions, handles, strict=True)]
            tasks = _add_tasks(graph, label, stream, arguments)
        else:
            tasks = _add_tasks(graph, label, total_of, [(sent, own) for own in partitions])

        def member(position: int, title: str) -> list[Key]:
            arguments = [(TaskRef(task), position) for task in tasks]
            return _add_tasks(graph, f"{title}-{label}", getitem, arguments)

        totals = _add_merges(graph, label, member(0, "total") if cache or stateful else tasks)
        blocks = member(1, "blocks") if cache else []
        states = member(2, "state") if stateful else []
        age = (state.age + 1) % _HISTORY if state else 1
        fetch, keep = (totals, blocks + states) if age else (totals + states, blocks)

        self.run.passes += 1
        progress.begin(self.run.passes, name, len(tasks))
        watch = tasks if progress.visible else ()
        fetched, kept = source.backend.compute(Job(graph, fetch, keep, watch, progress.tick))
        progress.end()
        if cache:
            source.cached = kept[: len(blocks)]
        handles = kept[len(blocks) :] + fetched[len(totals) :]
        return State(handles, age), merge(*fetched[: len(totals)])

    def _pass(self, kernel: Callable[..., Any], model: tuple[Any, ...], *room: Any) -> Pass:
        return Pass(kernel, model, self._source.prepare, self._steps, self.transposed, *room)

    def _label(self, name: str) -> str:
        """A task name; the dashboard shows it without the random end."""
        return f"{self.run.method.lower()}-{name.replace(' ', '-')}-{uuid4().hex}"

    def _footprint(self, nbytes: float) -> float:
        """Each thread holds a running total and a new term; finished totals wait beside them."""
        return nbytes * (3 * self._source.backend.threads + 2)


def _send(graph: Graph, label: str, work: Pass) -> TaskRef:
    """The model travels as a task: scattered data would die with its worker."""
    key = f"model-{label}"
    graph[key] = DataNode(key, work)
    return TaskRef(key)


def _add_tasks(
    graph: Graph, label: str, function: Callable[..., Any], arguments: Sequence[Sequence[Any]]
) -> list[Key]:
    keys: list[Key] = [(label, number) for number in range(len(arguments))]
    graph.update({key: Task(key, function, *own) for key, own in zip(keys, arguments, strict=True)})
    return keys


def _add_merges(graph: Graph, label: str, keys: list[Key]) -> list[Key]:
    """Merge in a fixed tree, until few enough totals are left for the driver."""
    while len(keys) > _FAN_IN:
        label, refs = f"merge-{label}", [TaskRef(key) for key in keys]
        groups = [refs[i : i + _FAN_IN] for i in range(0, len(refs), _FAN_IN)]
        keys = _add_tasks(graph, label, merge, groups)
    return keys


def _lazy(graph: Graph, label: str, chunks: Any, dtype: npt.DTypeLike) -> da.Array:
    return da.Array(graph, label, chunks, meta=np.empty((0,) * len(chunks), dtype))


def _numbered(block: Block, kernel: Callable[..., Rows], model: tuple[Any, ...]) -> list[Any]:
    return [(block.start, kernel(block, *model))]


def _chosen(block: Block, index: Array) -> Rows:
    return block.x[np.flatnonzero(np.isin(block.index, index))]
