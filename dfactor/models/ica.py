"""Independent component analysis."""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field

from dfactor.labels.axes import COMPONENT, FEATURE, Dims
from dfactor.models.base import Decomposition
from dfactor.models.learned import Fitted
from dfactor.models.parameters import Amount, Count, RandomState, plain, seed_of
from dfactor.solvers.ica import Algorithm, ICAProblem, separate
from dfactor.solvers.projection import Projection
from dfactor.store import PathLike


@dataclass(eq=False, repr=False)
class ICA(Decomposition):
    """Independent component analysis: the sources of which the features are mixtures.

    Parameters
    ----------
    n_components : int, optional
        By default, the rank of the data. Only "reconstruction" can find more.
    algorithm : {"picard", "infomax", "fastica", "deflation", "reconstruction", "non-negative"}
        "picard" maximises the likelihood of extended Infomax, in far fewer passes than the natural
        gradient of "infomax". "fastica" (symmetric) and "deflation" (one source at a time) keep
        the sources uncorrelated. "reconstruction" finds sparse sources, and "non-negative" those
        that are never below zero and often near it.
    fun : {"logcosh", "exp", "cube"}
        The contrast of "fastica" and "deflation".
    alpha : float
        For "reconstruction", the weight of the reconstruction error against sparsity.
    tol : float
        Stop when the next step would change the unmixing of the whitened data by less than this.
    max_iter : int
        Iterations on all the data; for "deflation", for each source.
    random_state : int, optional
        Seeds the start, and the sample on which the first iterations run.

    Attributes
    ----------
    components_ : (n_components, n_features)
        The unmixing matrix. Sources have unit variance, and come in the order of the variance
        that they explain.
    mixing_ : (n_features, n_components)
        Each column has its largest loading positive, unless the sources are non-negative.
    mean_ : (n_features,)
    source_mean_ : (n_components,)
        Zero, unless the sources are non-negative.
    explained_variance_, explained_variance_ratio_ : (n_components,)
    n_components_, n_samples_, n_iter_, n_passes_ : int

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> sources = np.column_stack([rng.laplace(0, 0.5**0.5, 9000), rng.choice([-1, 1], 9000)])
    >>> ICA().fit(sources @ [[3, 1], [1, 2]]).mixing_.T.round(1)
    array([[3., 1.],
           [1., 2.]])
    """

    n_components: Count | None = None
    _: KW_ONLY
    algorithm: Algorithm = "picard"
    fun: Literal["logcosh", "exp", "cube"] = "logcosh"
    alpha: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1.0
    tol: Amount = 1e-4
    max_iter: Count = 1000
    random_state: RandomState = None

    components_ = Fitted(COMPONENT, FEATURE)
    mixing_ = Fitted(FEATURE, COMPONENT)
    mean_ = Fitted(FEATURE)
    source_mean_ = Fitted(COMPONENT)
    explained_variance_ = Fitted(COMPONENT)
    explained_variance_ratio_ = Fitted(COMPONENT)
    n_samples_ = Fitted()
    n_iter_ = Fitted()

    def fit(
        self, X: Any, y: None = None, *, dim: Dims = None, checkpoint: PathLike | None = None
    ) -> Self:
        """Find the sources of `X`.

        Parameters
        ----------
        X : array, sparse matrix, DataFrame, DataArray, Dataset or path
            Samples and features that are wholly NaN are left out.
        dim : str or list of str, optional
            The sample dims, along which the sources are independent; by default the first.
        checkpoint : path, optional
            Where to record progress, so that the same call resumes after a crash.
        """
        matrix = self._training_data(X, dim)
        problem = ICAProblem(
            plain(self.n_components),
            self.algorithm,
            self.fun,
            float(self.alpha),
            float(self.tol),
            int(self.max_iter),
            seed_of(self.random_state),
        )
        with self._running(matrix, checkpoint) as run:
            fit = separate(matrix.blocks(run), problem)
        self._warn_unless(fit.converged)
        return self._learn(
            {FEATURE: matrix.features},
            matrix.sources,
            components_=fit.unmixing,
            mixing_=fit.mixing,
            mean_=fit.mean,
            source_mean_=fit.source_mean,
            explained_variance_=fit.variances,
            explained_variance_ratio_=fit.variances / fit.total,
            n_components_=len(fit.variances),
            n_samples_=fit.count,
            n_iter_=fit.iterations,
            n_passes_=run.passes,
        )

    def transform(self, X: Any, *, dim: Dims = None) -> Any:
        """The sources of `X`, (n_samples, n_components): lazy or labelled if `X` is."""
        fitted = self.learned.values
        finish = partial(np.add, fitted.source_mean_) if fitted.source_mean_.any() else np.asarray
        return self._project(X, dim, Projection(fitted.components_.T, fitted.mean_, finish))

    def inverse_transform(self, X: Any) -> Any:
        """The mixture of the sources `X`, in the units and layout of the data."""
        fitted = self.learned.values
        offset = fitted.mean_ - fitted.mixing_ @ fitted.source_mean_
        return self._expand(X, fitted.mixing_.T, offset)
