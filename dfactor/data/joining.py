"""Several tables about the same samples, side by side, as a Dataset's variables are."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import xarray as xr

from dfactor.data.containers import Dims, as_matrix
from dfactor.data.labels import Axis
from dfactor.data.matching import positions
from dfactor.data.matrix import Matrix
from dfactor.data.partitions import together
from dfactor.data.selection import renamed
from dfactor.data.side_by_side import side_by_side


def as_joined(tables: Mapping[Hashable, Any], dim: Dims) -> Matrix:
    """The samples are in the order of the first table; the others are matched by label.

    Each table's name goes before its feature dims, as in ``rna_gene``.
    """
    if not tables:
        raise ValueError("The dict of tables is empty")
    paired = zip(tables, together(*tables.values(), spare_rows=False), strict=True)
    matrices = {name: as_matrix(table, dim) for name, table in paired}
    samples, values, parts, coords = next(iter(matrices.values())).samples, [], [], []
    for name, matrix in matrices.items():
        if len(matrix.features.parts) > 1:
            raise ValueError(f"The table {name!r} has several variables. Give each its own name")
        order = positions(samples, matrix.samples, "samples", f"The table {name!r}")
        if (extra := matrix.shape[0] - samples.size) > 0:
            raise ValueError(
                f"The table {next(iter(tables))!r} lacks {extra} of the samples of {name!r}. Keep "
                "the samples that all tables have, or add the others as rows of NaN"
            )
        values.append(matrix.values if order is None else matrix.values[order])
        features = renamed(matrix.features, add=f"{name}_")
        parts.append(replace(features.parts[0], name=name))
        coords += [] if features.coords is None else [features.coords]
    return Matrix(
        side_by_side(values),
        samples,
        Axis("xarray", tuple(parts), xr.merge(coords)),
        sources=tuple(source for matrix in matrices.values() for source in matrix.sources),
        log_marks=tuple(next(iter(matrix.log_marks), None) for matrix in matrices.values()),
    )
