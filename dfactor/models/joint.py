"""Joint NMF of several tables that share their samples."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from dfactor.inputs.weights import Observed, feature_weights
from dfactor.labels.axes import COMPONENT, Axis, Dims
from dfactor.labels.matching import by_part
from dfactor.labels.matrix import Matrix
from dfactor.models.learned import Fitted
from dfactor.models.nmf import NMF
from dfactor.models.preprocess import Positive
from dfactor.ops.arrays import Array, divide
from dfactor.ops.divergence import divergence_of
from dfactor.solvers.nmf.balance import feature_masses
from dfactor.store import PathLike

TABLE = "table"


@dataclass(eq=False, repr=False)
class JointNMF(NMF):
    """NMF of several tables with one set of scores, in which each table counts equally.

    The tables are the variables of a Dataset, or the values of a dict. Each one's loss is divided
    by its sum of squares (for another loss, of x to the power beta), so that neither its units nor
    its width decide its weight. The components stay in each table's own units.

    It has all the parameters and attributes of `NMF`, and those below.

    Parameters
    ----------
    importance : dict, optional
        By table, a factor on its weight. Those that are not named have 1. In the shell, as JSON.

    Attributes
    ----------
    table_weights_ : (n_tables,)
        What each table's loss was multiplied by.
    table_shares_ : (n_components, n_tables)
        How each component's weighted mass is split among the tables.

    Examples
    --------
    >>> usage = np.array([[1.0, 0], [0, 1], [2, 1]])
    >>> tables = {"rna": usage @ [[900, 0, 900], [0, 0, 0]], "protein": usage @ [[0], [1]]}
    >>> JointNMF(2).fit(tables).table_shares_.round(2).values
    array([[1., 0.],
           [0., 1.]])
    """

    _: KW_ONLY
    importance: dict[str, Positive] | None = None

    table_weights_ = Fitted(TABLE)
    table_shares_ = Fitted(COMPONENT, TABLE)

    def fit(  # type: ignore[override]
        self,
        X: Any,
        y: None = None,
        *,
        dim: Dims = None,
        weights: Any = None,
        checkpoint: PathLike | None = None,
    ) -> Self:
        """Find the components of the tables. The scores are not kept: `transform` gives them.

        Parameters
        ----------
        X : Dataset, dict or path
            A dict may hold any kind of matrix. All must have the same samples, in any order.
        dim : str or list of str, optional
            The sample dims; by default the first.
        weights : Dataset, dict or str, optional
            The weight of each feature's error within its table.
        checkpoint : path, optional
            Where to record progress, so that the same call resumes after a crash.
        """
        matrix = self._training_data(X, dim)
        features = matrix.features
        names = [str(part.name or TABLE) for part in features.parts]
        if unknown := sorted(set(self.importance or ()) - set(names)):
            raise ValueError(f"importance names {unknown[0]!r}, but the tables are {names}")
        within = np.ones(features.size) if weights is None else feature_weights(weights, features)
        divergence = divergence_of(self.loss)
        beta = 1.0 if divergence.is_bounded else divergence.degree
        balance, passes = self._balance(matrix, names, within, beta)
        factors = np.repeat(balance, [part.size for part in features.parts])
        units = factors ** (-1 / beta) if beta > 0 else None
        self._fit(Observed(matrix, by_feature=within * factors), checkpoint, units=units)
        fitted = self.learned.values
        h = np.nan_to_num(fitted.components_.astype(np.float64))
        masses = _by_table(features, (h > 0) * np.where(h, h, 1) ** beta * fitted.feature_weights_)
        fitted.table_weights_ = balance
        fitted.table_shares_ = divide(masses, masses.sum(axis=1, keepdims=True))
        fitted.n_passes_ += passes
        self.learned.axes[TABLE] = Axis.of_index(pd.Index(names), TABLE, features.container)
        return self

    def _balance(
        self, matrix: Matrix, names: list[str], within: Array, beta: float
    ) -> tuple[Array, int]:
        """The factor on each table, which leaves the data's mass as it is; and the passes."""
        if len(names) == 1:
            return np.ones(1), 0
        with self._running(matrix) as run:
            data = matrix.blocks(run)
            run.plan_ahead("1 for the balance")
            if run.planning:
                return np.ones(len(names)), 1
            masses = _by_table(matrix.features, feature_masses(data, beta) * within)
        if not masses.all():
            raise ValueError(f"Every value of the table {names[masses.argmin()]!r} is zero or NaN")
        importance = np.array([(self.importance or {}).get(name, 1.0) for name in names])
        return importance / importance.sum() * masses.sum() / masses, run.passes


def _by_table(features: Axis, values: Array) -> Array:
    return np.stack([part.sum(axis=-1) for part in by_part(features, values)], axis=-1)
