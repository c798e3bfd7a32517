"""``dfactor transform MODEL INPUT OUTPUT``"""

from functools import partial

import click

import dfactor
from dfactor.cli.shared import computes, dim_option, name_option, overwrite_option
from dfactor.io.export import check_table_target, export, is_table
from dfactor.io.formats import detect
from dfactor.labels.axes import joined
from dfactor.store import Location, check_target, kind_of, write_dataset


@click.command()
@click.argument("model")
@click.argument("source", metavar="INPUT")
@click.argument("output", required=False)
@name_option
@dim_option
@click.option("--write-back", is_flag=True, help="Add the results to INPUT, an AnnData.")
@click.option("--key", help="Their name there: 'nmf' gives X_nmf. By default the method's.")
@overwrite_option
@computes
def transform(
    model: str,
    source: str,
    output: str | None,
    name: str | None,
    dim: tuple[str, ...],
    write_back: bool,
    key: str | None,
    overwrite: bool,
) -> None:
    """Apply the saved MODEL to INPUT, and write the scores or predictions to OUTPUT.

    OUTPUT is a table if it ends in .csv, .tsv or .parquet, and otherwise a Zarr store.
    """
    if write_back == (output is not None):
        raise click.UsageError("Give either OUTPUT or --write-back")
    if dim if write_back else key:
        raise click.UsageError("--key goes only with --write-back, and --dim only with OUTPUT")
    if output is None:
        dfactor.write_back(dfactor.load(model), source, key=key, name=name, overwrite=overwrite)
        click.echo(f"Added the scores to {Location.of(source)}")
        return
    check = check_table_target if is_table(output) else partial(check_target, kind="result")
    write = export if is_table(output) else write_dataset
    inputs = [str(Location.of(path)) for path in (model, source)]
    check(output, overwrite=overwrite, inputs=inputs)
    fitted = dfactor.load(model)
    # A model of a table of cells reads its own records, which are no matrix.
    records = detect(Location.of(source)) in ("text", "Parquet") or kind_of(source) == "table"
    of_cells = records and getattr(fitted, "table_columns", None)
    outputs = fitted.outputs(source if of_cells else dfactor.open(source, name), dim or None)
    if not outputs:
        raise ValueError(f"A {type(fitted).__name__} does not transform data")
    write(joined(outputs), output, overwrite=overwrite, inputs=inputs)
    click.echo(f"Wrote {', '.join(outputs)} to {Location.of(output)}")
