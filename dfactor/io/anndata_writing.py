"""Writes AnnData: a new store a piece at a time, or more elements into one that exists.

Whenever an addition stops, the store has the old elements or the new.
"""

import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import anndata as ad
import dask.array as da
import numpy as np
import scipy.sparse as sp
import zarr

from dfactor.engine.plan import holds_sparse
from dfactor.io import hdf5
from dfactor.io.anndata_reading import MAPPINGS, lazy_if_stored, matrix_of, quietly
from dfactor.io.regroup import row_pieces, well_chunked
from dfactor.ops.arrays import Array, Rows
from dfactor.store import Location
from dfactor.store.writing import QUICK, can_exchange, exchange

# Small beside a chunk of rows, since the stored chunks at both its ends are decoded twice.
_CHUNK_ENTRIES = 2**18

Elements = dict[tuple[str, str], Any]
"""Values by their group and key, such as ``("obsm", "X_pca")``."""

_DOCUMENTS = ("zarr.json", ".zarray", ".zgroup", ".zattrs")


def write_anndata(adata: Any, place: Location, attributes: dict[str, Any]) -> None:
    """In Zarr format 3, with each sparse matrix as CSR."""
    store = place.store(read_only=False)
    with quietly():
        root = zarr.open_group(store, mode="w", zarr_format=3)
        root.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0", **attributes})
        for key, table in (("obs", adata.obs), ("var", adata.var)):
            _write_table(root, key, table)
        ad.io.write_elem(root, "uns", dict(adata.uns))
        if adata.isbacked or adata.X is not None:
            _write_matrix(root, "X", matrix_of(adata))
        for key in MAPPINGS:
            _write_mapping(root, key, getattr(adata, key))
        if adata.raw is not None:
            raw = root.create_group("raw", attributes=_encoding("raw", "0.1.0"))
            _write_matrix(raw, "X", adata.raw.X)
            _write_table(raw, "var", adata.raw.var)
            _write_mapping(raw, "varm", adata.raw.varm)
        zarr.consolidate_metadata(store)


def _write_table(parent: zarr.Group, key: str, table: Any) -> None:
    ad.io.write_elem(parent, key, table.to_memory() if hasattr(table, "to_memory") else table)


def _write_mapping(parent: zarr.Group, key: str, members: Any) -> None:
    group = parent.create_group(key, attributes=_encoding("dict", "0.1.0"))
    for name in members:
        if name is not None:  # From anndata 0.13, X is the layer None.
            _write_matrix(group, name, members[name])


def _write_matrix(parent: zarr.Group, key: str, values: Any) -> None:
    values = lazy_if_stored(values)
    if holds_sparse(values):
        pieces = row_pieces(values) if isinstance(values, da.Array) else [sp.csr_array(values)]
        _write_csr(parent, key, pieces, values.shape, values.dtype)
    elif isinstance(values, da.Array | np.ndarray) and values.size and values.dtype.kind in "biuf":
        lazy = well_chunked(values)
        layout = {"shape": lazy.shape, "dtype": lazy.dtype, "chunks": lazy.chunksize}
        layout["compressors"] = [QUICK]
        array = parent.create_array(key, attributes=_encoding("array", "0.2.0"), **layout)
        da.store(lazy, array, lock=False)  # type: ignore[arg-type]
    else:
        ad.io.write_elem(parent, key, values)


def _write_csr(
    parent: zarr.Group, key: str, pieces: Iterable[Rows], shape: tuple[int, int], dtype: Any
) -> None:
    attributes = _encoding("csr_matrix", "0.1.0") | {"shape": [int(size) for size in shape]}
    group = parent.create_group(key, attributes=attributes)
    index_type = np.int32 if shape[1] < 2**31 else np.int64
    data, indices = (
        group.create_array(
            name, shape=(0,), dtype=kind, chunks=(_CHUNK_ENTRIES,), compressors=[QUICK]
        )
        for name, kind in (("data", dtype), ("indices", index_type))
    )
    lengths: list[Array] = [np.zeros(1, np.int64)]
    for piece in pieces:
        stored = slice(piece.indptr[-1])
        data.append(piece.data[stored])
        indices.append(piece.indices[stored].astype(index_type, copy=False))
        lengths.append(np.diff(piece.indptr))
    indptr = np.concatenate(lengths).cumsum()
    group.create_array("indptr", data=indptr.astype(index_type if indptr[-1] < 2**31 else np.int64))


def _encoding(kind: str, version: str) -> dict[str, Any]:
    return {"encoding-type": kind, "encoding-version": version}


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
        if isinstance(value, da.Array):
            _write_dense(root[group], key, value)
        else:
            ad.io.write_elem(root[group], key, value)


def _write_dense(group: Any, key: str, value: Any, **options: Any) -> None:
    """In this process, a chunk at a time."""
    layout = {"shape": value.shape, "dtype": value.dtype}
    if isinstance(group, zarr.Group):
        chunks: Any = getattr(value, "chunksize", "auto")
        array = group.create_array(key, chunks=chunks, overwrite=True, **layout, **options)
    else:
        group.pop(key, None)
        array = group.create_dataset(key, **layout)
    array.attrs.update(_encoding("array", "0.2.0"))
    da.store(da.asarray(value), array, lock=False, scheduler="sync")  # type: ignore[arg-type]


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
    every_chunk = {"write_empty_chunks": True}  # Over any that a killed write left.
    _write_dense(group, path, value, chunk_key_encoding=keys, config=every_chunk)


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
