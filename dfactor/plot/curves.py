"""One number for each component, iteration or rank."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from dfactor.labels.axes import COMPONENT
from dfactor.models.rank import RankSelection
from dfactor.plot.canvas import BLUE, GREY, RED, panel, style

_SIZES = {
    "explained_variance_ratio_": "share of variance",
    "explained_variance_": "variance",
    "weights_": "weight",
}


def scree(model: Any, *, ax: Any = None) -> Figure:
    """Each component's share of the variance with the running total, or else its weight.

    A `ConsensusNMF` also shows the stability of each.
    """
    fitted, declared = vars(model.learned.values), model.declared()
    known = [n for n in _SIZES if fitted.get(n) is not None and declared[n].dims == (COMPONENT,)]
    if not known:
        raise ValueError(f"{type(model).__name__} has no variance or weight for each component")
    sizes = np.asarray(fitted[known[0]])
    numbers = np.arange(len(sizes))
    with style():
        figure, ax = panel(ax)
        ax.bar(numbers, sizes, color=BLUE)
        ax.set(xlabel="component", ylabel=_SIZES[known[0]], title=type(model).__name__)
        _whole_numbers(ax)
        if known[0] == "explained_variance_ratio_":
            ax.yaxis.set_major_formatter(PercentFormatter(1))
            twin = _second_axis(ax, np.cumsum(sizes), "running total", "-")
            twin.yaxis.set_major_formatter(PercentFormatter(1))
        elif fitted.get("stability_") is not None:
            _second_axis(ax, fitted["stability_"], "stability", "none")
    return figure


def loss(model: Any, *, ax: Any = None) -> Figure:
    """The loss after each iteration, on a logarithmic scale if it fell tenfold."""
    curve = getattr(model.learned.values, "loss_curve_", None)
    if curve is None:
        raise ValueError(f"{type(model).__name__} keeps no loss curve")
    curve = np.asarray(curve)
    with style():
        figure, ax = panel(ax)
        ax.plot(np.arange(len(curve)) + 1, curve, color=BLUE, marker="o" if len(curve) < 40 else "")
        ax.set(xlabel="iteration", ylabel="loss", title=type(model).__name__)
        _whole_numbers(ax)
        if 0 < 10 * curve.min() < curve.max():
            ax.set_yscale("log")
            ax.yaxis.set_major_formatter("{x:g}")
            ax.yaxis.set_minor_formatter("")
        else:
            ax.ticklabel_format(axis="y", useOffset=False)
    return figure


def ranks(selection: RankSelection) -> Figure:
    """What `select_rank` found: the errors above, the stability below, and its choice."""
    table = selection.table
    with style():
        figure, (top, bottom) = plt.subplots(
            2, sharex=True, figsize=(6, 5), height_ratios=[2, 1], layout="constrained"
        )
        errors = table.held_out_error, table.standard_error
        top.errorbar(table.index, *errors, color=BLUE, marker="o", label="held out")
        top.plot(table.training_error, color=GREY, marker=".", label="training")
        top.set(ylabel="relative error", title=f"Recommended rank: {selection.rank}")
        top.legend(frameon=False)
        bottom.plot(table.stability, color=BLUE, marker="o")
        bottom.set(xlabel="rank", ylabel="least stability")
        bottom.set_ylim(min(table.stability.min(), 0) - 0.1, 1.1)
        _whole_numbers(bottom)
        for ax in (top, bottom):
            ax.axvline(selection.rank, color=RED, linestyle=":", zorder=0)
    return figure


def _second_axis(ax: Any, values: Any, name: str, line: str) -> Any:
    twin = ax.twinx()
    twin.plot(values, color=RED, marker="o", markersize=4, linestyle=line)
    twin.set_ylabel(name, color=RED)
    twin.set_ylim(min(1.1 * values.min(), 0), 1.05 * max(values.max(), 1e-9))
    twin.spines["right"].set_visible(True)
    return twin


def _whole_numbers(ax: Any) -> None:
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
