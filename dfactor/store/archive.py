"""A small Dataset with a JSON description, a format version and a checksum of every file."""

import json
import zlib
from collections.abc import Iterable
from typing import Any

import xarray as xr
import zarr

from dfactor.store.location import Location, PathLike
from dfactor.store.writing import (
    MARK,
    ROOT,
    checksums,
    consolidating,
    latest,
    seal,
    staged,
    to_zarr,
)

FORMAT = 1


def write_archive(
    dataset: xr.Dataset,
    kind: str,
    description: dict[str, Any],
    path: PathLike,
    *,
    overwrite: bool = False,
    inputs: Iterable[str] = (),
) -> None:
    with staged(path, kind, overwrite=overwrite, inputs=inputs) as stage:
        to_zarr(dataset, stage)
        seal(stage)
        files = checksums(stage, [name for name in stage.files() if name != ROOT])
        record = {"kind": kind, "format": FORMAT, "description": description, "files": files}
        # xarray reads every time in nanoseconds, whatever it was written from.
        if times := {n: c.dtype.str for n, c in dataset.coords.items() if c.dtype.kind in "mM"}:
            record["times"] = times
        record = json.loads(json.dumps(record))
        with consolidating():
            root = zarr.open_group(stage.store(read_only=False), mode="r+")
            root.attrs[MARK] = record | {"checksum": _checksum_of(record)}


def read_archive(path: PathLike, kind: str) -> tuple[xr.Dataset, dict[str, Any]]:
    with (place := Location.of(path)).private():
        return _read(latest(place), kind)


def _read(place: Location, kind: str) -> tuple[xr.Dataset, dict[str, Any]]:
    record = _read_record(place, kind)
    files = set(place.files())
    lost = [name for name in record["files"] if name not in files]
    if lost:
        raise ValueError(f"The {kind} at {place} is damaged: {lost[0]} is missing")
    for name, checksum in checksums(place, list(record["files"])).items():
        if checksum != record["files"][name]:
            raise ValueError(f"The {kind} at {place} is damaged: {name} has changed")
    # Format 2 has a codec that unpickles.
    with xr.open_zarr(place.store(), chunks=None, consolidated=False, zarr_format=3) as dataset:
        dataset.load()
    times = {name: dataset[name].astype(kind) for name, kind in record.get("times", {}).items()}
    return dataset.assign_coords(times), record["description"]


def _read_record(place: Location, kind: str) -> dict[str, Any]:
    if not place.exists():
        raise FileNotFoundError(f"There is no {kind} at {place}")
    other = f"{place} is not a dfactor {kind}, or was never finished"
    if not (place / ROOT).exists():
        raise ValueError(other)
    try:
        document = json.loads((place / ROOT).read())
        record = dict(document.get("attributes", {}).get(MARK, {}))
    except (ValueError, AttributeError, TypeError) as error:
        raise ValueError(f"The {kind} at {place} is damaged: {ROOT} cannot be read") from error
    if record.get("kind") != kind:
        raise ValueError(other)
    if isinstance(record.get("format"), int) and record["format"] > FORMAT:
        raise ValueError(
            f"The {kind} at {place} has format {record['format']}, from a newer dfactor; this one "
            f"reads up to format {FORMAT}. Upgrade dfactor"
        )
    if record.pop("checksum", None) != _checksum_of(record):
        raise ValueError(f"The {kind} at {place} is damaged: its description has changed")
    return record


def _checksum_of(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())
