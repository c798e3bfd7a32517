"""``dfactor backtest INPUT``"""

from dataclasses import fields
from typing import Any

import click
import xarray as xr

import dfactor
from dfactor.cli.methods import configure, model_options
from dfactor.cli.shared import Command, computes, name_option, overwrite_option
from dfactor.forecast.backtesting import HORIZON, MODEL, SCORES
from dfactor.forecast.flows import FlowLayout, read_flows
from dfactor.forecast.forecaster import FlowForecaster
from dfactor.store import Location, check_target, write_dataset


def _with_model_options(command: Command) -> Command:
    for option in reversed(model_options(FlowForecaster)):
        command = option(command)
    return command


@click.command()
@click.argument("source", metavar="INPUT")
@click.option("--test", metavar="SPAN", help="How much of the end to forecast, such as 14D.")
@click.option("--at", type=int, multiple=True, help="A horizon to score; by default all.")
@click.option("--level", default=0.8, show_default=True, help="Of the prediction intervals.")
@click.option("--refresh/--no-refresh", default=True, help="Solve the model again each week.")
@click.option("--output", help="A Zarr store for the scores and the sample forecasts.")
@click.option("--plot", metavar="FILE", help="A picture of the forecasts and the factors.")
@overwrite_option
@_with_model_options
@click.option("--inputs", metavar="PATH", help="A table of weather or events, by time.")
@name_option
@click.option("--time", multiple=True, help="The time dim or column; twice for date and hour.")
@click.option("--location", help="The location column of a long table.")
@click.option("--value", help="The count column of a long table.")
@click.option("--ignore", multiple=True, help="A column of a wide table that is no location.")
@click.option("--time-format", help="Such as %d/%m/%Y, where dates could be read two ways.")
@click.option(
    "--date-changes-at",
    type=click.IntRange(0, 23),
    default=0,
    metavar="HOUR",
    help="Earlier hours carry the date of the day before.",
)
@computes
def backtest(
    source: str, output: str | None, plot: str | None, overwrite: bool, **rest: Any
) -> None:
    """Forecast the end of INPUT from every step, and compare with six simpler methods."""
    layout = FlowLayout(**{field.name: rest.pop(field.name) for field in fields(FlowLayout)})
    settings = {name: rest.pop(name) for name in ("test", "level", "refresh", "inputs")}
    horizons, model = rest.pop("at") or None, configure(FlowForecaster, rest)[0]
    read = [str(Location.of(path)) for path in (source, settings["inputs"]) if path]
    if output:
        check_target(output, "result", overwrite=overwrite, inputs=read)
    if plot:
        dfactor.plot.canvas.check_picture_target(plot, overwrite, read)
    scores = dfactor.backtest(read_flows(source, layout), model, horizons=horizons, **settings)
    click.echo(_report(scores))
    if output:
        write_dataset(scores, output, overwrite=overwrite, inputs=read)
    if plot:
        dfactor.plot.save(dfactor.plot.backtest(scores), plot, overwrite=overwrite)


def _report(scores: xr.Dataset) -> str:
    table = scores[list(SCORES)].to_dataframe([HORIZON, MODEL])
    scored = f"Scored on {float(scores['scored'].min()):.1%} or more of the observed values."
    return f"{table.to_string(float_format='{:.4g}'.format, na_rep='')}\n{scored}"
