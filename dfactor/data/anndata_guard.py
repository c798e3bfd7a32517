"""Refuses to save a lazy AnnData over the file that its matrices are still to be read from.

AnnData empties the file first and reads the matrices afterwards, so they would be lost. It has no
hook for this, and a subclass would not survive ``adata[cells].copy()``: so its writers are wrapped.
"""

import os
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import anndata as ad

from dfactor.data.anndata_files import anndata_sources
from dfactor.store import Location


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
        adata = next((own for own in given if isinstance(own, ad.AnnData)), None)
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
