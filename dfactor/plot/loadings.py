"""Components as bars, curves, maps or images, whichever their features call for."""

from collections.abc import Hashable, Iterable
from math import ceil, prod
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import colormaps
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure

from dfactor.labels.axes import COMPONENT, Axis, label
from dfactor.models.base import Decomposition
from dfactor.plot.canvas import BLUE, RED, style

_SHOWN = 20
_COLUMNS = 5
_LONGEST_LABEL = 24
_HORIZONTAL = ("lon", "longitude", "x")


def components(
    model: Any,
    which: Iterable[int] | None = None,
    *,
    top: int = 10,
    shape: tuple[int, int] | None = None,
) -> Figure:
    """A panel for each component, and for each variable of a Dataset or factor of a tensor.

    Named features are bars, ordered ones a curve, and those along two dims a map or an image.

    Parameters
    ----------
    model : estimator, or DataArray or Dataset with a ``component`` dim
    which : iterable of int, optional
        By default, the first 20.
    top : int
        How many bars: those of the largest loadings.
    shape : (int, int), optional
        Shows flat features as images of this height and width.
    """
    arrays = {name: _drawable(array, shape) for name, array in _loadings(model).items()}
    k = next(iter(arrays.values())).sizes[COMPONENT]
    numbers = list(range(min(k, _SHOWN)) if which is None else which)
    if not numbers or not all(0 <= number < k for number in numbers) or top < 1:
        raise ValueError(f"Choose components from 0 to {k - 1}, and one or more top features")
    bands = ceil(len(numbers) / _COLUMNS)
    columns, rows = ceil(len(numbers) / bands), bands * len(arrays)
    height = max(_height(array, top) for array in arrays.values())
    with style():
        figure = plt.figure(figsize=(2.9 * columns, height * rows), layout="constrained")
        grid = figure.add_gridspec(rows, columns)
        for place, number in enumerate(numbers):
            for offset, (name, array) in enumerate(arrays.items()):
                ax = figure.add_subplot(
                    grid[place // columns * len(arrays) + offset, place % columns]
                )
                component = array.isel({COMPONENT: number})
                if component.ndim == 2:
                    _image(ax, component, signed=bool((array < 0).any()))
                elif _is_named(component):
                    _bars(ax, component, top)
                else:
                    _curve(ax, component)
                title = f"component {component[COMPONENT].item()}" + f": {name}" * (len(arrays) > 1)
                ax.set_title(title, fontsize="medium")
                ax.tick_params(labelsize="small")
    return figure


def _loadings(model: Any) -> dict[Hashable, xr.DataArray]:
    if hasattr(type(model), "factors_"):
        factors = (_factor(number, factor) for number, factor in enumerate(model.factors_))
        return {factor.dims[0]: factor for factor in factors}
    if isinstance(model, Decomposition):
        values = model.loadings()
        axes = [Axis.plain(COMPONENT, len(values)), model.named_features()]
        model = label(values, axes, "xarray")
    elif not isinstance(model, xr.DataArray | xr.Dataset):
        raise ValueError(f"{type(model).__name__} has no components to draw")
    arrays = {None: model} if isinstance(model, xr.DataArray) else model.data_vars
    if "components" in arrays:  # An accessor's result, which also holds the scores.
        arrays = {None: arrays["components"]}
    drawable = {
        name: array for name, array in arrays.items() if COMPONENT in array.dims and array.ndim > 1
    }
    if not drawable:
        raise ValueError("There are no loadings to draw: nothing has a component dim and another")
    return drawable


def _factor(number: int, factor: Any) -> xr.DataArray:
    if isinstance(factor, xr.DataArray):
        return factor
    coords = {COMPONENT: np.arange(factor.shape[1])}
    dim = f"mode {number}"
    if isinstance(factor, pd.DataFrame):
        dim = factor.index.name or dim
        coords[dim] = factor.index.to_numpy()
    return xr.DataArray(np.asarray(factor), coords, (dim, COMPONENT))


def _drawable(array: xr.DataArray, shape: tuple[int, int] | None) -> xr.DataArray:
    array = array.transpose(COMPONENT, ...).compute()
    if shape is not None:
        if prod(shape) != array[0].size:
            raise ValueError(f"shape={shape} does not hold the {array[0].size} features")
        pixels = array.to_numpy().reshape(-1, *shape)
        return xr.DataArray(pixels, {COMPONENT: array[COMPONENT]}, (COMPONENT, "y", "x"))
    if array.ndim > 3:
        array = array.squeeze([dim for dim in array.dims[1:] if array.sizes[dim] == 1])
    if array.ndim > 3:
        raise ValueError(
            f"A picture has two dims, but the features have {array.dims[1:]}. Select along the "
            "others, as in plot.components(model.components_.isel(...))"
        )
    return array


def _is_named(array: xr.DataArray) -> bool:
    """Whether the order of the features means nothing."""
    dim = array.dims[-1]
    if dim not in array.indexes:
        return array.sizes[dim] <= _SHOWN
    index = array.indexes[dim]
    ordered = index.is_monotonic_increasing or index.is_monotonic_decreasing
    if index.dtype.kind in "iu":  # Ids have gaps, and positions or hours do not.
        ordered = ordered and len(np.unique(np.diff(index))) == 1
    return not (index.dtype.kind in "iufmM" and ordered)


def _height(array: xr.DataArray, top: int) -> float:
    named = array.ndim == 2 and _is_named(array)
    return 0.8 + 0.18 * min(top, array.shape[1]) if named else 2.3


def _bars(ax: Any, array: xr.DataArray, top: int) -> None:
    (dim,) = array.dims
    array = array if dim in array.indexes else array.assign_coords({dim: array[dim]})
    array = array.dropna(dim)
    array = array[np.argsort(-np.abs(array.to_numpy()), kind="stable")[:top]]
    names = [str(name) for name in array.indexes[dim]]
    names = [n if len(n) <= _LONGEST_LABEL else f"{n[: _LONGEST_LABEL - 1]}…" for n in names]
    ax.barh(range(len(names)), array, color=[RED if value < 0 else BLUE for value in array])
    ax.set_yticks(range(len(names)), names)
    ax.invert_yaxis()
    ax.locator_params(axis="x", nbins=4)


def _curve(ax: Any, array: xr.DataArray) -> None:
    dim = array.dims[0]
    ax.plot(array[dim], array, color=BLUE, linewidth=1)
    ax.set_xlabel(dim)
    if array[dim].dtype.kind == "M":
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))


def _image(ax: Any, array: xr.DataArray, signed: bool) -> None:
    reach = float(abs(array).max()) or 1.0
    colours = colormaps["RdBu_r" if signed else "viridis"].with_extremes(bad="#bfbfbf")
    look = {"cmap": colours, "vmin": -reach * signed, "vmax": reach}
    array = array.T if array.dims[0] in _HORIZONTAL else array
    y, x = array.dims
    if any(dim in array.indexes for dim in (y, x)):
        array = array.sortby([dim for dim in (y, x) if array[dim].dtype.kind in "iufM"])
        drawn = ax.pcolormesh(
            array[x].to_numpy(), array[y].to_numpy(), array, rasterized=True, **look
        )
        ax.set(xlabel=x, ylabel=y)
    else:
        drawn = ax.imshow(array, **look)
        ax.set_axis_off()
    ax.figure.colorbar(drawn, ax=ax, shrink=0.8).ax.tick_params(labelsize="x-small")
