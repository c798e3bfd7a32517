"""The inputs of a fit as the scheduler sees them: a few partitions, and what they share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any
from uuid import uuid4

from dask.task_spec import List, Task, TaskRef
from dask.typing import Key

from dfactor.engine.backends import Graph, active_backend, local_backend
from dfactor.engine.partition import Step, bind
from dfactor.engine.plan import cuts_chunks, is_lazy, make_plan, row_bytes
from dfactor.engine.recipes import BlockRecipe, Packed, is_data, is_future, make_recipes
from dfactor.engine.spill import hold


class BlockSource:
    def __init__(
        self, x: Any, aux: Mapping[str, Any], prepare: Sequence[Step], transposed: bool
    ) -> None:
        arrays = [x, *aux.values()]
        self.x, self.aux, self.arrays = x, aux, tuple(arrays)
        self.prepare, self.transposed = tuple(prepare), transposed
        # Data that is already in this process is not worth sending anywhere.
        self.lazy = is_lazy(x)
        self.in_memory = not any(map(is_lazy, arrays))
        backend = local_backend() if self.in_memory else active_backend()
        self.plan = make_plan(arrays, backend)
        if backend.processes > 1 and self.lazy and cuts_chunks(x, self.plan):
            # Otherwise every worker would be sent every chunk. A block then stays where it lands.
            heights = tuple(stop - start for start, stop in pairwise(self.plan.edges))
            arrays[0] = x.rechunk((heights, -1), method="p2p")
            self.plan = replace(self.plan, partitions=len(heights))
        self.recipes, self.shared = make_recipes(arrays, tuple(aux), self.plan.edges)
        fewer = self.plan.threads < backend.threads
        self.backend = replace(backend, threads=self.plan.threads) if fewer else backend
        self.cached: list[Any] | None = None
        self._held = {} if self.in_memory else self._hold_shared()

    @property
    def room(self) -> int:
        """The bytes that all processes together may keep between passes."""
        return self.plan.cache * self.backend.processes

    def reserve(self, totals: float) -> None:
        """A cache that is now too large is filled anew, unless its blocks are dear to read."""
        before, self.plan = self.plan.cache, self.plan.beside(totals, self.backend.memory)
        shrunk = self.plan.cache < before and self.room < self.x.shape[0] * row_bytes(self.x)
        if shrunk and self.lazy and not any(recipe.costly for recipe in self.recipes):
            self.release()

    def bound(self, recipes: Sequence[BlockRecipe]) -> Task:
        """A task, to be nested in another, that makes a partition of these recipes."""
        keys = list(dict.fromkeys(key for recipe in recipes for key in recipe.needs))
        return Task(None, bind, Packed(recipes), keys, List(*(self._held[key] for key in keys)))

    def partitions(self) -> tuple[list[Any], Graph]:
        """An argument for each partition's task, and the graph that those depend on."""
        if self.cached is not None:
            return self.cached, {}
        return [self.bound(group) for group in self.groups], dict(self.shared)

    def release(self) -> None:
        self.cached = None

    def close(self) -> None:
        self.release()
        self.backend.close()

    @cached_property
    def groups(self) -> list[list[BlockRecipe]]:
        """Runs of blocks of even length. Persisted blocks go with others of the same worker."""
        if len(self.recipes) == 1:
            return [self.recipes]
        persisted = [key for key in self._held if is_future(self.shared.get(key))]
        holders = self.backend.holders(persisted) if persisted else {}

        def worker(recipe: BlockRecipe) -> str:
            return min((holders[key] for key in recipe.needs if key in holders), default="")

        groups = []
        for _, members in groupby(sorted(self.recipes, key=worker), worker):
            run = list(members)
            count = max(round(self.plan.partitions * len(run) / len(self.recipes)), 1)
            groups += [
                run[len(run) * i // count : len(run) * (i + 1) // count] for i in range(count)
            ]
        return groups

    def _hold_shared(self) -> dict[Key, TaskRef]:
        """Route each shared result through a task that spills it, if they are too large."""
        keys = {key for recipe in self.recipes for key in recipe.needs}
        held, name = {}, f"dfactor-hold-{uuid4().hex}" if keys else ""
        for number, key in enumerate(keys):
            held[key] = TaskRef(key)
            task = self.shared.get(key)
            if not is_future(task) and not is_data(task):
                holder = (name, number)
                self.shared[holder] = Task(holder, hold, held[key], self.room / 2 / len(keys))
                held[key] = TaskRef(holder)
        return held
