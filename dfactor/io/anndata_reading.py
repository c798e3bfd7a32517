"""AnnData in Zarr or h5ad, opened with its tables in memory and its matrices lazy.

Such an AnnData must not be saved over its own file: AnnData empties the file first and reads the
matrices afterwards. It has no hook for this, and a subclass would not survive
``adata[cells].copy()``, so its writers are wrapped.
"""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, wraps
from typing import Any

import anndata as ad
import dask.array as da
import h5py
import numpy as np
import zarr

from dfactor.io import hdf5
from dfactor.io.internals import viewed
from dfactor.io.lazy_arrays import from_reader, lazy_compressed, row_chunks
from dfactor.io.sources import sources_of
from dfactor.io.zarr_reads import checked, location_of, with_checked_reads
from dfactor.store import Location

MAPPINGS = ("layers", "obsm", "varm", "obsp", "varp")
"""The groups of an AnnData that hold matrices."""


def open_anndata(place: Location) -> Any:
    if place.is_zarr():
        return _read(zarr.open_group(place.store(), mode="r"), place)
    with hdf5.reading(place) as file:
        return _read(file, place)


def holds_elements(place: Location, slots: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Those of these groups and keys that are in the file now."""
    zarr_root = nullcontext(zarr.open_group(place.store(), mode="r")) if place.is_zarr() else None
    with zarr_root or hdf5.reading(place) as root:
        return [slot for slot in slots if "/".join(slot) in root]


def _read(root: Any, place: Location) -> Any:
    for needed in ("obs", "var"):
        if needed not in root:
            raise ValueError(f"{place} is an AnnData that was never finished: it has no {needed}")
    with quietly():
        parts = {key: ad.io.read_elem(root[key]) for key in ("obs", "var", "uns") if key in root}
        parts |= {key: _members(root[key], place) for key in MAPPINGS if key in root}
        if "X" in root and _is_matrix(root["X"]):
            parts["X"] = lazy_matrix(root["X"], place)
        if "raw/X" in root:
            parts["raw"] = {
                "X": lazy_matrix(root["raw/X"], place),
                "var": ad.io.read_elem(root["raw/var"]),
                "varm": _members(root["raw/varm"], place) if "raw/varm" in root else {},
            }
        return ad.AnnData(**parts)


def layer_of(adata: Any, name: str) -> Any:
    """An AnnData whose X is that layer of `adata`, or its ``raw``. Nothing is copied or read."""
    layers = [key for key in adata.layers if key is not None]
    if name in layers or (name.startswith("layers/") and name[7:] in layers):
        values, var = adata.layers[name if name in layers else name[7:]], adata.var
    elif name == "X":
        return adata
    elif name in ("raw", "raw/X") and adata.raw is not None:
        values, var = lazy_if_stored(adata.raw.X), adata.raw.var
    else:
        known = ["X", *layers, *["raw"] * (adata.raw is not None)]
        raise ValueError(f"The AnnData has no layer {name!r}; it has {known}")
    # scanpy's tutorials keep the logged values in raw.
    logged = {
        key: adata.uns[key] for key in ["log1p"] if key in adata.uns and name in ("raw", "raw/X")
    }
    with quietly():
        return ad.AnnData(lazy_if_stored(values), adata.obs.copy(), var.copy(), logged)


def matrix_of(adata: Any) -> Any:
    """X, with what is still on disk as a Dask array that any worker can read."""
    if adata.isbacked and adata.is_view:  # Whose X would be read whole.
        whole, rows, columns = viewed(adata)
        return matrix_of(whole)[rows][:, columns]
    if adata.X is None:
        layers = [key for key in adata.layers if key is not None]
        raise ValueError(f"The AnnData has no X. Choose one of its layers {layers} with name=")
    return lazy_if_stored(adata.X)


def anndata_sources(adata: Any) -> tuple[str, ...]:
    """The places that any of its matrices are still to be read from."""
    held = [element for key in MAPPINGS for element in getattr(adata, key).values()]
    if adata.isbacked:
        return str(Location.of(adata.filename)), *sources_of(*held)
    raw = [] if adata.raw is None else [adata.raw.X, *adata.raw.varm.values()]
    return sources_of(adata.X, *held, *raw)


def lazy_if_stored(values: Any) -> Any:
    node = values.group if isinstance(values, ad.abc.CSRDataset | ad.abc.CSCDataset) else values
    if isinstance(node, h5py.HLObject):
        node.file.flush()
        return lazy_matrix(node, Location.of(node.file.filename))
    if isinstance(node, zarr.Group | zarr.Array):
        return lazy_matrix(node, location_of(node) or Location.of("memory://"))
    return values


def lazy_matrix(node: Any, place: Location) -> Any:
    if isinstance(node, zarr.Array):
        return with_checked_reads(da.from_zarr(node))[0]
    if hasattr(node, "dtype"):
        stored = hdf5.StoredArray.of(node, place)
        chunks = row_chunks(node.shape, node.dtype.itemsize, node.chunks)
        return from_reader(
            stored.__getitem__, chunks, np.empty((0,) * node.ndim, stored.dtype), place
        )
    described = ad.io.sparse_dataset(node)
    data, indices = (
        checked(array) if isinstance(array, zarr.Array) else hdf5.StoredArray.of(array, place)
        for array in (node["data"], node["indices"])
    )
    by_column = described.format == "csc"
    shape = described.shape
    return lazy_compressed(data, indices, node["indptr"][...], shape, place, by_column=by_column)


@contextmanager
def quietly() -> Iterator[None]:
    """Without the warnings about files and formats that the caller did not choose."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=ad.OldFormatWarning)
        warnings.filterwarnings("ignore", "Consolidated metadata|.* names are not unique")
        warnings.filterwarnings("ignore", ".*(autosharding|shard.* inference|zarr v2 data)")
        warnings.filterwarnings("ignore", category=zarr.errors.UnstableSpecificationWarning)
        yield


def _members(group: Any, place: Location) -> dict[str, Any]:
    return {
        key: lazy_matrix(group[key], place)
        if _is_matrix(group[key])
        else ad.io.read_elem(group[key])
        for key in group
    }


def _is_matrix(node: Any) -> bool:
    if hasattr(node, "dtype"):
        return bool(node.ndim > 1 and node.dtype.kind in "biufc")
    return "indptr" in node and node.attrs.get("encoding-type") != "dataframe"


@cache
def install() -> None:
    """The methods of an AnnData look these up when they are called. A writer that was imported
    earlier cannot be replaced, so the function that its decorator calls is wrapped as well."""
    for name in ("write_h5ad", "write_zarr"):
        write = getattr(ad.io, name)
        for cell in write.__closure__ or ():
            if getattr(cell.cell_contents, "__name__", None) == name:
                cell.cell_contents = _guarded(cell.cell_contents)
        setattr(ad.io, name, _guarded(write))


def _guarded(write: Callable[..., None]) -> Callable[..., None]:
    @wraps(write)
    def guarded(*arguments: Any, **options: Any) -> None:
        given = [*arguments, *options.values()]
        adata = next((adata for adata in given if isinstance(adata, ad.AnnData)), None)
        target = next(iter(arguments), options.get("filepath", options.get("store")))
        target = getattr(target, "root", target) if not isinstance(target, os.PathLike) else target
        if adata is not None and not adata.isbacked and isinstance(target, str | os.PathLike):
            _refuse_own_file(adata, target)
        write(*arguments, **options)

    return guarded


def _refuse_own_file(adata: Any, target: str | os.PathLike[str]) -> None:
    sources = anndata_sources(adata)
    if not sources:
        return
    place = Location.of(target)
    if any(map(place.holds, sources)):
        raise FileExistsError(
            f"This AnnData still reads its matrices from {place}, so saving it there would destroy "
            "them. Save it under another name, or save adata.to_memory(). To add a model's "
            "results in place, use dfactor.write_back"
        )
