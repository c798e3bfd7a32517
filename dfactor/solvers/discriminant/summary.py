"""The pass that sums each class, and checks the labels as it goes."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

import numpy as np

from dfactor.engine import Block, Blocks
from dfactor.ops.moments import ClassMoments, factorize
from dfactor.solvers.screening import Survey, screen

_TELLING_ROWS = 1000


class TooManyClasses(MemoryError):
    """Found during the pass: lazy labels cannot be counted before it."""


@dataclass(frozen=True)
class _Bounded:
    moments: ClassMoments
    most: int

    def __add__(self, other: "_Bounded") -> "_Bounded":
        _require_at_most(self.most, len({*self.moments.labels, *other.moments.labels}))
        return _Bounded(self.moments + other.moments, self.most)


def summarize(data: Blocks, *, pooled: bool, exact: bool) -> tuple[ClassMoments, Survey]:
    """One pass over rows and their labels; with `exact`, all in float64."""
    p = data.shape[1]
    fewer = "Reduce the features with PCA first"
    data.require(8 * p**2, f"a {p} x {p} covariance", fewer)

    def size(classes: int) -> int:
        return 8 * p * (p + classes if pooled else p * classes)

    most = bisect_left(range(data.shape[0] + 1), True, key=lambda c: not data.fits(size(c))) - 1
    data.announce("class moments", "1")
    try:
        moments, survey = data.reduce("classes", _sums, pooled, exact, most, last=True)
    except TooManyClasses as error:
        (count,) = error.args
        what = f"a {p} x {p} covariance {'with' if pooled else 'for each of'} {count} classes"
        data.require(size(count), what, f"{fewer}, merge classes")
        raise
    survey.require_complete(data.run.method)
    assert moments is not None  # Some sample holds values.
    return moments.moments, survey


def refuse_continuous(labels: list[Any], rows: int) -> None:
    if 2 * len(labels) > rows and any(
        isinstance(label, float) and label % 1 > 0 for label in labels
    ):
        raise ValueError(
            f"Unknown label type: continuous. y has {len(labels)} distinct numbers in {rows} "
            "samples, so it is a measurement and not a class. Bin it, or use a regression"
        )


def _require_at_most(most: int, count: int) -> None:
    if count > most:
        raise TooManyClasses(count)


def _sums(block: Block, pooled: bool, exact: bool, most: int) -> tuple[_Bounded | None, Survey]:
    screened = screen(block)
    x, y = screened.block.x, screened.block.aux["classes"]
    if not len(y):
        return None, screened.survey
    labels, codes = factorize(y)
    # pandas' NA compares to itself as NA, which is neither true nor false.
    missing = [label is None or (label != label) is not False for label in labels]
    if (rows := np.array(missing)[codes]).any():
        raise ValueError(
            f"y has no label (it is NaN or None) for row {screened.block.index[rows.argmax()]}. "
            "Drop such samples, or give them a class"
        )
    if any(label in (np.inf, -np.inf) for label in labels if isinstance(label, float)):
        raise ValueError("y contains infinity, which is not a class")
    if len(y) >= _TELLING_ROWS:
        refuse_continuous(labels, len(y))
    _require_at_most(most, len(labels))
    with np.errstate(over="ignore", invalid="ignore"):  # The caller sees these, and asks again.
        x = x.astype(np.float64, copy=False) if exact else x
        moments = ClassMoments.of(x, labels, codes, pooled=pooled)
    for scatter in moments.scatters:
        scatter[~np.isfinite(scatter)] = np.nan
    return _Bounded(moments, most), screened.survey
