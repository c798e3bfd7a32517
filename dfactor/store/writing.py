"""Writes that are complete or absent, and that replace nothing unless asked."""

import ctypes
import json
import os
import sys
import tempfile
import time
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from math import prod
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import pandas as pd
import xarray as xr

from dfactor.store.location import Location, PathLike

MARK = "dfactor"
"""The root attribute by which our own stores are known."""
ROOT = "zarr.json"
QUICK: Any = {
    "name": "blosc",
    "configuration": {"cname": "lz4", "clevel": 5, "shuffle": "shuffle"},
}
"""For data that passes will read: it decodes two to four times as fast as Zarr's default."""
_WRITE_BYTES, _WRITE_CHUNKS = 2**25, 8
_WRITES_IN_FLIGHT = 0.2
_UNFINISHED = ".dfactor-unfinished"
# Attributes travel with the data into the user's own stores, and a file does not. It lies beside
# an array's chunks, where Zarr never lists what it finds.
_SEAL = "written-by-dfactor"
_KINDS = {"data": "converted data", "table": "a table", "forecasts": "a job's forecasts"}

_CURRENT_FOLDER, _SWAP = -100, 2


def write_dataset(
    dataset: xr.Dataset, path: PathLike, *, overwrite: bool = False, inputs: Iterable[str] = ()
) -> None:
    """Write a result, lazy or not. It never lands on or inside any of `inputs`."""
    with staged(path, "result", overwrite=overwrite, inputs=inputs) as stage:
        to_zarr(dataset.assign_attrs({MARK: {"kind": "result"}}), stage)


def check_target(
    path: PathLike, kind: str, *, overwrite: bool, inputs: Iterable[str] = ()
) -> Location:
    """Refuse a place where that kind of store may not be written, before any work is done."""
    target = Location.of(path)
    target.refuse_overlap(inputs)
    _refuse_replacing(target, kind, overwrite)
    target.require_writable()
    return target


def _refuse_replacing(target: Location, kind: str, overwrite: bool) -> None:
    if not target.exists():
        return
    names = target.files()
    if (not names and target.fs.isdir(target.path)) or (_UNFINISHED in names and ROOT not in names):
        return
    target.refuse_existing(overwrite, folders=True)
    existing = kind_of(target)
    if existing is None or not (any(n.endswith(f"/{_SEAL}") for n in names) or _is_whole(target)):
        raise FileExistsError(
            f"{target} was not written by dfactor, or has been written again since, so it is not "
            "replaced. Delete it yourself if you mean to"
        )
    if existing != kind:
        held, new = (_KINDS.get(name, f"a {name}") for name in (existing, kind))
        raise FileExistsError(f"{target} holds {held}, which {new} does not replace")


def _is_whole(place: Location) -> bool:
    """Whether it has just the files that its own record lists, as a model does."""
    listed = json.loads((place / ROOT).read())["attributes"][MARK].get("files", {})
    return {*listed, ROOT} == {*place.files()} and checksums(place, list(listed)) == listed


def checksums(place: Location, names: list[str]) -> dict[str, int]:
    return {name: zlib.crc32((place / name).read()) for name in names}


def seal(stage: Location) -> None:
    documents = [name for name in stage.files() if name.endswith(f"/{ROOT}")]
    if documents:  # The deepest node is an array.
        deepest = max(documents, key=lambda name: name.count("/"))
        (stage / deepest.replace(ROOT, _SEAL)).write(b"So overwrite=True may replace this store.\n")


@contextmanager
def staged(
    path: PathLike, kind: str, *, overwrite: bool, inputs: Iterable[str] = ()
) -> Iterator[Location]:
    """A hidden place to write in, which takes the target's name once the block succeeds."""
    target = check_target(path, kind, overwrite=overwrite, inputs=inputs)
    stage = target.staging()
    try:
        with target.writing():
            yield stage
            seal(stage)
        _refuse_replacing(target, kind, overwrite)  # Another writer may have come first.
    except BaseException:
        for pause in (0, _WRITES_IN_FLIGHT):  # Other chunks may be on their way still.
            time.sleep(pause)
            with suppress(OSError):  # The first error is the one to tell.
                stage.remove()
        raise
    try:
        _move(stage, target)
    except OSError as error:
        raise OSError(f"Cannot move the result to {target} ({error}). It is at {stage}") from error


