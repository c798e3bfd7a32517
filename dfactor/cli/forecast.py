"""``dfactor forecast JOB.toml``"""

import json
import sys
import time
from dataclasses import asdict
from typing import Any

import click
import pandas as pd

from dfactor.cli.shared import computes
from dfactor.forecast.dates import as_times
from dfactor.forecast.job import Job
from dfactor.forecast.running import run_job
from dfactor.store.locking import BusyError
from dfactor.urls import redacted

_EXIT_CODES = {"stale": 3, "busy": 4}


@click.command()
@click.argument("job", metavar="JOB.toml")
@click.option("--refit", is_flag=True, help="Fit the model again, on the whole input.")
@click.option("--now", metavar="TIME", help="Run as of this time, and leave later rows unread.")
@computes
def forecast(job: str, refit: bool, now: str | None) -> None:
    """Read what is new, update the model, and add one issue time to the store of forecasts.

    Prints one line of JSON. The exit code is 0 if the forecast is up to date, 1 after an error,
    3 if the input is stale, and 4 if another run is under way.
    """
    began = time.monotonic()
    summary: dict[str, Any] = {"status": "error"}
    try:
        moment = None if now is None else as_times(pd.Index([now]))[0]
        summary = asdict(run_job(Job.read(job), now=moment, refit=refit))
    except BusyError as error:
        summary = {"status": "busy", "error": str(error)}
    except (ValueError, OSError, MemoryError) as error:
        summary["error"] = redacted(str(error))
        raise
    finally:
        click.echo(json.dumps(summary | {"seconds": round(time.monotonic() - began, 2)}))
    sys.exit(_EXIT_CODES.get(summary["status"], 0))
