"""The verbs that solvers use: reduce, update, collect, take and map."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from itertools import pairwise
from typing import Any, TypeVar

import dask.array as da
import numpy as np
import numpy.typing as npt
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task, TaskRef
from dask.utils import format_bytes

from dfactor.engine.backends import Graph, local_backend
from dfactor.engine.block import Block
from dfactor.engine.partition import Partition, Pass, Step, merge, total_of
from dfactor.engine.passes import Passes, RowState, add_merges, add_tasks, send, task_name
from dfactor.engine.plan import PLANNED_SHARE, SOURCES, holds_sparse, is_remote, row_bytes
from dfactor.engine.run import Run
from dfactor.engine.source import BlockSource
from dfactor.ops.arrays import Array, Rows, float_type, join

T = TypeVar("T")

# A pass makes a state beside the last one, and the one before is kept to retry a step.
_STATES = 3
_DRIVER_COPIES = 3


class Blocks:
    """Row-aligned arrays, cut into blocks that passes run over.

    `x` is 2-D, dense or sparse, in memory or a Dask array; kernels get it as floats, and the
    auxiliary arrays unchanged. A kernel is a pure function of a `Block` and a small model.
    """

    def __init__(
        self,
        run: Run,
        x: Any,
        aux: Mapping[str, Any] | None = None,
        *,
        prepare: Sequence[Step] = (),
        width: int | None = None,
        transposed: bool = False,
    ) -> None:
        """`prepare` is applied to each block as it is read, and leaves it `width` columns."""
        self.run = run
        self.shape: tuple[int, int] = (x.shape[0], width or x.shape[1])
        self.dtype = float_type(x.dtype)
        self.sparse = holds_sparse(x)
        self.row_bytes = row_bytes(x) * self.shape[1] / x.shape[1]
        self.transposed = transposed
        self.aux_names = tuple(aux or ())
        self._source = BlockSource(x, aux or {}, prepare, transposed)
        self._passes = Passes(run, self._source)
        self._steps: tuple[Step, ...] = ()
        run.cleanup.callback(self._source.close)

    @property
    def memory(self) -> int:
        """The bytes that each process may hold."""
        return self._source.backend.memory

    @property
    def resident(self) -> bool:
        """Whether passes after the first find all the data in memory."""
        return not self._source.lazy or self.shape[0] * self.row_bytes <= self._source.room

    @property
    def remote(self) -> bool:
        """Whether a block that is not in memory comes from a remote store."""
        return is_remote(self._source.x)

    def fits(self, nbytes: float) -> bool:
        """Whether a process has room for tasks that each build a total of this size."""
        return self._footprint(nbytes) <= self.memory

    def require(self, nbytes: float, what: str, remedy: str) -> None:
        """Refuse to go on unless a total of this size fits. The cache makes way for it."""
        self.make_way(nbytes)
        if not self.fits(nbytes):
            raise MemoryError(
                f"{self.run.method} cannot start: {what} takes {format_bytes(int(nbytes))}, and "
                f"working copies of it {format_bytes(int(self._footprint(nbytes)))}, but the "
                f"memory limit is {format_bytes(self.memory)}. {remedy}, or raise "
                "'dfactor.memory-limit'"
            )

    def require_state(self, row_bytes: float) -> None:
        """Make room for a state of this size for each row. What does not fit waits on disk."""
        source = self._source
        held = min(self.shape[0] * row_bytes / source.backend.processes, source.plan.cache / 4)
        self.run.state = max(self.run.state, _STATES * held)
        source.reserve(self.run.footprint + self.run.state)

    def require_whole(self, nbytes: float, what: str, remedy: str) -> None:
        """Refuse to go on unless the driver has room for a result of this size."""
        self.run.state = max(self.run.state, nbytes)
        if nbytes > (memory := local_backend().memory):
            raise MemoryError(
                f"{self.run.method} cannot start: {what} takes {format_bytes(int(nbytes))}, but "
                f"the memory limit is {format_bytes(memory)}. {remedy}, or raise "
                "'dfactor.memory-limit'"
            )
        self._source.reserve(self.run.footprint + self.run.state)

    def make_way(self, nbytes: float) -> None:
        """Shrink the cache for totals of this size."""
        self.run.footprint = max(self.run.footprint, self._footprint(nbytes))
        self._source.reserve(self.run.footprint + self.run.state)

    def room_on_driver(self, wanted: float) -> float:
        """How many of these bytes the driver can be sent and work on. The cache makes way."""
        source, memory = self._source, min(self.memory, local_backend().memory)
        free = PLANNED_SHARE * memory - source.plan.working - self.run.footprint
        granted = wanted * (free > 0)
        while _DRIVER_COPIES * granted > max(free, 0):  # By steps, which other chunks rarely move.
            granted *= 0.75
        if source.backend.processes == 1:
            source.reserve(self.run.footprint + self.run.state + _DRIVER_COPIES * granted)
        return granted

    def announce(self, solver: str, passes: str) -> None:
        """Say, for a plan, which solver is about to run and how many passes it expects.

        A solver that calls another speaks first, and its word stands.
        """
        self.run.expected = self.run.expected or (solver, passes)

    def report(self, value: float, quantity: str = "loss") -> None:
        self.run.progress.report(quantity, value)

    def with_step(self, step: Step) -> "Blocks":
        """These blocks, sharing their cache, with `step` applied on every pass."""
        view = copy(self)
        view._steps = (*self._steps, step)
        return view

    def cached_step(self, step: Step, width: int) -> "Blocks":
        """Dense blocks of `width` columns, made by `step` once and cached in place of these."""
        source = self._source
        prepare = (*source.prepare, *self._steps, step)
        derived = Blocks(
            self.run, source.x, source.aux, prepare=prepare, width=width, transposed=self.transposed
        )
        derived.sparse, derived.row_bytes = False, width * self.dtype.itemsize
        derived._passes.verified = self._passes.verified
        source.release()
        return derived

    def reduce(self, name: str, kernel: Callable[..., T], *model: Any, last: bool = False) -> T:
        """One pass: the sum of ``kernel(block, *model)``. With `last`, nothing more is cached."""
        total: T = self._passes.reduce(name, self._pass(kernel, model), cache=not last)
        return total

    def update(
        self, name: str, kernel: Callable[..., tuple[Any, T]], state: RowState | None, *model: Any
    ) -> tuple[RowState, T]:
        """One pass of ``kernel(block, its state, *model) -> (new state, total)``.

        Each block's state is None at first. A state can be used again, to retry a step.
        """
        return self._passes.update(name, self._pass(kernel, model), state)

    def reduce_with_state(
        self, name: str, kernel: Callable[..., T], state: RowState, *model: Any
    ) -> T:
        """One pass: the sum of ``kernel(block, its state, *model)``, which leaves the state."""
        work = self._pass(_unchanged, (kernel, model))
        total: T = self._passes.update(name, work, state, passing=True)[1]
        return total

    def collect(
        self, name: str, kernel: Callable[..., Rows], *model: Any, last: bool = False
    ) -> Rows:
        """One pass: the rows that the kernel returns for each block, in order, on the driver."""
        return _in_order(self.reduce(name, _numbered, kernel, model, last=last))

    def take(self, index: Array) -> Rows:
        """One pass: the chosen rows of `x`, in the order of the data."""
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
        label, graph = task_name(self.run.method, name), dict(source.shared)
        # A task reads ahead only among its own blocks, whose results it holds until the last.
        edges, size = source.plan.edges, (width or 1) * np.dtype(dtype).itemsize
        step = min(source.plan.ahead, int(self.row_bytes // size)) or 1
        firsts = range(0, len(source.recipes), step)
        work = send(graph, label, self._pass(_numbered, (kernel, model)), len(firsts))
        tail = () if width is None else (width,)
        for number, first in enumerate(firsts):
            key: Any = (label, number, *(0 for _ in tail))
            graph[key] = Task(
                key, _mapped, work, source.bound(source.recipes[first : first + step])
            )
        heights = tuple(stop - start for start, stop in pairwise([*edges[:-1:step], edges[-1]]))
        return self._lazy(graph, label, (heights, *((size,) for size in tail)), dtype)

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
        label, (partitions, graph) = task_name(self.run.method, name), self._source.partitions()
        work = send(graph, label, self._pass(kernel, model), len(partitions))
        keys = add_tasks(graph, f"part-{label}", total_of, [(work, p) for p in partitions])
        top = map(TaskRef, add_merges(graph, label, keys))
        graph[label, 0, 0] = Task((label, 0, 0), finish, Task(None, merge, *top))
        return self._lazy(graph, label, ((shape[0],), (shape[1],)), dtype)

    def _lazy(self, graph: Graph, label: str, chunks: Any, dtype: npt.DTypeLike) -> da.Array:
        layer = MaterializedLayer(graph, annotations={SOURCES: self.run.inputs})
        layers = HighLevelGraph({label: layer}, {label: set()})
        return da.Array(layers, label, chunks, meta=np.empty((0,) * len(chunks), dtype))

    def _pass(self, kernel: Callable[..., Any], model: tuple[Any, ...]) -> Pass:
        prepare, ahead = self._source.prepare, self._source.plan.ahead
        return Pass(kernel, model, prepare, self._steps, self.transposed, self.memory, ahead)

    def _footprint(self, nbytes: float) -> float:
        """Each thread holds a running total and a new term; finished totals wait beside them."""
        return nbytes * (3 * self._source.backend.threads + 2)


def _unchanged(block: Block, state: Any, kernel: Callable[..., T], model: Any) -> tuple[None, T]:
    return None, kernel(block, state, *model)


def _numbered(block: Block, kernel: Callable[..., Rows], model: tuple[Any, ...]) -> list[Any]:
    return [(block.start, kernel(block, *model))]


def _in_order(numbered: list[tuple[int, Rows]]) -> Rows:
    return join([rows for _, rows in sorted(numbered, key=lambda pair: pair[0])])


def _mapped(work: Pass, partition: Partition) -> Rows:
    return _in_order(total_of(work, partition))


def _chosen(block: Block, index: Array) -> Rows:
    return block.x[np.flatnonzero(np.isin(block.index, index))]
