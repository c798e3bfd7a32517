"""Opens a path or URL as one of the ecosystem's lazy containers."""

import sys
from collections.abc import Sequence
from typing import Any, assert_never

from dfactor.io.formats import detect, require_extra
from dfactor.io.sources import marked
from dfactor.io.zarr_reads import with_checked_variables
from dfactor.io.zarr_stores import open_zarr
from dfactor.store import Location

# The formats for which an option has a meaning. The other options are for text.
_OPTIONS = {"name": ["Zarr", "AnnData", "10x", "HDF5", "NetCDF"], "labels": ["text", "Parquet"]}


def open(
    path: Any,
    name: str | None = None,
    *,
    labels: str | Sequence[str] | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
) -> Any:
    """Open a file or a store, without taking its data into memory.

    Parameters
    ----------
    path : str, path or AnnData
        Zarr, AnnData (Zarr or h5ad), a 10x folder or h5 file, NetCDF, Parquet, ``.npy``, or
        delimited text; on disk or at any URL that fsspec knows. The content tells the format.
    name : str, optional
        The variable of a Dataset, the layer of an AnnData (or ``"raw"``), or the feature type of
        10x data.
    labels : str or list of str, optional
        For text and Parquet: columns that describe the rows, and are not data. Columns of text
        always do.
    separator, decimal, header : optional
        For text whose first rows do not settle them.

    Returns
    -------
    xarray.DataArray, xarray.Dataset or anndata.AnnData
        A Dataset only if the store holds several matrices and `name` picks none. A table, or an
        array without dimension names, gets the dims ``row`` and ``column``.
    """
    if is_anndata(path):
        return _layer(path, name)
    with (place := Location.of(path)).private():
        opened = _open(place, name, labels, separator, decimal, header)
    return marked(opened, (str(place),))


def _open(
    place: Location,
    name: str | None,
    labels: str | Sequence[str] | None,
    separator: str | None,
    decimal: str | None,
    header: bool | None,
) -> Any:
    kind = detect(place)
    labels = [labels] if isinstance(labels, str) else labels
    given = {"name": name, "labels": labels, "separator": separator}
    given |= {"decimal": decimal, "header": header}  # type: ignore[dict-item]
    for option, value in given.items():
        if value is not None and kind not in _OPTIONS.get(option, ["text"]):
            raise ValueError(f"{place} is {kind} data, for which {option}= has no meaning")
    # Each reader is imported here: some are slow to load, and some need an extra.
    if kind == "Zarr":
        return with_checked_variables(open_zarr(place, name))
    if kind in ("AnnData", "10x"):
        require_extra("omics", "anndata", place)
        from dfactor.io import anndata_reading, tenx

        anndata_reading.install()
        if kind == "10x":
            return tenx.open_10x(place, name)
        return _layer(anndata_reading.open_anndata(place), name)
    if kind == "text":
        from dfactor.io.text import open_table
        from dfactor.io.text_matrix import text_matrix

        table = open_table(place, separator=separator, decimal=decimal, header=header)
        return text_matrix(table, labels)
    if kind == "Parquet":
        from dfactor.io.parquet import open_parquet

        return open_parquet(place, labels)
    from dfactor.io import array_files

    if kind == "HDF5":
        require_extra("netcdf", "h5netcdf", place)
        return array_files.open_netcdf(place, name, "h5netcdf")
    if kind == "NetCDF":
        return array_files.open_netcdf(place, name, "scipy")
    if kind == "NumPy":
        return array_files.open_npy(place)
    assert_never(kind)


def _layer(adata: Any, name: str | None) -> Any:
    from dfactor.io.anndata_reading import layer_of

    return adata if name is None else layer_of(adata, name)


def is_anndata(data: Any) -> bool:
    module = sys.modules.get("anndata")  # An extra, and loaded if `data` is one.
    return module is not None and isinstance(data, module.AnnData)
