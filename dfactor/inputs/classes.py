"""Class labels of any type: reading them, ordering them, and handing them back."""

import warnings
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
from dask.base import compute
from sklearn.exceptions import DataConversionWarning

from dfactor.inputs.targets import aligned
from dfactor.labels.axes import Axis
from dfactor.labels.matrix import Matrix
from dfactor.ops.arrays import Array

CLASS = "class"


def class_labels(y: Any, matrix: Matrix, method: str) -> Any:
    """A NumPy or Dask vector with the label of each sample."""
    if y is None:
        raise ValueError(
            f"{method} requires y to be passed, but the target y is None. Give the class of each "
            "sample, or the name of a coordinate that holds it"
        )
    if np.ma.is_masked(y):  # As objects, so that whole numbers stay whole.
        y = np.where(y.mask, np.array(None), y.data)
    elif isinstance(y, list) and np.asarray(y).dtype.kind == "U":
        y = np.array(y, object)  # NumPy would turn a NaN among the words into the word "nan".
    labels = aligned(y, matrix, "y")
    if labels.shape[1:] == (1,):
        message = "A column-vector y was passed when a 1d array was expected"
        warnings.warn(message, DataConversionWarning, stacklevel=3)
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise ValueError(f"y must have one label for each sample, not the shape {labels.shape}")
    return labels if labels.dtype.kind != "T" else labels.astype(object)


def common_type(*labels: Any) -> np.dtype[Any]:
    """One that holds these arrays' labels, and turns no number into text."""
    kinds = {"number" if label.dtype.kind in "biuf" else label.dtype.kind for label in labels}
    return (
        np.result_type(*(label.dtype for label in labels)) if len(kinds) == 1 else np.dtype(object)
    )


def in_order(labels: list[Any], dtype: np.dtype[Any]) -> Array:
    """Sorted; by their text, if they cannot be compared."""
    try:
        labels = sorted(labels)
    except TypeError:
        labels = sorted(labels, key=repr)
    if dtype.kind in "mM":
        return np.array(labels, np.int64).view(dtype)
    return np.fromiter(labels, dtype, len(labels))


def class_axis(classes: Array, matrix: Matrix) -> Axis:
    if CLASS in (*matrix.features.dims, *matrix.samples.dims):
        raise ValueError(f"The data has a dim named {CLASS!r}, which the results need. Rename it")
    return Axis.of_index(pd.Index(_storable(classes)), CLASS)


def with_gaps(classes: Array, *, storable: bool = False) -> Array:
    """The classes and then NaN, in a type that holds both. Stored text has "" for its NaN."""
    classes = _storable(classes) if storable else classes
    kind = classes.dtype.kind
    if kind in "US" and storable:
        return np.append(classes, classes.dtype.type())
    if kind in "mM":
        return np.append(classes, np.array("NaT", classes.dtype))
    exact = kind in "biuf" and classes.astype(float).tolist() == classes.tolist()
    if storable and not exact:
        return with_gaps(classes.astype(str), storable=True)
    return np.append(classes if exact else classes.astype(object), np.nan)


def pick(codes: Any, choices: Array, count: int) -> Any:
    """``choices[codes]``. The code -1 is for no class, which must follow the `count` real ones."""
    if isinstance(codes, da.Array):
        meta = np.empty(0, choices.dtype)
        return codes.map_blocks(partial(pick, choices=choices, count=count), meta=meta)
    if len(choices) == count and (codes < 0).any():
        raise ValueError(
            f"A sample is wholly NaN, but these lazy predictions are {choices.dtype}, which has no "
            "NaN. Drop such samples, use predict_proba, or fit with labels of a type that has NaN"
        )
    return choices[codes]


def accuracy(codes: Any, classes: Array, truth: Any, weights: Any) -> float:
    weights = (codes >= 0) * np.nan_to_num(weights)
    right = pick(np.maximum(codes, 0), classes, len(classes)) == truth
    hits, total = compute((right * weights).sum(), weights.sum())
    return float(hits / total)


def _storable(classes: Array) -> Array:
    """Objects as numbers if they all are, and otherwise as text that tells them apart."""
    if classes.dtype.kind != "O":
        return classes
    if (typed := pd.Series(classes, dtype=object).infer_objects()).dtype.kind in "biuf":
        return np.asarray(typed)
    words = [str(one) for one in classes]
    return np.array(words if len(set(words)) == len(words) else [repr(one) for one in classes])
