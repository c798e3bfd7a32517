"""Choosing the number of components of NMF."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dfactor.engine import one_blas_thread
from dfactor.labels.axes import Dims
from dfactor.models.base import MatrixEstimator
from dfactor.models.consensus import Several
from dfactor.models.non_negative import require_rank
from dfactor.models.parameters import Amount, Count, RandomState, Share, plain, seed_of
from dfactor.models.preprocess import Prepared, Preprocess
from dfactor.solvers.loop import Stop
from dfactor.solvers.nmf.rank import scan
from dfactor.store import PathLike

_MAX_ITER = 500


@dataclass(frozen=True, eq=False, repr=False)
class RankSelection:
    """What `select_rank` found. ``dfactor.plot.ranks`` draws it."""

    rank: int
    """The smallest rank whose held-out error cannot be told from the least; or, if that one is
    unstable, a lower one that is stable and within 5% of it."""
    table: pd.DataFrame
    """By rank: ``held_out_error``, its ``standard_error``, ``training_error`` and ``stability``."""
    n_passes_: int

    def __repr__(self) -> str:
        return f"{self.table.to_string(float_format='{:.4f}'.format)}\nRecommended: {self.rank}"


def select_rank(
    X: Any,
    ranks: Iterable[int] | None = None,
    *,
    dim: Dims = None,
    preprocess: Preprocess | None = None,
    n_init: int = 5,
    holdout: float = 0.2,
    tol: float = 1e-4,
    random_state: RandomState = None,
    checkpoint: PathLike | None = None,
) -> RankSelection:
    """Compare ranks of NMF by their held-out error and their stability, in shared passes.

    Parameters
    ----------
    X : array, sparse matrix, DataFrame, DataArray, Dataset, AnnData or path
        No negative values. Samples and features that are wholly NaN are left out.
    ranks : iterable of int, optional
        By default 1 to 15, or to half of the data's smaller side if that is less.
    dim : str or list of str, optional
        The sample dims; by default the first.
    preprocess : Preprocess, optional
        Give the same steps as to the model that will use the rank.
    n_init : int
        The random restarts of each rank. Stability compares them, and the best is judged.
    holdout : float
        The share of the samples that is kept out of the fits, to judge them.
    tol : float
        The relative fall in loss at which a fit stops.
    random_state : int, optional
        Seeds the split, the sample and the restarts.
    checkpoint : path, optional
        Where to record progress, so that the same call resumes after a crash.

    Returns
    -------
    RankSelection
        The recommended ``rank``, and a ``table``. Its errors are relative Frobenius norms, and
        its stability is the silhouette of the component that the restarts agree on least.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.poisson(10 * rng.gamma(0.5, size=(300, 3)) @ rng.gamma(0.5, size=(3, 60)))
    >>> select_rank(X, range(1, 7)).rank
    3
    """
    given = None if ranks is None else [plain(rank) for rank in ranks]
    search = RankSearch(given, n_init, holdout, tol, random_state, preprocess=preprocess)
    return search.run(X, dim, checkpoint)


@dataclass(eq=False, repr=False)
class RankSearch(MatrixEstimator):
    """The settings of `select_rank`, which reads and preprocesses its data as an estimator does."""

    ranks: list[Count] | None
    n_init: Several
    holdout: Share
    tol: Amount
    random_state: RandomState

    def run(self, X: Any, dim: Dims, checkpoint: PathLike | None) -> RankSelection:
        matrix = self._training_data(X, dim)
        usual = range(1, min(15, max(min(matrix.shape) // 2, 2)) + 1)
        ranks = sorted(set(usual if self.ranks is None else self.ranks))
        if len(ranks) < 2:
            raise ValueError(f"select_rank needs two or more ranks to compare, not {ranks}")
        require_rank(ranks[-1], *matrix.shape)
        stop, seed = Stop(self.tol, _MAX_ITER), seed_of(self.random_state)
        with self._running(matrix, checkpoint) as run, one_blas_thread():
            scanned = scan(matrix.blocks(run), ranks, self.n_init, self.holdout, stop, seed)
        rank, error = ranks[scanned.choice], np.sqrt(scanned.held_out)
        if rank == ranks[-1]:
            message = f"The held-out error is still falling at rank {rank}. Try higher ranks"
            warnings.warn(message, stacklevel=3)
        elif rank == ranks[0] > 1:
            message = f"The recommended rank, {rank}, is the lowest that was tried. Try lower ranks"
            warnings.warn(message, stacklevel=3)
        columns = {
            "held_out_error": error,
            "standard_error": np.sqrt(scanned.held_out + scanned.margin) - error,
            "training_error": np.sqrt(scanned.training),
            "stability": scanned.stability,
        }
        before = matrix.features.passes if isinstance(matrix.features, Prepared) else 0
        table = pd.DataFrame(columns, pd.Index(ranks, name="rank"))
        return RankSelection(rank, table, before + run.passes)
