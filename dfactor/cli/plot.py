"""``dfactor plot KIND PATH PICTURE``"""

from collections.abc import Callable
from typing import Any

import click

import dfactor
from dfactor.cli.shared import computes, dim_option, name_option
from dfactor.store import Location

replace_option = click.option("--overwrite", is_flag=True, help="Replace the picture if it exists.")


@click.group(subcommand_metavar="KIND [ARGS]...")
def plot() -> None:
    """Draw a saved model or its scores. PICTURE ends in .png, .svg or .pdf."""


def draw(figure: Callable[[], Any], picture: str, overwrite: bool, *inputs: str | None) -> None:
    """The place is checked first, since drawing may take passes over the data."""
    sources = [str(Location.of(path)) for path in inputs if path]
    dfactor.plot.canvas.check_picture_target(picture, overwrite, sources)
    dfactor.plot.save(figure(), picture, overwrite=overwrite)
    click.echo(f"Drew {Location.of(picture)}")


@plot.command()
@click.argument("model")
@click.argument("picture")
@replace_option
def scree(model: str, picture: str, overwrite: bool) -> None:
    """The variance or weight of each component."""
    draw(lambda: dfactor.plot.scree(dfactor.load(model)), picture, overwrite, model)


@plot.command()
@click.argument("model")
@click.argument("picture")
@replace_option
def loss(model: str, picture: str, overwrite: bool) -> None:
    """The loss after each iteration."""
    draw(lambda: dfactor.plot.loss(dfactor.load(model)), picture, overwrite, model)


@plot.command()
@click.argument("model")
@click.argument("picture")
@click.option("--component", "-c", type=int, multiple=True, help="Repeat for several.")
@click.option("--top", default=10, show_default=True, help="How many bars.")
@click.option("--shape", type=(int, int), help="Show flat features as images: height and width.")
@replace_option
def components(
    model: str, picture: str, component: tuple[int, ...], overwrite: bool, **options: Any
) -> None:
    """Components as bars, curves, maps or images."""

    def figure() -> Any:
        return dfactor.plot.components(dfactor.load(model), component or None, **options)

    draw(figure, picture, overwrite, model)


@plot.command()
@click.argument("source", metavar="INPUT")
@click.argument("picture")
@click.option("--model", help="A saved model to apply to INPUT. Without it, INPUT holds scores.")
@click.option("--color", help="A coordinate of the samples, such as a column of AnnData's obs.")
@click.option("--components", type=(int, int), default=(0, 1), help="Those along x and y.")
@click.option("--max-points", default=20_000, show_default=True, help="More are sampled.")
@name_option
@dim_option
@replace_option
@computes
def scores(
    source: str,
    picture: str,
    model: str | None,
    name: str | None,
    dim: tuple[str, ...],
    overwrite: bool,
    **options: Any,
) -> None:
    """Samples placed by two scores, coloured by a label."""

    def figure() -> Any:
        values = dfactor.open(source, name)
        if model:
            values = dfactor.load(model).outputs(values, dim or None)
        if "scores" in getattr(values, "keys", tuple)():
            values = values["scores"]
        if "component" not in getattr(values, "dims", ()):
            raise ValueError(f"There are no scores in {source}. Give a --model that makes them")
        return dfactor.plot.scores(values, **options)

    draw(figure, picture, overwrite, source, model)
