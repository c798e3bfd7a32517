"""What `UncoupledNMF` and `UncoupledNTF` share, which is all but the names of their factors."""

from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass
from math import prod
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
from pydantic import Field

from dfactor.engine import Blocks
from dfactor.io.dask_frames import is_dask_frame
from dfactor.labels.axes import COMPONENT, Axis, Container, label
from dfactor.models.base import Estimator
from dfactor.models.learned import Fitted
from dfactor.models.parameters import Amount, Count, Loss, RandomState, check_parameters, seed_of
from dfactor.models.top_entries import top_cells
from dfactor.ops.arrays import Array
from dfactor.ops.divergence import divergence_of
from dfactor.records.estimates import PREDICTION, estimate
from dfactor.records.release import ROW, ReleaseSums, sum_release
from dfactor.solvers.nmf import weighted
from dfactor.solvers.nmf.problem import NMFProblem
from dfactor.solvers.uncoupled import solving
from dfactor.solvers.uncoupled.distributions import Distributions
from dfactor.solvers.uncoupled.targets import COMPARISONS, HIGHEST, LOWEST, SUMMARY, W1, W2, Targets
from dfactor.store import PathLike

_COEFFICIENT = "coefficient"


@dataclass(eq=False, repr=False)
class UncoupledEstimator(Estimator):
    """Factorization from comparisons.

    Parameters
    ----------
    n_components : int
        The rank.
    loss : {"frobenius", "kullback-leibler", "itakura-saito", "logistic"} or float
        The divergence; a number is its beta. "logistic" is for values from 0 to 1.
    targets : {"posterior", "linear"}
        What each cell is fitted to. "linear" is the published method, whose straight line
        through a row's distribution leaves a bias that more comparisons cannot remove.
    solver : {"auto", "als", "mu", "pg"}
        Alternating least squares, multiplicative updates or projected gradient. "auto" adds
        momentum to the first under "frobenius", and to the second under any other loss.
    alpha : float or "auto"
        The strength of the ridge. "auto" chooses it on held-out targets, without true values.
    center : bool
        The ridge pulls towards the factors that predict the mean, and otherwise towards 0.
    scale_rows : bool
        Fit every row at one size, so that rows may have units of their own. Without it, as
        published, rows of large values count for more. Shares under "logistic" are never scaled.
    lam : {"sum", "mean"} or float
        The lambda of linear targets: w1 + w2, half of that, or a number.
    w_solver : {"exact", "subgradient"}
        How each row's (w1, w2) is found.
    ties : {"kept", "dropped"}
        Whether pairs of equal values are among the comparisons, marked or in random order.
    flip_rate : float
        The share of the comparisons that is known to be reversed.
    clip : bool
        Keep predictions within the range of the values.
    tol : float
        The relative fall in loss at which to stop. With 0, all of `max_iter` iterations run.
    change_tol : float
        Stop too once no entry of a factor changes by more than this.
    max_iter : int
        The most iterations, after `alpha` has been chosen.
    random_state : int, optional
        Seeds the start and the held-out cells.

    Attributes
    ----------
    w_ : (n_rows, 2)
        Each row's (w1, w2).
    alpha_ : float
        The ridge that was used.
    loss_curve_ : (n_iter_,)
        The loss on the targets, with the ridge, after each iteration.
    n_iter_, n_passes_ : int
    """

    n_components: Count = 10
    _: KW_ONLY
    loss: Loss = "frobenius"
    targets: Literal["posterior", "linear"] = "posterior"
    solver: Literal["auto", "als", "mu", "pg"] = "auto"
    alpha: Amount | Literal["auto"] = "auto"
    center: bool = True
    scale_rows: bool = True
    lam: Annotated[float, Field(allow_inf_nan=False)] | Literal["sum", "mean"] = "sum"
    w_solver: Literal["exact", "subgradient"] = "exact"
    ties: Literal["kept", "dropped"] = "kept"
    flip_rate: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    clip: bool = True
    tol: Amount = 1e-3
    change_tol: Amount = 0.0
    max_iter: Count = 500
    random_state: RandomState = None

    row_factors_ = Fitted(ROW, COMPONENT)
    w_ = Fitted(ROW, _COEFFICIENT)
    alpha_ = Fitted()
    loss_curve_ = Fitted("iteration")
    n_iter_ = Fitted()
    bounds = Fitted("bound")

    _tensor: ClassVar[bool]
    _when_not_stored = MappingProxyType({"scale_rows": False})

    def fit(
        self,
        index: Any,
        comparisons: Any = None,
        values: Any = None,
        *,
        checkpoint: PathLike | None = None,
    ) -> Self:
        """Estimate the factors. Records may come in any order, and ids may be of any type.

        Each table is a pandas or Dask DataFrame, a Dataset, or a path to Zarr, Parquet or CSV.

        Parameters
        ----------
        index : table
            The cells that exist: `row`, `column`, and optionally `count`. Or the path of a store
            that holds all three tables, as `dfactor.uncouple` writes it.
        comparisons : table
            The table of `row`, `winner`, `loser`, and optionally `tie` and `count`.
        values : table, distribution or dict
            The table of `row`, `value`, and optionally `count`. In Python it may instead be a
            SciPy distribution for every row, or a dict with one for each.
        checkpoint : path, optional
            Where to record progress, so that the same call resumes after a crash.
        """
        self._check()
        ties = self.ties == "kept"
        sums = sum_release(index, comparisons, values, tensor=self._tensor, ties=ties)
        rows, sizes = sums.labels[0], tuple(map(len, sums.labels[1:]))
        divergence = divergence_of(self.loss)
        even_rows = self.scale_rows and not divergence.is_bounded
        with self._run(checkpoint, sums.sources) as run:
            b, a, counts, summary = sums.mapped(self._targets(sums), [prod(sizes)] * 3 + [SUMMARY])
            data = Blocks(run, b, {"weights": a, "counts": counts, "summary": summary})
            layout, rank = weighted.CellLayout(sizes, listed=True), int(self.n_components)
            weighted.require_room(data, layout, divergence, rank, self.solver)
            data.require_whole(
                16 * len(rows) * (rank + SUMMARY),
                "the factor of the rows",
                "Ask for fewer components",
            )
            summary = solving.summarise(data)
            self._check_summary(summary, rows)
            fit = solving.solve(data, summary, sizes, divergence, self._problem(), even_rows)
        self._warn_unless(fit.converged)

        lengths = np.prod([np.linalg.norm(factor, axis=0) for factor in fit.factors], axis=0)
        w, *others = (factor[:, np.argsort(-lengths, kind="stable")] for factor in fit.factors)
        in_frames = not self._tensor and (isinstance(index, pd.DataFrame) or is_dask_frame(index))
        container: Container = "frame" if in_frames else "xarray"
        axes, results = self._results(sums.labels[1:], others, container)
        coefficients = Axis.of_index(pd.Index(["w1", "w2"]), _COEFFICIENT, container)
        return self._learn(
            {ROW: Axis.of_index(rows, ROW, container), _COEFFICIENT: coefficients, **axes},
            sums.sources,
            row_factors_=w,
            w_=summary[:, [W1, W2]],
            alpha_=fit.ridge,
            loss_curve_=np.array(fit.losses),
            n_iter_=len(fit.losses),
            n_passes_=run.passes + 1,  # The read of the ids.
            bounds=np.array([summary[:, LOWEST].min(), summary[:, HIGHEST].max()]),
            **results,
        )

    def predict(self, cells: Any) -> Any:
        """The estimated value of each record of a table of cells, in its order.

        `cells` has the id columns of the index. A DataFrame gives a Series and a Dataset a
        DataArray, lazy if it is; a path or a dict gives an array. An unknown id is an error.
        """
        labels, factors = self._modes()
        return estimate(cells, labels, _clipped, factors, self._bounds)

    def top_columns(self, n: int = 10, *, rows: Any = None, exclude: Any = None) -> pd.DataFrame:
        """The `n` cells of each row with the highest estimates, best first.

        Parameters
        ----------
        n : int
            For each row. One with fewer cells left gets fewer.
        rows : list, optional
            The ids of the rows; by default all.
        exclude : table, optional
            Cells to pass over. With the index, the result is what each row has not seen.

        Returns
        -------
        DataFrame
            With the columns ``row``, ``rank`` (from 1), the other ids, and ``prediction``.
        """
        best = top_cells(*self._modes(), n, rows, exclude)
        return best.assign(**{PREDICTION: best[PREDICTION].clip(*self._bounds)})

    @property
    def factors_(self) -> list[Any]:
        container, components = self.learned.container, Axis.plain(COMPONENT, self._rank)
        return [
            label(factor, [Axis.of_index(ids, ids.name, container), components], container)
            for ids, factor in zip(*self._modes(), strict=True)
        ]

    @abstractmethod
    def _results(
        self, labels: list[pd.Index], factors: list[Array], container: Container
    ) -> tuple[dict[str, Axis], dict[str, Array]]:
        """The axes and the fitted attributes that hold the modes after the first."""

    @abstractmethod
    def _others(self) -> tuple[list[pd.Index], list[Array]]:
        """The inverse of `_results`."""

    def _modes(self) -> tuple[list[pd.Index], list[Array]]:
        labels, factors = self._others()
        return [self.learned.axes[ROW].index, *labels], [self.learned.values.row_factors_, *factors]

    @property
    def _rank(self) -> int:
        return int(self.learned.values.row_factors_.shape[1])

    @property
    def _bounds(self) -> tuple[float, float]:
        low, high = self.learned.values.bounds
        return (low, high) if self.clip else (0, divergence_of(self.loss).ceiling)

    def _check(self) -> None:
        check_parameters(self)
        if self.targets == "linear" and self.ties == "dropped" and self.lam != "sum":
            raise ValueError("With ties='dropped', linear targets are unbiased only for lam='sum'")
        if self.solver == "als" and not divergence_of(self.loss).is_quadratic:
            raise ValueError("solver='als' can minimise only loss='frobenius'. Use solver='auto'")

    def _check_summary(self, summary: Array, rows: pd.Index) -> None:
        if not summary[:, COMPARISONS].any():
            raise ValueError("There are no comparisons: every count is 0")
        divergence, ends = divergence_of(self.loss), summary[:, [LOWEST, HIGHEST]]
        for i, j in np.argwhere(divergence.outside(ends))[:1]:
            raise ValueError(f"{divergence.domain}, not {ends[i, j]:.6g}; see row={rows[i]}")

    def _targets(self, sums: ReleaseSums) -> Targets:
        values, counts = sums.pooled or (np.zeros(0), np.zeros(0))
        pooled = Distributions.of_counts(np.unique([0, len(values)]), values, counts)
        return Targets(
            self.targets,
            pooled,
            w_solver=self.w_solver,
            lam=self.lam,
            ties_dropped=self.ties == "dropped",
            flip_rate=self.flip_rate,
            ceiling=divergence_of(self.loss).ceiling,
        )

    def _problem(self) -> NMFProblem:
        return NMFProblem(
            int(self.n_components),
            solver=self.solver,
            ridge=self.alpha,
            centred=self.center,
            tol=self.tol,
            change_tol=self.change_tol,
            max_iter=self.max_iter,
            seed=seed_of(self.random_state),
        )


def _clipped(positions: list[Array], factors: list[Array], bounds: tuple[float, float]) -> Array:
    return np.clip(weighted.predict(factors, positions), *bounds)
