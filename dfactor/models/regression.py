"""Non-negative factor regression."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.exceptions import ConvergenceWarning

from dfactor.data.containers import Dims
from dfactor.data.labels import COMPONENT, FEATURE, Axis, label
from dfactor.data.matrix import Matrix
from dfactor.data.pairing import paired
from dfactor.data.targets import TARGET, apart_from, as_targets, renamed
from dfactor.engine import one_blas_thread
from dfactor.engine.expand import expand
from dfactor.models.base import Decomposition, Fitted
from dfactor.models.parameters import Amount, Count, RandomState, seed_of
from dfactor.solvers.projection import Projection, project
from dfactor.solvers.regression.fitting import RIDGE, Problem, fit
from dfactor.solvers.regression.pair import Pair, View
from dfactor.solvers.regression.reading import Domain, TargetError, read
from dfactor.store import PathLike


@dataclass(eq=False, repr=False)
class NMFRegressor(RegressorMixin, Decomposition):
    """Non-negative factor regression, ``y ~ X @ W @ D``."""

    n_components: Count | None = None
    _: KW_ONLY
    objective: Literal["direct", "joint"] = "direct"
    solver: Literal["auto", "hals", "mu"] = "auto"
    alpha: Amount = RIDGE
    beta: Amount = 1.0
    gamma: Amount = 0.0
    tol: Amount = 1e-4
    max_iter: Count = 500
    random_state: RandomState = None

    weights_ = Fitted(FEATURE, COMPONENT)
    components_ = Fitted(COMPONENT, TARGET)
    loss_curve_ = Fitted("iteration")
    n_iter_ = Fitted()
    target_names = Fitted()

    def fit(self, X: Any, y: Any, *, dim: Dims = None, checkpoint: PathLike | None = None) -> Self:
        """Fit the targets `y` to the inputs `X`."""
        inputs = self._training_data(X, dim)
        targets = as_targets(y, inputs)
        k = self.n_components or min(inputs.shape[1], targets.shape[1])
        problem = Problem(
            k,
            self.objective == "joint",
            self.solver == "mu",
            self.alpha,
            self.beta,
            self.gamma,
            self.tol,
            self.max_iter,
            seed_of(self.random_state),
        )
        with self._pair(inputs, targets, checkpoint) as pair:
            reading = read(pair, Domain())
            reading = reading if reading.total.exact else reading.with_lost()
            with one_blas_thread():
                found = fit(reading.pair, reading.total, problem)
        if self.tol and not found.converged:
            message = f"NMFRegressor has not converged in max_iter={self.max_iter} iterations"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        names = apart_from(targets.features, inputs.features)
        return self._learn(
            {FEATURE: inputs.features, TARGET: renamed(targets.features, names)},
            inputs.sources + targets.sources,
            weights_=np.where(reading.present[:, None], found.model.w, np.nan),
            components_=np.where(reading.total.counts, found.model.d, np.nan).astype(targets.dtype),
            loss_curve_=np.array(found.losses),
            n_iter_=len(found.losses),
            n_components_=k,
            n_passes_=pair.blocks.run.passes,
            target_names={new: old for old, new in names.items()},
        )

    def predict(self, X: Any, *, dim: Dims = None) -> Any:
        """The expected targets, never negative: lazy or labelled if `X` is."""
        fitted, inputs = self.learned.values, self._new_data(X, dim)
        d = fitted.components_
        with self._running(inputs) as run:
            scores = project(inputs.blocks(run), Projection(fitted.weights_, non_negative=True))
        values = expand(scores, d, np.zeros(d.shape[1], d.dtype))
        targets: Axis = renamed(self.learned.axes[TARGET], fitted.target_names)
        axes = [inputs.samples, targets] if targets.dims else [inputs.samples]
        return label(values if targets.dims else values[:, 0], axes, inputs.samples.container)

    @contextmanager
    def _pair(self, inputs: Matrix, targets: Matrix, checkpoint: PathLike | None) -> Iterator[Pair]:
        both = replace(inputs, sources=inputs.sources + targets.sources)
        with self._running(both, checkpoint) as run:
            blocks, whole = paired(inputs, targets, run)
            n, q = inputs.shape
            try:
                yield Pair(blocks, View(0, n, whole), q, targets.shape[1])
            except TargetError as error:
                where = inputs.samples.describe(error.row), targets.features.describe(error.column)
                raise ValueError(f"y: {error.cause}; see {', '.join(where)}") from None
