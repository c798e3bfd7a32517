"""Any input as a Zarr store that passes read quickly."""

import os
from collections.abc import Hashable
from typing import Any

import xarray as xr

from dfactor.engine.plan import holds_sparse
from dfactor.io import opening
from dfactor.io.lazy_arrays import chunked_if_stored
from dfactor.io.opening import is_anndata
from dfactor.io.regroup import well_chunked
from dfactor.io.sources import sources_of
from dfactor.io.zarr_stores import with_zeros_restored
from dfactor.labels.axes import Dims, named_dims
from dfactor.store import Location, PathLike, check_target
from dfactor.store.writing import MARK, QUICK, staged, to_zarr

_MARKED = {MARK: {"kind": "data"}}


def convert(
    source: Any,
    target: PathLike,
    *,
    name: str | None = None,
    dim: Dims = None,
    overwrite: bool = False,
    **options: Any,
) -> None:
    """Stream a file into Zarr, in chunks of whole samples. The store is complete or absent.

    AnnData and 10x data become an AnnData store whose sparse matrices are CSR. All else becomes a
    store that xarray opens.

    Parameters
    ----------
    source : path, AnnData, DataArray or Dataset
        Anything that `dfactor.open` takes or gives.
    target : path
        On disk or in object storage.
    name : str, optional
        Convert only this variable or layer.
    dim : str or list of str, optional
        The sample dims, which are stored first: ``"column"`` for a table with genes as rows.
    overwrite : bool
        Replace `target`, if dfactor wrote it.
    **options
        `labels`, `separator`, `decimal` and `header`, as in `dfactor.open`.
    """
    inputs = [str(Location.of(source))] if isinstance(source, str | os.PathLike) else []
    check_target(target, "data", overwrite=overwrite, inputs=inputs)
    if isinstance(source, xr.DataArray | xr.Dataset):
        data = source if name is None else source[name]
    else:
        data = opening.open(source, name, **options)
    if is_anndata(data):
        _convert_anndata(data, dim, target, overwrite)
        return
    if isinstance(data, xr.DataArray):
        data = data.to_dataset(name="values" if data.name is None else data.name)
    first = named_dims(data, dim) if dim else ()
    variables = {key: _stored(variable, first) for key, variable in data.data_vars.items()}
    with staged(target, "data", overwrite=overwrite, inputs=sources_of(data)) as stage:
        encoding = {
            key: {"compressors": [QUICK]} for key, variable in variables.items() if variable.chunks
        }
        to_zarr(data.assign(variables).assign_attrs(_MARKED), stage, encoding)


def _convert_anndata(adata: Any, dim: Dims, target: PathLike, overwrite: bool) -> None:
    from dfactor.io.anndata_reading import anndata_sources
    from dfactor.io.anndata_writing import write_anndata

    if dim:
        raise ValueError("An AnnData always has its cells first, so dim= has no meaning here")
    with staged(target, "data", overwrite=overwrite, inputs=anndata_sources(adata)) as stage:
        write_anndata(adata, stage, _MARKED)


def _stored(array: xr.DataArray, first: tuple[Hashable, ...]) -> xr.Variable:
    variable = with_zeros_restored(array).variable
    variable = variable.transpose(*first, ..., missing_dims="ignore")
    if variable.dtype.kind not in "biufc" or not variable.ndim or not variable.size:
        return variable
    values = chunked_if_stored(variable).data
    if holds_sparse(values):
        raise ValueError(
            f"{array.name!r} is sparse, which xarray's stores cannot hold. Convert an AnnData"
        )
    return variable.copy(data=well_chunked(values))
