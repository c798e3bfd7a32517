"""``dfactor convert INPUT OUTPUT``"""

from typing import Any

import click

import dfactor
from dfactor.cli.shared import computes, dim_option, name_option, overwrite_option
from dfactor.store import Location


@click.command()
@click.argument("source", metavar="INPUT")
@click.argument("output")
@name_option
@dim_option
@click.option(
    "--label",
    "labels",
    multiple=True,
    help="A column of a table that describes the rows, and is not data; repeat for several.",
)
@click.option("--separator", help="Between the fields of a text file; \\t is a tab.")
@click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark of a text file.")
@click.option("--header/--no-header", default=None, help="Whether a text file names its columns.")
@overwrite_option
@computes
def convert(
    source: str, output: str, labels: tuple[str, ...], separator: str | None, **options: Any
) -> None:
    """Stream INPUT into a Zarr store at OUTPUT, in chunks of whole samples.

    INPUT is Zarr, AnnData, a 10x folder or h5 file, NetCDF, Parquet, .npy, CSV or TSV. The
    options for text are needed only where the file is ambiguous.
    """
    separator = "\t" if separator == "\\t" else separator
    dfactor.convert(source, output, labels=labels or None, separator=separator, **options)
    click.echo(f"Converted {Location.of(source)} to {Location.of(output)}")
