"""Finds, by label, where each position of one axis is on another, and selects from axes."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import pandas as pd

from dfactor.labels.axes import FEATURE, Axis, Part
from dfactor.ops.arrays import Array

_NAMED = 5


def positions(wanted: Axis, given: Axis, what: str, where: str) -> Array | None:
    """For each position of `wanted`, that of the same labels in `given`; None if they agree.

    A dim without labels on either side is matched by position. `what` and `where` word the
    errors, as in "features" and "X".
    """
    if "array" in (wanted.container, given.container):
        if wanted.size != given.size:
            raise ValueError(f"{where} has {given.size} {what}, but {wanted.size} are expected")
        return None
    if wanted.coords is given.coords and wanted.parts == given.parts:
        return None
    sizes = [part.size for part in given.parts]
    starts = dict(zip(given.parts, np.cumsum([0, *sizes]), strict=False))
    matched = []
    for part in wanted.parts:
        twin = _twin(part, wanted, given, where)
        own_dims = _pair_dims(part, twin, what, where)
        grid = np.arange(twin.size).reshape(twin.shape)
        grid = grid.transpose([twin.dims.index(dim) for dim in own_dims])
        picks = [
            _along(
                wanted.labels(dim), given.labels(own_dim), size, own_size, f"{what} ({dim})", where
            )
            for dim, own_dim, size, own_size in zip(
                part.dims, own_dims, part.shape, grid.shape, strict=True
            )
        ]
        matched.append(starts[twin] + grid[np.ix_(*picks)].ravel())
    index = np.concatenate(matched)
    return None if np.array_equal(index, np.arange(given.size)) else index


def refuse_new(given: Axis, known: Axis, what: str) -> None:
    """A later batch has all that is `known`. Anything more would be left out of the fit."""
    if (extra := given.size - known.size) > 0:
        names = f": {some(given.index.difference(known.index))}" if len(given.dims) == 1 else ""
        raise ValueError(
            f"This batch has {extra} {what} that the first one lacked{names}. Leave them out, or "
            "fit again with them"
        )


def some(labels: pd.Index) -> str:
    shown = ", ".join(repr(label) for label in labels[:_NAMED].tolist())
    return shown + (f" and {len(labels) - _NAMED} more" if len(labels) > _NAMED else "")


def _twin(part: Part, wanted: Axis, given: Axis, where: str) -> Part:
    if len(wanted.parts) == len(given.parts) == 1 and None in (part.name, given.parts[0].name):
        return given.parts[0]
    for twin in given.parts:
        if twin.name == part.name:
            return twin
    if part.name is None:
        raise ValueError(f"{where} has several variables, but one is expected. Select it")
    raise ValueError(f"{where} lacks the variable {part.name!r}")


def _pair_dims(part: Part, twin: Part, what: str, where: str) -> tuple[Hashable, ...]:
    if set(part.dims) == set(twin.dims):
        return part.dims
    if len(part.dims) == len(twin.dims) == 1:
        return twin.dims
    raise ValueError(f"{where} has its {what} along {twin.dims}, but {part.dims} is expected")


def _along(
    wanted: pd.Index | None, given: pd.Index | None, size: int, own_size: int, what: str, where: str
) -> Array:
    if wanted is None or given is None:
        if size != own_size:
            raise ValueError(f"{where} has {own_size} {what}, but {size} are expected")
        return np.arange(size)
    if {wanted.inferred_type, given.inferred_type} == {"string", "integer"}:
        wanted, given = wanted.astype(str), given.astype(str)  # As Parquet stores columns' names.
    if wanted.equals(given):
        return np.arange(size)
    used = given.isin(wanted)
    for labels in (given[used], wanted):
        if labels.has_duplicates:
            raise ValueError(
                f"The {what} of {where} cannot be matched by label, because these repeat: "
                f"{some(labels[labels.duplicated()].unique())}"
            )
    places = given[used].get_indexer(wanted)
    if (places < 0).any():
        lost = wanted[places < 0]
        raise ValueError(f"{where} lacks {len(lost)} of the {what}: {some(lost)}")
    return np.asarray(np.flatnonzero(used)[places])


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
        [
            np.any([other for p, other in pairs if p.dims == part.dims], axis=0)
            for part in axis.parts
        ]
    )


def subset(axis: Axis, mask: Array) -> Axis:
    """The positions in `mask`, which `shared_along_dims` leaves as it is."""
    parts, picks = [], {}
    for part, part_mask in zip(axis.parts, by_part(axis, mask), strict=True):
        if not part_mask.all():
            if any(set(part.dims) & set(p.dims) and len(p.dims) > 1 for p in axis.parts):
                raise ValueError(
                    f"Features cannot be chosen along {part.dims}, since they lie on a grid of "
                    "several dims. Stack those dims into one, or set n_top_features=None"
                )
            picks[part.dims[0]] = np.flatnonzero(part_mask)
            part = replace(part, shape=(int(part_mask.sum()),))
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
    for part, present in zip(wanted.parts, by_part(wanted, there), strict=True):
        twin = given.parts[0] if len(given.parts) == 1 else twins.get(part.name)
        if twin and len(twin.dims) == len(part.dims) == 1:
            ours, theirs = wanted.labels(part.dims[0]), given.labels(twin.dims[0])
            if ours is not None and theirs is not None:
                present[:] = ours.isin(theirs)
    there |= needed
    order = positions(subset(wanted, there), given, "features", "X")
    where_found = np.full(wanted.size, -1)
    where_found[there] = np.arange(given.size) if order is None else order
    return where_found
