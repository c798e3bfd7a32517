"""Builds a subcommand for each estimator, from its parameters and its docstring."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import click

from dfactor.cli.shared import Command, computes, dim_option, name_option
from dfactor.models import METHODS


class MethodGroup(click.Group):
    """`build` makes the function behind the subcommand of an estimator class."""

    def __init__(self, name: str, build: Callable[[Any], Command], help: str) -> None:
        super().__init__(name, help=help, subcommand_metavar="METHOD [ARGS]...")
        self._build = build

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name.replace("_", "-") for name in METHODS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        method = METHODS.get(cmd_name.lower().replace("-", "_"))
        if method is None:
            known = ", ".join(self.list_commands(ctx))
            raise click.UsageError(f"There is no method {cmd_name!r}. Choose from {known}")
        estimator = method.estimator()
        function = computes(name_option(self._build(estimator)))
        for option in reversed([*_model_options(estimator), *_fit_options(estimator)]):
            function = option(function)
        return click.command(cmd_name, help=inspect.cleandoc(estimator.__doc__).split("\n\n")[0])(
            function
        )


def configure(estimator: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The estimator that the options describe, and the arguments for its ``fit``."""
    from dfactor.models.parameters import check_parameter

    given = {name: value for name, value in options.items() if value not in (None, ())}
    parameters = {}
    for name in inspect.signature(estimator).parameters:
        if (key := name.lower()) in given:
            text = given.pop(key)
            value = None if text in ("none", "None") else text
            parameters[name] = check_parameter(estimator, name, value, strict=False)
    names = {name.lower(): name for name in inspect.signature(estimator.fit).parameters}
    return estimator(**parameters), {names[key]: value for key, value in given.items()}


def _model_options(estimator: Any) -> list[Any]:
    helps, options = _documented(estimator), []
    for name, parameter in inspect.signature(estimator).parameters.items():
        flag, default, text = _flag(name), parameter.default, helps.get(name, "")
        required = default is inspect.Parameter.empty
        if default is not None and not required:
            text += f"  [default: {default}]"
        if isinstance(default, bool):
            options.append(click.option(f"{flag}/--no-{flag[2:]}", default=None, help=text))
        else:
            flags = [flag, "-k"] if name == "n_components" else [flag]
            options.append(click.option(*flags, metavar="VALUE", required=required, help=text))
    return options


def _fit_options(estimator: Any) -> list[Any]:
    """Every argument of ``fit`` after the data is passed on as text: a name or a path."""
    helps, options = _documented(estimator.fit), []
    for name, parameter in list(inspect.signature(estimator.fit).parameters.items())[2:]:
        if name == "dim":
            options.append(dim_option)
        elif parameter.annotation is not None:
            required = parameter.default is inspect.Parameter.empty
            options.append(click.option(_flag(name), required=required, help=helps.get(name)))
    return options


def _flag(name: str) -> str:
    return "--" + name.lower().replace("_", "-")


def _documented(owner: Any) -> dict[str, str]:
    """Each numpydoc entry by name, led by its choices where it has any."""
    entries = re.findall(r"^(\w[\w, ]*) : (.*)\n((?: +.*\n?)*)", inspect.getdoc(owner) or "", re.M)
    return {
        name: " ".join([f"{kind}." * kind.startswith("{"), *text.replace("`", "").split()]).strip()
        for names, kind, text in reversed(entries)
        for name in names.split(", ")
    }
