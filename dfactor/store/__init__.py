"""Versioned arrays and JSON in Zarr. No pickle, and no knowledge of any model."""

from dfactor.store.archive import read_archive, write_archive
from dfactor.store.location import Location, PathLike
from dfactor.store.writing import check_target, kind_of, storable, write_dataset

__all__ = [
    "Location",
    "PathLike",
    "check_target",
    "kind_of",
    "read_archive",
    "storable",
    "write_archive",
    "write_dataset",
]
