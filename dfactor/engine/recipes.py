"""Splits the inputs' task graph into a private recipe for each block, and what blocks share.

A task follows its blocks' recipes one after another. So it holds one block at a time, and the
scheduler sees a few tasks however many chunks there are. What several blocks need (a mean taken
over all rows, a chunk that spans them) is left to the scheduler, which computes it once.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from operator import getitem
from typing import Any, NamedTuple
from uuid import uuid4

import cloudpickle
import dask.core
import numpy as np
from dask.sizeof import sizeof
from dask.task_spec import DataNode, GraphNode, Task, TaskRef
from dask.typing import Key

from dfactor.engine.backends import Graph
from dfactor.engine.block import Block
from dfactor.engine.plan import is_lazy, is_remote, sliced_source
from dfactor.engine.repeatable import is_repeatable
from dfactor.engine.spill import fetch
from dfactor.ops.arrays import Rows, as_rows, join, row_range, unmasked

DEALT = "records-deal"
"""How the names of the tasks begin that cut up our own shuffle."""

_SMALL_BYTES = 2**20


class Unique:
    """Dask names each graph by pickling and hashing all that is in it, several times over. Our
    keys are unique already, so the model and the recipes need no more than a name each."""

    def __dask_tokenize__(self) -> str:
        return str(vars(self).setdefault("_token", uuid4().hex))


@dataclass(frozen=True)
class Stripe:
    """Chunks that stand side by side, and the rows of them that are wanted, if not all."""

    keys: Sequence[Key]
    rows: tuple[int, int] | None


class Stored(NamedTuple):
    """Whole chunks of an array that is only read. Their tasks are made where they run."""

    source: Any
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    """The edges of the chunks."""
    remote: bool


@dataclass(frozen=True)
class BlockRecipe:
    start: int
    names: tuple[str, ...]
    """Of the auxiliary arrays."""
    parts: tuple[Any, ...]
    """For each input array: its rows, a list of the stripes that hold them, or their place."""
    graph: Graph
    needs: tuple[Key, ...] = ()
    """Keys that other blocks need too. Their values are in `shared`, once bound."""
    costly: bool = False
    """Whether following it twice may be slow, or give another answer."""
    remote: tuple[Key, ...] = ()
    """Its tasks that only read, if the input is in a remote store."""
    shared: Mapping[Key, Any] = field(default_factory=dict)

    def with_tasks(self) -> "BlockRecipe":
        """With a task for each chunk that is `Stored`."""
        if not isinstance(stored := self.parts[0], Stored):
            return self
        graph, stripes = dict(self.graph), []
        for rows in pairwise(stored.rows):
            keys = [("stored", rows[0], first) for first in stored.columns[:-1]]
            for key, columns in zip(keys, pairwise(stored.columns), strict=True):
                graph[key] = Task(key, getitem, stored.source, (slice(*rows), slice(*columns)))
            stripes.append(Stripe(keys, None))
        remote = (*self.remote, *(_chunk_keys([stripes]) if stored.remote else ()))
        return replace(self, parts=(stripes, *self.parts[1:]), graph=graph, remote=remote)

    def compute(self, key: Key) -> Any:
        """One of the `remote` tasks."""
        task = self.graph[key]
        data = {
            source: self.graph[source] for source in dask.core.get_dependencies(self.graph, key)
        }
        return dask.core.get(data | {key: task}, [key])[0]

    def read(self, transposed: bool) -> Block:
        chunks = dict(self.shared)
        if own_keys := [key for key in _chunk_keys(self.parts) if key in self.graph]:
            graph = self.graph | {key: Task(key, fetch, self.shared[key]) for key in self.needs}
            chunks.update(zip(own_keys, dask.core.get(graph, own_keys), strict=True))
        x, *others = self.parts
        aux = dict(zip(self.names, (_assemble(y, chunks, unmasked) for y in others), strict=True))
        return Block(self.start, _assemble(x, chunks, as_rows), aux, transposed)


class Packed(Unique):
    """A task's recipes. They cross the scheduler as bytes, which it need not look into."""

    def __init__(self, recipes: Sequence[BlockRecipe] | bytes) -> None:
        self._recipes = recipes

    def __reduce__(self) -> tuple[Any, ...]:
        if not isinstance(self._recipes, bytes):
            return Packed, (cloudpickle.dumps(self._recipes),)
        return Packed, (self._recipes,)

    def unpacked(self) -> Sequence[BlockRecipe]:
        return (
            cloudpickle.loads(self._recipes) if isinstance(self._recipes, bytes) else self._recipes
        )


