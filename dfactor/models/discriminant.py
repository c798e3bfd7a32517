"""Linear and quadratic discriminant analysis."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
from sklearn.base import TransformerMixin

from dfactor.inputs.classes import CLASS
from dfactor.labels.axes import COMPONENT, FEATURE, Axis, Dims, label
from dfactor.models.base import Decomposition
from dfactor.models.classifier import GaussianClassifier, Priors
from dfactor.models.learned import Fitted
from dfactor.models.parameters import Count, Ratio
from dfactor.ops.arrays import Array
from dfactor.ops.spectrum import signs
from dfactor.solvers.discriminant import Linear, Quadratic, Spread, fisher_axes, trace_ratio_axes
from dfactor.solvers.projection import Projection


@dataclass(eq=False, repr=False)
class LinearDiscriminantAnalysis(GaussianClassifier, Decomposition):
    """The axes that best separate classes, and a classifier for classes of one shared spread.

    Parameters
    ----------
    n_components : int, optional
        The axes that `transform` keeps; by default one fewer than the classes. Predictions do not
        depend on it.
    criterion : {"ratio_trace", "trace_ratio"}
        Fisher's axes, along which each class has unit variance; or the orthonormal axes with the
        largest ratio of variance between classes to variance within them.
    shrinkage : float or "auto", optional
        From 0 to 1, how far the covariance moves towards a multiple of the identity. "auto"
        estimates the amount, on features scaled to unit variance within classes.
    priors : list of float or "uniform", optional
        Of the classes in sorted order; by default their shares of the samples.

    Attributes
    ----------
    classes_, priors_, class_count_ : (n_classes,)
    means_ : (n_classes, n_features)
    xbar_ : (n_features,)
        The mean of the class means, weighted by the priors.
    components_ : (n_components, n_features)
        The axes, each with its largest loading positive. `scalings_` is the transpose.
    explained_variance_ratio_ : (n_components,)
        Each axis's share of the variance between classes.
    coef_, intercept_ : (n_classes, n_features) and (n_classes,)
        Of `decision_function`. Two classes have one row.
    covariance_ : (n_features, n_features)
        Within classes, before shrinkage.
    shrinkage_ : float
    n_components_, n_samples_, n_passes_ : int

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> lda = LinearDiscriminantAnalysis().fit(*load_wine(return_X_y=True))
    >>> lda.explained_variance_ratio_.round(4)
    array([0.6875, 0.3125])
    """

    n_components: Count | None = None
    _: KW_ONLY
    criterion: Literal["ratio_trace", "trace_ratio"] = "ratio_trace"
    shrinkage: Ratio | Literal["auto"] | None = None
    priors: Priors = None

    _pooled = True

    components_ = Fitted(COMPONENT, FEATURE)
    explained_variance_ratio_ = Fitted(COMPONENT)
    xbar_ = Fitted(FEATURE)
    shrinkage_ = Fitted()
    class_weights = Fitted(CLASS, FEATURE)

    def transform(self, X: Any, *, dim: Dims = None) -> Any:
        """The scores of `X`, (n_samples, n_components): lazy or labelled if `X` is."""
        fitted = self.learned.values
        return self._project(X, dim, Projection(fitted.components_.T, fitted.xbar_))

    def outputs(self, X: Any, dim: Dims = None) -> dict[str, Any]:
        return {"scores": self.transform(X, dim=dim), **super().outputs(X, dim)}

    @property
    def scalings_(self) -> Any:
        axes = [self.learned.axes[FEATURE], Axis.plain(COMPONENT, self.n_components_)]
        return label(self.learned.values.components_.T, axes, self.learned.container)

    @property
    def coef_(self) -> Any:
        weights, classes = self._contrast(self.learned.values.class_weights)
        return label(weights, [classes, self.learned.axes[FEATURE]], self.learned.container)

    @property
    def intercept_(self) -> Any:
        rule = self._rule()
        offsets, classes = self._contrast(rule.offsets - rule.centre @ rule.weights)
        return label(offsets, [classes], self.learned.container)

    @property
    def covariance_(self) -> Array:
        fitted = self.learned.values
        return np.asarray(fitted.running_scatter[0] / fitted.n_samples_)

    def _contrast(self, values: Array) -> tuple[Array, Axis]:
        classes = self.learned.axes[CLASS]
        if classes.size != 2:
            return values, classes
        return values[1:] - values[:1], Axis.of_index(classes.index[1:], CLASS)

    def _rule(self) -> Linear:
        fitted = self.learned.values
        weights = np.nan_to_num(fitted.class_weights.T)
        return Linear(np.nan_to_num(fitted.xbar_), weights, fitted.offsets)

    def _solve(self, spread: Spread, means: Array, priors: Array, blank: Array) -> dict[str, Any]:
        features, fisher = int(np.isfinite(blank).sum()), self.criterion == "ratio_trace"
        usual = max(min(len(means) - 1, features), 1)
        count = int(self.n_components or usual)
        if count > (usual if fisher else features):
            raise ValueError(
                f"n_components={count} is more than {len(means)} classes and {features} feature(s) "
                f"can give, which is {usual if fisher else features}. Ask for fewer"
            )
        rule = Linear.of(spread, means, priors)
        apart = (means - rule.centre)[:, spread.live] * np.sqrt(priors)[:, None]
        axes, shares = (fisher_axes if fisher else trace_ratio_axes)(spread, apart, count)
        components = np.zeros((count, len(blank)))
        components[: len(axes), spread.live] = axes
        return {
            "components_": components * signs(components)[:, None] + blank,
            "explained_variance_ratio_": np.pad(shares, (0, count - len(shares))),
            "xbar_": rule.centre + blank,
            "shrinkage_": float(spread.amounts[0]),
            "class_weights": rule.weights.T + blank,
            "offsets": rule.offsets,
            "n_components_": count,
        }


@dataclass(eq=False, repr=False)
class QuadraticDiscriminantAnalysis(TransformerMixin, GaussianClassifier):
    """A classifier for Gaussian classes that each have a covariance of their own.

    Parameters
    ----------
    shrinkage : float or "auto", optional
        From 0 to 1, how far each covariance moves towards a multiple of the identity. "auto"
        estimates an amount for each class, on features scaled to unit variance within classes.
    priors : list of float or "uniform", optional
        Of the classes in sorted order; by default their shares of the samples.

    Attributes
    ----------
    classes_, priors_, class_count_, shrinkage_ : (n_classes,)
    means_ : (n_classes, n_features)
    covariance_ : (n_classes, n_features, n_features)
        Before shrinkage.
    n_samples_, n_passes_ : int

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> x, cultivar = load_wine(return_X_y=True)
    >>> round(QuadraticDiscriminantAnalysis().fit(x, cultivar).score(x, cultivar), 3)
    0.994
    """

    _: KW_ONLY
    shrinkage: Ratio | Literal["auto"] | None = None
    priors: Priors = None

    _pooled = False

    shrinkage_ = Fitted(CLASS)
    whiteners = Fitted(CLASS, "whitened_feature", "whitened_axis")

    def transform(self, X: Any, *, dim: Dims = None) -> Any:
        """The Mahalanobis distance of each sample from each class, (n_samples, n_classes)."""
        matrix = self._new_data(X, dim)
        return self._by_class(matrix, self._rule().distances, np.asarray, matrix.dtype)

    def fit_transform(self, X: Any, y: Any = None, *, dim: Dims = None, **options: Any) -> Any:
        """``fit(X, y).transform(X)``."""
        return self.fit(X, y, dim=dim, **options).transform(X, dim=dim)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """The names of the columns of `transform`."""
        return np.array([f"distance_{name}" for name in self.classes_], object)

    @property
    def covariance_(self) -> Array:
        fitted = self.learned.values
        return np.asarray(fitted.running_scatter / fitted.class_count_.clip(min=1)[:, None, None])

    def _rule(self) -> Quadratic:
        fitted = self.learned.values
        return Quadratic(np.nan_to_num(fitted.means_), fitted.whiteners, fitted.offsets)

    def _solve(self, spread: Spread, means: Array, priors: Array, blank: Array) -> dict[str, Any]:
        rule = Quadratic.of(spread, means, priors)
        return {"shrinkage_": spread.amounts, "whiteners": rule.whiteners, "offsets": rule.offsets}
