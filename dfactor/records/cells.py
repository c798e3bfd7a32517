"""Sums records, in any order, into a sparse matrix of row blocks.

Each part of the table is summed by cell and sorted, then dealt out to a few groups of blocks.
Those pieces wait, on disk if they are large, and a block merges its slice of each.
So every record is read once and moved at most once, and none reaches the driver.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from math import ceil, prod
from typing import Any, TypeAlias
from uuid import uuid4

import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse as sp
import xarray as xr
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import List, Task, TaskRef

from dfactor.engine.backends import GraphJob
from dfactor.engine.passes import add_tasks, task_name
from dfactor.engine.plan import ROW_BYTES
from dfactor.engine.recipes import DEALT
from dfactor.engine.spill import fetch, hold
from dfactor.labels.axes import Axis, Part
from dfactor.labels.matrix import Matrix
from dfactor.ops.arrays import Array, Rows, csr, join
from dfactor.records.reading import as_table, part_length
from dfactor.records.table import RECORDS, RecordTable, codes, count_ids, numbers

Entries: TypeAlias = tuple[Array, Array, Array]
"""The row number, the column number and the value of each record."""

_GROUPS_PER_PROCESS = 4
_PIECE_SHARE = 0.2
_MOST_ENTRIES = 2**21
_ENTRY_BYTES = 12


def as_cells(
    data: Any,
    ids: Sequence[str],
    value: str,
    weight: str | None = None,
    *,
    known: Sequence[pd.Index] | None = None,
    growth: float = 1,
) -> tuple[Matrix, Any]:
    """A long table as a sparse matrix of the first id by the others, lazy if the table is.

    Its stored cells, zeros too, are those that have records, and hold their mean. With a `weight`
    they hold the weighted sum, and the summed weights come second. It reads the ids once, here.

    Given the `known` labels of the other ids, records that have any other are left out.
    Chunks are `growth` times smaller, for a caller that makes that many records of each.
    """
    weights = [weight] if weight else []
    table = as_table(data, [*ids, value, *weights], ids=ids)
    counts = count_ids(table, ids[:1] if known else ids)
    if counts[0].empty:
        raise ValueError("The table has no records")
    labels = [*(count.index for count in counts), *(known or ())]

    def summed(*columns: str) -> Any:
        entries, width = table.map(_entries, labels, columns), prod(map(len, labels[1:]))
        return sum_records(entries, growth * counts[0].to_numpy(), width, mean=not weight)

    samples, features = axis_of(labels[:1]), axis_of(labels[1:])
    matrix = Matrix(summed(value, *weights), samples, features, sources=table.sources)
    return matrix, summed(weight) if weight else None


def axis_of(labels: Sequence[pd.Index]) -> Axis:
    """Every combination of these ids, in C order."""
    part = Part(tuple(label.name for label in labels), tuple(map(len, labels)))
    coords = xr.Coordinates({label.name: label for label in labels})
    return Axis("xarray", (part,), coords.to_dataset())


def flat_codes(labels: Sequence[pd.Index], ids: Sequence[Any]) -> Array:
    """The position of each record along ``axis_of(labels)``, given its ids for each."""
    flat = codes(labels[0], ids[0])
    for known, mode_ids in zip(labels[1:], ids[1:], strict=True):
        flat = flat * len(known) + codes(known, mode_ids)
    return flat


def sum_records(entries: RecordTable, load: Array, width: int, *, mean: bool = False) -> Any:
    """A CSR array, or a Dask array of CSR chunks if the table is lazy.

    Each part of `entries` is an `Entries`. `load` has the rough number of them in each row, by
    which the rows are cut into blocks.
    """
    if len(load) * width >= 2**63:
        raise ValueError(f"{len(load)} x {width} cells are too many to number. Use fewer ids")
    backend = entries.backend
    edges = _even_edges(load, backend.threads * backend.processes)
    spans = list(pairwise(edges))
    graph, parts = entries.map(_sorted, len(load), width, mean).tasks("sort")
    groups = min(_GROUPS_PER_PROCESS * backend.processes, len(spans))
    name = task_name(RECORDS, "sum")
    room = backend.memory * backend.processes * _PIECE_SHARE / (groups * len(parts))
    for members in np.array_split(np.arange(len(spans)), groups):
        first, last = spans[members[0]][0] * width, spans[members[-1]][1] * width
        slices = [(Task(None, _between, TaskRef(part), first, last), room) for part in parts]
        pieces = List(*map(TaskRef, add_tasks(graph, f"{DEALT}-{uuid4().hex}", hold, slices)))
        for block in members.tolist():
            key = name, block, 0
            graph[key] = Task(key, _block, pieces, *spans[block], width)
    if not entries.lazy:
        return join(backend.compute(GraphJob(graph, [(name, i, 0) for i in range(len(spans))]))[0])
    row_bytes = min(float(load.mean()), width) * _ENTRY_BYTES
    layer = MaterializedLayer(graph, annotations={ROW_BYTES: row_bytes})
    chunks = tuple(stop - start for start, stop in spans), (width,)
    meta = sp.csr_array((0, 0))
    return da.Array(HighLevelGraph({name: layer}, {name: set()}), name, chunks, meta=meta)


def _entries(frame: pd.DataFrame, labels: Sequence[pd.Index], columns: Sequence[str]) -> Entries:
    """Each record's cell, and the product of its `columns`."""
    rows, *others = (codes(label, frame[label.name], strict=False) for label in labels)
    values = np.prod([numbers(frame, column) for column in columns], axis=0)
    kept = np.all([factor >= 0 for factor in others], axis=0)
    flat = np.ravel_multi_index([factor[kept] for factor in others], tuple(map(len, labels[1:])))
    return rows[kept], np.asarray(flat), values[kept]


