"""``dfactor plan METHOD INPUT``"""

from typing import Any

import click

import dfactor
from dfactor.cli.methods import MethodGroup, configure
from dfactor.cli.shared import Command


def _build(estimator: Any) -> Command:
    @click.argument("source", metavar="INPUT")
    def command(source: str, name: str | None, **rest: Any) -> None:
        model, arguments = configure(estimator, rest)
        data = source if name is None else dfactor.open(source, name)
        click.echo(dfactor.plan(model, data, **arguments))

    return command


plan = MethodGroup("plan", _build, "Say how METHOD would be fitted to INPUT, without fitting it.")
