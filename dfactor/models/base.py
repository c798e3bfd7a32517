"""What every estimator shares: reading the input, holding what was learned, and saving it."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from types import MappingProxyType, SimpleNamespace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning, NotFittedError

from dfactor.engine import CellError, Run
from dfactor.engine.expand import expand
from dfactor.inputs.containers import as_joined, as_matrix, without_component_dim
from dfactor.io.sources import marked
from dfactor.labels.axes import COMPONENT, FEATURE, Axis, Dims, joined, label
from dfactor.labels.matching import positions, renamed
from dfactor.labels.matrix import Matrix
from dfactor.models.by_partition import ROW_BY_ROW, by_partition
from dfactor.models.learned import Fitted, Learned
from dfactor.models.parameters import check_parameters
from dfactor.models.preprocess import Prepared, Preprocess, PreprocessRecipe
from dfactor.models.top_entries import top_features
from dfactor.ops.arrays import Array, dense
from dfactor.solvers.preprocessing import RawCellError
from dfactor.solvers.projection import Projection, project
from dfactor.store import PathLike, storable

# A saved model holds the features before and after preprocessing, under dims that must differ.
_RAW = "raw_"
_RAW_FEATURE = _RAW + FEATURE


def read_matrix(X: Any, dim: Dims, features: Axis | None = None) -> Matrix:
    # SciPy's DOK format is a dict too.
    return without_component_dim(
        as_joined(X, dim) if type(X) is dict else as_matrix(X, dim, features)
    )


def _in_memory(axis: Axis) -> Axis:
    """A model's labels must outlive the store that it was fitted on."""
    if axis.coords is None or all(coord.chunks is None for coord in axis.coords.variables.values()):
        return axis
    return replace(axis, coords=axis.coords.compute())


class Estimator(BaseEstimator):
    """A subclass is a dataclass of annotated parameters, with a `Fitted` for each result."""

    n_passes_ = Fitted()
    _when_not_stored: ClassVar[Mapping[str, Any]] = MappingProxyType({})
    """The value of a parameter in a model that was saved before it existed."""

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the model to a Zarr store that `dfactor.load` and xarray can open.

        The store is complete or absent. With `overwrite`, it replaces one that dfactor wrote.
        """
        from dfactor.models.saving import save

        save(self, path, overwrite=overwrite)

    def to_dataset(self) -> xr.Dataset:
        """The fitted arrays as one Dataset, named without their last underscore."""
        from dfactor.models.saving import as_dataset

        return as_dataset(self, private=False)

    def result(self, X: Any, dim: Dims = None) -> xr.Dataset:
        """What the accessor returns: the fitted arrays, and what the model makes of `X`."""
        fitted = self.to_dataset()
        return storable(joined({**fitted, **self.outputs(X, dim)}).assign_attrs(fitted.attrs))

    def outputs(self, X: Any, dim: Dims = None) -> dict[str, Any]:
        """What the model makes of labelled data, by name. ``dfactor transform`` writes these."""
        return {}

    @property
    def learned(self) -> Learned:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first")
        return self._learned

    @classmethod
    @cache
    def declared(cls) -> dict[str, Fitted]:
        members = {
            name: value for ancestor in cls.__mro__[::-1] for name, value in vars(ancestor).items()
        }
        return {name: value for name, value in members.items() if isinstance(value, Fitted)}

    def __sklearn_is_fitted__(self) -> bool:
        return "_learned" in vars(self)

    def _warn_unless(self, converged: bool, stacklevel: int = 3) -> None:
        """For estimators that have `tol` and `max_iter`. With no tolerance, none is missed."""
        if not converged and (self.tol or getattr(self, "change_tol", 0)):
            name = type(self).__name__
            message = f"{name} has not converged in max_iter={self.max_iter} iterations. Raise it"
            warnings.warn(message, ConvergenceWarning, stacklevel=stacklevel)

    def _run(self, checkpoint: PathLike | None = None, sources: tuple[str, ...] = ()) -> Run:
        settings = self.get_params() if checkpoint else None
        return Run(type(self).__name__, checkpoint, settings, sources)

    @contextmanager
    def _running(self, matrix: Matrix, checkpoint: PathLike | None = None) -> Iterator[Run]:
        """The passes over `matrix`. An error about a cell comes out with the cell's labels."""
        try:
            with self._run(checkpoint, matrix.sources) as run:
                yield run
        except CellError as error:
            features = matrix.features
            if isinstance(error, RawCellError):
                features = matrix.raw_features or features
            if features.container == "array":
                raise
            where = matrix.samples.describe(error.row), features.describe(error.column)
            raise type(error)(error.cause, error.row, error.column, ", ".join(where)) from None

    def _learn(self, axes: dict[str, Axis], sources: tuple[str, ...], **values: Any) -> Self:
        """Take on a fit's results all at once, so that one that fails leaves the last intact."""
        values = dict.fromkeys(self.declared()) | values
        axes = {name: _in_memory(axis) for name, axis in axes.items()}
        self._learned = Learned(SimpleNamespace(**values), axes, sources)
        return self


