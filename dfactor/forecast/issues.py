"""The Zarr store of a job's forecasts, which grows by one issue time a run.

New chunks lie beyond the shapes that the root document gives, so readers do not see them until
that one document is written again, last. Nothing is renamed, and no issue is ever rewritten.
"""

import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import zarr

from dfactor.forecast.flows import LOCATION, TIME
from dfactor.forecast.forecaster import BANDS
from dfactor.ops.arrays import Array
from dfactor.store import Location, kind_of
from dfactor.store.writing import MARK, ROOT, consolidating

ISSUE, LEAD = "issue_time", "lead"

_KIND = "forecasts"
_CHUNK = 2**14
_SECONDS = {"units": "seconds since 1970-01-01", "calendar": "proleptic_gregorian"}


@dataclass(frozen=True)
class Issues:
    place: Location
    guard: Callable[[], None]
    settings: dict[str, Any]
    """What every issue of one store must have in common."""

    def check(self) -> None:
        if kind_of(self.place) != _KIND:
            names = self.place.files() if self.place.exists() else []
            # A kill can leave the half-written first copy of the root document.
            if any(not name.endswith(".partial") for name in names):
                raise FileExistsError(f"{self.place} is not a store of forecasts. Choose another")
        elif self._committed() is not None:
            held = self._root()["attributes"]
            for name, value in self.settings.items():
                if held.get(name) != value:
                    raise ValueError(
                        f"The forecasts at {self.place} have {name}={held.get(name)!r}, not "
                        f"{value!r}. Give the job a new output.forecasts"
                    )

    def latest(self) -> pd.Timestamp | None:
        group: Any = self._committed()
        return None if group is None else pd.Timestamp(int(group[ISSUE][-1]), unit="s")

    def add(self, issue: pd.Timestamp, times: pd.Index, labels: pd.Index, bands: Any) -> None:
        """`bands` has a (lead, location) array for each of `BANDS`."""
        text = not pd.api.types.is_integer_dtype(labels)
        labels = labels.astype(str) if text else labels
        old: Any = self._committed()
        count, known = (old[ISSUE].shape[0], pd.Index(old[LOCATION][:])) if old else (0, labels[:0])
        if old and pd.api.types.is_integer_dtype(known) == text:
            raise ValueError(f"The locations are not labelled like those at {self.place}")
        every = known.append(labels[~labels.isin(known)])
        self.guard()
        with self.place.writing(), consolidating():
            warnings.filterwarnings("ignore", r"Object at .*\.partial")  # Left by a killed run.
            store = self.place.store(read_only=False)
            if old is None:
                self._create(store, len(times), text)
            group: Any = zarr.open_group(store, mode="r+", use_consolidated=False)
            for name in BANDS:
                values = np.full((len(times), len(every)), np.nan, np.float32)
                values[:, every.get_indexer(labels)] = bands[name]
                _put(group[name], count, values)
            _put(group[TIME], count, times.as_unit("s").asi8)
            _put(group[ISSUE], count, np.array(issue.as_unit("s").asm8.astype(np.int64)))
            if len(every) > len(known) or group[LOCATION].shape != (len(every),):
                group[LOCATION].resize((len(every),))
                group[LOCATION][:] = every.to_numpy(object if text else np.int64)
            self.guard()
            zarr.consolidate_metadata(store)

    def _create(self, store: Any, horizon: int, text: bool) -> None:
        # Not mode="w": a kill while that clears an earlier attempt could leave it unmarked.
        root = {"zarr_format": 3, "node_type": "group"}
        attributes = {MARK: {"kind": _KIND}, **self.settings}
        (self.place / ROOT).write(json.dumps(root | {"attributes": attributes}).encode())
        group = zarr.open_group(store, mode="r+", use_consolidated=False)
        sizes, chunks = {ISSUE: 0, LEAD: horizon, LOCATION: 0}, {LEAD: horizon, LOCATION: _CHUNK}

        def create(name: str, dims: list[str], dtype: Any, issues: int, **more: Any) -> Any:
            shape, chunk_shape = (
                [sizes[d] for d in dims],
                tuple(chunks.get(d, issues) for d in dims),
            )
            return group.create_array(
                name,
                shape=shape,
                chunks=chunk_shape,
                dtype=dtype,
                dimension_names=dims,
                overwrite=True,
                **more,
            )

        for name in BANDS:
            marked = {"coordinates": TIME}
            create(
                name, [ISSUE, LEAD, LOCATION], "float32", 1, fill_value=np.nan, attributes=marked
            )
        create(TIME, [ISSUE, LEAD], "int64", 1024, attributes=_SECONDS)
        create(ISSUE, [ISSUE], "int64", 1024, attributes=_SECONDS)
        create(LOCATION, [LOCATION], str if text else "int64", 1)
        create(LEAD, [LEAD], "int64", 1)[:] = np.arange(1, horizon + 1)

    def _root(self) -> Any:
        return json.loads((self.place / ROOT).read())

    def _committed(self) -> zarr.Group | None:
        """The store as readers see it; None before its first issue."""
        if not (self.place / ROOT).exists() or not self._root().get("consolidated_metadata"):
            return None
        return zarr.open_group(self.place.store(), mode="r", use_consolidated=True)


def _put(array: Any, row: int, values: Array) -> None:
    array.resize((row + 1, *values.shape))
    array[row] = values
