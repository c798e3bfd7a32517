"""Where a plot is drawn, how it looks, and how it is written to a file."""

import io
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import PurePosixPath
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from dfactor.store import Location, PathLike

BLUE, RED, GREY = "#2b6cb0", "#c53030", "#a0aec0"


def style() -> AbstractContextManager[None]:
    """Labels are the user's text, in which a dollar sign starts no formula."""
    return plt.rc_context(
        {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    )


def panel(ax: Any, size: tuple[float, float] = (6, 4)) -> tuple[Figure, Any]:
    """The user's axes, or new ones, with their figure."""
    if ax is None:
        return plt.subplots(figsize=size, layout="constrained")
    return ax.get_figure(root=True), ax


def check_picture_target(path: PathLike, overwrite: bool, inputs: Iterable[str] = ()) -> str:
    """The format that `path` asks for, if a picture may be written there."""
    target, formats = Location.of(path), FigureCanvasBase.get_supported_filetypes()
    kind = PurePosixPath(target.path).suffix[1:].lower()
    if kind not in formats:
        raise ValueError(f"{target} must end in a picture format, such as .png, .svg or .pdf")
    target.refuse_overlap(inputs)
    target.refuse_existing(overwrite)
    target.require_writable()
    return kind


def save(figure: Figure, path: PathLike, *, overwrite: bool = False) -> None:
    """Write the figure to a path or URL, whole or not at all, and close it."""
    picture = io.BytesIO()
    figure.savefig(picture, format=check_picture_target(path, overwrite), dpi=130)
    Location.of(path).write(picture.getvalue())
    plt.close(figure)
