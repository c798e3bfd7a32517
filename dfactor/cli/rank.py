"""``dfactor rank INPUT``"""

import re
from functools import reduce
from typing import Any

import click

import dfactor
from dfactor.cli.methods import preprocess_options, take_preprocess
from dfactor.cli.plot import draw, replace_option
from dfactor.cli.shared import Command, computes, dim_option, name_option


def _parse_ranks(_: click.Context, __: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    ranks: list[int] = []
    for word in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*", word)
        if match is None:
            raise click.BadParameter(f"{text!r} is not like 2-10 or 5,10,20")
        ranks += range(int(match[1]), int(match[2] or match[1]) + 1)
    return ranks


def _preprocesses(command: Command) -> Command:
    return reduce(lambda inner, option: option(inner), preprocess_options()[::-1], command)


@click.command()
@click.argument("source", metavar="INPUT")
@click.option("--ranks", callback=_parse_ranks, help="Such as 2-10 or 5,10,20.  [default: 1-15]")
@click.option("--n-init", type=int, help="Restarts of each rank.  [default: 5]")
@click.option("--holdout", type=float, help="The share of samples held out.  [default: 0.2]")
@click.option("--tol", type=float, help="The relative fall in loss at which a fit stops.")
@click.option("--random-state", type=int, help="Seeds the split and the restarts.")
@click.option("--checkpoint", help="Where to record progress, to resume after a crash.")
@click.option("--plot", "picture", metavar="PICTURE", help="Also draw the result to this file.")
@replace_option
@_preprocesses
@name_option
@dim_option
@computes
def rank(source: str, name: str | None, picture: str | None, overwrite: bool, **rest: Any) -> None:
    """Recommend a number of NMF components for INPUT, by held-out error and stability."""
    given = {key: value for key, value in rest.items() if value not in (None, ())}
    preprocess = take_preprocess(given)

    def select() -> Any:
        data = source if name is None else dfactor.open(source, name)
        selection = dfactor.select_rank(data, preprocess=preprocess, **given)
        click.echo(repr(selection))
        return selection

    if picture:
        draw(lambda: dfactor.plot.ranks(select()), picture, overwrite, source)
    else:
        select()