@dataclass(eq=False, repr=False, kw_only=True)
class MatrixEstimator(Estimator):
    """An estimator of samples by features. Its results are about those that `preprocess` keeps."""

    preprocess: Preprocess | None = None

    raw_kept = Fitted(_RAW_FEATURE)
    raw_statistics = Fitted("raw_statistic", _RAW_FEATURE)
    raw_targets = Fitted("raw_table")
    raw_log1p = Fitted()
    raw_undoes_log = Fitted()
    raw_scaling = Fitted("raw_bound", FEATURE)

    def __init_subclass__(cls, **options: Any) -> None:
        for name in set(ROW_BY_ROW) & set(vars(cls)):
            setattr(cls, name, by_partition(vars(cls)[name]))
        super().__init_subclass__(**options)

    @property
    def recipe(self) -> PreprocessRecipe | None:
        """What `preprocess` learned, if there was any."""
        learned = self.learned
        if _RAW_FEATURE not in learned.axes:
            return None
        return PreprocessRecipe.of(renamed(learned.axes[_RAW_FEATURE], remove=_RAW), learned.values)

    @property
    def feature_statistics_(self) -> pd.DataFrame:
        """How `preprocess` judged each input feature, in the columns that scanpy uses."""
        if (recipe := self.recipe) is None:
            raise AttributeError("This model was fitted without preprocess")
        return recipe.table()

    @property
    def n_features_in_(self) -> int:
        return self._features_in().size

    @property
    def feature_names_in_(self) -> Array:
        names = self._features_in().index
        if names.inferred_type != "string":
            raise AttributeError("The features that this model was fitted on have no names")
        return np.asarray(names, object)

    def named_features(self) -> Axis:
        """The model's features. Unlabelled ones that were chosen go by their place in the input."""
        features, recipe = self.learned.axes[FEATURE], self.recipe
        if recipe is None or features.container != "array":
            return features
        return Axis.of_index(pd.Index(np.flatnonzero(recipe.kept)), FEATURE)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _training_data(self, X: Any, dim: Dims) -> Matrix:
        """A `Matrix` is taken as ready: it is what another estimator's fit hands on."""
        check_parameters(self)
        if isinstance(X, Matrix):
            return X
        matrix = read_matrix(X, dim)
        if self.preprocess is None:
            return matrix
        with self._running(matrix) as run:
            return self.preprocess.learn(matrix, run)

    def _new_data(self, X: Any, dim: Dims) -> Matrix:
        """`X` with the model's features, in the model's order, and preprocessed as in the fit."""
        return self._as_fitted(read_matrix(X, dim, self._features_in()))

    def _as_fitted(self, matrix: Matrix) -> Matrix:
        recipe, features = self.recipe, self._features_in()
        unlabelled = "array" in (features.container, matrix.features.container)
        if unlabelled and matrix.shape[1] != features.size:
            raise ValueError(
                f"X has {matrix.shape[1]} features, but {type(self).__name__} is expecting "
                f"{features.size} features as input"
            )
        if recipe is None:
            return matrix.matched(features)
        prepared = Prepared.of(self.learned.axes[FEATURE], recipe)
        return recipe.as_counts(matrix).then(recipe.steps(matrix.features), prepared)

    def _features_in(self) -> Axis:
        recipe = self.recipe
        return self.learned.axes[FEATURE] if recipe is None else recipe.features

    def _learn(self, axes: dict[str, Axis], sources: tuple[str, ...], **values: Any) -> Self:
        if isinstance(features := axes.get(FEATURE), Prepared):
            axes = axes | {_RAW_FEATURE: renamed(features.recipe.features, add=_RAW)}
            values |= features.recipe.values()
            values["n_passes_"] += features.passes
        return super()._learn(axes, sources, **values)


