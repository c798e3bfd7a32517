"""A backtest as one picture: errors, sample forecasts, and the factors."""

import textwrap
from typing import Any

import matplotlib.dates as mdates
import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from dfactor.plot.canvas import BLUE, style

_SHOWN_DAYS = 10
_COLUMNS = 4


def backtest(result: xr.Dataset, horizon: int | None = None) -> Figure:
    """Draw what `dfactor.backtest` returned, with the forecasts at `horizon` (the longest)."""
    at = result.sel(horizon=result["horizon"].max() if horizon is None else horizon)
    at = at.sel(time=slice(at["time"][-1] - np.timedelta64(_SHOWN_DAYS, "D"), None))
    rows = -(-result.sizes["component"] // _COLUMNS)
    with style():
        figure = plt.figure(figsize=(14, 7 + 2 * rows), layout="constrained")
        halves = figure.add_gridspec(2, height_ratios=[7, 2 * rows + 0.3])
        top, bottom = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
        grid = top.add_gridspec(at.sizes["location"], 2, width_ratios=[1, 3])
        _errors(top.add_subplot(grid[:, 0]), result)
        for number in range(at.sizes["location"]):
            _trace(top.add_subplot(grid[number, 1]), at.isel(location=number), legend=not number)
        bottom.suptitle("The factors, over the last weeks that the model was fitted on")
        for number, pattern in enumerate(result["patterns"]):
            _pattern(bottom.add_subplot(rows, _COLUMNS, number + 1), pattern)
    return figure


def _errors(ax: Any, result: xr.Dataset) -> None:
    for number, rmse in enumerate(result["rmse"]):
        look = {"linewidth": 1.2} if number else {"linewidth": 2.5}
        color = f"C{number}" if number else BLUE
        ax.plot(rmse["horizon"], rmse, ".-", color=color, label=rmse["model"].item(), **look)
    ax.set(xlabel="steps ahead", ylabel="RMSE", yscale="log")
    ax.xaxis.get_major_locator().set_params(integer=True)
    for setter in (ax.yaxis.set_major_formatter, ax.yaxis.set_minor_formatter):
        setter("{x:g}")
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, fontsize="small", frameon=False)


def _trace(ax: Any, one: xr.Dataset, legend: bool) -> None:
    time, band = one["time"], f"{one.attrs['level']:.0%} interval"
    ax.fill_between(time, one["lower"], one["upper"], color=BLUE, alpha=0.25, lw=0, label=band)
    ax.plot(time, one["forecast"], color=BLUE, label=f"{int(one['horizon'])} step(s) ahead")
    ax.plot(time, one["observed"], color="black", linewidth=0.8, label="observed")
    ax.set_title(one["location"].item(), loc="left", fontsize="medium")
    ax.set_ylim(bottom=0)
    ax.xaxis.set_major_formatter(mdates.DateFormatter("%a %d %b"))
    if legend:
        ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False)


def _pattern(ax: Any, pattern: xr.DataArray) -> None:
    days, slots = pattern["weekday"].to_numpy(), pattern["time_of_day"].to_numpy()
    ax.imshow(pattern, cmap="Blues", aspect="auto", vmin=0, interpolation="nearest")
    ticks = range(0, len(slots), max(len(slots) // 4, 1))
    ax.set_xticks(ticks, slots[ticks], fontsize="small")
    ax.set_yticks(range(len(days)), days, fontsize="small")
    when, _, where = pattern["description"].item().partition(": ")
    ax.set_title(f"{when}\n{textwrap.shorten(where, 48, placeholder=' ...')}", fontsize="small")
