"""Samples placed by two of their scores."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import colormaps
from matplotlib.colors import to_rgba_array
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from dfactor.engine import Run
from dfactor.inputs.containers import as_matrix
from dfactor.inputs.targets import aligned
from dfactor.labels.axes import COMPONENT
from dfactor.ops.arrays import Array, dense
from dfactor.plot.canvas import BLUE, panel, style

_MOST_CLASSES = 20
_OTHER = "#d9d9d9"


def scores(
    values: Any,
    color: Any = None,
    *,
    components: tuple[int, int] = (0, 1),
    max_points: int = 20_000,
    ax: Any = None,
) -> Figure:
    """A scatter plot of what ``transform`` returned.

    Parameters
    ----------
    values : array, DataFrame or DataArray, lazy or not
    color : str, array, Series or DataArray, optional
        A coordinate of the samples, or a value for each, matched by label. Text and a few whole
        numbers get a legend; other numbers and dates get a colour bar.
    components : (int, int)
        Those along x and y.
    max_points : int
        More samples than this are thinned at random, in one pass, and the title says so.
    ax : Axes, optional
    """
    named = isinstance(values, xr.DataArray) and COMPONENT in values.dims
    matrix = as_matrix(values, [d for d in values.dims if d != COMPONENT] if named else None)
    n, k = matrix.shape
    if len(components) != 2 or not all(0 <= component < k for component in components):
        raise ValueError(f"components must be two of 0 to {k - 1}, not {components}")
    if max_points < 1:
        raise ValueError(f"max_points must be 1 or more, not {max_points}")
    rng = np.random.default_rng(0)
    chosen = np.sort(rng.choice(n, min(n, max_points), replace=False))
    labels = None if color is None else aligned(color, matrix, "color")
    if labels is not None and labels.ndim != 1:
        raise ValueError("color must have one value for each sample")
    with Run("plot") as run:
        points = dense(matrix.blocks(run).take(chosen))[:, list(components)]
    # In the order of the data, the last class would cover the others.
    order = rng.permutation(len(chosen))
    look = {"s": np.clip(12_000 / len(chosen), 2, 30), "linewidths": 0, "rasterized": n > 2000}
    with style():
        figure, ax = panel(ax, (7, 5))
        dots = ax.scatter(*points[order].T, color=BLUE if labels is None else None, **look)
        if labels is not None:
            name = color if isinstance(color, str) else getattr(color, "name", None)
            _paint(ax, dots, np.asarray(labels[chosen])[order], str(name or ""))
        ax.set(xlabel=f"component {components[0]}", ylabel=f"component {components[1]}")
        ax.set_title(f"{len(chosen):,} of {n:,} samples" if len(chosen) < n else "")
    return figure


def _paint(ax: Any, dots: Any, labels: Array, name: str) -> None:
    kind = labels.dtype.kind
    if kind in "fM" or (kind in "iu" and len(np.unique(labels)) > _MOST_CLASSES):
        dots.set_array(date2num(labels) if kind == "M" else labels)
        dots.set_cmap(colormaps["viridis"].with_extremes(bad=_OTHER))
        bar = ax.figure.colorbar(dots, ax=ax, label=name)
        if kind == "M":
            bar.locator = AutoDateLocator()
            bar.formatter = ConciseDateFormatter(bar.locator)
        return
    series = pd.Series(labels)
    classes = pd.Categorical(series.value_counts().index[:_MOST_CLASSES]).categories
    codes = classes.get_indexer(series)
    pairs = colormaps["tab20"](np.r_[0:20:2, 1:20:2])  # The strong shades first.
    palette = np.vstack([pairs[: len(classes)], to_rgba_array(_OTHER)])
    dots.set_facecolor(palette[codes])
    names = [*map(str, classes), *["other or missing"] * bool((codes < 0).any())]
    marks = [Line2D([], [], color=colour, marker="o", linestyle="none") for colour in palette]
    place = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "frameon": False}
    ax.legend(marks[: len(names)], names, title=name, fontsize="small", **place)
