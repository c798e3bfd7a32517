"""The features that define each component, as a table."""

from itertools import pairwise

import numpy as np
import pandas as pd

from dfactor.data.labels import COMPONENT, Axis
from dfactor.data.selection import edges_of, label_table
from dfactor.ops.arrays import Array


def top_features(loadings: Array, features: Axis, n: int, distinctive: bool) -> pd.DataFrame:
    if not isinstance(n, int | np.integer) or n < 1:
        raise ValueError(f"n must be a count of 1 or more, not {n!r}")
    size = np.abs(loadings)
    if distinctive and len(size) > 1:
        second, first = np.sort(size, axis=0)[-2:]
        size = size - np.where(size == first, second, first)
    found = []
    for component, (row, merit) in enumerate(zip(loadings, size, strict=True)):
        for start, stop in pairwise(edges_of(features)):
            loaded = start + np.flatnonzero(np.abs(row[start:stop]) > 0)
            best = loaded[np.argsort(-merit[loaded], kind="stable")[:n]]
            found += [(component, rank, at) for rank, at in enumerate(best)]
    components, ranks, places = np.array(found, np.intp).reshape(-1, 3).T
    table = label_table(features, places).assign(loading=loadings[components, places])
    return table.set_axis(pd.MultiIndex.from_arrays([components, ranks], names=[COMPONENT, "rank"]))
