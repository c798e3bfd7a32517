"""Writes a new AnnData store a piece at a time."""

from collections.abc import Iterable
from typing import Any

import anndata as ad
import dask.array as da
import numpy as np
import scipy.sparse as sp
import zarr

from dfactor.data.anndata_files import MAPPINGS, lazy_if_stored, matrix_of, quietly
from dfactor.data.regroup import row_pieces, well_chunked
from dfactor.engine.plan import holds_sparse
from dfactor.ops.arrays import Array, Rows
from dfactor.store import Location
from dfactor.store.writing import QUICK

# Small beside a chunk of rows, since the stored chunks at both its ends are decoded twice.
_CHUNK_ENTRIES = 2**18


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
            name, shape=(0,), dtype=own, chunks=(_CHUNK_ENTRIES,), compressors=[QUICK]
        )
        for name, own in (("data", dtype), ("indices", index_type))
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