class Decomposition(ClassNamePrefixFeaturesOutMixin, TransformerMixin, MatrixEstimator):
    """A matrix estimator whose `transform` gives each sample a score on each component."""

    n_components_ = Fitted()

    def fit_transform(self, X: Any, y: Any = None, *, dim: Dims = None, **options: Any) -> Any:
        """``fit(X).transform(X)``."""
        return self.fit(X, y, dim=dim, **options).transform(X, dim=dim)

    def outputs(self, X: Any, dim: Dims = None) -> dict[str, Any]:
        return {"scores": self.transform(X, dim=dim)}

    def top_features(self, n: int = 10, *, distinctive: bool = False) -> pd.DataFrame:
        """The `n` features with the largest loadings, in size, on each component.

        Parameters
        ----------
        n : int
            For each component, and for each variable of a Dataset.
        distinctive : bool
            Rank by how far a loading exceeds the feature's largest on any other component, so
            that features which are high everywhere do not lead every list.

        Returns
        -------
        DataFrame
            Indexed by ``component`` and ``rank``, with the feature's labels and its ``loading``.
        """
        return top_features(self.loadings(), self.named_features(), n, distinctive)

    def loadings(self) -> Array:
        """The components as a plain array, (n_components, n_features)."""
        for name, fitted in self.declared().items():
            value = getattr(self.learned.values, name)
            if name.endswith("_") and value is not None and {*fitted.dims} == {COMPONENT, FEATURE}:
                return np.asarray(value if fitted.dims[0] == COMPONENT else value.T)
        raise ValueError(f"The components of {type(self).__name__} have no loadings on features")

    @property
    def _n_features_out(self) -> int:
        return int(self.n_components_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _project(self, X: Any, dim: Dims, projection: Projection) -> Any:
        matrix = self._new_data(X, dim)
        with self._running(matrix) as run:
            data = matrix.transposed(run) if matrix.stored_wide else matrix.blocks(run)
            return self._as_scores(project(data, projection, self.n_components_), matrix)

    def _as_scores(self, values: Any, matrix: Matrix) -> Any:
        if matrix.samples.container == "array":
            return values
        components = Axis.plain(COMPONENT, values.shape[1])
        labelled = label(values, [matrix.samples, components], matrix.samples.container)
        return marked(labelled, matrix.sources)

    def _expand(self, scores: Any, basis: Array, offset: Array) -> Any:
        """``scores @ basis + offset``, with the labels of the samples and the model's features."""
        components = Axis.plain(COMPONENT, len(basis))
        matrix = as_matrix(scores, None, components)
        if matrix.samples.container == "xarray":
            components = Axis.of_index(pd.RangeIndex(len(basis)), COMPONENT, "xarray")
        order = positions(components, matrix.features, "components", "The scores")
        values = matrix.values if order is None else matrix.values[:, order]
        values = dense(values) if hasattr(values, "toarray") else values
        values = expand(values, basis.astype(matrix.dtype), offset.astype(matrix.dtype))
        return label(values, [matrix.samples, self.learned.axes[FEATURE]], matrix.samples.container)
