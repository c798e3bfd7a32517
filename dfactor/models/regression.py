"""Non-negative factor regression."""

import warnings
from dataclasses import KW_ONLY, dataclass, replace
from types import MappingProxyType
from typing import Annotated, Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import Field
from sklearn.utils.metaestimators import available_if

from dfactor.inputs.targets import TARGET, apart_from, as_named, as_targets, in_order
from dfactor.io.dask_frames import together
from dfactor.labels.axes import FEATURE, Axis, Dims
from dfactor.labels.matching import refuse_new
from dfactor.labels.matrix import Matrix
from dfactor.models.incremental import Incremental, require_same_features
from dfactor.models.learned import Fitted
from dfactor.models.parameters import (
    Amount,
    Count,
    Loss,
    RandomState,
    plain,
    seed_of,
)
from dfactor.models.predictor import Predictor
from dfactor.ops.arrays import Array
from dfactor.ops.divergence import KULLBACK_LEIBLER, SQUARED, divergence_of
from dfactor.ops.rounding import resolution
from dfactor.solvers.loop import Outcome
from dfactor.solvers.regression.fitting import RIDGE, RegressionProblem, Search, fit, prepare
from dfactor.solvers.regression.likelihood import Family
from dfactor.solvers.regression.reading import Reading, read
from dfactor.solvers.regression.sums import Origin, RegressionFactors, RegressionSums
from dfactor.store import PathLike

_CHOSEN = {"n_components": "components", "alpha": "alpha", "beta": "beta"}


