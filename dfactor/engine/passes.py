"""Runs each pass, or replays it from a checkpoint, and makes again whatever was lost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import getitem
from typing import Any, TypeAlias
from uuid import uuid4

from dask.task_spec import DataNode, Task, TaskRef
from dask.typing import Key

from dfactor.engine.backends import Graph, GraphJob, LostSnapshotError, RestartError
from dfactor.engine.checkpoint import fingerprint
from dfactor.engine.partition import Partition, Pass, merge, stream, total_of
from dfactor.engine.run import Run
from dfactor.engine.snapshots import Snapshot
from dfactor.engine.source import BlockSource
from dfactor.engine.spill import Spilled, fetch, hold
from dfactor.engine.threads import spread

# A lost worker replays a state's whole history, and the scheduler remembers all of it.
_HISTORY = 16
_RESTARTS = 3
_SMALL_MODEL = 2**16

PassResult: TypeAlias = tuple[Any, list[Any], list[Any]]
"""The total of a pass, and for each partition its cached blocks and its states."""

_FAN_IN = 8
_COPIES = 16


@dataclass(eq=False)
class RowState:
    """What a kernel keeps for each block between passes. It stays with the workers."""

    age: int
    """Passes since its history was last cut."""
    origin: "tuple[str, Pass | Spilled, RowState | None] | None"
    """How to make it again, unless the driver holds it."""
    handles: list[Any] | None = None
    generation: int = 0
    snapshot: Snapshot | None = None


class Passes:
    def __init__(self, run: Run, source: BlockSource) -> None:
        self._run, self._source = run, source
        self._generation = 0
        """How many times the cluster has lost all that it kept."""
        self.verified = False
        """Whether a checkpoint is known to be of this data."""

    def reduce(self, name: str, work: Pass, *, cache: bool) -> Any:
        return self._journalled(name, work, None, cache=cache)

    def update(
        self, name: str, work: Pass, earlier: RowState | None, *, passing: bool = False
    ) -> tuple[RowState, Any]:
        """A `passing` state is of no use to anyone, so its history is never cut."""
        work = replace(work, state=self._source.room / len(self._source.recipes) / 4)
        state = RowState(
            (earlier.age + 1) % _HISTORY if earlier and not passing else 1, (name, work, earlier)
        )
        return state, self._journalled(name, work, state, cache=True)

    def _journalled(self, name: str, work: Pass, state: RowState | None, *, cache: bool) -> Any:
        run, source, journal = self._run, self._source, self._run.journal
        run.before_pass(name, source)
        if journal is None:
            run.passes += 1
            return self._compute(name, work, state, cache=cache)
        if not self.verified:
            run.passes += 1
            # Of the data as given: what prepares it may have been rounded another way.
            hashing = Pass(fingerprint, (), (), (), source.transposed)
            hashes = self._compute("fingerprint", hashing, None, cache=not source.prepare)
            journal.verify([[list(map(int, a.shape)) for a in source.arrays], hashes.tolist()])
            self.verified = True

        run.passes += 1
        starts = [[recipe.start for recipe in group] for group in source.groups]
        if recorded := journal.replay((name, work.model, work.steps)):
            if state and not state.age and (read := journal.states(source.plan.edges[:-1])):
                state.handles = [
                    [hold(read(i), work.state or 0) for i in start] for start in starts
                ]
                state.origin = None
            return recorded[0]
        total = self._compute(name, work, state, cache=cache)
        journal.record(total)
        if state and state.handles and not state.age:
            pairs = zip(starts, state.handles, strict=True)
            journal.record_states({i: s for pair in pairs for i, s in zip(*pair, strict=True)})
        return total

    def _compute(self, name: str, work: Pass, state: RowState | None, *, cache: bool) -> Any:
        def attempt() -> Any:
            if state:
                self._restore_before(state)
            return self._once(name, work, state, cache=cache)

        for number in range(_RESTARTS):
            try:
                return attempt()
            except RestartError as error:
                self._generation += 1
                if not isinstance(error, LostSnapshotError):
                    self._source.close()
                elif number:  # The cache may have been filled by a pass that read it.
                    self._source.release()
        return attempt()

    def _restore_before(self, state: RowState) -> None:
        """Run again, oldest first, the passes whose states are gone or were only replayed."""
        lost = []
        earlier = state.origin[2] if state.origin else None
        while earlier and earlier.origin:
            if earlier.handles is not None and earlier.generation == self._generation:
                break
            if earlier.snapshot and earlier.snapshot.mend():
                earlier.handles, earlier.generation = earlier.snapshot.parts, self._generation
                break
            lost.append((earlier, *earlier.origin[:2]))
            earlier = earlier.origin[2]
        for earlier, name, work in reversed(lost):
            self._once(name, fetch(work), earlier, cache=True)

    def _once(self, name: str, work: Pass, state: RowState | None, *, cache: bool) -> Any:
        source, progress = self._source, self._run.progress
        cache = cache and source.cached is None
        if cache:
            work = replace(work, cache=source.room / len(source.recipes))
        earlier = state.origin[2] if state and state.origin else None
        progress.begin(self._run.passes, name, len(source.groups))
        handles = (earlier.handles if earlier else None) or [None] * len(source.groups)
        cut = bool(state and not state.age)
        to_driver = cut and self._run.journal is not None
        if source.in_memory:
            total, blocks, states = self._on_threads(work, handles)
        else:
            total, blocks, states = self._as_graph(name, work, handles, to_driver)
        progress.end()
        if cache:
            source.cached = blocks
        if state:
            state.snapshot = source.backend.snapshot(states) if cut and not to_driver else None
            state.handles = state.snapshot.parts if state.snapshot else states
            state.generation = self._generation
            state.origin = None if cut and not state.snapshot else state.origin
            # The one before may be wanted again, to retry a step. Older ones can be made again.
            older = earlier.origin[2] if earlier and earlier.origin else None
            if older and older.origin:
                older.handles = None
                _forget_before(older)
        return total

    def _on_threads(self, work: Pass, states: list[Any]) -> PassResult:
        source = self._source
        partitions = source.cached or [Partition(tuple(group)) for group in source.groups]

        def task(item: tuple[Partition, Any]) -> Any:
            outcome = stream(work, *item)
            self._run.progress.tick()
            return outcome

        outcomes = spread(task, list(zip(partitions, states, strict=True)), source.backend.threads)
        totals, blocks, states = map(list, zip(*outcomes, strict=True))
        return merge(*totals), blocks, states

    def _as_graph(self, name: str, work: Pass, handles: list[Any], to_driver: bool) -> PassResult:
        """`to_driver` says where the states go."""
        source, progress = self._source, self._run.progress
        label, (partitions, graph) = task_name(self._run.method, name), source.partitions()
        cache, state = work.cache is not None, work.state is not None
        # With no blocks yet to draw them apart, tasks would all go where a shared model is.
        sent = send(graph, label, work, len(partitions)) if source.cached else work
        if cache or state:
            arguments = [(sent, *pair) for pair in zip(partitions, handles, strict=True)]
            tasks = add_tasks(graph, label, stream, arguments)
        else:
            tasks = add_tasks(
                graph, label, total_of, [(sent, partition) for partition in partitions]
            )

        def member(position: int, title: str) -> list[Key]:
            arguments = [(TaskRef(task), position) for task in tasks]
            return add_tasks(graph, f"{title}-{label}", getitem, arguments)

        totals = add_merges(graph, label, member(0, "total") if cache or state else tasks)
        blocks = member(1, "blocks") if cache else []
        states = member(2, "state") if state else []
        fetch, keep = (totals + states, blocks) if to_driver else (totals, blocks + states)

        watch = tasks if progress.visible else ()
        fetched, kept = source.backend.compute(GraphJob(graph, fetch, keep, watch, progress.tick))
        states = kept[len(blocks) :] + fetched[len(totals) :]
        return merge(*fetched[: len(totals)]), kept[: len(blocks)], states


def _forget_before(state: RowState) -> None:
    """Passes before a snapshot are run again only if it is lost too, so their models go to disk."""
    earlier = state.origin[2] if state.snapshot and state.origin else None
    while earlier and earlier.origin:
        name, work, before = earlier.origin
        earlier.origin = name, hold(work, _SMALL_MODEL), before
        if earlier.snapshot:
            earlier.snapshot.release()
            earlier.snapshot = None
            return
        earlier = before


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
    graph.update(
        {key: Task(key, function, *given) for key, given in zip(keys, arguments, strict=True)}
    )
    return keys


def add_merges(
    graph: Graph, label: str, keys: list[Key], function: Callable[..., Any] = merge
) -> list[Key]:
    """Merge in a fixed tree, until few enough totals are left for the driver."""
    while len(keys) > _FAN_IN:
        label, refs = f"merge-{label}", [TaskRef(key) for key in keys]
        groups = [refs[i : i + _FAN_IN] for i in range(0, len(refs), _FAN_IN)]
        keys = add_tasks(graph, label, function, groups)
    return keys
