"""Principal components with no negative loading."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np

from dfactor.labels.axes import COMPONENT, FEATURE, Dims
from dfactor.models.base import Decomposition
from dfactor.models.learned import Fitted
from dfactor.models.parameters import Count, RandomState, plain, seed_of
from dfactor.ops.arrays import divide
from dfactor.solvers import pca
from dfactor.solvers.non_negative_pca import non_negative_components
from dfactor.solvers.projection import Projection
from dfactor.store import PathLike


@dataclass(eq=False, repr=False)
class NonNegativePCA(Decomposition):
    """PCA whose loadings are never negative, so that each score is a weighted sum of features.

    Parameters
    ----------
    n_components : int, optional
        By default, as many as the samples or the features, whichever are fewer.
    standardize : bool
        Divide each feature by its standard deviation.
    random_state : int, optional
        Seeds the starts of the search for each axis.

    Attributes
    ----------
    components_ : (n_components, n_features)
        Of unit length, and not always orthogonal. They are zero once no variance is left.
    explained_variance_, explained_variance_ratio_ : (n_components,)
        What each axis takes of the variance that the earlier ones left.
    mean_, scale_ : (n_features,)
        What each feature has subtracted, and is then divided by.
    n_components_, n_samples_, n_passes_ : int

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> x = rng.standard_normal((500, 1)) * [4, 3, -2]
    >>> NonNegativePCA(2).fit(x).components_.round(2)
    array([[0.8, 0.6, 0. ],
           [0. , 0. , 1. ]])
    """

    n_components: Count | None = None
    _: KW_ONLY
    standardize: bool = False
    random_state: RandomState = None

    components_ = Fitted(COMPONENT, FEATURE)
    explained_variance_ = Fitted(COMPONENT)
    explained_variance_ratio_ = Fitted(COMPONENT)
    mean_ = Fitted(FEATURE)
    scale_ = Fitted(FEATURE)
    n_samples_ = Fitted()

    def fit(
        self, X: Any, y: None = None, *, dim: Dims = None, checkpoint: PathLike | None = None
    ) -> Self:
        """Find the components of `X`, which may itself hold negative values.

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
        problem = pca.PCAProblem(
            plain(self.n_components), standardize=self.standardize, seed=seed_of(self.random_state)
        )
        problem.check_size(*matrix.shape)
        with self._running(matrix, checkpoint) as run:
            fit = non_negative_components(matrix.blocks(run), problem)
        return self._learn(
            {FEATURE: matrix.features},
            matrix.sources,
            components_=fit.axes,
            explained_variance_=fit.squares / (fit.count - 1),
            explained_variance_ratio_=divide(fit.squares, fit.total),
            mean_=fit.mean,
            scale_=fit.scale,
            n_components_=len(fit.axes),
            n_samples_=fit.count,
            n_passes_=run.passes,
        )

    def transform(self, X: Any, *, dim: Dims = None) -> Any:
        """The scores of `X`, (n_samples, n_components): lazy or labelled if `X` is."""
        fitted = self.learned.values
        basis = (fitted.components_ / fitted.scale_).T
        return self._project(X, dim, Projection(basis, fitted.mean_))

    def inverse_transform(self, X: Any) -> Any:
        """The samples nearest the mean that have the scores `X`."""
        fitted = self.learned.values
        basis = np.linalg.pinv(np.nan_to_num(fitted.components_), rcond=1e-8).T
        return self._expand(X, basis * fitted.scale_, fitted.mean_)
