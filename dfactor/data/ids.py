"""Ids of any type, as sorted labels and as the position of each among them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from dfactor.data.matching import some
from dfactor.data.table import Table, plain_column, refuse
from dfactor.ops.arrays import Array

# Whole numbers that come back as the same text, which "007" and "+7" would not.
_INTEGER = r"0|-?[1-9][0-9]{0,17}"


def count_ids(table: Table, columns: Sequence[str]) -> list[pd.Series]:
    """One read: for each column, the number of records of each id, by sorted id."""
    counts = table.map(_counted, columns, table.name).reduce(_added)
    if table.text:
        counts = [own.set_axis(_parsed(own.index)) for own in counts]
    return [united([own], column) for own, column in zip(counts, columns, strict=True)]


def united(counts: Sequence[pd.Series], name: str) -> pd.Series:
    """Counts of the same kind of id, added up and sorted. If some are text, then all are."""
    counts = [own for own in counts if len(own)] or counts
    if any(own.index.inferred_type == "string" for own in counts):
        counts = [own.set_axis(own.index.astype(str)) for own in counts]
    total = _sum(counts).rename_axis(name)
    mixed = total.index.inferred_type.startswith("mixed")
    return total.sort_index(key=(lambda ids: ids.map(repr)) if mixed else None)


def codes(labels: pd.Index, ids: Any, *, strict: bool = True) -> Array:
    """The position of each id among `labels`. An unknown id is an error if `strict`, else -1."""
    inverse, distinct = _distinct(ids, keep_missing=True)
    # A new Index, because threads cannot share the hash table that pandas builds on first use.
    found = pd.Index(labels.array, dtype=labels.dtype).get_indexer(distinct)
    if (found < 0).any() and "string" in (labels.inferred_type, distinct.inferred_type):
        found = labels.astype(str).get_indexer(distinct.astype(str))
    if strict and (found < 0).any():
        raise ValueError(f"Unknown ids in the column {labels.name!r}: {some(distinct[found < 0])}")
    return np.asarray(found[inverse])


def _distinct(ids: Any, *, keep_missing: bool) -> tuple[Array, pd.Index]:
    inverse, distinct = pd.factorize(plain_column(ids), use_na_sentinel=not keep_missing)
    return inverse, pd.Index(np.asarray(distinct), tupleize_cols=False)


def _counted(frame: pd.DataFrame, columns: Sequence[str], name: str) -> list[pd.Series]:
    counts = []
    for column in columns:
        inverse, distinct = _distinct(frame[column], keep_missing=False)
        refuse(frame, inverse < 0, f"The {name} lacks an id in the column {column!r}")
        counts.append(pd.Series(np.bincount(inverse), distinct))
    return counts


def _added(parts: Sequence[list[pd.Series]]) -> list[pd.Series]:
    return [_sum(counts) for counts in zip(*parts, strict=True)]


def _sum(counts: Sequence[pd.Series]) -> pd.Series:
    joined = pd.concat([own for own in counts if len(own)] or counts[:1])
    inverse, distinct = _distinct(joined.index, keep_missing=False)
    return pd.Series(np.bincount(inverse, joined.to_numpy()).astype(np.int64), distinct)


def _parsed(ids: pd.Index) -> pd.Index:
    whole = ids.inferred_type == "string" and ids.str.fullmatch(_INTEGER).all()
    return ids.astype(np.int64) if whole else ids
