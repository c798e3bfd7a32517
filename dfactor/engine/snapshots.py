"""A state, kept on two workers as plain data, so that the scheduler can forget how it was made."""

import asyncio
from collections.abc import Sequence
from typing import Any
from uuid import uuid4

import distributed


class Snapshot:
    def __init__(
        self, client: distributed.Client, parts: Sequence[distributed.Future[Any]]
    ) -> None:
        """Each part is copied where it lies, and on the next worker."""
        workers, name = sorted(client.nthreads()), f"dfactor-state-{uuid4().hex}"
        holders = client.who_has(list(parts))
        after = dict(zip(workers, workers[1:] + workers[:1], strict=True))
        slots, tasks = list[str](), []
        try:
            for part in parts:
                here = min(holders[part.key], default="")
                for place in (here, after.get(here)):
                    slots.append(slot := f"{name}-{len(slots)}")
                    where = {"workers": [place], "allow_other_workers": True} if place else {}
                    tasks.append(client.submit(_keep, part, slot, key=f"keep-{slot}", **where))
            client.gather(tasks)
            copies = client.sync(_claimed, client, slots)
        finally:
            for task, slot in zip(tasks, slots, strict=False):
                task.release()
                distributed.Variable(slot, client).delete()
        self._client, self._pairs = client, list(zip(copies[::2], copies[1::2], strict=True))
        self.parts = [pair[0] for pair in self._pairs]
        """The copies in use."""

    def mend(self) -> bool:
        """Use the other copy of each part that is lost. False if there is none."""
        held = self._held()
        left = [[copy for copy in pair if copy.key in held] for pair in self._pairs]
        self.parts = [pair[0] for pair in left] if all(left) else []
        return bool(self.parts)

    def is_damaged(self) -> bool:
        return not {part.key for part in self.parts} <= self._held()

    def release(self) -> None:
        self.parts = []
        for pair in self._pairs:
            for copy in pair:
                copy.release()

    def _held(self) -> set[Any]:
        return {key for keys in self._client.has_what().values() for key in keys}


def _keep(part: Any, slot: str) -> None:
    """Inside a task, scattered data stays on this worker. The variable hands it to the driver."""
    client = distributed.get_client()
    distributed.Variable(slot, client).set(client.scatter({slot: part})[slot])


async def _claimed(client: distributed.Client, slots: list[str]) -> list[distributed.Future[Any]]:
    variables = [distributed.Variable(slot, client) for slot in slots]
    return list(await asyncio.gather(*(variable.get() for variable in variables)))
