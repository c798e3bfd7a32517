"""A job's model between runs.

The whole model is saved when its coefficients change, about once a week; in between, only what
an update changes. Each goes under a new name, and one small pointer is written last, so the
state is always one run's or the next's.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import numpy as np
import xarray as xr

from dfactor.forecast.forecaster import FlowForecaster
from dfactor.models.saving import load
from dfactor.store import Location, read_archive, write_archive

_POINTER = "current.json"
_OURS = re.compile(r"\.?(current\.json|(model|rows)-[0-9a-f]{12}\.zarr)(\..*)?")
# All that `update` changes, unless it settles a week or adds a location.
_ARRAYS, _VALUES = ("recent", "patterns_"), ("notes", "last_time_", "descriptions_")


@dataclass(frozen=True)
class JobState:
    place: Location
    guard: Callable[[], None]
    """Raises unless this run may still write."""

    def check(self) -> None:
        if self.place.exists() and not self.place.fs.isdir(self.place.path):
            raise FileExistsError(f"{self.place} is a file, but a job's state is a folder")
        if foreign := [name for name in self._names() if not _OURS.fullmatch(name)]:
            raise FileExistsError(
                f"{self.place} holds {foreign[0]!r}, which is no part of a job's state. Give the "
                "state a folder of its own"
            )

    def load(self) -> FlowForecaster | None:
        if not (pointer := self._pointer()):
            return None
        model: FlowForecaster = load(self.place / pointer["model"])
        if "rows" in pointer:
            rows, values = read_archive(self.place / pointer["rows"], "rows")
            vars(model.learned.values).update(values, **{n: rows[n].to_numpy() for n in _ARRAYS})
        return model

    def save(self, model: FlowForecaster, before: Any) -> bool:
        """Store what differs from `before`, the values as they were loaded. False if nothing."""
        now, name = model.learned.values, f"{uuid4().hex[:12]}.zarr"
        if before is None or now.sums is not before.sums:
            pointer = {"model": f"model-{name}"}
            model.save(self.place / pointer["model"])
        elif _unchanged(now, before):
            return False
        else:
            pointer = self._pointer() | {"rows": f"rows-{name}"}
            arrays = {n: (model.declared()[n].dims, getattr(now, n)) for n in _ARRAYS}
            values = {n: getattr(now, n) for n in _VALUES}
            write_archive(xr.Dataset(arrays), "rows", values, self.place / pointer["rows"])
        self.guard()
        (self.place / _POINTER).write(json.dumps(pointer).encode())
        return True

    def sweep(self) -> None:
        """Remove what was replaced, and what killed runs left."""
        names = self._names() - {_POINTER, *self._pointer().values()}
        self.guard()
        for name in filter(_OURS.fullmatch, names):
            (self.place / name).remove()

    def _names(self) -> set[str]:
        """Hidden files that are not ours, such as a file manager's, do not count."""
        names = {name.partition("/")[0] for name in self.place.files()}
        return {name for name in names if not name.startswith(".") or _OURS.fullmatch(name)}

    def _pointer(self) -> dict[str, str]:
        file = self.place / _POINTER
        if not file.exists():
            return {}
        try:
            pointer = dict(json.loads(file.read()))
            if all(map(_OURS.fullmatch, [pointer["model"], *pointer.values()])):
                return pointer
        except (ValueError, TypeError, KeyError):
            pass
        raise ValueError(f"The state at {self.place} is damaged. Run the job with --refit")


def _unchanged(now: Any, before: Any) -> bool:
    same = (now.notes, now.last_time_) == (before.notes, before.last_time_)
    return same and np.array_equal(now.recent, before.recent, equal_nan=True)
