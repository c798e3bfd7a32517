"""Non-negative matrix factorization."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from dfactor.engine import Blocks
from dfactor.inputs.weights import Observed, beside_weights, from_table, with_weights
from dfactor.labels.axes import COMPONENT, FEATURE, Dims
from dfactor.models import imputing, non_negative
from dfactor.models.base import Decomposition
from dfactor.models.learned import Fitted
from dfactor.models.non_negative import Ids, NonNegativeEstimator, Ridge, given_start
from dfactor.models.parameters import (
    Amount,
    Count,
    Loss,
    RandomState,
    Ratio,
    check_parameters,
)
from dfactor.ops.arrays import Array, divide
from dfactor.records.estimates import estimate
from dfactor.solvers.nmf import dispatch, scoring
from dfactor.solvers.nmf.penalty import Penalty
from dfactor.solvers.nmf.problem import NMFProblem
from dfactor.solvers.nmf.weighted.scores import RowProblem
from dfactor.solvers.projection import project
from dfactor.store import PathLike


@dataclass(eq=False, repr=False)
class NMF(NonNegativeEstimator, Decomposition):
    """Non-negative matrix factorization, ``X ~ W @ H``.

    Parameters
    ----------
    n_components : int, optional
        By default, the rows of a given `H`, or else the smaller side of the data.
    loss : {"frobenius", "kullback-leibler", "itakura-saito", "logistic"} or float
        Half the squared error, or the loss for counts, powers or probabilities. A number is the
        beta of a beta divergence.
    solver : {"auto", "hals", "mu"}
        "hals" converges on a sample, then finishes in a few passes. "mu" makes multiplicative
        updates, one pass each. "auto" is "hals" for the squared loss, and else "mu" with momentum.
    init : {"nndsvd", "random"}
        The first start, unless `fit` is given one. Further starts are random.
    n_init : int
        The number of starts. They share their passes, and the best is kept.
    alpha_W, alpha_H : float
        Penalties on the scores and on the components, free of the data's units. Try 0.001 to 0.1.
    l1_ratio : float
        The share of each penalty that is L1, and so makes zeros. The rest is L2.
    orthogonality : float
        A penalty on the overlap between components, free of the data's units. Try 0.01 to 0.3.
    ridge : float or "auto"
        Pulls both factors towards the constant that predicts the mean. "auto" is 0 for complete
        data; with gaps, it is chosen on held-out cells.
    normalize : {"l2", "l1"}
        Each component has unit length, or sums to one and reads as probabilities.
    tol : float
        The relative fall in loss at which to stop; after a large sample, a pass must gain up to ten
        times that. With 0, all of `max_iter` iterations run.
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
        The Frobenius norm of ``X - W @ H``; in general, the root of twice the loss.
    ridge_ : float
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
    orthogonality: Amount = 0.0
    ridge: Ridge = "auto"
    normalize: Literal["l2", "l1"] = "l2"
    tol: Amount = 1e-4
    max_iter: Count = 500
    random_state: RandomState = None

    components_ = Fitted(COMPONENT, FEATURE)
    weights_ = Fitted(COMPONENT)
    feature_weights_ = Fitted(FEATURE)
    loss_curve_ = Fitted("iteration")
    n_samples_ = Fitted()
    score_l1 = Fitted(COMPONENT)
    score_ridge = Fitted(COMPONENT)
    score_mean = Fitted(COMPONENT)
    gap_weight = Fitted()

    def fit(
        self,
        X: Any,
        y: None = None,
        *,
        dim: Dims = None,
        weights: Any = None,
        ids: Ids = None,
        value: str | None = None,
        W: Any = None,
        H: Any = None,
        checkpoint: PathLike | None = None,
    ) -> Self:
        """Find the components of `X`. The scores are not kept: `transform` gives them.

        Parameters
        ----------
        X : array, sparse matrix, DataFrame, DataArray, Dataset or path
            No negative values. NaN is a gap; samples and features with no value are left out.
        dim : str or list of str, optional
            The sample dims; by default the first.
        weights : array, Series, DataFrame, DataArray or str, optional
            The weight of each feature's loss, such as a grid cell's area, or of each cell's.
        ids : two str, optional
            If X is a table of the observed cells: its columns for the sample and the feature, such
            as user,film. Cells that it does not list are gaps.
        value : str, optional
            That table's column of values.
        W, H : arrays, optional
            Your own start. Only ``solver="mu"`` has a use for `W`.
        checkpoint : path, optional
            Where to record progress, so that the same call resumes after a crash.
        """
        columns = non_negative.table_columns(ids, value, dim)
        if columns is None:
            X, weights, W = beside_weights(X, weights, W)
            observed = with_weights(self._training_data(X, dim), weights, X)
        elif len(columns) > 3 or self.preprocess is not None:
            raise ValueError("NMF of a table of cells takes two ids (NTF more), and no preprocess")
        else:
            check_parameters(self)
            observed = from_table(X, columns[:-1], columns[-1], weights)
        return self._fit(observed, checkpoint, columns, W, H)

    def _fit(
        self,
        observed: Observed,
        checkpoint: PathLike | None,
        columns: list[str] | None = None,
        W: Any = None,
        H: Any = None,
        units: Array | None = None,
    ) -> Self:
        matrix = observed.matrix
        start, aux = given_start(matrix, W, H, use_w=self.solver == "mu")
        problem = replace(self._problem(observed, start), units=units)
        upright = start is not None or self.solver == "mu" or self.orthogonality
        with self._running(matrix, checkpoint) as run:
            transpose = observed.wide and not upright
            data = observed.transposed(run) if transpose else observed.blocks(run, **aux)
            result = dispatch.solve(data, problem)
        self._warn_unless(result.converged, stacklevel=4)
        if not result.lengths.any():
            raise ValueError("The penalties leave no component. Lower alpha_W or alpha_H")

        order, h, sizes, norms = non_negative.ranked(
            result.h, result.lengths, result.totals, self.normalize
        )
        # The ridge that few gaps could do without would still have steadied their own rows.
        guarded = result.gaps and self.ridge == "auto" and not result.ridge
        guarded = guarded and problem.divergence.is_quadratic
        return self._learn(
            {FEATURE: matrix.features},
            matrix.sources,
            **non_negative.fitted_values(result, run, columns),
            components_=h.astype(matrix.dtype),
            weights_=sizes,
            feature_weights_=observed.by_feature,
            n_components_=len(h),
            n_samples_=result.samples,
            score_l1=divide(result.terms.linear[order], norms),
            score_ridge=divide(result.terms.quadratic.diagonal()[order], norms**2),
            score_mean=result.totals[order] * norms / result.samples if guarded else None,
            gap_weight=result.gap_weight(observed.by_feature) if guarded else None,
        )

    def fit_transform(self, X: Any, y: Any = None, *, dim: Dims = None, **options: Any) -> Any:
        """``fit(X).transform(X)``, with the same weights for both."""
        by_cell = self.fit(X, y, dim=dim, **options).learned.values.feature_weights_ is None
        weights = {"weights": options["weights"]} if by_cell and "weights" in options else {}
        return self.transform(X, dim=dim, **weights)

    def transform(self, X: Any, *, dim: Dims = None, weights: Any = None) -> Any:
        """The best W for the observed cells of `X`, (n_samples, n_components): lazy or labelled
        if `X` is. `weights` multiply those of the features that `fit` was given."""
        observed = self._observed(X, dim, weights)
        matrix, by_cell = observed.matrix, observed.by_cell is not None
        with self._running(matrix) as run:
            data = observed.blocks(run)
            problem = self._row_problem(observed, data)
            if matrix.stored_wide and scoring.shares_gram(problem, by_cell):
                values = project(matrix.transposed(run), scoring.projection(problem))
            else:
                score = scoring.scorer(problem, by_cell)
                values = data.map("transform", score, width=self.n_components_, dtype=data.dtype)
        return self._as_scores(values, matrix)

    def impute(self, X: Any, *, dim: Dims = None, weights: Any = None, at: Any = None) -> Any:
        """`X` with the model's estimates in its gaps: lazy or labelled if `X` is.

        If `X` is a table of cells, `at` is a table of the ids of those that are wanted, and the
        result has an estimate for each of its records.
        """
        observed, h = self._observed(X, dim, weights), self.learned.values.components_
        matrix = observed.matrix
        if observed.listed != (at is not None):
            raise ValueError(
                "impute needs `at` for a table of cells, and takes it for nothing else"
            )
        with self._running(matrix) as run:
            data = observed.blocks(run)
            problem = self._row_problem(observed, data)
            score = scoring.scorer(problem, observed.by_cell is not None)
            ceiling = problem.divergence.ceiling
            if at is None:
                return imputing.imputed(X, matrix, data, score, h, ceiling=ceiling)
            factors = data.collect("transform", score, last=True), h.T
        labels = [axis.labels(axis.dims[0]) for axis in (matrix.samples, matrix.features)]
        return estimate(at, labels, non_negative.at_cells, factors, ceiling)

    def inverse_transform(self, X: Any) -> Any:
        """``X @ components_``, in the layout of the data."""
        h = self.learned.values.components_
        return self._expand(X, h, np.zeros(h.shape[1]))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = tags.input_tags.allow_nan = True
        return tags

    def _observed(self, X: Any, dim: Dims, weights: Any) -> Observed:
        columns = self.learned.values.table_columns
        if not non_negative.is_table(X, columns):
            X, weights = beside_weights(X, weights)
            return with_weights(self._new_data(X, dim), weights, X)
        known = [self.learned.axes[FEATURE].labels(columns[1])]
        return from_table(X, columns[:-1], columns[-1], weights, known)

    def _row_problem(self, observed: Observed, data: Blocks) -> RowProblem:
        fitted = self.learned.values
        given = [
            weights
            for weights in (fitted.feature_weights_, observed.by_feature)
            if weights is not None
        ]
        terms = fitted.score_ridge, fitted.score_l1, np.prod(given, axis=0) if given else None
        problem = non_negative.row_problem(
            observed, data, [fitted.components_.T], self.loss, *terms
        )
        prior = (fitted.gap_weight, fitted.score_mean) if fitted.gap_weight else None
        return replace(problem, gap_prior=prior)

    def _problem(self, observed: Observed, start: Array | None) -> NMFProblem:
        matrix = observed.matrix
        k = int(self.n_components or (min(matrix.shape) if start is None else len(start)))
        if start is None:
            non_negative.require_rank(k, *matrix.shape)
        if start is not None and (len(start) != k or self.n_init > 1):
            raise ValueError(f"A given H must have n_components={k} rows, and n_init must be 1")
        l1 = self.alpha_W * self.l1_ratio, self.alpha_H * self.l1_ratio
        l2 = (self.alpha_W + self.alpha_H) * (1 - self.l1_ratio)
        init, penalty = self.init if start is None else start, Penalty(l1, l2, self.orthogonality)
        return self._problem_of(observed, k, init=init, penalty=penalty)
