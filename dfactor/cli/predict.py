"""``dfactor predict MODEL CELLS OUTPUT``"""

import inspect

import click
import numpy as np

import dfactor
from dfactor.cli.shared import computes, overwrite_option
from dfactor.io.export import export, is_table, write_tables
from dfactor.records.estimates import PREDICTION
from dfactor.records.reading import stream
from dfactor.store import Location


@click.command()
@click.argument("model")
@click.argument("cells")
@click.argument("output")
@overwrite_option
@computes
def predict(model: str, cells: str, output: str, overwrite: bool) -> None:
    """Estimate each cell in the table CELLS with the saved MODEL.

    CELLS is Zarr, Parquet or CSV. OUTPUT is that table with the column 'prediction' added: CSV,
    TSV or Parquet if its name ends so, and otherwise Zarr.
    """
    inputs, fitted = [str(Location.of(path)) for path in (model, cells)], dfactor.load(model)
    if (
        not hasattr(fitted, "predict")
        or "cells" not in inspect.signature(fitted.predict).parameters
    ):
        raise ValueError(
            f"A {type(fitted).__name__} does not predict a table of cells. Use 'dfactor transform'"
        )
    parts = (
        piece.assign(**{PREDICTION: np.asarray(fitted.predict(piece))}) for piece in stream(cells)
    )
    if is_table(output):
        export(parts, output, overwrite=overwrite, inputs=inputs)
    else:
        write_tables({"": parts}, output, overwrite=overwrite, inputs=inputs)
    click.echo(f"Wrote the predictions to {Location.of(output)}")