@dataclass(eq=False, repr=False)
class NMFRegressor(Incremental, Predictor):
    """Non-negative factor regression, ``y ~ X @ W @ D + b``, with no negative entry in W or D.

    Parameters
    ----------
    n_components : int or "auto", optional
        "auto" is chosen by validation. By default, the number of inputs or of targets, whichever
        is smaller.
    fit_intercept : bool
        Give each target an intercept b, signed and not penalised. Without it, as published, the
        predictions are 0 where the inputs are.
    objective : {"direct", "joint"}
        "direct" fits X W D to y, in one pass under the squared loss. "joint" is the published
        form, in which free scores C stand between X W and y. It takes a pass for each iteration.
    loss : {"frobenius", "kullback-leibler", "itakura-saito", "logistic"} or float
        Squared error, Poisson counts, relative error, targets from 0 to 1, or any beta-divergence.
    zero_inflated : bool
        With the Kullback-Leibler loss: give each target a chance of being zero whatever X is.
    solver : {"auto", "hals", "mu"}
        Coordinate descent, or plain multiplicative updates. "auto" is "hals" for the squared loss,
        and else multiplicative updates with momentum.
    init : {"extreme", "random"}
        Start from the inputs whose effects on y differ most, or at random.
    alpha : float or "auto"
        The ridge on W D, free of units and offsets; under the joint objective, the ridge on C.
    beta : float or "auto"
        Joint objective: how closely C must follow X W.
    gamma : float
        Joint objective: the ridge on D. With 0, the rows of D have unit length instead, and the
        fit is free of the data's units.
    cv : int
        For "auto": how many runs of samples are each predicted from all those before them.
    forgetting : float
        Each call of `partial_fit` multiplies the weight of all earlier samples by this.
    tol : float
        The relative fall in loss at which to stop. With 0, all of `max_iter` iterations run.
    max_iter : int
        The most iterations.
    random_state : int, optional
        Seeds a random start.
    preprocess : Preprocess, optional
        For inputs that are raw counts.

    Attributes
    ----------
    weights_ : (n_features, n_components)
        W: how far each input drives each component. The largest component is first.
    components_ : (n_components, n_targets)
        D: the share of each component that goes to each target, in rows of unit length.
    intercept_ : (n_targets,)
    zero_probability_ : (n_targets,)
        Only with `zero_inflated`.
    loss_curve_ : (n_iter_,)
        The squared error, or twice the divergence, with the penalties.
    alpha_, beta_ : float
        As given, or as chosen.
    n_components_, n_samples_, n_iter_, n_passes_ : int

    Examples
    --------
    >>> X = np.array([[1.0, 0], [0, 1], [1, 1]])
    >>> y = np.array([[3.0, 4], [6, 8], [9, 12]])
    >>> model = NMFRegressor(1, alpha=0).fit(X, y)
    >>> model.weights_.round(3).T, model.components_.round(3)
    (array([[ 5., 10.]]), array([[0.6, 0.8]]))
    >>> model.predict([[2, 1]]).round(3)
    array([[12., 16.]])
    """

    n_components: Count | Literal["auto"] | None = None
    _: KW_ONLY
    fit_intercept: bool = True
    objective: Literal["direct", "joint"] = "direct"
    loss: Loss = "frobenius"
    zero_inflated: bool = False
    solver: Literal["auto", "hals", "mu"] = "auto"
    init: Literal["extreme", "random"] = "extreme"
    alpha: Amount | Literal["auto"] = RIDGE
    beta: Amount | Literal["auto"] = 1.0
    gamma: Amount = 0.0
    cv: Annotated[int, Field(ge=2)] = 5
    forgetting: Annotated[float, Field(gt=0, le=1)] = 1.0
    tol: Amount = 1e-4
    max_iter: Count = 500
    random_state: RandomState = None

    loss_curve_ = Fitted("iteration")
    alpha_ = Fitted()
    beta_ = Fitted()
    n_samples_ = Fitted()
    n_iter_ = Fitted()
    candidates = Fitted("candidate", "candidate_field")
    running_gram = Fitted("running_input", "running_other")
    running_cross = Fitted("running_input", "running_target")
    running_energy = Fitted()
    running_counts = Fitted("running_target")
    running_lost = Fitted("running_gappy", "running_input", "running_other")
    running_level = Fitted("running_target")
    _when_not_stored = MappingProxyType({"fit_intercept": False})

    def fit(self, X: Any, y: Any, *, dim: Dims = None, checkpoint: PathLike | None = None) -> Self:
        """Find the factors that predict `y` from `X`.

        Parameters
        ----------
        X : array, sparse matrix, DataFrame, DataArray, Dataset or path
            The inputs, none negative. Samples and features that are wholly NaN are left out.
        y : array, sparse matrix, Series, DataFrame, DataArray, Dataset or path
            The targets, matched to the samples of X by label. NaN is a gap. Only the squared loss
            takes negative values, and a target that has none is never predicted negative.
        dim : str or list of str, optional
            The sample dims; by default the first.
        checkpoint : path, optional
            Where to record progress, so that the same call resumes after a crash.
        """
        return self._fit(X, y, dim, checkpoint, running=False)

    @available_if(lambda self: self.objective == "direct" and self.loss in ("frobenius", 2))  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, *, dim: Dims = None) -> Self:
        """Add samples to the sums, and go on from the last model. No earlier batch is read again.

        Whatever is "auto" is chosen on the first batch.
        """
        if not self.__sklearn_is_fitted__():
            self._require_fixed_steps()
            return self._fit(X, y, dim, None, running=True)
        X, y = together(X, y)
        inputs = self._next_batch(X, dim)
        earlier, seen = self.learned.values, self._sums(resolution(inputs.dtype))
        if self.fit_intercept != (seen.origin is not None):
            raise ValueError("fit_intercept cannot change from one batch to the next")
        given = as_targets(y, inputs)
        targets = in_order(given, self._targets())
        refuse_new(given.features, targets.features, "targets")
        problem = self._problem(inputs, targets)
        kept = {"components": earlier.n_components_, "alpha": earlier.alpha_}
        problem = replace(problem, **{n: kept[n] for n in self._free() if n in kept})
        start = RegressionFactors(
            *map(np.nan_to_num, (earlier.weights_, earlier.components_.astype(float)))
        )
        with self._pair(inputs, targets, None) as pair:
            reading = read(pair, SQUARED, origin=seen.origin).made_exact(
                seen.faded(self.forgetting)
            )
            require_same_features(inputs, reading.present, np.isnan(earlier.weights_[:, 0]))
            same_rank = problem.components == earlier.n_components_
            outcome = fit(reading.pair, reading.total, problem, start if same_rank else None)
        features = inputs.features if self.recipe else self.learned.axes[FEATURE]
        return self._take(
            outcome,
            reading,
            problem,
            (features, targets.features),
            inputs.sources + targets.sources,
            earlier.signed,
            n_passes_=earlier.n_passes_ + pair.blocks.run.passes,
            candidates=earlier.candidates,
            **_running(reading.total),
        )

    @property
    def validation_(self) -> pd.DataFrame:
        """The candidates that "auto" tried, with the mean loss of each on a held-out value."""
        if (table := self.learned.values.candidates) is None:
            raise AttributeError("This model had no parameter chosen by validation")
        return pd.DataFrame(table, columns=[*_CHOSEN, "loss"]).astype({"n_components": int})

    def _fit(self, X: Any, y: Any, dim: Dims, checkpoint: PathLike | None, running: bool) -> Self:
        X, y = together(X, y)
        inputs = self._training_data(X, dim)
        targets = as_targets(y, inputs)
        problem, free, table = self._problem(inputs, targets), self._free(), None
        with self._pair(inputs, targets, checkpoint) as pair:
            reading = prepare(pair, problem, self.cv + 1 if free else 1)
            reading = reading.made_exact() if running else reading
            if free:
                search = Search(reading)
                problem, table = search.choose(problem, free), search.table()
            outcome = fit(reading.pair, reading.total, problem)
        model = outcome.model.normalized()
        model = model.reordered(np.argsort(-reading.total.centred.sizes(model), kind="stable"))
        return self._take(
            replace(outcome, model=model),
            reading,
            problem,
            (inputs.features, targets.features),
            inputs.sources + targets.sources,
            n_passes_=pair.blocks.run.passes,
            candidates=table,
            # Kept for partial_fit, but too large to be worth saving with every model.
            sums=reading.total if problem.on_sums and reading.total.exact else None,
            **(_running(reading.total) if running else {}),
        )

    def _take(
        self,
        outcome: Outcome[RegressionFactors],
        reading: Reading,
        problem: RegressionProblem,
        axes: tuple[Axis, Axis],
        sources: tuple[str, ...],
        signed: Array | None = None,
        **values: Any,
    ) -> Self:
        self._warn_unless(outcome.converged, stacklevel=5)
        (features, targets), model, seen = axes, outcome.model, reading.total.counts > 0
        origin, below = reading.total.origin, reading.negatives
        d = np.where(seen, model.d, np.nan).astype(reading.pair.dtype)
        intercept = np.where(seen, 0, np.nan)
        if origin is not None:
            signed = np.zeros(len(seen), bool) if signed is None else signed
            values |= {"input_origin": origin.inputs, "offset": intercept + model.offset}
            values["signed"] = signed | np.isin(range(len(seen)), below.targets if below else [])
            intercept = values["offset"] - origin.inputs @ model.w @ d
        elif below:
            warnings.warn(
                f"y has {below.count} negative value(s), down to {below.lowest:.6g} in row "
                f"{below.row}, column {below.column}. They are taken as noise: no prediction is "
                "negative",
                stacklevel=4,
            )
        names = apart_from(targets, features)
        return self._learn(
            {FEATURE: features, TARGET: as_named(targets, names)},
            tuple(dict.fromkeys(sources)),
            weights_=np.where(reading.present[:, None], model.w, np.nan),
            components_=d,
            intercept_=intercept,
            zero_probability_=None if model.zeros is None else np.where(seen, model.zeros, np.nan),
            loss_curve_=np.array(outcome.losses),
            alpha_=problem.alpha,
            beta_=problem.beta,
            n_components_=problem.components,
            n_samples_=reading.total.rows,
            n_iter_=len(outcome.losses),
            fitted_loss=plain(self.loss),
            target_names={new: old for old, new in names.items()},
            **values,
        )

    def _free(self) -> list[str]:
        return [field for name, field in _CHOSEN.items() if getattr(self, name) == "auto"]

    def _problem(self, inputs: Matrix, targets: Matrix) -> RegressionProblem:
        """With a first guess for whatever is "auto"."""
        family = Family(divergence_of(self.loss), self.zero_inflated)
        joint = self.objective == "joint"
        if family.inflated and family.divergence != KULLBACK_LEIBLER:
            raise ValueError("zero_inflated=True is for counts: set loss='kullback-leibler'")
        if not family.squared and (joint or self.solver == "hals"):
            setting = "objective='joint'" if joint else "solver='hals'"
            raise ValueError(f"{setting} needs loss='frobenius', not {self.loss!r}")
        if not joint and (self.beta != 1 or self.gamma):
            raise ValueError("beta and gamma belong to objective='joint'. The ridge here is alpha")
        most = min(inputs.shape[1], targets.shape[1])
        k = most if self.n_components in (None, "auto") else plain(self.n_components)
        if k > most:
            raise ValueError(
                f"n_components={k} is more than the data can give: it has {inputs.shape[1]} "
                f"feature(s) and {targets.shape[1]} target(s)"
            )
        alpha = RIDGE if self.alpha == "auto" else float(self.alpha)
        beta = 1.0 if self.beta == "auto" else float(self.beta)
        seed = seed_of(self.random_state) if self.init == "random" else None
        settings = self.gamma, self.tol, self.max_iter, seed, self.fit_intercept
        return RegressionProblem(k, joint, family, self.solver, alpha, beta, *settings)

    def _sums(self, rounding: float) -> RegressionSums:
        fitted = self.learned.values
        if fitted.running_gram is not None:
            sums = fitted.running_gram, fitted.running_cross, fitted.running_energy
            about = fitted.input_origin, fitted.running_level
            origin = None if about[0] is None else Origin(*about, rounding)
            return RegressionSums(
                *sums, fitted.n_samples_, fitted.running_counts, fitted.running_lost, origin
            )
        return self._left_by_fit("sums", RegressionSums, "sums")


def _running(sums: RegressionSums) -> dict[str, Any]:
    names = ("gram", "cross", "energy", "counts", "lost")
    level = {"running_level": sums.origin and sums.origin.targets}
    return {f"running_{name}": getattr(sums, name) for name in names} | level
