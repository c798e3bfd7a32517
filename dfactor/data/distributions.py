"""The values of a release as records, whether it lists them or names their distributions."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from dfactor.data.table import Table, numbers
from dfactor.data.tables import as_table
from dfactor.ops.arrays import Array
from dfactor.ops.tallies import value_columns

ROW, VALUE, COUNT = "row", "value", "count"

_QUANTILES = 1000
_ROWS_AT_ONCE = 500
# 4,096 bins for each doubling of the value, wherever the values lie.
_POOLED_WIDTH = 2**23
_NAME = "table of values"


def value_records(values: Any) -> tuple[Table, tuple[Array, Array] | None]:
    """The records of ``row, value, count`` that count for something; and, if one distribution
    is given for every row, its values and their counts instead."""
    if _is_distribution(values):
        nothing = as_table({ROW: [], VALUE: []}, [ROW, VALUE])
        return nothing, np.unique(_quantiles(values, "The distribution"), return_counts=True)
    if isinstance(values, Mapping | pd.Series) and len(values):
        items = list(values.items())
        if any(_is_distribution(own) for _, own in items):
            parts = (items[i : i + _ROWS_AT_ONCE] for i in range(0, len(items), _ROWS_AT_ONCE))
            return Table(_NAME, (ROW, VALUE), tuple(parts)).map(_as_records), None
    return as_table(values, [ROW, VALUE], [COUNT], name=_NAME, ids=[ROW]).map(_counting), None


def pooled(records: Table) -> tuple[Array, Array]:
    """One read: the values of all rows together in narrow bins, and the count in each."""
    sums = records.map(_binned).reduce(_added)
    if sums.empty:
        raise ValueError("There are no values")
    return (sums[VALUE] / sums[COUNT]).to_numpy(), sums[COUNT].to_numpy()


def counts_of(frame: pd.DataFrame) -> Array:
    return numbers(frame, COUNT) if COUNT in frame else np.ones(len(frame))


def _is_distribution(candidate: Any) -> bool:
    return hasattr(type(candidate), "ppf") or hasattr(type(candidate), "icdf")


def _quantiles(distribution: Any, name: str) -> Array:
    if not _is_distribution(distribution):
        raise ValueError(f"{name} must be one of SciPy's, not {distribution!r}")
    inverse = getattr(distribution, "ppf", None) or distribution.icdf
    if np.ndim(inverse(0.5)):
        raise ValueError(f"{name} has arrays as parameters. Give a dict, with one for each row")
    found = np.asarray(inverse((np.arange(_QUANTILES) + 0.5) / _QUANTILES), np.float64)
    if not np.isfinite(found).all():
        raise ValueError(f"{name} has no finite quantiles. Check its parameters")
    if found[0] < 0:
        raise ValueError(f"{name} reaches a negative value, {found[0]:.4g}. Truncate it at 0")
    return found


def _as_records(items: Sequence[tuple[Hashable, Any]]) -> pd.DataFrame:
    values = [_quantiles(own, f"The distribution of the row {row!r}") for row, own in items]
    rows = pd.Series([row for row, _ in items]).repeat(_QUANTILES)
    return pd.DataFrame({ROW: rows, VALUE: np.concatenate(values)})


def _counting(frame: pd.DataFrame) -> pd.DataFrame:
    numbers(frame, VALUE)  # A bad value is refused on the first read, before any other work.
    return frame[counts_of(frame) > 0] if COUNT in frame else frame


def _binned(frame: pd.DataFrame) -> pd.DataFrame:
    values, counts = numbers(frame, VALUE), counts_of(frame)
    sums = pd.DataFrame({VALUE: values * counts, COUNT: counts})
    return sums.groupby(value_columns(values, _POOLED_WIDTH)).sum()


def _added(parts: Sequence[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(parts).groupby(level=0).sum()
