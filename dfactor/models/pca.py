"""Principal component analysis."""

import warnings
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.metaestimators import available_if

from dfactor.engine import Run
from dfactor.inputs.weights import feature_weights
from dfactor.labels.axes import COMPONENT, FEATURE, Dims
from dfactor.labels.matrix import Matrix
from dfactor.models import imputing
from dfactor.models.base import Decomposition
from dfactor.models.incremental import Incremental, require_same_features
from dfactor.models.learned import Fitted
from dfactor.models.parameters import Count, RandomState, Share, plain, seed_of
from dfactor.ops.arrays import Array, divide
from dfactor.ops.moments import Moments
from dfactor.solvers import pca
from dfactor.solvers.projection import Gaps, Projection, scores
from dfactor.solvers.screening import GapError
from dfactor.store import PathLike


@dataclass(eq=False, repr=False)
class PCA(Incremental, Decomposition):
    """Principal component analysis, with every variance accurate to `tol`.

    Parameters
    ----------
    n_components : int, float or "mle", optional
        A count, a share of the variance to reach, or Minka's estimate. By default, all.
    solver : {"auto", "covariance", "gram", "randomized"}
        The features' covariance in one pass, the samples' Gram matrix in two, or block Krylov in
        as many as `tol` needs. "auto" takes the one expected to finish first.
    center : bool
        Subtract each feature's mean. Without it, this is a truncated SVD.
    standardize : bool
        Divide each feature by its standard deviation.
    whiten : bool
        Give the scores unit variance.
    tol : float
        The relative error allowed in each variance.
    random_state : int, optional
        Seeds the randomized solver.

    Attributes
    ----------
    components_ : (n_components, n_features)
        Orthonormal axes, each with its largest loading positive. Those beyond the rank are zero.
    explained_variance_, explained_variance_ratio_, singular_values_ : (n_components,)
    mean_, scale_ : (n_features,)
        What each feature has subtracted, and is then divided by.
    noise_variance_ : float
        The mean variance of the components that were not kept.
    n_components_, n_samples_, n_passes_ : int
    solver_ : str
        It is "em" if the data had scattered gaps.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> pca = PCA(3, standardize=True).fit(load_wine().data)
    >>> pca.explained_variance_.round(4)
    array([4.7059, 2.497 , 1.4461])
    """

    n_components: Count | Share | Literal["mle"] | None = None
    _: KW_ONLY
    solver: Literal["auto", "covariance", "gram", "randomized"] = "auto"
    center: bool = True
    standardize: bool = False
    whiten: bool = False
    tol: Share = 1e-3
    random_state: RandomState = None

    components_ = Fitted(COMPONENT, FEATURE)
    explained_variance_ = Fitted(COMPONENT)
    explained_variance_ratio_ = Fitted(COMPONENT)
    singular_values_ = Fitted(COMPONENT)
    mean_ = Fitted(FEATURE)
    scale_ = Fitted(FEATURE)
    feature_weights_ = Fitted(FEATURE)
    noise_variance_ = Fitted()
    n_samples_ = Fitted()
    solver_ = Fitted()
    running_mean = Fitted("running_feature")
    running_scatter = Fitted("running_feature", "running_other")

    def fit(
        self,
        X: Any,
        y: None = None,
        *,
        dim: Dims = None,
        weights: Any = None,
        checkpoint: PathLike | None = None,
    ) -> Self:
        """Find the components of `X`.

        Parameters
        ----------
        X : array, sparse matrix, DataFrame, DataArray, Dataset or path
            NaN is a gap; samples and features with no value are left out.
        dim : str or list of str, optional
            The sample dims; by default the first.
        weights : array, Series, DataArray or str, optional
            The weight of each feature's variance, such as a grid cell's area.
        checkpoint : path, optional
            Where to record progress, so that the same call resumes after a crash.
        """
        matrix = self._training_data(X, dim)
        problem = self._problem(
            None if weights is None else feature_weights(weights, matrix.features)
        )
        problem.check_size(*matrix.shape)
        with self._running(matrix, checkpoint) as run:
            try:
                fit, solver, moments = self._complete(matrix, run, problem)
            except GapError:  # Only the first pass can tell.
                fit, solver, moments = pca.gappy(matrix.blocks(run), problem), "em", None
        solver = "em" if fit.had_gaps else solver
        if not fit.converged:
            message = f"PCA did not reach tol={self.tol} in {run.passes} passes"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        self._take(fit, matrix, problem, solver, run.passes)
        self.learned.values.moments = moments  # For partial_fit.
        return self

    @available_if(lambda self: self.solver in ("auto", "covariance"))  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: None = None, *, dim: Dims = None, weights: Any = None) -> Self:
        """Add samples to the covariance. The result is that of one `fit` to all the batches."""
        matrix = self._next_batch(X, dim)
        seen = self._moments() if self.__sklearn_is_fitted__() else None
        earlier = self.learned.values if seen else None
        if weights is not None:
            problem = self._problem(feature_weights(weights, matrix.features))
        else:
            problem = self._problem(earlier.feature_weights_ if earlier else None)
        problem.check_size(max(matrix.shape[1], 2), matrix.shape[1])
        with self._running(matrix) as run:
            data = matrix.blocks(run)
            moments, survey = pca.moments_of(data, exact=True)
            if earlier:
                require_same_features(matrix, survey.present, np.isnan(earlier.mean_))
            moments = moments + seen if seen else moments
            fit = pca.from_moments(data, problem, moments, survey.present)
        passes = run.passes + (earlier.n_passes_ if earlier else 0)
        running = {"running_mean": moments.mean, "running_scatter": moments.scatter}
        return self._take(fit, matrix, problem, "covariance", passes, **running)

    def transform(self, X: Any, *, dim: Dims = None) -> Any:
        """The scores of `X`, (n_samples, n_components): lazy or labelled if `X` is."""
        return self._project(X, dim, self._projection())

    def impute(self, X: Any, *, dim: Dims = None) -> Any:
        """`X` with each gap's expected value, given the rest of its sample: lazy if `X` is."""
        fitted, matrix = self.learned.values, self._new_data(X, dim)
        signal = pca.signal_share(fitted.explained_variance_, fitted.noise_variance_)
        basis = self._patterns() * signal[:, None]
        score = partial(scores, projection=self._projection())
        with self._running(matrix) as run:
            return imputing.imputed(X, matrix, matrix.blocks(run), score, basis, fitted.mean_)

    def outputs(self, X: Any, dim: Dims = None) -> dict[str, Any]:
        outputs = super().outputs(X, dim)
        return (
            outputs | imputing.named(self.impute(X, dim=dim)) if self.solver_ == "em" else outputs
        )

    def inverse_transform(self, X: Any) -> Any:
        """The samples that have the scores `X`, in the units and layout of the data."""
        return self._expand(X, self._patterns(), self.learned.values.mean_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _complete(
        self, matrix: Matrix, run: Run, problem: pca.PCAProblem
    ) -> tuple[pca.Components, str, Moments | None]:
        solver, data = self.solver, None
        if solver == "auto":
            data = matrix.blocks(run)
            solver = pca.choose_solver(data, problem, can_transpose=not matrix.steps)
        if solver == "gram" or (solver == "randomized" and matrix.wide):
            return pca.dual(matrix.transposed(run), problem, by_gram=solver == "gram"), solver, None
        data = data or matrix.blocks(run)
        if solver == "randomized":
            return pca.randomized(data, problem), solver, None
        moments, survey = pca.moments_of(data)
        return pca.covariance(data, problem, moments, survey), solver, moments

    def _projection(self) -> Projection:
        fitted, spread = self.learned.values, self._spread()
        basis = fitted.components_ * self._factor()
        basis = divide(basis, spread[:, None]) if self.whiten else basis
        model = fitted.explained_variance_, fitted.noise_variance_, spread
        gaps = Gaps(fitted.components_.T, partial(pca.expected_scores, *model))
        return Projection(basis.T, fitted.mean_ if self.center else None, gaps=gaps)

    def _problem(self, weights: Array | None) -> pca.PCAProblem:
        components, seed = plain(self.n_components), seed_of(self.random_state)
        if components == "mle" and self.solver in ("gram", "randomized"):
            raise ValueError("n_components='mle' needs every variance: use solver='covariance'")
        return pca.PCAProblem(
            components, bool(self.center), self.standardize, weights, self.tol, seed
        )

    def _factor(self) -> Array:
        fitted = self.learned.values
        return pca.PCAProblem(None, weights=fitted.feature_weights_).factor(fitted.scale_)

    def _patterns(self) -> Array:
        """What a unit of each score adds to each feature: unknown for one that had no weight."""
        factor = self._factor()
        axes = self.learned.values.components_ * self._spread()[:, None]
        return np.asarray(axes / np.where(factor > 0, factor, np.nan))

    def _spread(self) -> Array:
        variance: Array = self.learned.values.explained_variance_
        return np.sqrt(variance) if self.whiten else np.ones(len(variance))

    def _moments(self) -> Moments:
        fitted = self.learned.values
        if fitted.running_scatter is not None:
            return Moments(fitted.n_samples_, fitted.running_mean, fitted.running_scatter)
        return self._left_by_fit("moments", Moments, "covariance")

    def _take(
        self,
        fit: pca.Components,
        matrix: Matrix,
        problem: pca.PCAProblem,
        solver: str,
        passes: int,
        **running: Array,
    ) -> Self:
        degrees = max(fit.count - 1, 1)
        dropped = min(fit.count, int(np.isfinite(fit.mean).sum())) - len(fit.squares)
        rest = max(fit.total - float(fit.squares.sum()), 0)
        return self._learn(
            {FEATURE: matrix.features},
            matrix.sources,
            components_=fit.axes.astype(matrix.dtype),
            explained_variance_=fit.squares / degrees,
            explained_variance_ratio_=divide(fit.squares, fit.total),
            singular_values_=np.sqrt(fit.squares),
            mean_=fit.mean,
            scale_=fit.scale,
            feature_weights_=problem.weights,
            noise_variance_=rest / degrees / dropped if dropped > 0 else 0.0,
            n_components_=len(fit.squares),
            n_samples_=fit.count,
            n_passes_=passes,
            solver_=solver,
            **running,
        )
