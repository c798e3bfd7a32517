"""Puts a model's results into an AnnData, under the names that scanpy looks for."""

from typing import Any

import numpy as np

from dfactor.inputs.annotated import CELL, axes_of
from dfactor.io import opening
from dfactor.io.formats import detect
from dfactor.io.lazy_arrays import spooled
from dfactor.io.opening import is_anndata
from dfactor.labels.axes import COMPONENT, FEATURE, Axis
from dfactor.labels.matching import locate
from dfactor.models import METHODS
from dfactor.models.base import Decomposition
from dfactor.models.parameters import plain
from dfactor.ops.arrays import Array
from dfactor.store import Location
from dfactor.store.locking import locked_in_turn

_LEASE_SECONDS = 300
_SCANPY_NAMES = {"explained_variance": "variance", "explained_variance_ratio": "variance_ratio"}


def write_back(
    model: Decomposition,
    target: Any,
    *,
    key: str | None = None,
    name: str | None = None,
    overwrite: bool = False,
) -> None:
    """Score the cells of an AnnData, and add the scores and the model's results to it.

    They become ``obsm["X_<key>"]``, ``varm["<key>_components"]`` (``varm["PCs"]`` for the key
    "pca") and ``uns[key]``. Genes that the model left out have loadings of zero. Whenever the
    call stops, a file holds the old results or the new. An h5ad is replaced by a copy to that end.

    Parameters
    ----------
    model : fitted estimator
        Any that has ``transform``.
    target : AnnData, or the path of an AnnData Zarr store or h5ad file
        An AnnData is changed in memory only, even if it was opened from a file.
    key : str, optional
        By default the method's name, such as "pca" or "nmf".
    name : str, optional
        The layer to score, or ``"raw"``; by default X.
    overwrite : bool
        Replace results of the same names.

    Examples
    --------
    >>> import anndata, dfactor
    >>> adata = anndata.AnnData(np.random.default_rng(0).poisson(2.0, (60, 30)))
    >>> write_back(dfactor.PCA(5).fit(adata), adata)
    >>> adata.obsm["X_pca"].shape, adata.varm["PCs"].shape, len(adata.uns["pca"]["variance"])
    ((60, 5), (30, 5), 5)
    """
    if not isinstance(model, Decomposition):
        raise ValueError(f"write_back needs a model that gives scores, not {type(model).__name__}")
    if CELL in model.learned.axes[FEATURE].dims:
        raise ValueError("write_back needs a model whose samples are cells, not genes")
    names = {method.class_name: kind for kind, method in METHODS.items()}
    key = names.get(type(model).__name__, type(model).__name__.lower()) if key is None else key
    if not key or key.startswith(".") or {"/", "\\"} & set(key) or key == "zarr.json":
        raise ValueError(f"key={key!r} must be a plain name, without a slash")
    place = None if is_anndata(target) else Location.of(target)
    if place and detect(place) != "AnnData":
        raise ValueError(f"{place} is not an AnnData. Make one of it with dfactor convert")
    if place:
        _require_writable(place)
    adata = opening.open(target)
    slots = [("obsm", f"X_{key}"), ("uns", key)]
    if _has_loadings(model):
        slots.append(("varm", "PCs" if key == "pca" else f"{key}_components"))
    _refuse_taken([slot for slot in slots if slot[1] in getattr(adata, slot[0])], overwrite)
    scored = opening.open(adata, name)
    scores = model.transform(scored)
    values = [spooled(scores.data) if place else np.asarray(scores), _summary(model)]
    if _has_loadings(model):
        values.append(_loadings(model, axes_of(scored)[1], axes_of(adata)[1]))
    elements = dict(zip(slots, values, strict=True))
    if place is None:
        for (group, element), value in elements.items():
            getattr(adata, group)[element] = value
        return
    from dfactor.io.anndata_reading import holds_elements
    from dfactor.io.anndata_writing import add_to_h5ad, add_to_zarr

    with locked_in_turn(place, _LEASE_SECONDS):  # Another writer may have come first.
        _refuse_taken(holds_elements(place, slots), overwrite)
        (add_to_zarr if place.is_zarr() else add_to_h5ad)(place, elements)


def _require_writable(place: Location) -> None:
    from dfactor.io.hdf5 import require_changeable, require_closed

    if place.is_zarr():
        place.require_writable()
        return
    require_changeable(place)
    with locked_in_turn(place, _LEASE_SECONDS):  # Another writer has it open during its turn.
        require_closed(place)


def _refuse_taken(slots: list[tuple[str, str]], overwrite: bool) -> None:
    if slots and not overwrite:
        taken = ", ".join(f"{group}[{key!r}]" for group, key in slots)
        raise FileExistsError(
            f"The AnnData already has {taken}. Choose another key=, or pass overwrite=True "
            "(--key or --overwrite in the shell)"
        )


def _has_loadings(model: Decomposition) -> bool:
    return any({*dims} == {COMPONENT, FEATURE} for dims, _ in _results(model).values())


def _results(model: Decomposition) -> dict[str, tuple[tuple[str, ...], Any]]:
    values = vars(model.learned.values)
    return {
        name[:-1]: (fitted.dims, values[name])
        for name, fitted in model.declared().items()
        if name.endswith("_") and values[name] is not None
    }


def _loadings(model: Decomposition, scored: Axis, genes: Axis) -> Array:
    """A row for each of `genes`. `scored` are those of the layer, which for ``raw`` are others."""
    recipe, kept_loadings = model.recipe, np.nan_to_num(model.loadings().T)
    features = model.learned.axes[FEATURE] if recipe is None else recipe.features
    places = locate(features, scored, np.zeros(features.size, bool))
    loadings = np.zeros(
        (scored.size + 1, kept_loadings.shape[1]), kept_loadings.dtype
    )  # Row -1 stays zero.
    loadings[places if recipe is None else places[recipe.kept]] = kept_loadings
    if scored.index.equals(genes.index):
        return loadings[:-1]
    return np.asarray(loadings[locate(genes, scored, np.zeros(genes.size, bool))])


def _summary(model: Decomposition) -> dict[str, Any]:
    """The parameters, and the results that are one value for the model or for each component."""
    given = {name: plain(value) for name, value in model.get_params().items()}
    params = {name: v for name, v in given.items() if isinstance(v, str | int | float)}
    if "center" in params:
        params["zero_center"] = params.pop("center")
    results = {
        _SCANPY_NAMES.get(name, name): np.array(value) if dims else value
        for name, (dims, value) in _results(model).items()
        if dims == (COMPONENT,) or np.isscalar(value)
    }
    return {"params": params | {"method": type(model).__name__}, **results}
