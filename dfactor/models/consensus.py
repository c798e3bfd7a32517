"""Consensus NMF: the components that many restarts agree on."""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Annotated, Any, Literal, Self, TypeAlias

import numpy as np
from pydantic import Field

from dfactor.engine import one_blas_thread
from dfactor.labels.axes import COMPONENT, FEATURE, Dims
from dfactor.models.base import Decomposition
from dfactor.models.learned import Fitted
from dfactor.models.non_negative import ranked, require_rank
from dfactor.models.parameters import Amount, Count, RandomState, seed_of
from dfactor.ops import nnls
from dfactor.solvers.loop import Stop
from dfactor.solvers.nmf.hals import Descent
from dfactor.solvers.nmf.objective import Factor
from dfactor.solvers.nmf.restarts import Restarts, consensus
from dfactor.solvers.projection import Projection
from dfactor.store import PathLike

Several: TypeAlias = Annotated[int, Field(ge=2)]


@dataclass(eq=False, repr=False)
class ConsensusNMF(Decomposition):
    """NMF whose components are the medians of many restarts, each with its stability.

    The restarts share one sample and every pass, and no scores are kept, so memory does not
    grow with the samples.

    Parameters
    ----------
    n_components : int, optional
        By default, the smaller side of the data. `select_rank` recommends a number.
    n_init : int
        The number of random restarts.
    normalize : {"l2", "l1"}
        Each component has unit length, or sums to one and reads as probabilities.
    tol : float
        The relative fall in loss at which a restart stops.
    max_iter : int
        The most iterations over all the data.
    random_state : int, optional
        Seeds the sample and the restarts.

    Attributes
    ----------
    components_ : (n_components, n_features)
        H, heaviest component first.
    stability_ : (n_components,)
        The silhouette of each component's copies: 1 if every restart found the same one, and
        near 0 if they cannot be told from those of another component.
    weights_ : (n_components,)
        The norm of each column of W, in the sense of `normalize`.
    restart_errors_ : (n_init,)
        The Frobenius norm of each restart's residual.
    reconstruction_err_ : float
        That of the consensus.
    n_components_, n_samples_, n_iter_, n_passes_ : int

    Examples
    --------
    >>> X = np.array([[2.0, 0, 2], [0, 3, 0], [1, 1, 1]])
    >>> model = ConsensusNMF(2, normalize="l1").fit(X)
    >>> model.components_.round(3)
    array([[0.5, 0. , 0.5],
           [0. , 1. , 0. ]])
    >>> model.stability_.round(3)
    array([1., 1.])
    """

    n_components: Count | None = None
    _: KW_ONLY
    n_init: Several = 20
    normalize: Literal["l2", "l1"] = "l2"
    tol: Amount = 1e-4
    max_iter: Count = 500
    random_state: RandomState = None

    components_ = Fitted(COMPONENT, FEATURE)
    stability_ = Fitted(COMPONENT)
    weights_ = Fitted(COMPONENT)
    restart_errors_ = Fitted("restart")
    reconstruction_err_ = Fitted()
    n_samples_ = Fitted()
    n_iter_ = Fitted()

    def fit(
        self, X: Any, y: None = None, *, dim: Dims = None, checkpoint: PathLike | None = None
    ) -> Self:
        """Find the components of `X`. The scores are not kept: `transform` gives them.

        Parameters
        ----------
        X : array, sparse matrix, DataFrame, DataArray, Dataset, AnnData or path
            No negative values. Samples and features that are wholly NaN are left out.
        dim : str or list of str, optional
            The sample dims; by default the first.
        checkpoint : path, optional
            Where to record progress, so that the same call resumes after a crash.
        """
        matrix = self._training_data(X, dim)
        k = int(self.n_components or min(matrix.shape))
        require_rank(k, *matrix.shape)
        with self._running(matrix, checkpoint) as run, one_blas_thread():
            data = matrix.blocks(run)
            size = 16 * k * matrix.shape[1] * self.n_init
            data.require(size, "the restarts' components", "Keep fewer features or restarts")
            shared = Restarts.open(
                data, k, Stop(self.tol, self.max_iter), seed_of(self.random_state)
            )
            descents, iterations = shared.on_sample(k, self.n_init)
            descents, passes = shared.on_all_rows(descents)
            medians, stability = consensus(descents)
            # Medians taken feature by feature need not fit together: refit W to them, then H.
            final = shared.descent_from(
                Descent(Factor.of(medians), descents[0].objective, descents[0].dtype)
            )
            final.tell(shared.evaluate([final.ask()])[0])
        iterations = passes or iterations
        self._warn_unless(iterations < self.max_iter)

        h = np.where(shared.first.survey.present, final.best.h, np.nan)
        order, h, sizes, _ = ranked(h, final.best.lengths, final.totals, self.normalize)
        return self._learn(
            {FEATURE: matrix.features},
            matrix.sources,
            components_=h.astype(matrix.dtype),
            stability_=stability[order],
            weights_=shared.first.unit * sizes,
            restart_errors_=shared.first.unit * np.sqrt([descent.error for descent in descents]),
            reconstruction_err_=shared.first.unit * float(np.sqrt(final.error)),
            n_components_=k,
            n_samples_=shared.first.survey.rows,
            n_iter_=iterations,
            n_passes_=run.passes,
        )

    def transform(self, X: Any, *, dim: Dims = None) -> Any:
        """The best W for `X`, (n_samples, n_components): lazy or labelled if `X` is."""
        h = self.learned.values.components_.astype(np.float64)
        finish = partial(nnls.exact, np.nan_to_num(h) @ np.nan_to_num(h).T)
        return self._project(X, dim, Projection(h.T, finish=finish, non_negative=True))

    def inverse_transform(self, X: Any) -> Any:
        """``X @ components_``, in the layout of the data."""
        h = self.learned.values.components_
        return self._expand(X, h, np.zeros(h.shape[1]))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        return tags
