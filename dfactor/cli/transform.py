"""``dfactor transform MODEL INPUT OUTPUT``"""

import click
import xarray as xr

import dfactor
from dfactor.cli.shared import computes, dim_option, name_option, overwrite_option
from dfactor.store import Location, check_target, write_dataset


@click.command()
@click.argument("model")
@click.argument("source", metavar="INPUT")
@click.argument("output")
@name_option
@dim_option
@overwrite_option
@computes
def transform(
    model: str, source: str, output: str, name: str | None, dim: tuple[str, ...], overwrite: bool
) -> None:
    """Apply the saved MODEL to INPUT, and write the scores or predictions to OUTPUT."""
    inputs = [str(Location.of(path)) for path in (model, source)]
    check_target(output, overwrite=overwrite, inputs=inputs)
    outputs = dfactor.load(model).outputs(dfactor.open(source, name), dim or None)
    write_dataset(xr.Dataset(outputs), output, overwrite=overwrite, inputs=inputs)
    click.echo(f"Wrote {', '.join(outputs)} to {Location.of(output)}")
