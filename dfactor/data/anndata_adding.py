"""Adds elements to a stored AnnData. Whenever this stops, that has the old ones or the new."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import anndata as ad
import numpy as np
import zarr

from dfactor.data import hdf5
from dfactor.data.anndata_files import quietly
from dfactor.store import Location
from dfactor.store.exchange import can_exchange, exchange

Elements = dict[tuple[str, str], Any]
"""Values by their group and key, such as ``("obsm", "X_pca")``."""

_DOCUMENTS = ("zarr.json", ".zarray", ".zgroup", ".zattrs")


def add_to_h5ad(place: Location, elements: Elements) -> None:
    names = [f"/{group}/{key}" for group, key in elements]
    with hdf5.changing(place, names) as file, quietly():
        _write(file, elements)


def add_to_zarr(place: Location, elements: Elements) -> None:
    stage = place.staging()
    try:
        with place.writing(), quietly():
            if not (place.local and _by_exchange(place, stage, elements)):
                stage.remove()
                _in_place(place, stage, elements)
    finally:
        stage.remove()


def _write(root: Any, elements: Elements) -> None:
    for (group, key), value in elements.items():
        if group not in root:
            ad.io.write_elem(root, group, {})
        ad.io.write_elem(root[group], key, value)


def _by_exchange(place: Location, stage: Location, elements: Elements) -> bool:
    """In a twin made of hard links, which then trades names with the store. No chunk is copied."""
    if not can_exchange(Path(place.path).parent):
        return False
    old = zarr.open_group(place.store(), mode="r").metadata
    try:
        shutil.copytree(place.path, stage.path, symlinks=True, copy_function=_link)
    except shutil.Error:
        return False
    store = stage.store(read_only=False)
    _write(zarr.open_group(store, mode="r+", use_consolidated=False), elements)
    if old.consolidated_metadata is not None:
        zarr.consolidate_metadata(store, zarr_format=old.zarr_format)
    return exchange(stage.path, place.path)


def _link(source: str, target: str) -> None:
    """Metadata may be written again, which must not show through a link."""
    if Path(source).name in (*_DOCUMENTS, ".zmetadata"):
        shutil.copy2(source, target)
    else:
        os.link(source, target)


def _in_place(place: Location, stage: Location, elements: Elements) -> None:
    """Readers go by the consolidated metadata, one document. So a matrix's new chunks go beside its
    old ones under other names, unseen until that document is replaced. Only what has no other name
    to go under, such as the small arrays of ``uns``, is hidden meanwhile."""
    store = place.store(read_only=False)
    version = (root := zarr.open_group(store, mode="r")).metadata.zarr_format
    was_consolidated = root.metadata.consolidated_metadata is not None
    root = root if was_consolidated else zarr.consolidate_metadata(store, zarr_format=version)
    new = zarr.open_group(stage.store(read_only=False), mode="a", zarr_format=version)
    hidden = []
    for (group, key), value in elements.items():
        old = root.get(path := f"{group}/{key}")
        if isinstance(old, zarr.Array) and old.ndim == np.ndim(value) == 2:
            _write_beside(new, path, value, old)
        else:
            _write(new, {(group, key): value})
            hidden.append(path)
    _hide(place, version, hidden)
    for path in hidden:
        (place / path).remove()
    paths = tuple(f"{group}/{key}/" for group, key in elements)
    absent = tuple(f"{group}/" for group, _ in elements if group not in root)
    names = [name for name in stage.files() if name.startswith(paths + absent)]
    stage.copy_files([name for name in names if not name.endswith(_DOCUMENTS)], place)
    stage.copy_files([name for name in names if name.endswith(_DOCUMENTS)], place)
    zarr.consolidate_metadata(store, zarr_format=version)
    for path in paths:
        place.remove_files({path + name for name in (place / path).files()} - set(names))
    if not was_consolidated:
        _hide(place, version, None)


def _write_beside(group: zarr.Group, path: str, value: Any, old: zarr.Array[Any]) -> None:
    separator = "." if "/" in old.metadata.encode_chunk_key((0, 0)) else "/"
    keys: Any = {
        "name": "default" if old.metadata.zarr_format == 3 else "v2",
        "separator": separator,
    }
    group.create_array(
        path,
        data=value,
        chunk_key_encoding=keys,
        attributes={"encoding-type": "array", "encoding-version": "0.2.0"},
        config={"write_empty_chunks": True},  # Over any that a killed write left.
    )


def _hide(place: Location, version: int, paths: list[str] | None) -> None:
    """Take these nodes out of the consolidated metadata; with None, take that away."""
    file = place / ("zarr.json" if version == 3 else ".zmetadata")
    document = json.loads(file.read())
    if paths is None and version == 2:
        file.remove()
        return
    if paths is None:
        del document["consolidated_metadata"]
    else:
        listed = document.get("consolidated_metadata", document)["metadata"]
        for name in [n for n in listed if any(f"{n}/".startswith(f"{p}/") for p in paths)]:
            del listed[name]
    file.write(json.dumps(document).encode())
