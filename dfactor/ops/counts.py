"""Blocks of counts: their library sizes (the totals of rows), and undoing their logarithm.

Counts are told from their logarithms by being multiples of one number, whether scaled or not.
"""

from dataclasses import dataclass

import numpy as np

from dfactor.ops.arrays import Array, Rows, csr, is_sparse, scale_rows, with_values
from dfactor.ops.jit import kernel
from dfactor.ops.moments import Moments

# Raw float64 sums leave about this share of a constant column's squares as its scatter.
_ROUNDING = 1e-13

# Of 1 + x. No count has so large a logarithm.
_LARGEST = 30.0
PROBE_ROWS = 8


def row_totals(x: Rows) -> tuple[Array, bool]:
    """The sum of each row in float64, and whether every cell is finite and not negative."""
    if is_sparse(x):
        totals = np.empty(x.shape[0])
        negatives = _totals(x.data, x.indptr, totals)
    else:
        with np.errstate(invalid="ignore"):
            totals, negatives = x.sum(axis=1, dtype=np.float64), x.min(initial=0) < 0
    return totals, not negatives and bool(np.isfinite(totals).all())


def scaled_moments(x: Rows, factors: Array) -> tuple[Moments, Array]:
    """Of each column of ``factors[:, None] * x``: its moments, and its stored cells."""
    n, p = x.shape
    if not is_sparse(x):
        return Moments.of(scale_rows(x, factors), full=False), np.full(p, float(n))
    sums = np.zeros((p, 4))  # Padded, so that no column's sums straddle two cache lines.
    _add_scaled(x.data, x.indices, x.indptr, factors, sums)
    mean = sums[:, 1] / max(n, 1)
    scatter = sums[:, 2] - n * mean**2
    return Moments(n, mean, scatter * (scatter > _ROUNDING * sums[:, 2])), sums[:, 0].copy()


def pick_scaled(x: Rows, columns: Array, factors: Array) -> Rows:
    """``factors[:, None] * x[:, columns]``, in new memory."""
    if not is_sparse(x):
        picked = x.take(columns, axis=1)
        picked *= factors.astype(x.dtype)[:, None]
        return picked
    place = np.full(x.shape[1], -1, np.int32)
    place[columns] = np.arange(len(columns))
    data, indices = np.empty(len(x.data) + 1, x.dtype), np.empty(len(x.data) + 1, x.indices.dtype)
    indptr = np.zeros(len(x.indptr), indices.dtype)
    _pick(x.data, x.indices, x.indptr, place, factors.astype(x.dtype), data, indices, indptr)
    picked = csr(data[: indptr[-1]].copy(), indices[: indptr[-1]].copy(), indptr, len(columns))
    if (np.diff(columns) < 0).any():
        picked.sort_indices()
    return picked


@kernel
def _totals(data: Array, indptr: Array, totals: Array) -> int:
    negatives = 0
    for i in range(len(totals)):
        line, total = data[indptr[i] : indptr[i + 1]], 0.0
        for s in range(len(line)):
            total += np.float64(line[s])
            negatives += line[s] < 0
        totals[i] = total
    return negatives


@kernel
def _add_scaled(data: Array, indices: Array, indptr: Array, factors: Array, sums: Array) -> None:
    for i in range(len(factors)):
        factor = factors[i]
        for s in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            j, value = np.uint64(indices[s]), factor * data[s]
            sums[j, 0] += 1
            sums[j, 1] += value
            sums[j, 2] += value * value


@kernel
def _pick(
    data: Array,
    indices: Array,
    indptr: Array,
    place: Array,
    factors: Array,
    new_data: Array,
    new_indices: Array,
    new_indptr: Array,
) -> None:
    # Every cell is written and only the wanted ones advance: a branch here cannot be predicted.
    end = np.uint64(0)
    for i in range(len(factors)):
        factor = factors[i]
        for s in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            column = place[np.uint64(indices[s])]
            new_data[end], new_indices[end] = factor * data[s], column
            end += np.uint64(column >= 0)
        new_indptr[i + 1] = end


@dataclass(frozen=True)
class LogMark:
    """What a file says was done to its counts. It stays when they are put back, so it may lie."""

    base: float
    scaled: bool = False


def as_counts(x: Rows, mark: LogMark | None) -> Rows:
    """Undoes the logarithm where the `mark` says it was taken, and refuses it where none does."""
    probes = _levels(x)
    logged = any(len(probe) > 3 and _is_logged(probe, mark) for probe in probes)
    if mark is None and logged:
        raise ValueError(
            "The data looks logged already: exp(x) - 1 gives multiples of one count. Pass the "
            "counts, or an AnnData whose X has uns['log1p'], or use "
            "Preprocess(normalize=False, log1p=False)"
        )
    if mark is None or (not logged and 2 * sum(map(_are_multiples, probes)) > len(probes)):
        return x
    if mark.scaled and not logged and any(len(probe) > 3 for probe in probes):
        raise ValueError(
            "X has been logged and scaled, as uns['log1p'] and var['std'] tell, so it no longer "
            "holds counts. Choose raw or a layer of counts with name=, or fit without preprocess"
        )
    return _undone(x, mark.base)


def _undone(x: Rows, base: float) -> Rows:
    """A row of whole numbers stays."""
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


def _levels(x: Rows) -> list[Array]:
    """The distinct positive values, rising, of the first samples that have several fractions."""
    x = x[:PROBE_ROWS]
    rows = np.split(x.data, x.indptr[1:-1]) if is_sparse(x) else x
    levels = (np.unique(row[row > 0]).astype(np.float64) for row in rows)
    return [level for level in levels if len(level) > 1 and (level != np.rint(level)).any()]


def _are_multiples(levels: Array) -> bool:
    steps = levels[:20] / levels[0]
    return bool(np.abs(steps - np.rint(steps)).max() < 1e-3 and np.diff(steps).min() > 0.5)


def _is_logged(levels: Array, mark: LogMark | None) -> bool:
    if levels[-1] > _LARGEST or _are_multiples(levels):
        return False
    bases = (np.e, 2) if mark is None else (mark.base,)
    return any(_are_multiples(np.expm1(levels * np.log(base))) for base in bases)
