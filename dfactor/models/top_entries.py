"""A model's largest entries as tables: the features of a component, and the cells of a row."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from dfactor.labels.axes import COMPONENT, Axis
from dfactor.labels.matching import edges_of, label_table
from dfactor.ops.arrays import Array
from dfactor.records.estimates import PREDICTION
from dfactor.records.reading import as_table
from dfactor.records.table import codes
from dfactor.solvers.nmf.weighted.cells import predict_terms

_TILE_CELLS = 2**21
_TILE_COLUMNS = 2**16


def top_features(loadings: Array, features: Axis, n: int, distinctive: bool) -> pd.DataFrame:
    if not isinstance(n, int | np.integer) or n < 1:
        raise ValueError(f"n must be a count of 1 or more, not {n!r}")
    size = np.abs(loadings)
    if distinctive and len(size) > 1:
        second, first = np.sort(size, axis=0)[-2:]
        size = size - np.where(size == first, second, first)
    entries = []
    for component, (row, merit) in enumerate(zip(loadings, size, strict=True)):
        for start, stop in pairwise(edges_of(features)):
            loaded = start + np.flatnonzero(np.abs(row[start:stop]) > 0)
            best = loaded[np.argsort(-merit[loaded], kind="stable")[:n]]
            entries += [(component, rank, at) for rank, at in enumerate(best)]
    components, ranks, places = np.array(entries, np.intp).reshape(-1, 3).T
    table = label_table(features, places).assign(loading=loadings[components, places])
    return table.set_axis(pd.MultiIndex.from_arrays([components, ranks], names=[COMPONENT, "rank"]))


def top_cells(
    labels: Sequence[pd.Index], factors: Sequence[Array], n: int, rows: Any, exclude: Any
) -> pd.DataFrame:
    """For the ids `rows` (None is all), the best `n` cells that are not in the table `exclude`."""
    if not isinstance(n, int | np.integer) or n < 1:
        raise ValueError(f"n must be a whole number above 0, not {n!r}")
    wanted = np.arange(len(labels[0]))
    if rows is not None:
        wanted = pd.unique(codes(labels[0], pd.Series(rows if np.ndim(rows) else [rows])))
    sizes = [len(index) for index in labels[1:]]
    barred = np.zeros(0, np.int64)
    if exclude is not None:
        names = [label.name for label in labels]
        table = as_table(exclude, names, name="table to exclude", ids=names)
        barred = np.sort(table.map(_numbered, labels, wanted).reduce(np.concatenate))

    width = prod(sizes)
    height, tiles = _TILE_CELLS // min(width, _TILE_COLUMNS), []
    for start in range(0, len(wanted) or 1, height):
        first, last = np.searchsorted(barred, [start * width, (start + height) * width])
        w = factors[0][wanted[start : start + height]]
        tiles.append(_best(w, factors[1:], n, barred[first:last] - start * width))
    flat, y = (np.concatenate(column) for column in zip(*tiles, strict=True))
    i, rank = np.nonzero(y > -np.inf)
    ids = zip(labels[1:], np.unravel_index(flat[i, rank], sizes), strict=True)
    return pd.DataFrame(
        {labels[0].name: labels[0][wanted[i]], "rank": rank + 1}
        | {known.name: known[at] for known, at in ids}
        | {PREDICTION: y[i, rank]}
    )


def _best(w: Array, others: Sequence[Array], n: int, barred: Array) -> tuple[Array, Array]:
    """The flattened columns and the values, best first. A barred cell has the value -inf."""
    sizes = [len(factor) for factor in others]
    i, j = np.divmod(barred, prod(sizes))
    columns, values = [], []
    for start in range(0, prod(sizes), _TILE_COLUMNS):
        flat = np.arange(start, min(start + _TILE_COLUMNS, prod(sizes)))
        y = w @ predict_terms(others, np.unravel_index(flat, sizes)).T
        here = (start <= j) & (j <= flat[-1])
        y[i[here], j[here] - start] = -np.inf
        best = np.argpartition(y, max(len(flat) - n, 0), axis=1)[:, -n:]
        columns.append(best + start)
        values.append(np.take_along_axis(y, best, 1))
    flat, y = np.hstack(columns), np.hstack(values)
    order = np.lexsort((flat, -y))[:, :n]
    return np.take_along_axis(flat, order, 1), np.take_along_axis(y, order, 1)


def _numbered(frame: pd.DataFrame, labels: Sequence[pd.Index], wanted: Array) -> Array:
    """The number of each cell among those of the `wanted` rows. Other cells do not matter."""
    rows, *others = (codes(label, frame[label.name], strict=False) for label in labels)
    positions = np.array([pd.Index(wanted).get_indexer(rows), *others])
    shape = [max(len(wanted), 1), *map(len, labels[1:])]
    return np.asarray(
        np.ravel_multi_index(tuple(positions[:, (positions >= 0).all(axis=0)]), shape)
    )
