"""Counts told from their logarithms: a sample's counts, scaled or not, are multiples of one."""

from dataclasses import dataclass

import numpy as np

from dfactor.ops.arrays import Array, Rows, is_sparse, with_values

# Of 1 + x. No count has so large a logarithm.
_LARGEST = 30.0
PROBE_ROWS = 8


@dataclass(frozen=True)
class LogMark:
    """What a file says was done to its counts. It stays when they are put back, so it may lie."""

    base: float
    scaled: bool = False


def as_counts(x: Rows, mark: LogMark | None) -> Rows:
    """Undoes the logarithm where the `mark` says it was taken, and refuses it where none does."""
    probes = _levels(x)
    logged = any(len(own) > 3 and _is_logged(own, mark) for own in probes)
    if mark is None and logged:
        raise ValueError(
            "The data looks logged already: exp(x) - 1 gives multiples of one count. Pass the "
            "counts, or an AnnData whose X has uns['log1p'], or use "
            "Preprocess(normalize=False, log1p=False)"
        )
    if mark is None or (not logged and 2 * sum(map(_are_multiples, probes)) > len(probes)):
        return x
    if mark.scaled and not logged and any(len(own) > 3 for own in probes):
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
    found = (np.unique(row[row > 0]).astype(np.float64) for row in rows)
    return [own for own in found if len(own) > 1 and (own != np.rint(own)).any()]


def _are_multiples(levels: Array) -> bool:
    steps = levels[:20] / levels[0]
    return bool(np.abs(steps - np.rint(steps)).max() < 1e-3 and np.diff(steps).min() > 0.5)


def _is_logged(levels: Array, mark: LogMark | None) -> bool:
    if levels[-1] > _LARGEST or _are_multiples(levels):
        return False
    bases = (np.e, 2) if mark is None else (mark.base,)
    return any(_are_multiples(np.expm1(levels * np.log(base))) for base in bases)
