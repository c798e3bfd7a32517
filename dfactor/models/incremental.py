"""What the estimators that have a `partial_fit` share."""

from dataclasses import replace
from typing import Any, TypeVar

from dfactor.labels.axes import Dims
from dfactor.labels.matching import refuse_new
from dfactor.labels.matrix import Matrix
from dfactor.models.base import MatrixEstimator, read_matrix
from dfactor.models.parameters import check_parameters
from dfactor.ops.arrays import Array

T = TypeVar("T")


class Incremental(MatrixEstimator):
    """`partial_fit` gives the result of one fit to all the batches."""

    def _next_batch(self, X: Any, dim: Dims) -> Matrix:
        self._require_fixed_steps()
        if not self.__sklearn_is_fitted__():
            return self._training_data(X, dim)
        given = read_matrix(X, dim, self._features_in())
        matrix = self._as_fitted(given)
        refuse_new(given.features, self._features_in(), "features")
        return replace(matrix, sources=tuple(dict.fromkeys(self.learned.sources + given.sources)))

    def _require_fixed_steps(self) -> None:
        check_parameters(self)
        if self.preprocess is not None and (learned := self.preprocess.learned_from_data()):
            raise ValueError(
                "partial_fit cannot preprocess with what depends on every batch. Use fit, which "
                f"streams the data too, or set {learned}"
            )

    def _left_by_fit(self, name: str, kind: type[T], what: str) -> T:
        """Sums that `fit` leaves in memory, but that are too large to save with every model."""
        if isinstance(sums := getattr(self.learned.values, name, None), kind):
            return sums
        raise ValueError(
            f"This model did not keep its {what}, so partial_fit cannot go on from it. "
            "Fit the first batch with partial_fit too"
        )


def require_same_features(batch: Matrix, present: Array, absent_before: Array) -> None:
    if (changed := present == absent_before).any():
        where = batch.features.describe(int(changed.argmax()))
        raise ValueError(f"A feature is all NaN in some batches but not all: {where}")
