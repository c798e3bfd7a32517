"""Non-negative factorization from comparisons, without any cell's value."""

from dataclasses import dataclass
from inspect import cleandoc
from itertools import accumulate
from typing import TypeVar

import numpy as np
import pandas as pd
import xarray as xr

from dfactor.labels.axes import COMPONENT, FEATURE, Axis, Container, Part
from dfactor.models.learned import Fitted
from dfactor.models.uncoupled_base import UncoupledEstimator
from dfactor.ops.arrays import Array

T = TypeVar("T", bound=type)

_OTHERS = "others"


def _with_shared_help(estimator: T) -> T:
    """Put what both share into the docstring, which is the command line's help too."""
    shared = cleandoc(UncoupledEstimator.__doc__ or "").partition("\n\n")[2]
    estimator.__doc__ = cleandoc(estimator.__doc__ or "").replace("Attributes\n----------", shared)
    return estimator


@_with_shared_help
@dataclass(eq=False, repr=False)
class UncoupledNMF(UncoupledEstimator):
    """Non-negative matrix factorization from comparisons and each row's distribution of values.

    Attributes
    ----------
    row_factors_ : (n_rows, n_components)
        W, heaviest component first.
    components_ : (n_components, n_columns)
        H.
    factors_ : list of (size, n_components)
        One for each mode, rows first.

    Examples
    --------
    >>> import dfactor
    >>> truth = np.outer([1, 2, 3], [1, 2, 3, 4])
    >>> index, comparisons, values = dfactor.uncouple(truth, 200)
    >>> model = UncoupledNMF(1, alpha=0).fit(index, comparisons, values)
    >>> model.predict({"row": [0, 2], "column": [1, 2]}).round(1)
    array([2., 9.])
    """

    components_ = Fitted(COMPONENT, FEATURE)

    _tensor = False

    def _results(
        self, labels: list[pd.Index], factors: list[Array], container: Container
    ) -> tuple[dict[str, Axis], dict[str, Array]]:
        return {FEATURE: Axis.of_index(labels[0], FEATURE, container)}, {
            "components_": factors[0].T
        }

    def _others(self) -> tuple[list[pd.Index], list[Array]]:
        columns = self.learned.axes[FEATURE]
        h = np.ascontiguousarray(self.learned.values.components_.T)
        return [columns.index.rename(columns.dims[0])], [h]


@_with_shared_help
@dataclass(eq=False, repr=False)
class UncoupledNTF(UncoupledEstimator):
    """Non-negative tensor (CP) factorization from comparisons and distributions of values.

    The mode ``row`` has the distributions, and two cells of one row are compared. For each other
    column ``NAME`` of the index, the comparisons have ``winner_NAME`` and ``loser_NAME``; those
    of ``column`` are ``winner`` and ``loser``.

    Attributes
    ----------
    factors_ : list of DataArray (size, n_components)
        One for each mode, rows first, with the heaviest component first.
    row_factors_ : DataArray (n_rows, n_components)
        The first of those.
    other_factors_ : Dataset
        The rest, each in the variable ``of_NAME``.

    Examples
    --------
    >>> import dfactor
    >>> truth = np.einsum("i,j,k->ijk", [1, 2], [1, 2, 3], [1, 4])
    >>> model = UncoupledNTF(1, alpha=0).fit(*dfactor.uncouple(truth, 200))
    >>> model.predict({"row": [1], "column": [2], "mode2": [1]}).round()
    array([24.])
    """

    other_factors_ = Fitted(_OTHERS, COMPONENT)

    _tensor = True

    def _results(
        self, labels: list[pd.Index], factors: list[Array], container: Container
    ) -> tuple[dict[str, Axis], dict[str, Array]]:
        parts = tuple(Part((label.name,), (len(label),), f"of_{label.name}") for label in labels)
        coords = xr.Coordinates({label.name: label for label in labels}).to_dataset()
        return {_OTHERS: Axis(container, parts, coords)}, {
            "other_factors_": np.concatenate(factors)
        }

    def _others(self) -> tuple[list[pd.Index], list[Array]]:
        axis = self.learned.axes[_OTHERS]
        ends = list(accumulate(part.size for part in axis.parts))
        factors = np.split(self.learned.values.other_factors_, ends[:-1])
        return [axis.labels(dim) for dim in axis.dims], factors
