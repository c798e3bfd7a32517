"""What kernel PCA finds, and the scores of new samples under it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dfactor.engine import Block, Blocks
from dfactor.ops.arrays import Array, scale_columns
from dfactor.ops.kernel_functions import Columns, Kernel, on_matrices
from dfactor.solvers.projection import complete_rows, with_empty_rows


@dataclass(frozen=True)
class Embedding:
    """Scores are ``(k(x, landmarks) - centre) @ coefficients``."""

    kernel: Kernel
    landmarks: Array
    """NaN in the features that were left out."""
    centre: Array
    coefficients: Array
    in_float32: bool
    """Whether that keeps enough digits."""


@dataclass(frozen=True)
class KernelPCAResult:
    embedding: Embedding
    values: Array
    """Eigenvalues of the centred Gram matrix."""
    total: float
    """Its trace."""
    missed: float
    """The part of that trace which lies outside the landmarks' span."""


def embed(data: Blocks, embedding: Embedding) -> Any:
    """Scores in the data's float type, lazy if the data is."""
    single = embedding.in_float32 and data.dtype == np.float32
    kernel, landmarks = embedding.kernel, np.nan_to_num(embedding.landmarks)
    if callable(kernel.kind):
        kernel = replace(kernel, kind=on_matrices(kernel.kind, landmarks))
    columns = kernel.against(landmarks, np.float32 if single else np.float64)
    model = (~np.isnan(embedding.landmarks[0]), columns, embedding.centre, embedding.coefficients)
    width = embedding.coefficients.shape[1]
    return data.map("transform", _scores, *model, width=width, dtype=data.dtype)


def _scores(block: Block, used: Array, columns: Columns, centre: Array, weights: Array) -> Array:
    x, observed = complete_rows(block, used)
    x = x if used.all() else scale_columns(x, used)
    centre, weights = centre.astype(columns.right.dtype), weights.astype(columns.right.dtype)
    parts = [np.subtract(values, centre, out=values) @ weights for values in columns.tiles(x)]
    return with_empty_rows(np.concatenate([weights[:0], *parts], dtype=x.dtype), observed)
