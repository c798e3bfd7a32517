"""Preprocessing of counts, learned by a model's fit and replayed on whatever it is given."""

import warnings
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field
from sklearn.base import BaseEstimator

from dfactor.engine import Block, Run
from dfactor.labels.axes import Axis
from dfactor.labels.matching import (
    by_part,
    edges_of,
    label_table,
    locate,
    shared_along_dims,
    subset,
)
from dfactor.labels.matrix import Matrix, take_columns
from dfactor.models.parameters import Count, check_parameters
from dfactor.ops.arrays import Array, Rows
from dfactor.solvers import preprocessing
from dfactor.solvers.preprocessing import AsCounts, Steps, TableSteps

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]

_SHARE_WITHOUT_WARNING = 0.99
_LEAST_SHARE = 0.5


@dataclass(repr=False, kw_only=True)
class Preprocess(BaseEstimator):
    """Steps that a model applies to each block as it is read: ``PCA(50, preprocess=...)``.

    They run in the order below, and sparse data stays sparse. What they learn is saved with the
    model and replayed by its ``transform``. Each variable of a Dataset is treated on its own.

    Parameters
    ----------
    normalize : bool
        Bring each sample's total, its library size, to `target_sum`.
    target_sum : float, optional
        By default, the median of the library sizes that are not zero.
    log1p : bool
        Take log(1 + x). An AnnData that scanpy has logged is first taken back to its counts.
    n_top_features : int, optional
        Keep this many features: those whose variance over mean, before the logarithm, stands
        out most among features of a like mean. With None, all are kept.
    scale : bool
        Divide each feature by its standard deviation. Centring is left to the model.
    max_value : float, optional
        With `scale`, clip each value to this many standard deviations from its feature's mean.

    Examples
    --------
    >>> from dfactor import PCA
    >>> counts = np.random.default_rng(0).poisson(np.linspace(0.1, 5, 300), (100, 300))
    >>> pca = PCA(5, preprocess=Preprocess(n_top_features=40)).fit(counts)
    >>> pca.n_features_in_, pca.components_.shape, pca.transform(counts).shape
    (300, (5, 40), (100, 5))
    """

    normalize: bool = True
    target_sum: Positive | None = None
    log1p: bool = True
    n_top_features: Count | None = 2000
    scale: bool = False
    max_value: Positive | None = None

    def learn(self, matrix: Matrix, run: Run) -> Matrix:
        """`matrix` as the model is to see it. Its features are `Prepared`."""
        check_parameters(self)
        if self.max_value and not self.scale:
            raise ValueError("Preprocess's max_value counts standard deviations: set scale=True")
        if self.target_sum and not self.normalize:
            raise ValueError("Preprocess's target_sum has no use with normalize=False")
        matrix = _as_counts(matrix) if self.log1p else matrix
        if run.planning:
            run.plan_ahead("1 or 2 to preprocess")
            return self._foreseen(matrix)
        data, features = matrix.blocks(run), matrix.features
        profile = preprocessing.profile(
            data, edges_of(features), self.normalize, self.target_sum, self.log1p, self.scale
        )
        pairs = zip(
            by_part(features, profile.mean), by_part(features, profile.variance), strict=True
        )
        raw, scores = zip(*(preprocessing.dispersions(*pair) for pair in pairs), strict=True)
        kept = shared_along_dims(
            features, np.concatenate([self._choose(score) for score in scores])
        )
        statistics = np.stack([profile.mean, np.concatenate(raw), np.concatenate(scores)])
        recipe = PreprocessRecipe(
            features, kept, statistics, profile.targets, bool(self.log1p), None, bool(self.log1p)
        )
        chosen = subset(features, kept)
        if self.scale:
            known = profile.logged if self.log1p else (profile.mean, profile.variance)
            if known is None:
                mean, variance = preprocessing.spread_after(data, recipe.steps(features))
            else:
                mean, variance = (values[kept] for values in known)
            recipe = replace(recipe, scaling=preprocessing.scaling(mean, variance, self.max_value))

        cell = data.dtype.itemsize + 4 * data.sparse
        row_bytes = float(profile.stored[kept].sum()) * cell
        ready = replace(matrix.then(recipe.steps(features), chosen), row_bytes=row_bytes)
        n, p = ready.shape
        if n < p and data.fits(n * row_bytes):  # Solvers would rather work on the transpose.
            values = ready.blocks(run).collect("preprocess", _rows, last=True)
            ready = replace(ready, values=values, steps=(), row_bytes=None)
        return replace(ready, features=Prepared.of(chosen, recipe, run.passes))

    def learned_from_data(self) -> str:
        """The settings under which nothing is, in place of those under which something is."""
        changes = {
            "n_top_features=None": self.n_top_features is not None,
            "a target_sum": self.normalize and self.target_sum is None,
            "scale=False": self.scale,
        }
        return " and ".join(change for change, needed in changes.items() if needed)

    def _foreseen(self, matrix: Matrix) -> Matrix:
        """For a plan: a matrix of the size that `learn` would leave."""
        sizes = [part.size for part in matrix.features.parts]
        kept = np.concatenate([np.arange(size) < (self.n_top_features or size) for size in sizes])
        kept = shared_along_dims(matrix.features, kept)
        step = partial(take_columns, columns=np.flatnonzero(kept))
        return matrix.then(step, subset(matrix.features, kept))

    def _choose(self, scores: Array) -> Array:
        if self.n_top_features is None or self.n_top_features >= len(scores):
            return np.ones(len(scores), bool)
        return preprocessing.most_variable(scores, self.n_top_features)