@contextmanager
def consolidating() -> Iterator[None]:
    """Without Zarr's warning that consolidated metadata is not yet in its specification."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata")
        yield


def to_zarr(dataset: xr.Dataset, place: Location, encoding: Any = None) -> None:
    dataset, encoding = storable(dataset), dict(encoding or {})
    for name, array in dataset.data_vars.items() if not place.local else ():
        if array.chunks:  # Zarr has the chunks of one write in flight together.
            first, *rest = chunks = array.data.chunksize
            count = min(_WRITE_BYTES // max(prod(chunks) * array.dtype.itemsize, 1), _WRITE_CHUNKS)
            encoding[name] = {"chunks": chunks} | encoding.get(name, {})
            batched = array.data.rechunk((first * max(count, 1), *rest))
            dataset = dataset.assign({name: array.copy(data=batched)})
    with consolidating():
        dataset.to_zarr(place.store(read_only=False), mode="w", zarr_format=3, encoding=encoding)


def storable(dataset: xr.Dataset) -> xr.Dataset:
    """Without what Zarr cannot hold: a MultiIndex, uneven chunks, the input's own encoding."""
    stacked = [dim for dim in dataset.dims if isinstance(dataset.indexes.get(dim), pd.MultiIndex)]
    dataset = dataset.reset_index(stacked).drop_encoding()
    changed = {}
    for name, variable in dataset.variables.items():
        if isinstance(variable.dtype, pd.api.extensions.ExtensionDtype):
            variable = xr.Variable(variable.dims, variable.to_numpy(), variable.attrs)
        # Text of fixed width has no place in the Zarr specification.
        if variable.dtype.kind == "U" and variable.chunks:
            variable = variable.astype(np.dtypes.StringDType())
        elif variable.dtype.kind in "OU":
            variable = variable.compute()
            variable = variable if _holds_dates(variable) else _as_text(variable)
        if variable.chunks:
            sizes = variable.chunksizes.items()
            variable = variable.chunk({dim: max(*chunks, 1) for dim, chunks in sizes})
        if variable is not dataset.variables[name]:
            changed[name] = variable
    coords = {name: changed.pop(name) for name in list(changed) if name in dataset.coords}
    return dataset.assign_coords(coords).assign(changed)


def _as_text(variable: xr.Variable) -> xr.Variable:
    """A missing label becomes the empty string, not the word "nan"."""
    text = np.where(pd.isna(variable.values), "", variable.values.astype(str))
    return xr.Variable(variable.dims, text.astype(object), variable.attrs)


def _holds_dates(variable: xr.Variable) -> bool:
    return bool(variable.size) and hasattr(variable.values.flat[0], "calendar")


def kind_of(path: PathLike) -> str | None:
    """What dfactor wrote there, such as "model"; None if it wrote nothing."""
    root = Location.of(path) / ROOT
    try:
        kind = str(json.loads(root.read())["attributes"][MARK]["kind"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
    grouped = kind == "table" and (Location.of(path) / "comparisons/row" / ROOT).exists()
    return "release" if grouped else kind


def latest(place: Location) -> Location:
    """`place`; or, if a write was killed while it moved there, where that still lies whole."""
    if (place / ROOT).exists() or not (note := place.sibling("pending")).exists():
        return place
    stage = place.sibling(f"{note.read().decode():.8}.partial")
    return stage if (stage / ROOT).exists() else place


def _move(stage: Location, target: Location) -> None:
    if target.local and not target.exists():
        Path(stage.path).rename(target.path)
    elif not (target.local and exchange(stage.path, target.path)):
        # It takes several steps, between which only the stage is whole.
        note, earlier = target.sibling("pending"), latest(target)
        note.write(stage.path.split(".")[-2].encode())
        (_rename if target.local else _copy)(stage, target)
        note.remove()
        if earlier != target:
            earlier.remove()
    stage.remove()


def _rename(stage: Location, target: Location) -> None:
    old = target.sibling(f"{uuid4().hex[:8]}.old")
    if target.exists():
        Path(target.path).rename(old.path)
    try:
        Path(stage.path).rename(target.path)
    except OSError:
        if old.exists():
            Path(old.path).rename(target.path)
        raise
    old.remove()


def _copy(stage: Location, target: Location) -> None:
    """Object storage has no rename. Without its root document a store does not open, so that
    goes first and comes back last."""
    (target / _UNFINISHED).write(b"")  # So that a later write may clear what a killed one left.
    (target / ROOT).remove()
    target.remove_files(name for name in target.files() if name != _UNFINISHED)
    stage.copy_files([name for name in stage.files() if name != ROOT], target)
    stage.copy_files([ROOT], target)
    (target / _UNFINISHED).remove()


def exchange(one: str, other: str) -> bool:
    """False, with nothing changed, on a system or a file system that cannot, such as NFS."""
    if sys.platform not in ("linux", "darwin"):
        return False
    system, a, b = ctypes.CDLL(None), os.fsencode(one), os.fsencode(other)
    if hasattr(system, "renameat2"):
        return not system.renameat2(_CURRENT_FOLDER, a, _CURRENT_FOLDER, b, _SWAP)
    return hasattr(system, "renamex_np") and not system.renamex_np(a, b, _SWAP)


def can_exchange(folder: Path) -> bool:
    """Whether folders in this one can be swapped."""
    with tempfile.TemporaryDirectory(".partial", ".", folder) as probe:
        one, other = (tempfile.mkdtemp(dir=probe) for _ in range(2))
        return exchange(one, other)
