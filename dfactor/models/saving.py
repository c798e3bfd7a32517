"""A fitted estimator as a Dataset plus JSON, and back. Loading never runs stored code."""

from collections.abc import Hashable
from inspect import signature
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import dfactor.models
from dfactor.labels.axes import Axis, Part, label
from dfactor.models.base import Estimator
from dfactor.models.parameters import plain
from dfactor.models.preprocess import Preprocess
from dfactor.store import Location, PathLike, read_archive, write_archive

_KIND = "model"


def save(estimator: Estimator, path: PathLike, *, overwrite: bool) -> None:
    learned, declared = estimator.learned, estimator.declared()
    values = vars(learned.values)
    dataset = as_dataset(estimator, private=True)
    description = {
        "class": type(estimator).__name__,
        "parameters": {n: _parameter(n, v) for n, v in estimator.get_params(deep=False).items()},
        "values": {
            name: plain(value)
            for name, value in values.items()
            if name in declared and (value is None or not declared[name].dims)
        },
        "axes": {name: _describe_axis(axis, dataset) for name, axis in learned.axes.items()},
    }
    write_archive(dataset, _KIND, description, path, overwrite=overwrite, inputs=learned.sources)


def load(path: PathLike) -> Any:
    """Read a model that ``save`` wrote, from a path or URL.

    Raises
    ------
    ValueError
        If the store is not a model, is damaged, or was written by a newer dfactor.
    """
    dataset, description = read_archive(path, _KIND)
    classes = {method.class_name: method for method in dfactor.models.METHODS.values()}
    kind = classes[description["class"]].estimator() if description["class"] in classes else None
    if kind is None or not set(description["parameters"]) <= set(signature(kind).parameters):
        raise ValueError(
            f"{Location.of(path)} holds a {description['class']}, which this dfactor does not "
            "have in that form. Upgrade dfactor"
        )
    estimator = kind(**{**kind._when_not_stored, **description["parameters"]})
    if steps := description["parameters"].get("preprocess"):
        estimator.preprocess = Preprocess(**steps)
    axes = {name: _restore_axis(axis, dataset) for name, axis in description["axes"].items()}
    values = dict(description["values"])
    for name, fitted in estimator.declared().items():
        if fitted.dims and name not in values:
            values[name] = _flattened(dataset, name, [axes.get(dim) for dim in fitted.dims])
    return estimator._learn(axes, (), **values)


def as_dataset(estimator: Estimator, *, private: bool) -> xr.Dataset:
    learned, variables = estimator.learned, {}
    for name, fitted in estimator.declared().items():
        value = getattr(learned.values, name, None)
        if fitted.dims and value is not None and (private or name.endswith("_")):
            labelled = label(value, learned.axes_of(value, fitted.dims), "xarray")
            members = labelled.items() if isinstance(labelled, xr.Dataset) else [(None, labelled)]
            variables.update({_variable_name(name, part): array for part, array in members})
    for name, array in variables.items():
        if clashes := [dim for dim in array.dims if dim in variables]:
            raise ValueError(f"The dim {clashes[0]!r} has the name of a result. Rename it")
        variables[name] = array.drop_vars(list(variables), errors="ignore")
    return xr.Dataset(variables, attrs={"method": type(estimator).__name__})


def _variable_name(attribute: str, part: Hashable | None) -> str:
    name = attribute.rstrip("_")
    return name if part is None else f"{name}.{part}"


def _parameter(name: str, value: Any) -> Any:
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return None
    if isinstance(value, Preprocess):
        return {name: plain(setting) for name, setting in value.get_params().items()}
    if callable(value):
        raise ValueError(f"A model whose {name} is a function cannot be saved: it would be code")
    return np.asarray(value).tolist() if isinstance(value, np.ndarray | pd.Series) else plain(value)


def _describe_axis(axis: Axis, dataset: xr.Dataset) -> dict[str, Any]:
    coords = {} if axis.coords is None else axis.coords.coords
    indexes = {dim: axis.labels(dim) for dim in axis.dims}
    for dim, labels in indexes.items():
        if labels is not None and labels.inferred_type.startswith("mixed") and labels.nlevels == 1:
            raise ValueError(f"The labels of {dim!r} mix types, which Zarr cannot store")
    return {
        "container": axis.container,
        "parts": [
            {"dims": part.dims, "shape": part.shape, "name": part.name} for part in axis.parts
        ],
        "coords": None if axis.coords is None else [n for n in coords if n in dataset.coords],
        "stacked": {
            dim: list(dataset.indexes[dim].names)
            for dim, labels in indexes.items()
            if isinstance(labels, pd.MultiIndex)
        },
    }


def _restore_axis(described: dict[str, Any], dataset: xr.Dataset) -> Axis:
    parts = [Part(tuple(p["dims"]), tuple(p["shape"]), p["name"]) for p in described["parts"]]
    coords = None
    if described["coords"] is not None:
        others = [name for name in dataset.coords if name not in described["coords"]]
        coords = dataset.coords.to_dataset().drop_vars(others).drop_encoding()
        coords = coords.set_index(described["stacked"])
    return Axis(described["container"], tuple(parts), coords)


def _flattened(dataset: xr.Dataset, attribute: str, axes: list[Axis | None]) -> Any:
    """The inverse of `label`: one dimension for each axis."""
    several = next((i for i, a in enumerate(axes) if a and a.parts[0].name is not None), 0)
    split, pieces = axes[several], []
    for number, part in enumerate(split.parts if split else [None]):
        name = _variable_name(attribute, part.name if part else None)
        if name not in dataset:
            return None
        stored, shape = dataset[name].to_numpy(), []
        sizes = list(stored.shape)
        for i, axis in enumerate(axes):
            rank = len(axis.parts[number if i == several else 0].dims) if axis else 1
            shape.append(int(np.prod(sizes[:rank])))
            del sizes[:rank]
        pieces.append(stored.reshape(shape))
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, several)