def _even_edges(load: Array, cores: int) -> list[int]:
    """Blocks of about equal load: two for each core, or more to bound their memory."""
    total = np.cumsum(load + 1.0)
    blocks = 2 * cores * ceil(total[-1] / min(4 * part_length(), _MOST_ENTRIES) / (2 * cores))
    cuts = np.searchsorted(total, total[-1] * np.arange(1, blocks) / blocks, "right")
    return sorted({0, *cuts.tolist(), len(load)})


def _sorted(entries: Entries, height: int, width: int, mean: bool) -> Array:
    """One plain array, so that a block can map just its slice of it from disk."""
    rows, columns, values = entries
    cells = rows.astype(np.int64) * width + columns
    terms = {"sum": values, "count": np.ones(len(cells))} if mean else {"sum": values}
    cells, sums = _summed(cells, np.argsort(cells), list(terms.values()))
    fields = [cells.astype(np.uint32 if height * width < 2**32 else np.int64), *map(_narrow, sums)]
    types = [field.dtype for field in fields]
    return np.asarray(np.rec.fromarrays(fields, [*zip(["cell", *terms], types, strict=True)]))


def _narrow(values: Array) -> Array:
    """In the smallest type that loses nothing. Most sums of records are small counts."""
    with np.errstate(invalid="ignore", over="ignore"):
        narrow = (values.astype(kind) for kind in (np.uint8, np.float32))
        return next((narrowed for narrowed in narrow if np.array_equal(narrowed, values)), values)


def _between(piece: Array, first: int, last: int) -> Array:
    cells = piece["cell"]
    return piece[bisect_left(cells, first) : bisect_left(cells, last)].copy()


def _block(pieces: list[Any], start: int, stop: int, width: int) -> Rows:
    pieces = [_between(fetch(piece), start * width, stop * width) for piece in pieces]
    cells, *terms = (
        np.concatenate([piece[field] for piece in pieces]) for field in pieces[0].dtype.names or ()
    )
    cells = cells.astype(np.int64, copy=False) - start * width
    cells, sums = _summed(cells, np.argsort(cells, kind="stable"), terms)  # Merges sorted runs.
    values = sums[0] / sums[1] if len(sums) > 1 else sums[0]
    index = np.int32 if max(width, len(cells)) < 2**31 else np.int64
    indptr = np.searchsorted(cells, np.arange(stop - start + 1) * width)
    return csr(values, (cells % width).astype(index), indptr.astype(index), width)


def _summed(cells: Array, order: Array, terms: Sequence[Array]) -> tuple[Array, list[Array]]:
    """The distinct cells in order, and each term summed over the records of each."""
    cells = cells[order]
    new = np.diff(cells, prepend=-1) > 0
    number = np.cumsum(new) - 1
    return cells[new], [
        np.bincount(number, term[order]).astype(float, copy=False) for term in terms
    ]
