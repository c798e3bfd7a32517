"""Non-negative tensor factorization."""

from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, Self

import dask.array as da
import numpy as np
import pandas as pd

from dfactor.engine import Blocks
from dfactor.engine.expand import expand
from dfactor.inputs.tensor import Named, along, modes_of
from dfactor.inputs.weights import Observed, from_table, with_weights
from dfactor.labels.axes import COMPONENT, Axis, Dims, label
from dfactor.models import imputing, non_negative
from dfactor.models.learned import Fitted
from dfactor.models.non_negative import Ids, NonNegativeEstimator, Ridge
from dfactor.models.parameters import Amount, Count, Loss, RandomState, check_parameters
from dfactor.ops.arrays import Array, divide
from dfactor.ops.divergence import divergence_of
from dfactor.records.estimates import estimate
from dfactor.solvers.nmf import dispatch, outer, scoring
from dfactor.store import PathLike

_MODES = "modes"


@dataclass(eq=False, repr=False)
class NTF(NonNegativeEstimator):
    """Non-negative CP: a tensor as a weighted sum of outer products, one vector for each dim.

    Parameters
    ----------
    n_components : int
        The rank.
    loss : {"frobenius", "kullback-leibler", "itakura-saito", "logistic"} or float
        Half the squared error, or the loss for counts, powers or probabilities. A number is the
        beta of a beta divergence.
    solver : {"auto", "hals", "mu"}
        "hals" converges on a sample of slices, then finishes in a few passes. "mu" makes
        multiplicative updates. "auto" is "hals" for the squared loss, and else "mu" with momentum.
    n_init : int
        The number of starts. The best is kept.
    ridge : float or "auto"
        Pulls the factors towards the constant that predicts the mean. "auto" is 0 for complete
        data; with gaps, it is chosen on held-out cells.
    normalize : {"l2", "l1"}
        Each column of a factor has unit length, or sums to one and reads as probabilities.
    tol : float
        The relative fall in loss at which to stop. With 0, all of `max_iter` iterations run.
    max_iter : int
        The most iterations over all the data.
    random_state : int, optional
        Seeds the sample and the starts.

    Attributes
    ----------
    factors_ : list of (size, n_components)
        One for each dim, in order. An index that has no observed cell is NaN.
    weights_ : (n_components,)
        What each outer product is multiplied by, heaviest first.
    loss_curve_ : (n_iter_,)
        The loss, with its ridge, after each iteration.
    reconstruction_err_ : float
        The Frobenius norm of the residual; in general, the root of twice the loss.
    ridge_ : float
    n_iter_, n_passes_ : int

    Examples
    --------
    >>> X = np.einsum("i,j,k->ijk", [1.0, 3], [1.0, 1, 2], [2.0, 3])
    >>> ntf = NTF(1, normalize="l1").fit(X)
    >>> [factor[:, 0].round(3).tolist() for factor in ntf.factors_], ntf.weights_.round(3)
    ([[0.25, 0.75], [0.25, 0.25, 0.5], [0.4, 0.6]], array([80.]))
    """

    n_components: Count = 10
    _: KW_ONLY
    loss: Loss = "frobenius"
    solver: Literal["auto", "hals", "mu"] = "auto"
    n_init: Count = 1
    ridge: Ridge = "auto"
    normalize: Literal["l2", "l1"] = "l2"
    tol: Amount = 1e-4
    max_iter: Count = 500
    random_state: RandomState = None

    factor_ = Fitted(_MODES, COMPONENT)
    weights_ = Fitted(COMPONENT)
    loss_curve_ = Fitted("iteration")
    sample_dim = Fitted()
    score_l1 = Fitted("score_mode", COMPONENT)
    score_ridge = Fitted("score_mode", COMPONENT)

    def fit(
        self,
        X: Any,
        y: None = None,
        *,
        dim: Dims = None,
        weights: Any = None,
        ids: Ids = None,
        value: str | None = None,
        checkpoint: PathLike | None = None,
    ) -> Self:
        """Find the factors of `X`.

        Parameters
        ----------
        X : array, DataArray, table of cells or path
            No negative values. NaN is a gap.
        dim : str or int, optional
            The dim that passes run along, by default the longest, and that `transform` scores.
        weights : array, DataArray or str, optional
            The weight of each cell's loss. A DataArray may lack dims.
        ids : list of str, optional
            If X is a table of the observed cells: its column for each dim, such as user,film,day.
            Cells that it does not list are gaps.
        value : str, optional
            That table's column of values.
        checkpoint : path, optional
            Where to record progress, so that the same call resumes after a crash.
        """
        check_parameters(self)
        columns = non_negative.table_columns(ids, value, dim)
        if columns is None:
            tensor = Named.of(X)
            dims, container = tensor.array.dims, tensor.container
            long = dims[int(np.argmax(tensor.array.shape))] if dim is None else _one(dim, dims)
            observed = with_weights(tensor.unfolded(long), weights, tensor.array)
        else:
            dims, container = tuple(columns[:-1]), "xarray"
            observed = from_table(X, columns[:-1], columns[-1], weights)
        matrix, sizes = observed.matrix, observed.matrix.features.parts[0].shape
        problem = self._problem_of(observed, int(self.n_components), sizes=sizes)
        with self._running(matrix, checkpoint) as run:
            result = dispatch.solve(observed.blocks(run), problem)
        self._warn_unless(result.converged)

        unfolded = (*matrix.samples.dims, *matrix.features.dims)
        factors = [result.factors[unfolded.index(dim)] for dim in dims]
        norms = np.array([non_negative.norms_of(factor.T, self.normalize) for factor in factors])
        order = np.argsort(-(strength := norms.prod(axis=0)), kind="stable")
        unit = [divide(f, norm) * (strength > 0) for f, norm in zip(factors, norms, strict=True)]
        rest = divide(strength, norms)[:, order]
        return self._learn(
            {_MODES: modes_of(matrix, dims, container)},
            matrix.sources,
            **non_negative.fitted_values(result, run, columns),
            factor_=np.concatenate(unit)[:, order].astype(matrix.dtype),
            weights_=strength[order],
            sample_dim=dims[0] if dim is None else unfolded[0],
            score_l1=divide(-result.ridge * result.centre, rest),
            score_ridge=divide(result.ridge, rest**2),
        )

    @property
    def factors_(self) -> list[Any]:
        modes, component = self.learned.axes[_MODES], Axis.plain(COMPONENT, self._rank)
        return [
            label(factor, [along(modes, [dim]), component], modes.container)
            for dim, factor in self._factors().items()
        ]

    def transform(self, X: Any, *, dim: Dims = None, weights: Any = None) -> Any:
        """The scores of new slices along `dim`, (n_slices, n_components): lazy or labelled if
        `X` is. Those of the fitted slices are their factor times `weights_`."""
        observed, _ = self._observed(X, dim, weights)
        samples = observed.matrix.samples
        with self._running(observed.matrix) as run:
            score = self._scorer(observed, data := observed.blocks(run))
            values = data.map("transform", score, width=self._rank, dtype=data.dtype)
        return label(values, [samples, Axis.plain(COMPONENT, self._rank)], samples.container)

    def impute(self, X: Any, *, dim: Dims = None, weights: Any = None) -> Any:
        """`X` with estimates in its gaps, from each slice's own scores: lazy if `X` is."""
        observed, tensor = self._observed(X, dim, weights)
        if tensor is None:
            raise ValueError("A table of cells has no gaps to fill. Use predict for other cells")
        matrix, ceiling = observed.matrix, divergence_of(self.loss).ceiling
        with self._running(matrix) as run:
            score = self._scorer(observed, data := observed.blocks(run))
            basis = outer.flattened([self._factors()[dim].T for dim in matrix.features.dims])
            named = replace(matrix, samples=replace(matrix.samples, container="xarray"))
            filled = imputing.imputed(tensor.array, named, data, score, basis, ceiling=ceiling)
        return filled.data if tensor.container == "array" else filled

    def predict(self, cells: Any) -> Any:
        """The model's value for each record of a table that has a column of labels for each dim."""
        modes, factors = self.learned.axes[_MODES], self._factors()
        labels = [pd.Index(along(modes, [dim]).index, name=dim) for dim in factors]
        first, *others = factors.values()
        scaled = first * self.learned.values.weights_, *others
        return estimate(
            cells, labels, non_negative.at_cells, scaled, divergence_of(self.loss).ceiling
        )

    def reconstruct(self) -> Any:
        """The model's tensor, always lazy: a Dask array, or a DataArray over one."""
        modes, factors = self.learned.axes[_MODES], self._factors()
        long = max(factors, key=lambda dim: len(factors[dim]))
        scores = da.from_array(factors[long] * self.learned.values.weights_, (-1, -1))
        others = [dim for dim in factors if dim != long]
        basis = outer.flattened([factors[dim].T for dim in others])
        values = expand(scores, basis, np.zeros(basis.shape[1], basis.dtype))
        whole = label(values, [along(modes, [long]), along(modes, others)], "xarray")
        whole = whole.transpose(*factors).clip(
            max=basis.dtype.type(divergence_of(self.loss).ceiling)
        )
        return whole.data if modes.container == "array" else whole

    @property
    def _rank(self) -> int:
        return len(self.learned.values.weights_)

    def _factors(self) -> dict[Hashable, Array]:
        parts = self.learned.axes[_MODES].parts
        cut = np.split(self.learned.values.factor_, np.cumsum([part.size for part in parts[:-1]]))
        return {part.dims[0]: factor for part, factor in zip(parts, cut, strict=True)}

    def _observed(self, X: Any, dim: Dims, weights: Any) -> tuple[Observed, Named | None]:
        """`X` unfolded along the dim of its new slices, with the model's labels in the others."""
        fitted, modes = self.learned.values, self.learned.axes[_MODES]
        new = fitted.sample_dim if dim is None else _one(dim, modes.dims)
        features = along(modes, [dim for dim in modes.dims if dim != new])
        if non_negative.is_table(X, fitted.table_columns):
            ids = [str(name) for name in (new, *features.dims)]
            known = [features.labels(dim) for dim in features.dims]
            return from_table(X, ids, fitted.table_columns[-1], weights, known), None
        tensor = Named.of(X, modes.dims)
        matrix = replace(tensor.unfolded(new, features).matched(features), features=features)
        observed = with_weights(matrix, weights, tensor.array)
        samples = replace(matrix.samples, container=tensor.container)
        return replace(observed, matrix=replace(observed.matrix, samples=samples)), tensor

    def _scorer(self, observed: Observed, data: Blocks) -> Any:
        fitted, factors, matrix = self.learned.values, self._factors(), observed.matrix
        mode = list(factors).index(matrix.samples.dims[0])
        others = [factors[dim] for dim in matrix.features.dims]
        terms = fitted.score_ridge[mode], fitted.score_l1[mode], observed.by_feature
        problem = non_negative.row_problem(observed, data, others, self.loss, *terms)
        return scoring.scorer(problem, observed.by_cell is not None)


def _one(dim: Dims, dims: tuple[Hashable, ...]) -> Hashable:
    """The command line gives a tuple of one."""
    single = dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim
    if isinstance(single, int) and -len(dims) <= single < len(dims):
        return dims[single]
    if isinstance(single, list | tuple) or single not in dims:
        raise ValueError(f"dim={dim!r} must name or number one of the dims {dims}")
    return single
