"""``dfactor uncouple RATINGS OUTPUT``"""

from typing import Any

import click

import dfactor
from dfactor.cli.shared import computes, overwrite_option
from dfactor.io.export import is_table
from dfactor.store import Location, check_target


@click.command(context_settings={"show_default": True})
@click.argument("ratings")
@click.argument("output")
@click.option("--row", default="row", help="The column that says who rated.")
@click.option(
    "--column", multiple=True, default=["column"], help="What was rated; repeat for a tensor."
)
@click.option("--value", default="value", help="The column of the ratings.")
@click.option("--comparisons", default=5.0, help="Pairs to draw for each rating.")
@click.option(
    "--ties",
    type=click.Choice(["mark", "shuffle", "drop"]),
    default="mark",
    help="Mark equal pairs, order them by chance, or leave them out.",
)
@click.option("--flip-rate", default=0.0, help="The share of comparisons to reverse.")
@click.option("--random-state", type=int, help="A seed. Whoever knows it can undo the flips.")
@overwrite_option
@computes
def uncouple(ratings: str, output: str, overwrite: bool, **options: Any) -> None:
    """Turn the table RATINGS (Zarr, Parquet or CSV) into cells, comparisons and distributions.

    OUTPUT is one Zarr store, which 'dfactor fit uncoupled-nmf' reads. It is not anonymous: that
    command estimates every rating from it.
    """
    if is_table(output):
        raise ValueError(
            f"{Location.of(output)} would hold one table, but there are three. Name a Zarr store"
        )
    check_target(output, "release", overwrite=overwrite, inputs=[str(Location.of(ratings))])
    dfactor.uncouple(ratings, **options).save(output, overwrite=overwrite)
    click.echo(f"Wrote the index, the comparisons and the values to {Location.of(output)}")