def make_recipes(
    arrays: Sequence[Any], names: tuple[str, ...], edges: Sequence[int]
) -> tuple[list[BlockRecipe], Graph]:
    """A recipe for each block, and the graph of everything that they need."""
    graph: Graph = {}
    stored = _stored(arrays[0], edges)
    general = arrays[1:] if stored else arrays
    for array in filter(is_lazy, general):
        keys = set(dask.core.flatten(array.__dask_keys__()))
        graph.update(array.__dask_graph__().cull(keys))
    cuts = [_cut(array, edges) for array in general]
    parts = list(zip(*([stored, *cuts] if stored else cuts), strict=True))
    if not graph:
        return [
            BlockRecipe(start, names, part, {}) for start, part in zip(edges, parts, strict=False)
        ], {}

    needs = {key: dask.core.get_dependencies(graph, key) - {key} for key in graph}
    tops = [_chunk_keys(part) for part in parts]
    shared = _shared_keys(graph, needs, tops)
    recipes, verdicts = [], dict[Any, bool]()

    def repeatable(key: Key) -> bool:
        layer = key[0] if isinstance(key, tuple) else key  # A layer's tasks call the same things.
        if layer not in verdicts:
            verdicts[layer] = is_repeatable(graph[key])
        return verdicts[layer]

    def only_reads(key: Key) -> bool:
        is_first = all(source not in shared and is_data(graph[source]) for source in needs[key])
        return is_first and not is_data(graph[key]) and repeatable(key)

    remote = any(map(is_remote, arrays))
    for start, chunks, top in zip(edges, parts, tops, strict=False):
        reached = _ancestors(top, needs, stop=shared.__contains__)
        private = {key: graph[key] for key in reached if key not in shared}
        costly = not all(map(repeatable, private))
        reads = tuple(filter(only_reads, private)) if remote else ()
        needed = tuple(reached & shared)
        recipes.append(BlockRecipe(start, names, chunks, private, needed, costly, reads))
    return recipes, {key: graph[key] for key in _ancestors(shared, needs) if key in graph}


def is_data(task: Any) -> bool:
    return isinstance(task, DataNode) or not (
        isinstance(task, GraphNode | TaskRef | tuple | list | str)
    )


def is_future(task: Any) -> bool:
    return task is None or isinstance(task, TaskRef)


def _stored(x: Any, edges: Sequence[int]) -> list[Stored] | None:
    """Dask takes a tenth of a millisecond to make and order each task, which adds up."""
    source = sliced_source(x) if is_lazy(x) and x.ndim == 2 else None
    if source is None or not x.size:
        return None
    rows, columns = ((0, *accumulate(sizes)) for sizes in x.chunks)
    places, remote = {row: number for number, row in enumerate(rows)}, is_remote(x)
    if not all(edge in places for edge in edges):
        return None
    return [
        Stored(source, rows[places[a] : places[b] + 1], columns, remote) for a, b in pairwise(edges)
    ]


def _cut(array: Any, edges: Sequence[int]) -> list[Any]:
    if not is_lazy(array):
        return [row_range(array, start, stop) for start, stop in pairwise(edges)]
    bounds = [0, *accumulate(array.chunks[0])]
    keys = [list(dask.core.flatten([stripe])) for stripe in array.__dask_keys__()]

    def stripes(start: int, stop: int) -> Iterator[Stripe]:
        for i in range(bisect_right(bounds, start) - 1, bisect_left(bounds, stop)):
            first, last = bounds[i : i + 2]
            rows = max(start, first) - first, min(stop, last) - first
            if last > first:
                yield Stripe(keys[i], None if rows == (0, last - first) else rows)

    return [list(stripes(start, stop)) for start, stop in pairwise(edges)]


def _chunk_keys(parts: Sequence[Any]) -> list[Key]:
    stripes = (stripe for part in parts if isinstance(part, list) for stripe in part)
    return [key for stripe in stripes for key in stripe.keys]


def _assemble(part: Any, chunks: Mapping[Key, Any], convert: Callable[[Any], Rows]) -> Rows:
    def piece(key: Key, rows: tuple[int, int] | None) -> Rows:
        chunk = fetch(chunks[key])
        if rows is None:
            return convert(chunk)
        # A copy, so that the rest of the chunk can be freed.
        chunk = chunk if isinstance(chunk, np.ndarray) else convert(chunk)
        return convert(chunk[slice(*rows)].copy())

    if not isinstance(part, list):
        return convert(part)
    return join([join([piece(key, chunk.rows) for key in chunk.keys], axis=1) for chunk in part])


def _shared_keys(graph: Graph, needs: Mapping[Key, Any], tops: list[list[Key]]) -> set[Key]:
    """The last keys, walking up from the blocks, that more than one block reaches."""
    users: dict[Key, set[int]] = {}
    for block, keys in enumerate(tops):
        for key in keys:
            if len(blocks := users.setdefault(key, set())) < 2:  # Two say all that more would.
                blocks.add(block)
    futures = {key for needed in needs.values() for key in needed if key not in graph}
    shared = set(futures)
    order = dask.core.toposort(graph, {key: needed - futures for key, needed in needs.items()})
    for key in reversed(order):
        task, blocks = graph[key], users.get(key, set())
        if not blocks:
            continue
        if is_data(task):
            if len(blocks) > 1 and sizeof(task) > _SMALL_BYTES:
                shared.add(key)
        elif len(blocks) > 1 or is_future(task) or _ends_a_shuffle(key, needs[key]):
            shared.add(key)
        else:
            for source in needs[key]:
                users.setdefault(source, set()).update(blocks)
    return shared


def _ends_a_shuffle(key: Key, sources: Iterable[Key]) -> bool:
    """Such a task must run where the shuffled data is, which only the scheduler knows."""
    if isinstance(key, tuple) and str(key[0]).startswith(DEALT):
        return True
    return any(
        isinstance(source, str) and source.startswith("shuffle-barrier") for source in sources
    )


def _ancestors(
    keys: Iterable[Key], needs: Mapping[Key, Any], stop: Callable[[Key], bool] = lambda _: False
) -> set[Key]:
    reached, frontier = set(keys), list(keys)
    while frontier:
        key = frontier.pop()
        if not stop(key):
            frontier += [source for source in needs.get(key, ()) if source not in reached]
            reached.update(needs.get(key, ()))
    return reached
