"""Splits the inputs' task graph into a private recipe for each block, and what blocks share.

A task follows its blocks' recipes one after another. So it holds one block at a time, and the
scheduler sees a few tasks however many chunks there are. What several blocks need (a mean taken
over all rows, a chunk that spans them) is left to the scheduler, which computes it once.
"""

import operator
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import dask.core
import numpy as np
from dask.sizeof import sizeof
from dask.task_spec import DataNode, GraphNode, List, Task, TaskRef
from dask.typing import Key
from dask.utils import key_split

from dfactor.engine.backends import Graph
from dfactor.engine.block import Block
from dfactor.engine.plan import is_lazy
from dfactor.engine.spill import fetch
from dfactor.ops.arrays import as_rows, join, row_range

_SMALL_BYTES = 2**20
# Tasks that are cheap and give the same answer twice, besides NumPy's and Python's operators.
_PLAIN = {
    *("array", "astype", "broadcast_to", "clip", "concatenate", "dfactor", "from", "getitem"),
    *("open_dataset", "rechunk", "reshape", "stack", "transpose", "where", "xarray"),
}


@dataclass(frozen=True)
class Recipe:
    start: int
    parts: tuple[Any, ...]
    """For each input array: its rows, or a task that makes them."""
    graph: Graph
    needs: tuple[Key, ...] = ()
    """Shared results that `graph` lacks until it is bound."""
    costly: bool = False
    """Whether following it twice may be slow, or give another answer."""

    def bind(self, shared: Mapping[Key, Any]) -> "Recipe":
        found = {key: Task(key, fetch, shared[key]) for key in self.needs}
        return replace(self, graph=self.graph | found, needs=()) if found else self

    def read(self, transposed: bool) -> Block:
        lazy = [part.key for part in self.parts if isinstance(part, TaskRef)]
        made = iter(dask.core.get(self.graph, lazy) if lazy else ())
        x, *others = (next(made) if isinstance(part, TaskRef) else part for part in self.parts)
        return Block(self.start, (as_rows(x), *others), transposed)


def make_recipes(arrays: Sequence[Any], edges: Sequence[int]) -> tuple[list[Recipe], Graph]:
    """A recipe for each block, and the graph of everything that they need."""
    graph: Graph = {}
    for array in filter(is_lazy, arrays):
        keys = set(dask.core.flatten(array.__dask_keys__()))
        graph.update(array.__dask_graph__().cull(keys))
    cutters = [_cutter(array, number, graph) for number, array in enumerate(arrays)]
    parts = [tuple(cut(start, stop) for cut in cutters) for start, stop in pairwise(edges)]
    if not graph:
        return [Recipe(start, own, {}) for start, own in zip(edges, parts, strict=False)], {}

    needs = {key: dask.core.get_dependencies(graph, key) - {key} for key in graph}
    tops = [[part.key for part in own if isinstance(part, TaskRef)] for own in parts]
    shared = _shared_keys(graph, needs, tops)
    recipes = []
    for start, own, top in zip(edges, parts, tops, strict=False):
        reached = _ancestors(top, needs, stop=shared.__contains__)
        private = {key: graph[key] for key in reached if key not in shared}
        costly = not all(_is_plain(key) for key, task in private.items() if not is_data(task))
        recipes.append(Recipe(start, own, private, tuple(reached & shared), costly))
    return recipes, {key: graph[key] for key in _ancestors(shared, needs) if key in graph}


def is_data(task: Any) -> bool:
    return isinstance(task, DataNode) or not (
        isinstance(task, GraphNode | TaskRef | tuple | list | str)
    )


def _cutter(array: Any, number: int, graph: Graph) -> Callable[[int, int], Any]:
    """A function from a range of rows to those rows, adding to `graph` the tasks it needs."""
    if not is_lazy(array):
        return lambda start, stop: row_range(array, start, stop)
    bounds = [0, *accumulate(array.chunks[0])]
    stripes = [list(dask.core.flatten([stripe])) for stripe in array.__dask_keys__()]

    def piece(chunk: Key, i: int, start: int, stop: int) -> TaskRef:
        if start <= bounds[i] and bounds[i + 1] <= stop:
            return TaskRef(chunk)
        key = (f"dfactor-cut-{number}", start, chunk)
        low, high = max(start - bounds[i], 0), stop - bounds[i]
        graph[key] = Task(key, _copy_rows, TaskRef(chunk), low, high)
        return TaskRef(key)

    def cut(start: int, stop: int) -> TaskRef:
        touched = range(bisect_right(bounds, start) - 1, bisect_left(bounds, stop))
        grid = [
            List(*(piece(chunk, i, start, stop) for chunk in stripes[i]))
            for i in touched
            if bounds[i + 1] > bounds[i]
        ]
        key = (f"dfactor-join-{number}", start)
        graph[key] = Task(key, _assemble, List(*grid), number == 0)
        return TaskRef(key)

    return cut


def _copy_rows(chunk: Any, start: int, stop: int) -> Any:
    """A copy, so that the rest of the chunk can be freed."""
    if isinstance(chunk, np.ndarray):
        return chunk[start:stop].copy()
    return as_rows(chunk)[start:stop]


def _assemble(grid: list[list[Any]], numeric: bool) -> Any:
    if numeric:
        grid = [[as_rows(chunk) for chunk in stripe] for stripe in grid]
    return join([join(stripe, axis=1) for stripe in grid])


def _shared_keys(graph: Graph, needs: Mapping[Key, Any], tops: list[list[Key]]) -> set[Key]:
    """The last keys, walking up from the blocks, that more than one block reaches."""
    users: dict[Key, set[int]] = {}
    for block, keys in enumerate(tops):
        for key in keys:
            users.setdefault(key, set()).add(block)
    futures = {key for found in needs.values() for key in found if key not in graph}
    shared = set(futures)
    order = dask.core.toposort(graph, {key: found - futures for key, found in needs.items()})
    for key in reversed(order):
        task, blocks = graph[key], users.get(key, ())
        if not blocks:
            continue
        if is_data(task):
            if len(blocks) > 1 and sizeof(task) > _SMALL_BYTES:
                shared.add(key)
        elif len(blocks) > 1 or _needs_the_scheduler(key, task):
            shared.add(key)
        else:
            for source in needs[key]:
                users.setdefault(source, set()).update(blocks)
    return shared


def is_future(task: Any) -> bool:
    return task is None or isinstance(task, TaskRef)


def _needs_the_scheduler(key: Key, task: Any) -> bool:
    return is_future(task) or any(word in key_split(key) for word in ("p2p", "shuffle"))


def _ancestors(
    keys: Iterable[Key], needs: Mapping[Key, Any], stop: Callable[[Key], bool] = lambda _: False
) -> set[Key]:
    found, frontier = set(keys), list(keys)
    while frontier:
        key = frontier.pop()
        if not stop(key):
            frontier += [source for source in needs.get(key, ()) if source not in found]
            found.update(needs.get(key, ()))
    return found


def _is_plain(key: Key) -> bool:
    name = key_split(key)
    word = name.split("-")[0]
    if word == "from":
        return name == "from-zarr"
    return word in _PLAIN or isinstance(getattr(np, word, 0), np.ufunc) or hasattr(operator, word)
