"""Non-negative matrix factorization."""

import warnings
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from dfactor.data.companions import aligned
from dfactor.data.containers import Dims, as_matrix
from dfactor.data.labels import COMPONENT, FEATURE
from dfactor.data.matching import positions
from dfactor.data.matrix import Matrix
from dfactor.data.weights import feature_weights
from dfactor.engine import Block
from dfactor.models.base import Decomposition, Fitted
from dfactor.models.parameters import Amount, Count, Loss, RandomState, Ratio, seed_of
from dfactor.ops import nnls
from dfactor.ops.arrays import Array, divide, scale_columns, scale_rows
from dfactor.solvers.nmf import squared
from dfactor.solvers.nmf.objective import Factor
from dfactor.solvers.projection import Projection
from dfactor.store import PathLike


@dataclass(eq=False, repr=False)
class NMF(Decomposition):
    """Non-negative matrix factorization, ``X ~ W @ H``.

    Parameters
    ----------
    n_components : int, optional
        By default, the rows of a given `H`, or else the smaller side of the data.
    loss : {"frobenius"}
        Half the sum of squared errors.
    solver : {"auto", "hals", "mu"}
        "hals" converges on a sample, then finishes in a few passes. "mu" makes multiplicative
        updates, one pass each. "auto" is "hals".
    init : {"nndsvd", "random"}
        The first start, unless `fit` is given one. Further starts are random.
    n_init : int
        The number of starts. They share their passes, and the best is kept.
    alpha_W, alpha_H : float
        Penalties on the scores and on the components, free of the data's units. Try 0.001 to 0.1.
    l1_ratio : float
        The share of each penalty that is L1, and so makes zeros. The rest is L2.
    normalize : {"l2", "l1"}
        Each component has unit length, or sums to one and reads as probabilities.
    tol : float
        The relative fall in loss at which to stop. With 0, all of `max_iter` iterations run.
    max_iter : int
        The most iterations over all the data.
    random_state : int, optional
        Seeds the sample and the starts.

    Attributes
    ----------
    components_ : (n_components, n_features)
        H, heaviest component first.
    weights_ : (n_components,)
        The norm of each column of W, in the sense of `normalize`.
    loss_curve_ : (n_iter_,)
        The loss, with its penalties, after each iteration.
    reconstruction_err_ : float
        The Frobenius norm of ``X - W @ H``.
    n_components_, n_samples_, n_iter_, n_passes_ : int

    Examples
    --------
    >>> X = np.array([[2.0, 0, 2], [0, 3, 0], [1, 1, 1]])
    >>> nmf = NMF(2, normalize="l1").fit(X)
    >>> nmf.components_.round(3)
    array([[0.5, 0. , 0.5],
           [0. , 1. , 0. ]])
    >>> nmf.transform([[5, 1, 5]]).round(3)
    array([[10.,  1.]])
    """

    n_components: Count | None = None
    _: KW_ONLY
    loss: Loss = "frobenius"
    solver: Literal["auto", "hals", "mu"] = "auto"
    init: Literal["nndsvd", "random"] = "nndsvd"
    n_init: Count = 1
    alpha_W: Amount = 0.0
    alpha_H: Amount = 0.0
    l1_ratio: Ratio = 0.0
    normalize: Literal["l2", "l1"] = "l2"
    tol: Amount = 1e-4
    max_iter: Count = 500
    random_state: RandomState = None

    components_ = Fitted(COMPONENT, FEATURE)
    weights_ = Fitted(COMPONENT)
    feature_weights_ = Fitted(FEATURE)
    loss_curve_ = Fitted("iteration")
    reconstruction_err_ = Fitted()
    n_samples_ = Fitted()
    n_iter_ = Fitted()
    score_l1 = Fitted(COMPONENT)
    score_ridge = Fitted(COMPONENT)

    def fit(
        self,
        X: Any,
        y: None = None,
        *,
        dim: Dims = None,
        weights: Any = None,
        W: Any = None,
        H: Any = None,
        checkpoint: PathLike | None = None,
    ) -> Self:
        """Find the components of `X`. The scores are not kept: `transform` gives them.

        Parameters
        ----------
        X : array, sparse matrix, DataFrame, DataArray, Dataset or path
            No negative values. Samples and features that are wholly NaN are left out.
        dim : str or list of str, optional
            The sample dims; by default the first.
        weights : array, Series, DataArray or str, optional
            The weight of each feature's squared error, such as a grid cell's area.
        W, H : arrays, optional
            Your own start. Only ``solver="mu"`` has a use for `W`.
        checkpoint : path, optional
            Where to record progress, so that the same call resumes after a crash.
        """
        matrix = self._training_data(X, dim)
        weights = None if weights is None else feature_weights(weights, matrix.features)
        roots = np.ones(matrix.shape[1]) if weights is None else np.sqrt(weights)
        start, companions = self._start(matrix, W, H)
        problem = self._problem(matrix, None if start is None else start * roots)
        with self._running(matrix, checkpoint) as run:
            transpose = matrix.wide and start is None and self.solver != "mu"
            data = matrix.transposed(run) if transpose else matrix.blocks(run, *companions)
            if weights is not None:
                data = data.through(partial(_weighted, roots=roots))
            found = squared.solve(data, problem)
        if self.tol and not found.converged:
            message = f"NMF has not converged in max_iter={self.max_iter} iterations. Raise it"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        if not found.factor.lengths.any():
            raise ValueError("The penalties leave no component. Lower alpha_W or alpha_H")

        h = divide(found.factor.h, roots) * (found.factor.lengths > 0)[:, None]
        power = 1 if self.normalize == "l1" else 2
        norms = np.nansum(h**power, axis=1) ** (1 / power)
        sizes = norms * (found.totals if power == 1 else found.factor.lengths)
        order = np.argsort(-sizes, kind="stable")
        factor = Factor(np.nan_to_num(found.factor.h), found.factor.lengths)
        return self._learn(
            {FEATURE: matrix.features},
            matrix.sources,
            components_=divide(h, norms[:, None])[order].astype(matrix.dtype),
            weights_=sizes[order],
            feature_weights_=weights,
            loss_curve_=np.array(found.losses),
            reconstruction_err_=found.error,
            n_components_=len(h),
            n_samples_=found.samples,
            n_iter_=len(found.losses),
            n_passes_=run.passes,
            score_l1=divide(found.objective.l1_w, norms)[order],
            score_ridge=divide(found.objective.ridge_for_w(factor), norms**2)[order],
        )

    def transform(self, X: Any, *, dim: Dims = None) -> Any:
        """The best W for `X`, (n_samples, n_components): lazy or labelled if `X` is."""
        fitted = self.learned.values
        h = fitted.components_.astype(np.float64)
        basis = (h if fitted.feature_weights_ is None else h * fitted.feature_weights_).T
        gram = np.nan_to_num(h) @ np.nan_to_num(basis) + np.diag(fitted.score_ridge)
        finish = partial(_scores, gram=gram, l1=fitted.score_l1)
        return self._project(X, dim, Projection(basis, finish=finish, non_negative=True))

    def inverse_transform(self, X: Any) -> Any:
        """``X @ components_``, in the layout of the data."""
        h = self.learned.values.components_
        return self._expand(X, h, np.zeros(h.shape[1]))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        return tags

    def _problem(self, matrix: Matrix, start: Array | None) -> squared.Problem:
        k = int(self.n_components or (min(matrix.shape) if start is None else len(start)))
        if start is None and k > min(matrix.shape):
            raise ValueError(
                f"n_components={k} is more than the data can give: it has {matrix.shape[0]} "
                f"sample(s) and {matrix.shape[1]} feature(s)"
            )
        if start is not None and (len(start) != k or self.n_init > 1):
            raise ValueError(f"A given H must have n_components={k} rows, and n_init must be 1")
        return squared.Problem(
            k,
            solver="mu" if self.solver == "mu" else "hals",
            init=self.init if start is None else start,
            restarts=self.n_init,
            l1_w=self.alpha_W * self.l1_ratio,
            l1_h=self.alpha_H * self.l1_ratio,
            l2=(self.alpha_W + self.alpha_H) * (1 - self.l1_ratio),
            tol=self.tol,
            max_iter=self.max_iter,
            seed=seed_of(self.random_state),
        )

    def _start(self, matrix: Matrix, W: Any, H: Any) -> tuple[Array | None, list[Any]]:
        """The user's H in the order of the features, and their W to ride with the blocks."""
        if H is None:
            if W is not None:
                raise ValueError("A start needs H; W alone is not enough")
            return None, []
        given = as_matrix(H, None, matrix.features)
        order = positions(matrix.features, given.features, "features", "H")
        h = np.asarray(given.values, np.float64)[:, slice(None) if order is None else order]
        companions = [aligned(W, matrix, "W")] if W is not None and self.solver == "mu" else []
        for name, factor in zip("HW", [np.nan_to_num(h, posinf=-1), *companions], strict=False):
            if not 0 <= factor.min() <= factor.max() < np.inf or not factor.max():
                raise ValueError(f"{name} must be finite and non-negative, and not all zero")
        if companions and companions[0].shape[1:] != (len(h),):
            raise ValueError(f"W must have a column for each of the {len(h)} rows of H")
        return h, companions


def _weighted(block: Block, roots: Array) -> Block:
    if block.transposed:
        return block.with_x(scale_rows(block.x, roots[block.index]))
    return block.with_x(scale_columns(block.x, roots))


def _scores(cross: Array, gram: Array, l1: Array) -> Array:
    return nnls.exact(gram, cross - l1)
