"""Tells a file's format from its content."""

from importlib.util import find_spec
from itertools import islice
from pathlib import PurePosixPath
from typing import Literal, TypeAlias

import zarr

from dfactor.store import Location

Format: TypeAlias = Literal["Zarr", "AnnData", "HDF5", "NetCDF", "NumPy", "Parquet", "10x", "text"]

_MAGIC: dict[bytes, Format] = {
    b"\x89HDF": "HDF5",
    b"CDF\x01": "NetCDF",
    b"CDF\x02": "NetCDF",
    b"\x93NUM": "NumPy",
    b"PAR1": "Parquet",
}
_MATRIX_MARKET = ("matrix.mtx", "matrix.mtx.gz")
_LOOKS = 8
"""At the files of a folder, beside which a few others may lie."""


def detect(place: Location) -> Format:
    if place.is_zarr():
        encoding = zarr.open(place.store(), mode="r").attrs.get("encoding-type")
        return "AnnData" if encoding == "anndata" else "Zarr"
    if not place.exists():
        raise FileNotFoundError(f"There is nothing at {place}")
    if place.path.endswith(_MATRIX_MARKET):
        return "10x"
    if place.fs.isfile(place.path):
        kind = starts_as(place)
        return _format_of_hdf5(place) if kind == "HDF5" else kind
    if any(name.endswith(_MATRIX_MARKET) for name in place.fs.ls(place.path, detail=False)):
        return "10x"
    visible = (name for name in place.files() if not is_hidden(name))
    if any(starts_as(place / name) == "Parquet" for name in islice(visible, _LOOKS)):
        return "Parquet"
    raise ValueError(f"{place} is not a Zarr store, a 10x folder or a folder of Parquet files")


def starts_as(file: Location) -> Format:
    head = file.read(0, max(map(len, _MAGIC)))
    return next((kind for magic, kind in _MAGIC.items() if head.startswith(magic)), "text")


def is_hidden(name: str) -> bool:
    """Spark and Hive begin the names of their notes and unfinished work so, but not of keys."""
    return any(part[0] in "._" and "=" not in part for part in PurePosixPath(name).parts)


def _format_of_hdf5(place: Location) -> Format:
    require_extra("netcdf" if place.path.endswith(".nc") else "omics", "h5py", place)
    from dfactor.io import hdf5

    with hdf5.reading(place) as file:
        if file.attrs.get("encoding-type") == "anndata" or place.path.lower().endswith(".h5ad"):
            return "AnnData"
        return "10x" if any(f"{key}/barcodes" in file for key in file) else "HDF5"


def require_extra(extra: str, module: str, place: Location) -> None:
    if find_spec(module) is None:
        raise ImportError(f"Reading {place} needs {module}, which is in the extra {extra!r}")
