"""Opens a path or URL as one of the ecosystem's lazy containers."""

from typing import Any

from dfactor.data.zarr_stores import open_zarr
from dfactor.store import Location, PathLike


def open(path: PathLike, name: str | None = None) -> Any:
    """Open a store without reading its data.

    Parameters
    ----------
    path : str or path
        A Zarr array or group, on disk or at any URL that fsspec knows.
    name : str, optional
        The variable to take from a group.

    Returns
    -------
    xarray.DataArray or xarray.Dataset
        A Dataset only if the store holds several matrices and `name` picks none. An array
        without dimension names gets the dims ``row`` and ``column``.
    """
    place = Location.of(path)
    if place.is_zarr():
        return open_zarr(place, name)
    if not place.exists():
        raise FileNotFoundError(f"There is nothing at {place}")
    raise ValueError(f"{place} is not a Zarr store")
