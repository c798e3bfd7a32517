"""Builds a subcommand for each estimator, from its parameters and its docstring."""

import inspect
import json
import re
from collections.abc import Callable
from typing import Any

import click

import dfactor
from dfactor.cli.shared import Command, computes, dim_option, name_option
from dfactor.models import METHODS

_PREPROCESS = "preprocess"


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
        for option in reversed([*model_options(estimator), *_fit_options(estimator)]):
            function = option(function)
        return click.command(cmd_name, help=inspect.cleandoc(estimator.__doc__).split("\n\n")[0])(
            function
        )


def configure(estimator: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The estimator that the options describe, and the arguments for its ``fit``."""
    given = {name: value for name, value in options.items() if value not in (None, ())}
    preprocess = take_preprocess(given)
    parameters = _take_parameters(estimator, given)
    if preprocess is not None:
        parameters[_PREPROCESS] = preprocess
    names = {name.lower(): name for name in inspect.signature(estimator.fit).parameters}
    return estimator(**parameters), {names[key]: value for key, value in given.items()}


def preprocess_options() -> list[Any]:
    text = "Normalise, take log1p and keep variable features. Any --preprocess-* implies it."
    flag = click.option(_flag(_PREPROCESS), is_flag=True, default=None, help=text)
    return [flag, *model_options(dfactor.Preprocess, f"{_PREPROCESS}_")]


def take_preprocess(given: dict[str, Any]) -> Any:
    """The `Preprocess` that the options describe, if any. They are removed from `given`."""
    settings = _take_parameters(dfactor.Preprocess, given, f"{_PREPROCESS}_")
    return dfactor.Preprocess(**settings) if given.pop(_PREPROCESS, False) or settings else None


def _take_parameters(owner: Any, given: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    from dfactor.models.parameters import check_parameter

    parameters = {}
    for name in inspect.signature(owner).parameters:
        if (key := prefix + name.lower()) in given:
            text = given.pop(key)
            value = None if text in ("none", "None") else text
            if isinstance(value, str) and value.startswith("{"):
                value = json.loads(value)
            parameters[name] = check_parameter(owner, name, value, strict=False)
    return parameters


def model_options(estimator: Any, prefix: str = "") -> list[Any]:
    helps = {
        n: text for ancestor in estimator.__mro__[::-1] for n, text in _documented(ancestor).items()
    }
    options = []
    parameters = dict(inspect.signature(estimator).parameters)
    last = preprocess_options() if parameters.pop(_PREPROCESS, None) else []
    for name, parameter in parameters.items():
        flag, default, text = _flag(prefix + name), parameter.default, helps.get(name, "")
        required = default is inspect.Parameter.empty
        if default is not None and not required:
            text += f"  [default: {default}]"
        if isinstance(default, bool):
            options.append(click.option(f"{flag}/--no-{flag[2:]}", default=None, help=text))
        else:
            flags = [flag, "-k"] if name == "n_components" else [flag]
            options.append(click.option(*flags, metavar="VALUE", required=required, help=text))
    return options + last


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
