"""``dfactor info PATH``"""

from typing import Any

import click

import dfactor
from dfactor.cli.shared import name_option
from dfactor.store import kind_of


@click.command()
@click.argument("path")
@name_option
def info(path: str, name: str | None) -> None:
    """Describe the saved model or the store at PATH."""
    if kind_of(path) == "model" and name is None:
        click.echo(_describe(dfactor.load(path)))
    else:
        click.echo(repr(dfactor.open(path, name)))


def _describe(model: Any) -> str:
    parameters = ", ".join(f"{name}={value!r}" for name, value in model.get_params(False).items())
    lines = [f"{type(model).__name__}({parameters})"]
    for name, fitted in model.declared().items():
        if name.endswith("_") and not fitted.dims and getattr(model, name) is not None:
            lines.append(f"{name[:-1]}: {getattr(model, name)}")
    return "\n".join([*lines, repr(model.to_dataset())])
