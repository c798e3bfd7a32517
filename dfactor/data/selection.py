"""Axes with only some of their positions, under other names, or found in part on another."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import pandas as pd

from dfactor.data.labels import FEATURE, Axis
from dfactor.data.matching import positions
from dfactor.ops.arrays import Array


def edges_of(axis: Axis) -> Array:
    """Variable i is the positions from ``edges[i]`` to ``edges[i + 1]``."""
    return np.cumsum([0, *(part.size for part in axis.parts)])


def by_part(axis: Axis, values: Array) -> list[Array]:
    return np.split(values, edges_of(axis)[1:-1], axis=-1)


def label_table(axis: Axis, at: Array) -> pd.DataFrame:
    """The labels of these positions: a column for each dim, or a variable and its feature."""
    edges, tables = edges_of(axis), []
    for number, part in enumerate(axis.parts):
        rows = np.flatnonzero((edges[number] <= at) & (at < edges[number + 1]))
        columns: dict[Hashable, object] = {} if part.name is None else {"variable": part.name}
        places = np.unravel_index(at[rows] - edges[number], part.shape or (1,))
        for dim, place in zip(part.dims, places, strict=False):
            labels = axis.labels(dim)
            name = FEATURE if part.name is not None and len(part.dims) == 1 else dim
            columns[name] = place if labels is None else labels[place].to_numpy()
        tables.append(pd.DataFrame(columns, rows))
    return pd.concat(tables).sort_index()


def shared_along_dims(axis: Axis, mask: Array) -> Array:
    """`mask`, widened so that variables with the same dim keep the same labels of it."""
    pairs = list(zip(axis.parts, by_part(axis, mask), strict=True))
    return np.concatenate(
        [np.any([own for p, own in pairs if p.dims == part.dims], axis=0) for part in axis.parts]
    )


def subset(axis: Axis, mask: Array) -> Axis:
    """The positions in `mask`, which `shared_along_dims` leaves as it is."""
    parts, picks = [], {}
    for part, own in zip(axis.parts, by_part(axis, mask), strict=True):
        if not own.all():
            if any(set(part.dims) & set(p.dims) and len(p.dims) > 1 for p in axis.parts):
                raise ValueError(
                    f"Features cannot be chosen along {part.dims}, since they lie on a grid of "
                    "several dims. Stack those dims into one, or set n_top_features=None"
                )
            picks[part.dims[0]] = np.flatnonzero(own)
            part = replace(part, shape=(int(own.sum()),))
        parts.append(part)
    coords = axis.coords
    if coords is not None:
        # Without labels, nothing would say which positions these are.
        numbered = {dim: at for dim, at in picks.items() if dim not in coords.indexes}
        coords = coords.isel(picks, missing_dims="ignore").assign_coords(numbered)
    return Axis(axis.container, tuple(parts), coords)


def renamed(axis: Axis, add: str = "", remove: str = "") -> Axis:
    """With another prefix on each dim, and only the coordinates that are indexes."""

    def new(name: Hashable) -> str:
        return add + str(name).removeprefix(remove)

    parts = tuple(replace(part, dims=tuple(map(new, part.dims))) for part in axis.parts)
    coords = axis.coords
    if coords is not None:
        coords = coords.reset_coords(drop=True)
        coords = coords.rename({name: new(name) for name in (*coords.coords, *coords.dims)})
    return Axis(axis.container, parts, coords)


def locate(wanted: Axis, given: Axis, needed: Array) -> Array:
    """The place in `given` of each feature of `wanted`; -1 for one that is neither there nor
    `needed`."""
    there = np.ones(wanted.size, bool)
    twins = {part.name: part for part in given.parts}
    for part, own in zip(wanted.parts, by_part(wanted, there), strict=True):
        twin = given.parts[0] if len(given.parts) == 1 else twins.get(part.name)
        if twin and len(twin.dims) == len(part.dims) == 1:
            ours, theirs = wanted.labels(part.dims[0]), given.labels(twin.dims[0])
            if ours is not None and theirs is not None:
                own[:] = ours.isin(theirs)
    there |= needed
    order = positions(subset(wanted, there), given, "features", "X")
    found = np.full(wanted.size, -1)
    found[there] = np.arange(given.size) if order is None else order
    return found
