"""Kernel principal component analysis."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from dfactor.labels.axes import COMPONENT, FEATURE, Dims
from dfactor.models.base import Decomposition
from dfactor.models.learned import Fitted
from dfactor.models.parameters import Count, RandomState, plain, seed_of
from dfactor.ops.arrays import divide
from dfactor.ops.kernel_functions import Kernel, Kind
from dfactor.solvers.kernel_pca import Embedding, KernelPCAProblem, embed, kernel_pca
from dfactor.store import PathLike

LANDMARK = "landmark"


@dataclass(eq=False, repr=False)
class KernelPCA(Decomposition):
    """PCA in the feature space of a kernel, from a few landmarks and two passes.

    Parameters
    ----------
    n_components : int, optional
        By default, all that have any variance.
    kernel : {"rbf", "poly", "linear"} or callable
        exp(-gamma |x - y|^2), (coef0 + gamma x.y)^degree, or x.y. A function maps two matrices
        of rows to the matrix of their kernel values, or (slowly) two rows to a number.
    gamma : float or "median"
        "median" is 1 / median |x - y|^2, over sampled pairs of rows that differ.
    degree : int
        Of the polynomial kernel.
    coef0 : float
        The constant in the polynomial kernel.
    n_landmarks : int
        At most this many rows stand for the data. With no more samples than this, the result is
        exact.
    random_state : int, optional
        Seeds the choice of landmarks.

    Attributes
    ----------
    eigenvalues_ : (n_components,)
        Of the centred Gram matrix. Those beyond its rank are zero, and so are their scores.
    explained_variance_, explained_variance_ratio_ : (n_components,)
    approximation_error_ : float
        The share of the variance in feature space that the landmarks miss. No entry of
        `explained_variance_ratio_` is too low by more than this. From 10,000 samples on it may be
        an estimate, from about 1,000 of them.
    landmarks_ : (n_landmarks, n_features)
    dual_coef_ : (n_landmarks, n_components)
        Turns the centred kernel values of a sample into its scores.
    gamma_ : float or None
    n_components_, n_landmarks_, n_samples_, n_passes_ : int

    Examples
    --------
    >>> from sklearn.datasets import make_circles
    >>> x, _ = make_circles(5000, factor=0.3, noise=0.04, random_state=0)
    >>> model = KernelPCA(2, gamma=2.0, n_landmarks=100).fit(x)
    >>> model.approximation_error_ < 1e-4
    True
    """

    n_components: Count | None = None
    _: KW_ONLY
    kernel: Literal["rbf", "poly", "polynomial", "linear"] | Callable[..., Any] = "rbf"
    gamma: Annotated[float, Field(gt=0, allow_inf_nan=False)] | Literal["median"] = "median"
    degree: Count = 3
    coef0: Annotated[float, Field(allow_inf_nan=False)] = 1.0
    n_landmarks: Count = 1000
    random_state: RandomState = None

    eigenvalues_ = Fitted(COMPONENT)
    explained_variance_ = Fitted(COMPONENT)
    explained_variance_ratio_ = Fitted(COMPONENT)
    approximation_error_ = Fitted()
    landmarks_ = Fitted(LANDMARK, FEATURE)
    dual_coef_ = Fitted(LANDMARK, COMPONENT)
    gamma_ = Fitted()
    n_landmarks_ = Fitted()
    n_samples_ = Fitted()
    origin = Fitted(FEATURE)
    kernel_mean = Fitted(LANDMARK)
    in_float32 = Fitted()

    def fit(
        self, X: Any, y: None = None, *, dim: Dims = None, checkpoint: PathLike | None = None
    ) -> Self:
        """Choose landmarks among the samples of `X`, and find the components.

        Parameters
        ----------
        X : array, sparse matrix, DataFrame, DataArray, Dataset or path
            Samples and features that are wholly NaN are left out.
        dim : str or list of str, optional
            The sample dims; by default the first.
        checkpoint : path, optional
            Where to record progress, so that the same call resumes after a crash.
        """
        matrix = self._training_data(X, dim)
        problem = KernelPCAProblem(
            plain(self.n_components),
            self._kind(),
            plain(self.gamma),
            int(self.degree),
            float(self.coef0),
            int(self.n_landmarks),
            seed_of(self.random_state),
        )
        with self._running(matrix, checkpoint) as run:
            fit, n = kernel_pca(matrix.blocks(run), problem)
        embedding, total = fit.embedding, fit.total * bool(fit.values.any())
        return self._learn(
            {FEATURE: matrix.features},
            matrix.sources,
            eigenvalues_=fit.values,
            explained_variance_=fit.values / (n - 1),
            explained_variance_ratio_=divide(fit.values, total),
            approximation_error_=float(divide(fit.missed, total)),
            landmarks_=embedding.landmarks,
            dual_coef_=embedding.coefficients,
            gamma_=embedding.kernel.gamma if problem.kind in ("rbf", "poly") else None,
            origin=embedding.kernel.origin,
            kernel_mean=embedding.centre,
            in_float32=embedding.in_float32,
            n_components_=len(fit.values),
            n_landmarks_=len(embedding.landmarks),
            n_samples_=n,
            n_passes_=run.passes,
        )

    def transform(self, X: Any, *, dim: Dims = None) -> Any:
        """The scores of `X`, (n_samples, n_components): lazy or labelled if `X` is."""
        fitted, matrix = self.learned.values, self._new_data(X, dim)
        kernel = Kernel(self._kind(), fitted.gamma_ or 1.0, self.degree, self.coef0, fitted.origin)
        embedding = Embedding(
            kernel, fitted.landmarks_, fitted.kernel_mean, fitted.dual_coef_, fitted.in_float32
        )
        with self._running(matrix) as run:
            return self._as_scores(embed(matrix.blocks(run), embedding), matrix)

    def _kind(self) -> Kind:
        return "poly" if self.kernel == "polynomial" else self.kernel
