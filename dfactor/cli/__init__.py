"""The ``dfactor`` command. A subcommand is imported only when it is run."""

import atexit
import gc
import os
from importlib import import_module
from typing import Any

import click

from dfactor.urls import redacted
from dfactor.version import VERSION

# Each is the function of that name in the module of that name.
_COMMANDS = {
    "fit": "Fit a model to a store, and save it.",
    "transform": "Apply a saved model to a store.",
    "info": "Describe a saved model or a store.",
    "plan": "Say how a fit would run, without running it.",
    "convert": "Stream a file into well-chunked Zarr.",
    "plot": "Draw a saved model or its scores.",
    "rank": "Recommend a number of components for NMF.",
    "predict": "Estimate a table of cells from a saved model.",
    "uncouple": "Turn ratings into cells, comparisons and distributions.",
    "backtest": "Compare forecasts with what then happened.",
    "forecast": "Run a scheduled forecast job.",
    "compile": "Compile ahead of the first fit, for an image or a shared install.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(import_module(f"dfactor.cli.{cmd_name}"), cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        """What the user can mend is one line; anything else keeps its traceback."""
        try:
            return super().invoke(ctx)
        except click.exceptions.NoArgsIsHelpError:
            raise
        except click.UsageError as error:
            raise click.UsageError(redacted(error.format_message())) from None
        except (ValueError, OSError, MemoryError, ImportError) as error:
            if os.environ.get("DFACTOR_TRACEBACK"):
                raise
            raise click.ClickException(redacted(" ".join(str(error).split()))) from error


@click.group("dfactor", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION)
def main() -> None:
    """Factorize matrices and tensors too big for memory."""
    # Python's last search for garbage would take a fifth as long as a small fit's whole run.
    atexit.register(gc.freeze)
