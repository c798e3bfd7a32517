"""One run of a scheduled job: read what is new, update the model, and issue a forecast."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

import numpy as np
import pandas as pd

from dfactor.forecast.calendars import Grid, duration
from dfactor.forecast.flows import LOCATION, Flows, read_flows
from dfactor.forecast.forecaster import FlowForecaster
from dfactor.forecast.issues import Issues
from dfactor.forecast.job import Job
from dfactor.forecast.state import JobState
from dfactor.store import Location
from dfactor.store.locking import locked

_STALE_STEPS = 3


@dataclass(frozen=True)
class Summary:
    status: Literal["issued", "unchanged", "stale"]
    last_time: str
    """Of the last row that has a value. A forecast is issued under this time."""
    steps_behind: int
    """From that row to now."""
    new_steps: int
    future_rows: int
    """Rows dated after now, which are left for later."""
    fitted: bool
    state_changed: bool
    locations: int
    reporting: int
    """How many locations have a value in the last row."""


def run_job(job: Job, *, now: pd.Timestamp | None = None, refit: bool = False) -> Summary:
    """Run `job` once, as of `now`. With `refit`, the model is fitted again on the whole input.

    Raises
    ------
    BusyError
        If another run holds the job's stores.
    """
    output, lease = job.output, duration(job.output.lease, "lease").total_seconds()
    state_place, issues_place = Location.of(output.state), Location.of(output.forecasts)
    for place in (state_place, issues_place):
        place.require_writable()
    with locked(state_place, lease) as state_guard, locked(issues_place, lease) as issues_guard:
        state = JobState(state_place, state_guard)
        state.check()
        stored = None if refit else state.load()
        model, before = stored or job.forecaster(), stored and stored.learned.values
        _require_same_model(model, job)
        flows = read_flows(job.input.path, job.input.layout)
        if len(flows.matrix.features.dims) != 1 or len(flows.matrix.features.parts) != 1:
            raise ValueError("A job's input must be one variable, by time and one other dim")

        grid = stored.history.timeline.grid if stored else model.grid_of(flows.times)
        settings = {"horizon": model.horizon, "level": output.level, "timezone": grid.timezone}
        issues = Issues(issues_place, issues_guard, settings)
        issues.check()
        stop = stored.history.stop if stored else None
        future = _take_in(model, flows, grid, _step_at(now, grid), job.input.inputs)

        history, issue = model.history, _stamp(pd.DatetimeIndex([model.last_time_]))[0]
        grid = history.timeline.grid
        behind, latest = _step_at(now, grid) - (history.stop - 1), issues.latest()
        status: Any = "unchanged" if latest is not None and issue <= latest else "issued"
        status = "stale" if behind > _allowance(job, grid) else status
        # Whatever can be refused is, before the first write.
        ahead = (
            model.ahead(output.level, job.input.inputs, aware=True) if status == "issued" else None
        )
        changed = state.save(model, before)
        if ahead:
            issues.add(issue, _stamp(ahead[0]), model.learned.axes[LOCATION].index, ahead[1])
        state.sweep()
    last = pd.Timestamp(model.last_time_)
    return Summary(
        status,
        (last if grid.timezone else last.tz_localize(None)).isoformat(),
        behind,
        0 if stop is None else history.stop - stop,
        future,
        stored is None,
        changed,
        len(history.recent),
        int(np.isfinite(history.recent[:, -1]).sum()),
    )


def _take_in(model: FlowForecaster, flows: Flows, grid: Grid, present: int, inputs: Any) -> int:
    """Fit or update, and count the rows of the future. Settled rows are not read again."""
    steps = grid.floor(flows.times)
    due = steps <= present
    if not model.__sklearn_is_fitted__():
        if not due.any():
            raise ValueError(f"Every row is dated after now; the first is {flows.times.min()}")
        model.fit(flows.rows(due), inputs=inputs)
    elif (wanted := due & (steps >= model.history.timeline.first)).any():
        model.update(flows.rows(wanted), inputs=inputs)
    return int((~due).sum())


def _require_same_model(model: FlowForecaster, job: Job) -> None:
    held = model.get_params()
    for name, value in job.forecaster().get_params().items():
        if held[name] != value:
            raise ValueError(
                f"The job has model.{name}={value!r}, but its state was fitted with "
                f"{held[name]!r}. Run it once with --refit"
            )


def _step_at(now: pd.Timestamp | None, grid: Grid) -> int:
    """Without any zone, the data's clock is taken to be this machine's."""
    if now is None:
        zoned = grid.timezone or grid.naive_utc
        now = pd.Timestamp.now("UTC") if zoned else pd.Timestamp(datetime.now())
    return int(grid.floor(pd.DatetimeIndex([now]))[0])


def _allowance(job: Job, grid: Grid) -> float:
    """In steps, so the hours when everything is closed do not count."""
    span = job.input.stale_after
    return _STALE_STEPS if span is None else float(duration(span, "stale_after") / grid.step)


def _stamp(times: pd.Index) -> pd.Index:
    """Zarr holds no zone. Times without one were called UTC, so they come back as they were."""
    return times.tz_convert(None)
