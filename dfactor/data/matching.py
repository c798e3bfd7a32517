"""Finds, by label, where each position of one axis is on another."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from dfactor.data.labels import Axis, Part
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
    found = []
    for part in wanted.parts:
        twin = _twin(part, wanted, given, where)
        own_dims = _pair_dims(part, twin, what, where)
        grid = np.arange(twin.size).reshape(twin.shape)
        grid = grid.transpose([twin.dims.index(dim) for dim in own_dims])
        picks = [
            _along(wanted.labels(dim), given.labels(own), size, own_size, f"{what} ({dim})", where)
            for dim, own, size, own_size in zip(
                part.dims, own_dims, part.shape, grid.shape, strict=True
            )
        ]
        found.append(starts[twin] + grid[np.ix_(*picks)].ravel())
    index = np.concatenate(found)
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
    found = given[used].get_indexer(wanted)
    if (found < 0).any():
        lost = wanted[found < 0]
        raise ValueError(f"{where} lacks {len(lost)} of the {what}: {some(lost)}")
    return np.asarray(np.flatnonzero(used)[found])
