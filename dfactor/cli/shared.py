"""Options that several commands have."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import click

Command = Callable[..., Any]

name_option = click.option("--name", help="The variable to read from INPUT.")
dim_option = click.option(
    "--dim", multiple=True, help="A sample dim; repeat for several. By default the first."
)
overwrite_option = click.option(
    "--overwrite", is_flag=True, help="Replace OUTPUT, if dfactor wrote it."
)


def computes(command: Command) -> Command:
    """Adds the options that say where and how the work runs, and applies them."""

    @click.option("--scheduler", metavar="ADDRESS", help="A Dask scheduler; by default, threads.")
    @click.option("--memory-limit", metavar="SIZE", help="Data held per process, such as 2GB.")
    @click.option("--verbose", "-v", is_flag=True, help="Log every pass.")
    @wraps(command)
    def wrapped(scheduler: str | None, memory_limit: str | None, verbose: bool, **rest: Any) -> Any:
        with _environment(scheduler, memory_limit, verbose):
            return command(**rest)

    return wrapped


@contextmanager
def _environment(scheduler: str | None, memory_limit: str | None, verbose: bool) -> Iterator[None]:
    import dask
    import distributed

    with ExitStack() as stack:
        logger, handler = logging.getLogger("dfactor"), logging.StreamHandler()
        stack.callback(logger.setLevel, logger.level)
        stack.callback(logger.removeHandler, handler)
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG if verbose else logging.INFO)
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
        if memory_limit:
            stack.enter_context(dask.config.set({"dfactor.memory-limit": memory_limit}))
        if verbose:
            stack.enter_context(dask.config.set({"dfactor.progress": False}))
        if scheduler:
            try:
                stack.enter_context(distributed.Client(scheduler))
            except OSError as error:
                raise OSError(f"No Dask scheduler answers at {scheduler}") from error
        yield