@dataclass(frozen=True, eq=False)
class PreprocessRecipe:
    """What preprocessing learned from the training data."""

    features: Axis
    """All of the input's."""
    kept: Array
    statistics: Array
    """The mean, dispersion and normalised dispersion of each input feature."""
    targets: Array | None
    log1p: bool
    scaling: Array | None
    undoes_log: bool | None
    """None in a model that was saved before logged data was told from counts."""

    def values(self) -> dict[str, Any]:
        """As fitted attributes."""
        return {f"raw_{field.name}": getattr(self, field.name) for field in fields(self)[1:]}

    @classmethod
    def of(cls, features: Axis, values: Any) -> "PreprocessRecipe":
        return cls(features, *(getattr(values, f"raw_{field.name}") for field in fields(cls)[1:]))

    def table(self) -> pd.DataFrame:
        mean, raw, score = self.statistics
        columns = {
            "means": np.log1p(mean.clip(min=0)),
            "dispersions": raw,
            "dispersions_norm": score,
        }
        index = self.features.index
        if len(self.features.parts) > 1 or len(self.features.dims) > 1:
            index = pd.MultiIndex.from_frame(label_table(self.features, np.arange(len(mean))))
        return pd.DataFrame({"highly_variable": self.kept, **columns}, index)

    def as_counts(self, matrix: Matrix) -> Matrix:
        return _as_counts(matrix) if self.undoes_log else matrix

    def steps(self, given: Axis) -> Steps:
        """The steps for data with the `given` features.

        Its library sizes count only the training features, so that others change nothing.
        """
        places = locate(self.features, given, self.kept)
        columns = (
            by_part(self.features, values) for values in (places, self.kept, self.statistics[0])
        )
        tables = []
        for number, (place, kept, mean) in enumerate(zip(*columns, strict=True)):
            there, target = place >= 0, None
            if self.targets is not None:
                target = float(self.targets[number]) * _share(mean, there)
            library = None if there.sum() == given.size else np.sort(place[there])
            tables.append(TableSteps(place[kept], target, library))
        return Steps(tuple(tables), self.log1p, self.scaling)


@dataclass(frozen=True, eq=False, kw_only=True)
class Prepared(Axis):
    """Features that preprocessing left. They carry its results to the model that learns them."""

    recipe: PreprocessRecipe
    passes: int

    @classmethod
    def of(cls, axis: Axis, recipe: PreprocessRecipe, passes: int = 0) -> "Prepared":
        attributes = {field.name: getattr(axis, field.name) for field in fields(Axis)}
        return cls(**attributes, recipe=recipe, passes=passes)


def _as_counts(matrix: Matrix) -> Matrix:
    return matrix.then(AsCounts(tuple(edges_of(matrix.features).tolist()), matrix.log_marks))


def _share(mean: Array, there: Array) -> float:
    """How much of a typical training sample's library lay in the features that are `there`."""
    if there.all():
        return 1.0
    share = float(np.nansum(mean[there]) / np.nansum(mean))
    lacking = (
        f"X lacks {(~there).sum()} of the training features, which held {1 - share:.1%} of the "
        "counts, so its library sizes"
    )
    if share < _LEAST_SHARE:
        raise ValueError(f"{lacking} cannot be estimated. Pass the counts of all features")
    if share < _SHARE_WITHOUT_WARNING:
        warnings.warn(f"{lacking} are estimated from the rest", stacklevel=2)
    return share


def _rows(block: Block) -> Rows:
    return block.x
