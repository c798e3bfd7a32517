"""What a fitted ``y ~ X W D + b`` does with new data, however it was fitted."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from sklearn.base import RegressorMixin

from dfactor.engine import one_blas_thread
from dfactor.engine.expand import expand
from dfactor.inputs.targets import TARGET, as_named, as_targets, in_order, paired
from dfactor.io.dask_frames import together
from dfactor.labels.axes import COMPONENT, FEATURE, Axis, Dims, label
from dfactor.labels.matrix import Matrix
from dfactor.models.base import Decomposition
from dfactor.models.learned import Fitted
from dfactor.ops.arrays import Array
from dfactor.ops.divergence import SQUARED, divergence_of
from dfactor.solvers.projection import Projection, project
from dfactor.solvers.regression.fitting import explained
from dfactor.solvers.regression.likelihood import Family
from dfactor.solvers.regression.pair import Pair, View
from dfactor.solvers.regression.reading import read
from dfactor.solvers.regression.sums import Origin, RegressionFactors
from dfactor.solvers.regression.targets import TargetError
from dfactor.store import PathLike, storable


class Predictor(RegressorMixin, Decomposition):
    weights_ = Fitted(FEATURE, COMPONENT)
    components_ = Fitted(COMPONENT, TARGET)
    intercept_ = Fitted(TARGET)
    zero_probability_ = Fitted(TARGET)
    input_origin = Fitted(FEATURE)
    offset = Fitted(TARGET)
    signed = Fitted(TARGET)
    fitted_loss = Fitted()
    target_names = Fitted()

    def predict(self, X: Any, *, dim: Dims = None) -> Any:
        """The expected targets, or under the logistic loss their chances of being 1.

        They are lazy or labelled if `X` is, and NaN for a target that had no values.
        """
        return self._predict(X, dim, self._targets())

    def transform(self, X: Any, *, dim: Dims = None) -> Any:
        """``X @ weights_``, how active each component is: lazy or labelled if `X` is."""
        return self._project(X, dim, Projection(self.learned.values.weights_, non_negative=True))

    def score(self, X: Any, y: Any, *, dim: Dims = None) -> float:
        """R^2, averaged over the targets. `y` is matched by label, and its gaps are left out."""
        inputs, targets = self._new_pair(X, y, dim)
        family, factors = self._predictor()
        with self._pair(inputs, targets, None) as pair:
            about = self.learned.values.input_origin
            about = np.zeros(pair.inputs) if about is None else about
            reading = read(pair, SQUARED, origin=Origin(about, np.zeros(pair.targets), 0.0))
            if (lacking := ~reading.present & ~np.isnan(factors.w[:, 0])).any():
                where = inputs.features.describe(int(lacking.argmax()))
                raise ValueError(f"A feature that the model needs is all NaN: {where}")
            return explained(reading, family, factors, self._least())

    def outputs(self, X: Any, dim: Dims = None) -> dict[str, Any]:
        return self._outputs(X, dim, self._targets())

    def result(self, X: Any, dim: Dims = None) -> xr.Dataset:
        """The fitted arrays, with the lazy ``predictions`` and ``scores`` of `X`."""
        return storable(self.to_dataset().assign(self._outputs(X, dim, self.learned.axes[TARGET])))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = tags.target_tags.positive_only = True
        tags.target_tags.multi_output = True
        return tags

    @contextmanager
    def _pair(self, inputs: Matrix, targets: Matrix, checkpoint: PathLike | None) -> Iterator[Pair]:
        both = replace(inputs, sources=inputs.sources + targets.sources)
        with self._running(both, checkpoint) as run, one_blas_thread():
            blocks, whole = paired(inputs, targets, run)
            (n, q), p = inputs.shape, targets.shape[1]
            try:
                yield Pair(blocks, View(0, n, whole), q, p, targets.dtype, inputs.dtype)
            except TargetError as error:
                labels = inputs.samples.describe(error.row), targets.features.describe(error.column)
                where = ", ".join(filter(None, labels))
                raise ValueError(f"y: {error.cause}; see {where}") from None

    def _new_pair(self, X: Any, y: Any, dim: Dims) -> tuple[Matrix, Matrix]:
        X, y = together(X, y)
        inputs = self._new_data(X, dim)
        return inputs, in_order(as_targets(y, inputs), self._targets())

    def _targets(self) -> Axis:
        """Under the names that the user gave them."""
        return as_named(self.learned.axes[TARGET], self.learned.values.target_names)

    def _predictor(self) -> tuple[Family, RegressionFactors]:
        """The prediction is ``family.mean((X - input_origin) W D + offset)``."""
        fitted = self.learned.values
        d, offset, zeros = fitted.components_, fitted.offset, fitted.zero_probability_
        if zeros is not None:
            d, offset = (
                (d * (1 - zeros)).astype(d.dtype),
                None if offset is None else offset * (1 - zeros),
            )
        return Family(divergence_of(fitted.fitted_loss)), RegressionFactors(
            fitted.weights_, d, None, offset
        )

    def _least(self) -> Array:
        """A target that was never negative is never predicted so."""
        fitted = self.learned.values
        signed = (
            np.zeros(fitted.components_.shape[1], bool) if fitted.signed is None else fitted.signed
        )
        return np.where(signed, -np.inf, 0).astype(fitted.components_.dtype)

    def _predict(self, X: Any, dim: Dims, targets: Axis) -> Any:
        inputs, (family, factors) = self._new_data(X, dim), self._predictor()
        projection = Projection(factors.w, self.learned.values.input_origin, non_negative=True)
        with self._running(inputs) as run:
            scores = project(inputs.blocks(run), projection)
        if factors.offset is None:
            values = expand(scores, factors.d, np.zeros_like(factors.d[0]))
        else:
            values = expand(
                scores, factors.d, factors.offset.astype(factors.d.dtype), self._least()
            )
        values = family.mean(values)
        if targets.size == 1 and not targets.dims and targets.parts[0].name is None:
            return label(values[:, 0], [inputs.samples], inputs.samples.container)
        return label(values, [inputs.samples, targets], inputs.samples.container)

    def _outputs(self, X: Any, dim: Dims, targets: Axis) -> dict[str, Any]:
        predicted = self._predict(X, dim, targets)
        several = predicted.items() if isinstance(predicted, xr.Dataset) else [("", predicted)]
        named = {f"predictions.{name}".removesuffix("."): values for name, values in several}
        return named | {"scores": self.transform(X, dim=dim)}
