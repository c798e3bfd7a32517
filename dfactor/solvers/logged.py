"""Counts of which the logarithm has been taken already, and must not be taken again."""

from dataclasses import dataclass
from itertools import pairwise, zip_longest

import numpy as np

from dfactor.engine import Block
from dfactor.ops.arrays import Array, Rows, is_sparse, join, with_values

# Of 1 + x. No count has so large a logarithm.
_LARGEST = 30.0
_PROBE_ROWS = 8


@dataclass(frozen=True)
class AsCounts:
    """Undoes the logarithm where a file says it was taken, and refuses it where none says so.

    Table i is the columns from ``edges[i]`` to ``edges[i + 1]``.
    """

    edges: tuple[int, ...]
    bases: tuple[float | None, ...]

    def __call__(self, block: Block) -> Block:
        parts, x = [], block.x
        for (start, stop), base in zip_longest(pairwise(self.edges), self.bases):
            if base is None:
                _refuse_logged(x[:_PROBE_ROWS, start:stop])
            if any(self.bases):
                part = x if stop - start == x.shape[1] else x[:, start:stop]
                parts.append(part if base is None else _undone(part, base))
        return block.with_x(join(parts, axis=1)) if parts else block


def _undone(x: Rows, base: float) -> Rows:
    """The mark outlives the values, as when counts are put back: a row of whole numbers stays."""
    values = x.data if is_sparse(x) else x
    fractional = np.abs(values - np.rint(values)) > 0
    if not fractional.any():
        return x
    if is_sparse(x):
        logged = np.repeat(with_values(x, fractional).sum(axis=1) > 0, np.diff(x.indptr))
    else:
        logged = fractional.any(axis=1, keepdims=True)
    logs = np.where(logged, values, 0) * x.dtype.type(np.log(base))
    if (logs > _LARGEST).any():
        raise ValueError(
            f"uns['log1p'] says that X is logged, but it holds {np.nanmax(values):.6g}. If it is "
            "not, delete that entry"
        )
    counts = np.where(logged, np.expm1(logs), values)
    return with_values(x, counts) if is_sparse(x) else counts


def _refuse_logged(x: Rows) -> None:
    rows = np.split(x.data, x.indptr[1:-1]) if is_sparse(x) else x
    if any(_is_logged(np.unique(row[row > 0]).astype(np.float64)) for row in rows):
        raise ValueError(
            "The data looks logged already: exp(x) - 1 gives multiples of one count. Pass the "
            "counts, or an AnnData whose X has uns['log1p'], or use "
            "Preprocess(normalize=False, log1p=False)"
        )


def _is_logged(levels: Array) -> bool:
    """From the distinct positive values of a sample, rising."""
    if len(levels) < 4 or levels[-1] > _LARGEST:
        return False

    def whole(values: Array) -> bool:
        steps = values[:20] / values[0]
        return bool(np.abs(steps - np.rint(steps)).max() < 1e-3 and np.diff(steps).min() > 0.5)

    return not whole(levels) and any(whole(np.expm1(levels * np.log(b))) for b in (np.e, 2))
