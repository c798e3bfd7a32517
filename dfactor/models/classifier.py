"""What the Gaussian classifiers share: labels, priors, batches and predictions."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias

import numpy as np
import pandas as pd
from pydantic import BeforeValidator
from scipy.special import log_softmax, softmax
from sklearn.base import ClassifierMixin

from dfactor.engine import Blocks
from dfactor.inputs.classes import (
    CLASS,
    accuracy,
    class_axis,
    class_labels,
    common_type,
    in_order,
    pick,
    with_gaps,
)
from dfactor.inputs.targets import aligned
from dfactor.io.dask_frames import together
from dfactor.labels.as_json import from_json, require_json, to_json
from dfactor.labels.axes import FEATURE, Axis, Dims, label
from dfactor.labels.matrix import Matrix
from dfactor.models.incremental import Incremental, require_same_features
from dfactor.models.learned import Fitted
from dfactor.models.parameters import Amount, check_parameter, plain
from dfactor.ops.arrays import Array
from dfactor.ops.moments import ClassMoments, as_scalars
from dfactor.solvers.discriminant import DecisionRule, Spread, decide, refuse_continuous, summarize
from dfactor.solvers.screening import Survey
from dfactor.store import PathLike

_ONE_CLASS = "{} needs at least 2 classes, but y has only one class, {!r}. Add samples of another"
# Below this many multiplications, float64 costs less than the risk of a second pass.
_SMALL = 2**28


def _split(value: Any) -> Any:
    """The command line gives ``0.2,0.8``."""
    is_list = isinstance(value, str) and "," in value
    return [float(part) for part in value.split(",")] if is_list else value


Priors: TypeAlias = Annotated[
    list[Amount] | tuple[Amount, ...] | np.ndarray[Any, Any] | Literal["uniform"] | None,
    BeforeValidator(_split),
]


class GaussianClassifier(ClassifierMixin, Incremental):
    """A subclass has `shrinkage` and `priors`, and turns the classes' moments into a rule."""

    _pooled: ClassVar[bool]

    means_ = Fitted(CLASS, FEATURE)
    priors_ = Fitted(CLASS)
    class_count_ = Fitted(CLASS)
    n_samples_ = Fitted()
    offsets = Fitted(CLASS)
    running_scatter = Fitted("running_group", "running_feature", "running_other")
    labels = Fitted()
    label_type = Fitted()
    met_empty_samples = Fitted()

    def fit(self, X: Any, y: Any, *, dim: Dims = None, checkpoint: PathLike | None = None) -> Self:
        """Learn each class's mean and the spread about it.

        Parameters
        ----------
        X : array, sparse matrix, DataFrame, DataArray, Dataset or path
            Samples and features that are wholly NaN are left out.
        y : array, Series, DataArray or str
            The class of each sample, or the name of a coordinate that holds it.
        dim : str or list of str, optional
            The sample dims; by default the first.
        checkpoint : path, optional
            Where to record progress, so that the same call resumes after a crash.
        """
        X, y = together(X, y)
        matrix = self._training_data(X, dim)
        labels = class_labels(y, matrix, type(self).__name__)
        if isinstance(labels, np.ndarray):
            self._require_classes(pd.unique(labels[pd.notna(labels)]), len(labels))
        with self._running(matrix, checkpoint) as run:
            moments, survey, spread = self._summarize(
                matrix.blocks(run, classes=labels), labels.dtype
            )
        classes = in_order(moments.labels, labels.dtype)
        self._require_classes(classes, survey.rows)
        if survey.rows == len(classes):
            raise ValueError("Every sample is a class of its own. There must be more samples")
        seen = {"n_passes_": run.passes, "met_empty_samples": survey.empty_rows > 0}
        return self._take(matrix, classes, moments, spread, survey.present, **seen)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, *, dim: Dims = None) -> Self:
        """Add samples. The result is that of one `fit` to all the batches.

        A batch may lack classes or bring new ones. `classes` lists some before they are seen.
        """
        earlier = self.learned.values if self.__sklearn_is_fitted__() else None
        X, y = together(X, y)
        matrix = self._next_batch(X, dim)
        labels = class_labels(y, matrix, type(self).__name__)
        known = [self.classes_] if earlier else []
        known += [] if classes is None else [np.asarray(classes)]
        dtype = common_type(labels, *known)
        with self._running(matrix) as run:
            data = matrix.blocks(run, classes=labels.astype(dtype))
            moments, survey = summarize(data, pooled=self._pooled, exact=True)
        if earlier:
            require_same_features(matrix, survey.present, np.isnan(earlier.means_).all(axis=0))
            moments += replace(self._moments(), labels=as_scalars(self.classes_.astype(dtype)))
        listed = [scalar for array in known for scalar in as_scalars(array.astype(dtype))]
        every = in_order(list(dict.fromkeys([*moments.labels, *listed])), dtype)
        moments = moments.over(as_scalars(every))
        return self._take(
            matrix,
            every,
            moments,
            self._spread(moments, matrix.dtype),
            survey.present,
            n_passes_=run.passes + (earlier.n_passes_ if earlier else 0),
            met_empty_samples=bool(survey.empty_rows or (earlier and earlier.met_empty_samples)),
        )

    @property
    def classes_(self) -> Array:
        """The labels in order: that of every result with a ``class`` dim."""
        fitted = self.learned.values
        return in_order([from_json(label) for label in fitted.labels], np.dtype(fitted.label_type))

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the model to a Zarr store that `dfactor.load` and xarray can open."""
        require_json(self.learned.values.labels)
        super().save(path, overwrite=overwrite)

    def predict(self, X: Any, *, dim: Dims = None) -> Any:
        """The likeliest class of each sample: lazy or labelled if `X` is."""
        matrix, classes = self._new_data(X, dim), self.classes_
        codes = self._codes(matrix)
        gaps = (codes < 0).any() if isinstance(codes, np.ndarray) else self.met_empty_samples
        predicted = pick(codes, with_gaps(classes) if gaps else classes, len(classes))
        return label(predicted, [matrix.samples], matrix.samples.container)

    def predict_proba(self, X: Any, *, dim: Dims = None) -> Any:
        """The probability of each class, (n_samples, n_classes)."""
        return self._by_class(self._new_data(X, dim), self._rule(), _probabilities)

    def predict_log_proba(self, X: Any, *, dim: Dims = None) -> Any:
        """The logarithm of `predict_proba`, which keeps its digits where that is nearly 0."""
        return self._by_class(self._new_data(X, dim), self._rule(), partial(log_softmax, axis=1))

    def decision_function(self, X: Any, *, dim: Dims = None) -> Any:
        """Log posteriors up to a constant. For two classes, the log odds of the second."""
        matrix = self._new_data(X, dim)
        if len(self.classes_) != 2:
            return self._by_class(matrix, self._rule(), np.asarray)
        odds = self._decide(matrix, self._rule(), _log_odds, None, np.float64)
        return label(odds, [matrix.samples], matrix.samples.container)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, dim: Dims = None) -> float:
        """The share of samples that `predict` gets right, among those that hold values."""
        X, y, sample_weight = together(X, y, sample_weight)
        matrix = self._new_data(X, dim)
        truth = class_labels(y, matrix, type(self).__name__)
        weights = 1 if sample_weight is None else aligned(sample_weight, matrix, "sample_weight")
        return accuracy(self._codes(matrix), self.classes_, truth, weights)

    def outputs(self, X: Any, dim: Dims = None) -> dict[str, Any]:
        matrix, classes = self._new_data(X, dim), self.classes_
        chances = self._decide(matrix, self._rule(), _probabilities, len(classes), np.float64)
        predicted = pick(_likeliest(chances), with_gaps(classes, storable=True), len(classes))
        samples = matrix.samples
        return {
            "prediction": label(predicted, [samples], samples.container),
            "probability": label(chances, [samples, self.learned.axes[CLASS]], samples.container),
        }

    def _rule(self) -> DecisionRule:
        raise NotImplementedError

    def _solve(self, spread: Spread, means: Array, priors: Array, blank: Array) -> dict[str, Any]:
        """The subclass's own results. `blank` is NaN for a feature that was left out, else 0."""
        raise NotImplementedError

    def _require_classes(self, classes: Array, rows: int) -> None:
        if len(classes) == 1:
            raise ValueError(_ONE_CLASS.format(type(self).__name__, plain(classes[0])))
        refuse_continuous(classes.tolist(), rows)

    def _spread(self, moments: ClassMoments, dtype: np.dtype[Any]) -> Spread:
        return Spread.of(moments, plain(self.shrinkage), dtype)

    def _summarize(self, data: Blocks, kind: np.dtype[Any]) -> tuple[ClassMoments, Survey, Spread]:
        """One pass; or two, if float32 turns out to lose the smallest variance."""
        n, p = data.shape
        rough = data.dtype == np.float32 and n > 2 * p and n * p * p > _SMALL
        rough = rough and not (data.sparse and self._pooled)
        while True:
            moments, survey = summarize(data, pooled=self._pooled, exact=not rough)
            moments = moments.over(as_scalars(in_order(moments.labels, kind)))
            if not rough or all(np.isfinite(scatter).all() for scatter in moments.scatters):
                spread = self._spread(moments, data.dtype)
                if not rough or spread.survives(float(np.finfo(np.float32).eps)):
                    return moments, survey, spread
            rough = False

    def _moments(self) -> ClassMoments:
        fitted, labels = self.learned.values, as_scalars(self.classes_)
        means, scatters = np.nan_to_num(fitted.means_), list(fitted.running_scatter)
        return ClassMoments(labels, fitted.class_count_, means, scatters, self._pooled)

    def _priors(self, counts: Array) -> Array:
        given = check_parameter(type(self), "priors", self.priors, strict=True)
        priors = counts if given is None else counts > 0 if isinstance(given, str) else given
        priors = np.asarray(priors, np.float64)
        if priors.shape != counts.shape:
            raise ValueError(
                f"priors has {priors.size} value(s), but there are {len(counts)} classes. "
                "Give one for each, in sorted order (and pass classes to partial_fit)"
            )
        if not (np.isfinite(priors).all() and (priors >= 0).all() and priors @ counts > 0):
            raise ValueError(f"priors must be non-negative and not all zero, unlike {given}")
        priors = priors * (counts > 0)
        return np.asarray(priors / priors.sum())

    def _take(
        self,
        matrix: Matrix,
        classes: Array,
        moments: ClassMoments,
        spread: Spread,
        present: Array,
        **seen: Any,
    ) -> Self:
        priors, blank = self._priors(moments.counts), np.where(present, 0, np.nan)
        return self._learn(
            {FEATURE: matrix.features, CLASS: class_axis(classes, matrix)},
            matrix.sources,
            means_=np.where(moments.counts[:, None], moments.means, np.nan) + blank,
            priors_=priors,
            class_count_=moments.counts,
            n_samples_=int(moments.counts.sum()),
            running_scatter=np.array(moments.scatters),
            labels=[to_json(name) for name in as_scalars(classes)],
            label_type=classes.dtype.str,
            **self._solve(spread, moments.means, priors, blank),
            **seen,
        )

    def _decide(
        self,
        matrix: Matrix,
        rule: DecisionRule,
        finish: Callable[[Array], Array],
        width: int | None,
        dtype: Any,
    ) -> Any:
        fitted = self.learned.values
        if np.count_nonzero(fitted.class_count_) == 1:
            seen = self.classes_[fitted.class_count_.argmax()]
            raise ValueError(_ONE_CLASS.format(type(self).__name__, plain(seen)))
        used = ~np.isnan(fitted.means_).all(axis=0)
        with self._running(matrix) as run:
            return decide(matrix.blocks(run), used, rule, finish, width, dtype)

    def _codes(self, matrix: Matrix) -> Any:
        return self._decide(matrix, self._rule(), _likeliest, None, np.intp)

    def _by_class(
        self,
        matrix: Matrix,
        rule: DecisionRule,
        finish: Callable[[Array], Array],
        dtype: Any = np.float64,
    ) -> Any:
        classes: Axis = self.learned.axes[CLASS]
        values = self._decide(matrix, rule, finish, classes.size, dtype)
        return label(values, [matrix.samples, classes], matrix.samples.container)


def _probabilities(scores: Array) -> Array:
    return np.asarray(softmax(scores, axis=1))


def _log_odds(scores: Array) -> Array:
    return np.asarray(scores[:, 1] - scores[:, 0])


def _likeliest(scores: Array) -> Array:
    return np.where(np.isnan(scores[:, 0]), -1, scores.argmax(axis=1))
