"""``dfactor fit METHOD INPUT OUTPUT``"""

from typing import Any

import click

import dfactor
from dfactor.cli.methods import MethodGroup, configure
from dfactor.cli.shared import Command, overwrite_option
from dfactor.store import Location, check_target


def _build(estimator: Any) -> Command:
    @click.argument("source", metavar="INPUT")
    @click.argument("output")
    @overwrite_option
    def command(source: str, output: str, overwrite: bool, name: str | None, **rest: Any) -> None:
        model, arguments = configure(estimator, rest)
        # Any option may name another input.
        named = [
            Location.of(argument) for argument in arguments.values() if isinstance(argument, str)
        ]
        inputs = [str(place) for place in named if place.exists()]
        check_target(
            output, "model", overwrite=overwrite, inputs=[str(Location.of(source)), *inputs]
        )
        model.fit(source if name is None else dfactor.open(source, name), **arguments)
        model.save(output, overwrite=overwrite)
        passes = f"{model.n_passes_} pass{'es' * (model.n_passes_ != 1)}"
        click.echo(
            f"Fitted {estimator.__name__} in {passes}, and saved it to {Location.of(output)}"
        )

    return command


fit = MethodGroup("fit", _build, "Fit METHOD to INPUT, and save the model to OUTPUT.")
