"""A checkpoint: the total of each pass, so that a fit can be replayed up to where it stopped.

Solvers are deterministic, so handing one its recorded totals brings it to the same point without
reading the data. No solver needs to know. The data is recognised by a hash of every cell and its
place, which adds up to the same over any chunking.
"""

import json
import logging
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from dask.base import tokenize

from dfactor.engine.block import Block
from dfactor.engine.spill import fetch
from dfactor.ops.arrays import Array, Rows, is_sparse, tiles
from dfactor.ops.sampling import mix
from dfactor.store import Location, PathLike
from dfactor.store.values import from_bytes, to_bytes
from dfactor.version import VERSION

logger = logging.getLogger("dfactor")

_HEADER = "checkpoint.json"

_TILE_CELLS = 2**18


class Journal:
    def __init__(self, path: PathLike, method: str, settings: Any, inputs: Sequence[str]) -> None:
        self._place, self._number, self._replaying = Location.of(path), 0, True
        self._question = ""
        self._place.refuse_overlap(inputs)
        self._names = set(self._place.files()) if self._place.exists() else set()
        header = {"version": VERSION, "method": method}
        header |= {name: _setting(value) for name, value in (settings or {}).items()}
        if _HEADER in self._names:
            stored = self._read(_HEADER, json.loads)
            for name in (name for name in header if stored.get(name) != header[name]):
                self._refuse(f"with {name}={stored.get(name)}, not {header[name]}")
        elif any(not name.endswith(".partial") for name in self._names):
            raise FileExistsError(f"{self._place} exists, and is not a checkpoint")
        else:
            (self._place / _HEADER).write(json.dumps(header, indent=1).encode())

    def verify(self, identity: Any) -> None:
        """Record what the data is, or make sure that it still is."""
        name = self._next("data")
        if name not in self._names:
            self._stop_replaying()
            (self._place / name).write(to_bytes(identity))
        elif self._read(name, from_bytes) != identity:
            self._refuse("from other data")

    def replay(self, question: Any) -> tuple[Any] | None:
        """The total of the next pass, if it was recorded."""
        name, self._question = self._next("pass"), tokenize(question)
        if name in self._names:
            asked, total = self._read(name, from_bytes)
            if asked == self._question:
                return (total,)
            if self._replaying and self._number <= 2:
                self._refuse("with other weights, another start, or another memory limit")
            logger.warning("This machine rounds differently: redoing the fit from %s", name)
        self._stop_replaying()
        return None

    def record(self, total: Any) -> None:
        (self._place / self._name("pass")).write(to_bytes((self._question, total)))

    def record_states(self, states: dict[int, Any]) -> None:
        """Each block's state by its first row. It replaces the states of earlier passes."""
        folder = self._name("state").removesuffix(".npz")
        for start, state in states.items():
            (self._place / folder / f"{start}.npz").write(to_bytes(fetch(state)))
        (self._place / folder / "starts.npz").write(to_bytes(sorted(states)))
        for old in {name.partition("/")[0] for name in self._names if "/" in name} - {folder}:
            (self._place / old).remove()
        self._names = {f"{folder}/starts.npz"}

    def states(self, starts: Sequence[int]) -> Any:
        """For the pass just replayed: a function from a first row to that block's state, if the
        states were recorded, and for these same blocks."""
        folder = self._name("state").removesuffix(".npz")
        index = f"{folder}/starts.npz"
        if index in self._names and self._read(index, from_bytes) == sorted(starts):
            return lambda start: self._read(f"{folder}/{start}.npz", from_bytes)
        return None

    def _next(self, kind: str) -> str:
        self._number += 1
        return self._name(kind)

    def _name(self, kind: str) -> str:
        return f"{self._number:06}-{kind}.npz"

    def _stop_replaying(self) -> None:
        """Whatever was recorded beyond this point belongs to another course of the fit."""
        if self._replaying:
            self._replaying = False
            later = {n for n in self._names if n[:6].isdigit() and int(n[:6]) >= self._number}
            for name in sorted(later, reverse=True):
                (self._place / name).remove()
            self._names -= later

    def _read(self, name: str, parse: Any) -> Any:
        try:
            return parse((self._place / name).read())
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError) as error:
            raise ValueError(
                f"The checkpoint at {self._place} is damaged: {name} cannot be read. Delete that "
                "file to resume from before it"
            ) from error

    def _refuse(self, difference: str) -> None:
        raise ValueError(
            f"The checkpoint at {self._place} was made {difference}. Delete it, or choose another"
        )


def _setting(value: Any) -> str:
    plain = value is None or isinstance(value, bool | int | float | str)
    return repr(value) if plain else tokenize(value)


def fingerprint(block: Block) -> Array:
    """One number for each of the block's arrays. Sums wrap around at 2**64."""
    rows = mix(block.index) | np.uint64(1)
    return np.array([mix(_row_hashes(array)) @ rows for array in block.arrays], np.uint64)


def _row_hashes(x: Rows) -> Array:
    if is_sparse(x):
        running = np.cumsum(_bits(x.data) * (mix(x.indices) | np.uint64(1)))
        return np.asarray(np.diff(np.concatenate([np.zeros(1, np.uint64), running])[x.indptr]))
    columns = mix(np.arange(np.prod(x.shape[1:], dtype=int))) | np.uint64(1)
    parts = tiles(x.reshape(len(x), len(columns)), max(_TILE_CELLS // len(columns), 1))
    return np.concatenate([np.zeros(0, np.uint64), *(_bits(tile) @ columns for tile in parts)])


def _bits(values: Array) -> Array:
    flat = values.ravel()
    hashed: Array = pd.util.hash_array(flat.astype(object) if flat.dtype.kind in "SUT" else flat)
    return hashed.reshape(values.shape)
